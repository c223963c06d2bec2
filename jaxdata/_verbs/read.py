"""The root of an indexed recipe: the records of a `Source`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.stream import FileStream
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads import concurrency
from jaxdata._threads.concurrency import Width
from jaxdata._threads.pool import Limiter
from jaxdata._verbs.executor import Request
from jaxdata._verbs.stage import HostWork, Specs, Stage


class Read(HostWork):
    source: BuiltinSource
    origin: Stage | None = None
    """The recipe that made the records, if they are a cache."""

    keeps_all = keeps_order = True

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
        source, indices = self.source, request.rows.positions
        width = request.threads.once((Width, source), lambda: self.width)
        whole = source.read_lazily if request.lazy else source.read

        def read(start: int, stop: int) -> Columns:
            records = whole(indices[start:stop])
            width.record_bytes = width.record_bytes or columns.nbytes(records) // (stop - start)
            return records

        limiter = None if source.instant else request.limiter(source, width)
        return in_pieces(request, read, [], source, source.name, width, limiter)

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


def in_pieces(
    request: Request,
    read: Callable[..., Columns],
    needs: Sequence[Future],
    owner: Hashable,
    name: str,
    width: Width,
    limiter: Limiter | None,
) -> Future:
    """Joins `read(start, stop, *needs)` of several threads, so that all work at any batch size."""
    positions, timed = request.rows.positions, request.timed("read_seconds", read)

    def piece(start: int, stop: int, *given: Columns) -> Columns:
        began = concurrency.clocks()
        made = timed(start, stop, *given)
        width.saw(began, stop - start)
        return made

    ways = 1 if request.threads.pool.is_inline else width.pieces(len(positions))
    if ways == 1:
        whole = functools.partial(piece, 0, len(positions))
        return request.finish(whole, needs, owner, limiter=limiter, may_block=True)
    # Padding repeats a record, and the copies stay together so that it can be read once.
    starts = np.flatnonzero(np.diff(positions, prepend=-1))
    bounds = [*np.unique(starts[len(starts) * np.arange(ways) // ways]).tolist(), len(positions)]
    tasks = (functools.partial(piece, *ends) for ends in itertools.pairwise(bounds))
    made = [request.piece(task, needs, limiter) for task in tasks]
    return request.finish(lambda *parts: columns.merge(parts, None, name), made, owner)
