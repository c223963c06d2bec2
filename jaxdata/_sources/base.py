"""What the readers of files share: a name, a fingerprint, and the report of what was skipped."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata._adapters.base import BuiltinSource, Skipped
from jaxdata._adapters.damage import SKIP_HINT, SkippedPart
from jaxdata._dataset import Dataset
from jaxdata._elements.trees import Spec
from jaxdata._storage import faults
from jaxdata._storage.files import pin, stamp
from jaxdata._verbs.read import Read


class Fields(BuiltinSource):
    """Its records are flat dicts, and `read` makes only the fields that are in `_spec`."""

    _spec: dict[str, Spec]

    def spec(self) -> dict[str, Spec]:
        return dict(self._spec)

    def only(self, field: str) -> BuiltinSource:
        return self.narrowed(_spec={field: self._spec[field]}) if field in self._spec else self


class FileSource(BuiltinSource):
    """Gives every record that its files hold. `SkipBad` leaves out the damaged ones.

    Args:
        reader: The name of the public function.
        files: Their names. `files()` gives them pinned, so that a later rewrite is noticed.
        options: Whatever else decides the records, for the fingerprint.
        skip_bad: Whether `opening` and `report` list damage, or raise it.
    """

    def __init__(
        self, reader: str, files: Sequence[str], options: Any, skip_bad: bool = False
    ) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        self.name = f"{reader}({files[0]!r}{more})"
        self._files, self._options = [pin(file) for file in files], (reader, options)
        self._opened, self.skip_bad = [file.stamp for file in self._files], skip_bad

    def files(self) -> Sequence[str]:
        return self._files

    def fingerprint(self) -> Any:
        # What was read before a file changed must not pass for the new file's content.
        return self._options, self._opened, [stamp(file) for file in self._files]

    @contextlib.contextmanager
    def opening(self, name: str) -> Iterator[None]:
        """Takes a ValueError in the body for damage to the whole file."""
        with faults.salvaging() as met:
            yield
        if met and not self.skip_bad:
            raise ValueError(f"{met[0]} {SKIP_HINT}")
        self.skipped += tuple(SkippedPart(name, str(error)) for error in met)

    def report(self, bad: Skipped, advice: str = "") -> None:
        """For damage that is no whole record, such as a cut tail."""
        if not self.skip_bad:
            reason = bad.reason.rstrip(".")
            raise ValueError(f"Cannot read {bad.where}: {reason}. {advice}{SKIP_HINT}")
        self.skipped += (bad,)


def check_split(split: str) -> str:
    if split not in ("train", "test"):
        raise ValueError(
            f"split must be 'train' or 'test'. Got {split!r}. For a part of one, use "
            "ds.split(0.8, 0.2) or ds.take(n)."
        )
    return split


def dataset(source: BuiltinSource, stacklevel: int = 3) -> Dataset:
    """Called by a public reader, whose caller the warning about skipped records points to."""
    if source.skipped:
        first = source.skipped[0]
        example = f"The first is {first.where}: {first.reason.rstrip('.')}."
        if not len(source):
            raise ValueError(f"Nothing in {source.name} can be read. {example}")
        parts = sum(isinstance(bad, SkippedPart) for bad in source.skipped)
        many = f" Of those, {parts} may hold many records: a file, or the rest or a part of one."
        warnings.warn(
            f"{source.name} skipped {len(source.skipped)} as damaged, and kept {len(source)} "
            f"records.{many if parts else ''} {example} ds.skipped lists all.",
            stacklevel=stacklevel,
        )
    return Dataset(Read(source))
