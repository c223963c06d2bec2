"""Runs of records in many files, read as one sequence."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdata._sources.formats import indexing
from jaxdata._sources.formats.index import look_beside
from jaxdata._sources.formats.record_file import RecordFile
from jaxdata._storage.content import read_spans
from jaxdata._storage.files import stamp
from jaxdata._threads.memo import Memo

_MOST_THREADS = 64


class FileRange(NamedTuple):
    """Records `start` up to `stop` of a file that should hold `total`."""

    file: Any
    """A `RecordFile`, or, except for `Shards.read`, anything with a `path` and a length."""
    start: int
    stop: int
    total: int


class Shards:
    """Runs of records, end to end. A file is indexed when one of its records is first read."""

    def __init__(self, runs: Sequence[FileRange]) -> None:
        self.runs, self._memo = runs, Memo()
        self._starts = np.cumsum([0, *(run.stop - run.start for run in runs)])

    @classmethod
    def of(cls, files: Iterable[Any]) -> Self:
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
        touched = (self.runs[owner].file for owner in owners[[0, *cuts]].tolist())
        if new := [file for file in touched if isinstance(file, RecordFile) and not file.known]:
            unknown = (file for file in self.record_files() if not file.known)
            self._memo.get("beside", lambda: look_beside(unknown))
            indexing.build(new)
        for first, last in zip([0, *cuts], [*cuts, len(rising)], strict=True):
            owner = owners[first]
            file, start, _, total = self.runs[owner]
            if len(file) != total:
                raise ValueError(f"{file.path} holds {len(file)} records, but should hold {total}.")
            yield file, rising[first:last] - self._starts[owner] + start, order[first:last]

    def read(self, indices: np.ndarray) -> list[Any]:
        """The records at `indices`, in that order."""
        visits = list(self.visits(indices))
        threads = sum(file.waits_for_pages() for file, _, _ in visits[:_MOST_THREADS])
        fetches = indexing.in_parallel(lambda visit: visit[0].fetch(visit[1]), visits, threads)
        data = iter(read_spans([span for spans, _ in fetches for span in spans]))
        parts = (finish([*itertools.islice(data, len(spans))]) for spans, finish in fetches)
        found = visits[0][0].unpack([each for part in parts for each in part])
        places = [own for _, _, own in visits]
        return [found[at] for at in np.argsort(np.concatenate(places)).tolist()]

    def record_files(self) -> list[RecordFile]:
        return [run.file for run in self.runs if isinstance(run.file, RecordFile)]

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
