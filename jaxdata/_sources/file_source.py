"""What the sources of records and tables share: fingerprints, and leaving out what is damaged."""

import abc
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.damage import SkippedPart as Stretch
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns, Ragged
from jaxdata._sources.decode_once import empty_column
from jaxdata._storage import limits
from jaxdata._storage.files import pin, stamp
from jaxdata._threads import progress
from jaxdata._verbs.read import Read
from jaxdata.source import Skipped, Source

SKIP_HINT = "To leave out what is damaged, pass skip_bad=True."
_CHUNK_BYTES = 1 << 22
_CHUNK_RECORDS = 4096


class FileSource(BuiltinSource):
    """A subclass sees all that is *stored*, damaged or not. This class hides what was skipped."""

    stored: int
    """How many records there are before any is skipped."""

    def __init__(self, reader: str, files: Sequence[str], options: Any) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        self.name = f"{reader}({files[0]!r}{more})"
        self._files, self._options = [pin(file) for file in files], (reader, options)
        self._opened = [file.stamp for file in self._files]
        self._kept: np.ndarray | None = None
        self._whole: Columns = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_whole": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @abc.abstractmethod
    def read_stored(self, indices: np.ndarray) -> Columns: ...

    @abc.abstractmethod
    def locate_stored(self, index: int) -> str: ...

    def is_stretch(self, index: int) -> bool:
        """Whether this stored record stands for a damaged part that may have held many."""
        return False

    def __len__(self) -> int:
        return self.stored if self._kept is None else len(self._kept)

    def read(self, indices: np.ndarray) -> Columns:
        return self.read_stored(indices if self._kept is None else self._kept[indices])

    def locate(self, index: int) -> str:
        return self.locate_stored(index if self._kept is None else int(self._kept[index]))

    def fingerprint(self) -> Any:
        # What was read before a file changed must not pass for the new file's content.
        return self._options, self._opened, [stamp(file) for file in self._files]

    @property
    def can_be_held(self) -> bool:
        return True

    def columns(self) -> Columns:
        with self._lock:
            if self._whole is None:
                self._whole = self._read_all()
            return self._whole

    def fixed_bytes(self) -> int:
        """The size of all records' numbers, for sources whose shapes are fixed."""
        return len(self) * sum(spec.nbytes for spec in jax.tree.leaves(self.spec()))

    def _read_all(self) -> Columns:
        specs, treedef = jax.tree.flatten(self.spec())
        whole = [empty_column(len(self), spec) for spec in specs]
        for chunk in chunks(len(self), self.fixed_bytes()):
            for spec, target, column in zip(
                specs, whole, jax.tree.leaves(self.read(chunk)), strict=True
            ):
                rows = columns.objects(columns.rows_of(column)) if None in spec.shape else column
                target[chunk[0] : chunk[-1] + 1] = rows
        return treedef.unflatten(
            Ragged(column) if None in spec.shape else column
            for spec, column in zip(specs, whole, strict=True)
        )

    def leave_out_damaged(self, check: Callable[[np.ndarray], Any], stored_bytes: int) -> None:
        """Passes every stored record to `check`, and skips those for which it raises ValueError."""
        reasons: dict[int, str] = {}

        def search(indices: np.ndarray) -> None:
            try:
                check(indices)
            except limits.Refused:
                raise
            except ValueError as error:
                if len(indices) == 1:
                    reasons[int(indices[0])] = str(error).removesuffix(SKIP_HINT).strip()
                    return
                for half in np.array_split(indices, 2):
                    search(half)

        with progress.Bar(total=self.stored, desc=f"Checking {self.name}", unit=" records") as bar:
            for chunk in chunks(self.stored, stored_bytes):
                search(chunk)
                bar.update(len(chunk))
        if reasons:
            self._kept = np.delete(np.arange(self.stored), list(reasons))
            self.skipped += tuple(
                (Stretch if self.is_stretch(i) else Skipped)(self.locate_stored(i), reason)
                for i, reason in reasons.items()
            )

    @contextlib.contextmanager
    def opening(self, name: str, skip_bad: bool) -> Iterator[None]:
        """Lists the whole file as skipped if it cannot be opened; or raises that."""
        try:
            yield
        except limits.Refused:
            raise
        except ValueError as error:
            if not skip_bad:
                raise ValueError(f"{error} {SKIP_HINT}") from None
            self.skipped += (Stretch(name, str(error)),)

    def report(self, bad: Skipped, skip_bad: bool, advice: str = "") -> None:
        """Lists damage that is no stored record, such as a cut tail; or raises it."""
        if not skip_bad:
            raise ValueError(f"Cannot read {bad.where}: {bad.reason}. {advice}{SKIP_HINT}")
        self.skipped += (bad,)


def chunks(length: int, nbytes: int) -> Iterator[np.ndarray]:
    """The indices of `length` records that take `nbytes` in all, a few megabytes at a time."""
    step = min(max(_CHUNK_BYTES * length // max(nbytes, 1), 1), _CHUNK_RECORDS)
    for start in range(0, length, step):
        yield np.arange(start, min(start + step, length))


def dataset(source: Source) -> Dataset:
    """Called by a public reader, whose caller the warning points to."""
    if source.skipped:
        first = source.skipped[0]
        example = f"The first is {first.where}: {first.reason.rstrip('.')}."
        if not len(source):
            raise ValueError(f"Nothing in {source.name} can be read. {example}")
        stretches = sum(isinstance(bad, Stretch) for bad in source.skipped)
        many = (
            f" Of those, {stretches} may hold many records: a file, or the rest or a part of one."
        )
        warnings.warn(
            f"{source.name} skipped {len(source.skipped)} as damaged, and kept {len(source)} "
            f"records.{many if stretches else ''} {example} ds.skipped lists all.",
            stacklevel=3,
        )
    return Dataset(Read(source))
