"""What every format of record files has: a way front to back, and a way by index."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.stream import LaneTurn
from jaxdata._sources.formats.index import PAGE, IndexedFile
from jaxdata._storage.content import Content, read_spans
from jaxdata._threads import pool

RUN_RECORDS, RUN_BYTES = 1024, 1 << 20
_WORDS = PAGE // 8
SKIPPABLE = 4096  # One more read of a local file costs about as much as copying so many bytes.

Mark = Sequence[int]
"""A record's number in its file, and whatever else lets a stream begin with that record."""


class RecordRun(NamedTuple):
    """Some records of a stream. A damaged one comes alone, as its ValueError."""

    marks: Sequence[Mark]
    records: list[Any]
    nbytes: int


Runs = Generator[RecordRun, None, None]


class Needed(NamedTuple):
    """A read in two steps, so that those of many files share their trip to a store."""

    spans: list[tuple[Content, int, int]]
    finish: Callable[[list[bytes]], list[Any]]
    """From the bytes of the spans to what `unpack` takes, for each record."""


class RecordFile(IndexedFile):
    """Its records can be read front to back, or by its index."""

    @abc.abstractmethod
    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        """The records of `turn` from `mark` on. A ValueError ends it, after all that is sound."""

    @abc.abstractmethod
    def fetch(self, indices: np.ndarray) -> Needed:
        """For the records at rising `indices`."""

    @staticmethod
    def unpack(fetched: list[Any]) -> list[Any]:
        """It takes what was fetched of any number of files."""
        return fetched

    def is_in_place(self) -> bool:
        return self._content().is_in_place

    def stream_near(self, offset: int) -> Runs | None:
        """If it is in place: a stream from some record after `offset`, with wrong marks."""
        return None

    def where(self, mark: Mark, record: Any) -> str:
        return f"record {mark[0]} of {self.path}"

    def locate(self, index: int) -> str:
        return self.where([index], None)

    def read(self, indices: np.ndarray) -> list[Any]:
        spans, finish = self.fetch(indices)
        return self.unpack(finish(read_spans(spans)))

    def _numbers(self, places: np.ndarray) -> np.ndarray:
        """The int64 at each of some places in the index."""
        own = places // _WORDS
        numbers = sorted(set(own.tolist()))
        words = np.frombuffer(self.pages(numbers), "<i8")
        if len(numbers) == 1:
            return words[places % _WORDS]
        return words[places + (np.searchsorted(numbers, own) - own) * _WORDS]

    def _bounds(self, indices: np.ndarray) -> tuple[list[int], list[int]]:
        """The numbers at those places in the index, and at the next ones."""
        both = self._numbers(np.concatenate([indices, indices + 1])).tolist()
        return both[: len(indices)], both[len(indices) :]

    def _ranges(
        self, starts: list[int], stops: list[int], finish: Callable, gap: int = 0
    ) -> Needed:
        """Of the content. Neighbours are read as one: in a store, if at most `gap` apart."""
        most, content = gap if self.path.remote else SKIPPABLE, self._content()
        cuts = [i for i in range(1, len(starts)) if not 0 <= starts[i] - stops[i - 1] <= most]
        runs = list(itertools.pairwise([0, *cuts, len(starts)])) if starts else []

        def divided(found: list[bytes]) -> list[Any]:
            parts = [
                data[starts[i] - starts[first] : stops[i] - starts[first]]
                for (first, last), data in zip(runs, found, strict=True)
                for i in range(first, last)
            ]
            return finish(parts)

        spans = [(content, starts[first], stops[last - 1]) for first, last in runs]
        return Needed(spans, finish if len(runs) == len(starts) else divided)


def longer(nbytes: int) -> int:
    """The size of a stream's next run. Runs stay short where many lanes share the memory."""
    return min(2 * nbytes, RUN_BYTES // pool.crowd())


def in_runs(records: Generator[tuple[Mark, Any, int], None, None]) -> Runs:
    """Gathers marks, records and their sizes. The first runs are short, so that they come soon."""
    marks, found, nbytes, most = list[Mark](), list[Any](), 0, 1 << 12
    with contextlib.closing(records):
        try:
            for mark, record, size in records:
                if isinstance(record, ValueError):
                    yield from (RecordRun(marks, found, nbytes), RecordRun([mark], [record], size))
                    marks, found, nbytes = [], [], 0
                    continue
                marks.append(mark)
                found.append(record)
                if (nbytes := nbytes + size) >= most or len(found) == RUN_RECORDS:
                    yield RecordRun(marks, found, nbytes)
                    marks, found, nbytes, most = [], [], 0, longer(most)
        except ValueError:
            yield RecordRun(marks, found, nbytes)
            raise
    yield RecordRun(marks, found, nbytes)
