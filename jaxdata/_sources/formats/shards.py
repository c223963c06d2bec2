"""Runs of records in many files, read as one sequence."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from jaxdata._storage.files import stamp


class RecordFile(Protocol):
    """A container of records. Damage is a ValueError that names the file."""

    @property
    def path(self) -> str: ...

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray) -> Any: ...


class FileRange(NamedTuple):
    """Records `start` up to `stop` of a file that should hold `total`."""

    file: RecordFile
    start: int
    stop: int
    total: int


class Shards:
    """Runs of records, end to end. A file is first touched when one of its records is read."""

    def __init__(self, runs: Sequence[FileRange]) -> None:
        self.runs = runs
        self._starts = np.cumsum([0, *(run.stop - run.start for run in runs)])

    @classmethod
    def of(cls, files: Iterable[RecordFile]) -> Self:
        """All the records of each file."""
        return cls([FileRange(file, 0, len(file), len(file)) for file in files])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def visits(self, indices: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Each file once, with its records' rising indices in it, and their places in `indices`."""
        order = np.argsort(indices, kind="stable")
        rising = indices[order]
        owners = np.searchsorted(self._starts, rising, side="right") - 1
        cuts = (np.flatnonzero(np.diff(owners)) + 1).tolist()
        for first, last in zip([0, *cuts], [*cuts, len(rising)], strict=True):
            owner = owners[first]
            file, start, _, total = self.runs[owner]
            if len(file) != total:
                raise ValueError(f"{file.path} holds {len(file)} records, but should hold {total}.")
            yield file, rising[first:last] - self._starts[owner] + start, order[first:last]

    def read(self, indices: np.ndarray) -> list[Any]:
        """The records at `indices`, in that order."""
        found, places = [], []
        for file, inner, own in self.visits(indices):
            found += file.read(inner)
            places.append(own)
        return [found[at] for at in np.argsort(np.concatenate(places)).tolist()]

    def find(self, index: int) -> tuple[Any, int]:
        """The file of a record, and its index there."""
        owner = int(np.searchsorted(self._starts, index, side="right")) - 1
        run = self.runs[owner]
        return run.file, int(index - self._starts[owner] + run.start)

    def locate(self, index: int) -> str:
        """Where a record lies, for errors."""
        file, inner = self.find(index)
        return file.locate(inner) if hasattr(file, "locate") else f"record {inner} of {file.path}"

    def fingerprint(self) -> list[Any]:
        return [(stamp(run.file.path), int(run.start), int(run.stop)) for run in self.runs]
