"""The root of an indexed recipe: the records of a `Source`."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.stream import FileStream
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads import concurrency
from jaxdata._threads.concurrency import Width
from jaxdata._verbs.executor import Request
from jaxdata._verbs.stage import HostWork, Specs, Stage


class Read(HostWork):
    source: BuiltinSource
    origin: Stage | None = None
    """The recipe that made the records, if they are a cache."""

    keeps_all = True

    def describe(self) -> str:
        return self.source.name

    def signature(self) -> str | None:
        if self.origin is None:
            return f"a source of {self.length} records"
        varies = self.origin.is_stream or any(step.randomness for step in self.origin.lineage())
        return f"a cache of {self.length} elements" if varies else None

    def count_elements(self) -> int:
        return len(self.source)

    def spec(self, specs: Specs) -> Tree:
        spec = self.source.spec()
        if spec is None and self.origin is not None:
            # What a function loads at its first call, the build will not see it load.
            with getattr(self.source, "watched", contextlib.nullcontext)():
                return specs.of_any(self.origin)
        return specs.probe(self) if spec is None else spec

    def fetch(self, request: Request) -> Future:
        """Cuts a slow read into pieces, so that every core works whatever the batch size."""
        source, indices = self.source, request.rows.positions
        width = request.threads.once((Width, source), lambda: self.width)
        timed = request.timed("read_seconds", source.read_lazily if request.lazy else source.read)

        def read(piece: np.ndarray) -> Columns:
            start = concurrency.clocks()
            records = timed(piece)
            width.saw(start, len(piece))
            if not width.record_bytes:
                width.record_bytes = columns.nbytes(records) // len(piece)
            return records

        def join(*parts: Columns) -> Columns:
            return parts[0] if len(parts) == 1 else columns.merge(parts, None, source.name)

        limiter = None if source.instant else request.limiter(source, width)
        pieces = _cut(indices, 1 if request.threads.pool.is_inline else width.pieces(len(indices)))
        if len(pieces) == 1:
            return request.finish(
                lambda: read(indices), (), source, limiter=limiter, may_block=True
            )
        reads = [request.piece(functools.partial(read, piece), (), limiter) for piece in pieces]
        return request.finish(join, reads, source)

    @property
    def made_from(self) -> tuple[Stage, ...]:
        return (self.origin,) if self.origin else ()

    def by_file(self) -> Sequence[FileStream] | None:
        return None if self.origin else self.source.by_file()

    def only(self, field: str) -> Stage:
        if (source := self.source.only(field)) is self.source:
            return self
        if self.origin is None:
            source = self.source.memory.narrow_sources.setdefault(field, source)
        return Read(source, self.origin)

    @property
    def width(self) -> Width:
        readers = self.source.max_readers
        width = concurrency.width_of(
            self.source, readers or 1, readers or concurrency.most_threads()
        )
        if (self.source.instant or self.source.columnar) and width.seconds is None:
            width.seconds = 0.0  # Until it proves to be on slow storage.
        return width

    @property
    def instant(self) -> bool:
        return self.source.instant

    def guesses(self, specs: Specs) -> bool:
        return self.mixes_dtypes

    @property
    def mixes_dtypes(self) -> bool:
        return self.source.spec() is None

    def reach(self, above: float) -> float:
        return above


def _cut(indices: np.ndarray, ways: int) -> list[np.ndarray]:
    """Padding repeats a record, and the copies stay together so that it can be read once."""
    if ways == 1:
        return [indices]
    starts = np.flatnonzero(np.diff(indices, prepend=-1))
    ways = min(ways, len(starts))
    return np.split(indices, starts[len(starts) * np.arange(1, ways) // ways])
