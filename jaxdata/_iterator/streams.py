"""Runs streams. Their maps, batches and slices use the machinery of indexed data.

Rows are pulled from the stream first. They then stand in as a root under a copy of those stages,
which learn the length only if the stream has ended.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns, LazyGather
from jaxdata._elements.trees import Tree
from jaxdata._iterator import tallies
from jaxdata._iterator.fetch import Fetcher
from jaxdata._threads import concurrency, machine, user_lock
from jaxdata._threads.pool import Pool, ReadAhead, Settings, result
from jaxdata._threads.stats import Stats
from jaxdata._verbs import checks, gathering, recipes
from jaxdata._verbs.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    Block,
    Context,
    Mark,
    Marks,
    shorter_error,
)
from jaxdata._verbs.executor import Request, Threads
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import HostWork, Sequential, Specs, Stage, Unary

# Threads start on demand, and each source and host map limits its own. This only has to be enough.
MOST_THREADS = 4096
_DEPTH = 3
# Halving a job that failed would run a user's function on each element ten times.
_PARTS = 32
# Rows that are not gathered cost only their indices, so their blocks are this much longer.
_LAZY_FACTOR = 16
# More lanes than this share the room of this many, and do not each work ahead.
_FULL_LANES = 8
_LEAST_LANE_ROWS = 32


def start(
    epoch: int,
    stats: Stats,
    settings: Settings | None = None,
    pool: Pool | None = None,
    **fields: Any,
) -> Context:
    """The caller closes its pool."""
    pool = pool or Pool(MOST_THREADS, settings or Settings.current())
    return Context(pool, stats, epoch, _by_position, **fields)


@contextlib.contextmanager
def context(settings: Settings | None = None, **fields: Any) -> Iterator[Context]:
    """For a pass of epoch 0 that the caller waits for."""
    started = start(0, Stats(), settings, **fields)
    try:
        with user_lock.released():
            yield started
    finally:
        started.pool.close()


@contextlib.contextmanager
def blocks(stage: Stage) -> Iterator[Iterator[Block]]:
    """Epoch 0 of any recipe on the host, made on all cores."""
    with context() as started:
        yield started.blocks(stage, None)


class Job(NamedTuple):
    """Some neighbouring elements of an indexed stage."""

    stage: Stage
    start: int
    size: int
    place: Marks | None = None
    """From a position to where its stream stood, if it has one."""
    cut: bool = False
    """Whether the stream ended within it."""

    def rows(self, epoch: int, least: int = 1) -> Rows:
        """Filled up with the last, since device maps compile for each number of rows."""
        count = max(least, 1 << (self.size - 1).bit_length() if self.stage.compiles else self.size)
        return Rows.at(self.start + np.minimum(np.arange(count), self.size - 1), epoch)


class _Pulled(HostWork):
    """The rows of the stream `origin` from `first` on. It has a length once it has ended."""

    origin: Stage
    total: int | None = None
    first: int = 0
    rows: Columns = None

    def describe(self) -> str:
        return self.origin.describe()

    def signature(self) -> None:
        return None

    def count_elements(self) -> int | None:
        return self.total

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.origin)

    def fetch(self, request: Request) -> Future:
        indices = request.rows.positions - self.first
        return request.finish(lambda: columns.take_all(self.rows, indices), (), self.origin)

    @property
    def made_from(self) -> tuple[Stage, ...]:
        return (self.origin,)


def base_of(stage: Stage) -> Stage:
    """The stream under the last run of maps, batches and slices."""
    return base_of(stage.parents[0]) if stage.in_order else stage


def _over(stage: Stage, pulled: _Pulled) -> Stage:
    return stage.with_parents((_over(stage.parents[0], pulled),)) if stage.in_order else pulled


def unended(stage: Stage) -> Stage:
    """The last run of a stream, as indexed data that never ends."""
    return _over(stage, _Pulled(base_of(stage)))


def as_indexed(stage: Stage) -> Stage:
    """The last run of an instant stream, as long as it would be if no element were left out."""

    def unfiltered(step: Stage) -> Stage:
        above = tuple(map(unfiltered, step.parents)) if step.is_stream else step.parents
        return above[0] if isinstance(step, Sequential) else step.with_parents(above)

    base = base_of(stage)
    return _over(stage, _Pulled(base, unfiltered(base).length))


def _span(stage: Stage, first: int, last: int) -> tuple[int, int]:
    """The first and last rows of the stream that these elements are made from."""
    while isinstance(stage, Unary):
        (first, last), stage = stage.span(first, last), stage.parent
    return first, last


class Sizing:
    """Grows jobs for as long as what they read and make stays within a block's bytes."""

    def __init__(self, threads: Threads, first: int = 1, growth: int = 32, lanes: int = 0) -> None:
        self._threads, self._growth, self._crowd = threads, growth, max(lanes // _FULL_LANES, 1)
        self._size = self._longest = first

    def __call__(self) -> int:
        return self._size

    def saw(self, size: int, nbytes: int, most: int = BLOCK_ROWS) -> None:
        self._longest = max(self._longest, size)
        each = max(nbytes // size, self._threads.request_bytes // self._longest, 1)
        most = min(BLOCK_BYTES // each // self._crowd, max(most // self._crowd, _LEAST_LANE_ROWS))
        self._size = _rounded(min(self._longest * self._growth, most))


def pulled_jobs(
    context: Context, stage: Stage, mark: Mark, most: Callable[[], int], any_size: bool = False
) -> Iterator[Job]:
    """Jobs of the elements that are ready: up to `most()`, and a power of two unless `any_size`.

    A mark is a position, and a place at or before its rows.
    """
    position, where = mark or (0, None)
    base = base_of(stage)
    reader, whole = context.reader(base, where, lazy=True), unended(stage)
    limit = checks.MOST_ELEMENTS if whole.length is None else whole.length
    while position < limit:
        first, _ = _span(whole, position, position)
        reader.skip_to(first)
        ready = first + reader.wait()
        others = range(position + 1, min(position + most(), limit))
        size = 1 + bisect.bisect_left(others, ready, key=lambda p: _span(whole, p, p)[1])
        size = size if any_size else _rounded(size)
        _, last = _span(whole, position, position + size - 1)
        rows, _, places = reader.take(last + 1 - first)
        ended = reader.ordinal <= last
        over = _over(stage, _Pulled(base, reader.ordinal if ended else None, first, rows))
        if over.length is not None and over.length < position:
            raise shorter_error(base.describe())
        if over.length == position:
            return
        yield Job(over, position, size, functools.partial(_place, whole, first, places), ended)
        position += size


def _place(stage: Stage, first: int, places: Marks, position: int) -> Mark:
    return places(_span(stage, position, position)[0] - first)


def _indexed_jobs(stage: Stage, position: int, most: Callable[[], int]) -> Iterator[Job]:
    end = checks.MOST_ELEMENTS if stage.length is None else stage.length
    if position > end:
        raise shorter_error(stage.describe())
    while position < end:
        job = Job(stage, position, min(most(), end - position))
        yield job
        position += job.size


def _by_position(context: Context, stage: Stage, mark: Mark) -> Iterator[Block]:
    """Blocks start small, so that the first rows come soon."""
    lanes = context.pool.lanes if context.inside else 0
    first, fetcher = _first_size(stage), _fetcher(context)
    if 0 < (stage.length or 0) < first:
        fetcher = Fetcher.inline()  # A small inner dataset takes less than passing it to a thread.
    slow = recipes.maps(stage, host=True) and not (stage.compiles or stage.is_stream)
    least = max(first, gathering.first_rows(stage)) // max(lanes, 1) or 1
    sizing = Sizing(fetcher, _rounded(least), 2 if slow else 32, lanes)
    alone = context.one_by_one if first == 1 else bool

    def most() -> int:
        return 1 if alone() else sizing()

    if stage.is_stream:
        jobs = pulled_jobs(context.without_holes(), stage, mark, most)
    else:
        jobs = _indexed_jobs(stage, mark or 0, most)
    started: Iterator[Any] = ((job, _start(fetcher, job, context)) for job in jobs)
    works_ahead = lanes <= max(_FULL_LANES, machine.cores() // 2) and context.pool.may_spawn
    started = fetcher.gathering.started(started) if works_ahead else started
    threaded = works_ahead and stage.is_stream
    ahead = ReadAhead(context.pool, started, _DEPTH * works_ahead, may_block=threaded, paused=alone)
    widths, remotes = recipes.widths(stage, context.held), recipes.remotes(stage)
    for ((job, future),) in ahead.drain():
        if stage.tallies and not stage.is_stream:
            context.stats.tally(tallies.of(stage, job.start, job.start + job.size, context.epoch))
        for block in _finish(context, stage, job, future):
            lazy = [c for c in jax.tree.leaves(block.columns) if isinstance(c, LazyGather)]
            ungathered = sum(columns.spec_of(c).nbytes for c in lazy) // _LAZY_FACTOR
            longest = BLOCK_ROWS * (_LAZY_FACTOR if lazy else 1)
            sizing.saw(block.size, columns.nbytes(block.columns) + ungathered, longest)
            if works_ahead:
                busy = [concurrency.requests(widths, sizing())]
                busy += [step.remote_requests or 0 for step in remotes]
                wanted = max(_DEPTH, max(busy) // max(lanes, 1))
                ahead.room = concurrency.within_bytes(wanted, fetcher.request_bytes * max(lanes, 1))
            yield block


def _fetcher(context: Context) -> Fetcher:
    in_lane = context.inside and context.inside.origin.stage.lane_count
    return (Fetcher.for_lane if in_lane else Fetcher)(context.pool, context.stats, context.held)


def _rounded(rows: int) -> int:
    return 1 << max(rows, 1).bit_length() - 1


def _first_size(stage: Stage) -> int:
    """One, unless rows are in memory and cost nothing but their bytes."""
    plain = (isinstance(s, Read) or not (s.on_host or s.batch_size) for s in stage.walk())
    if stage.is_stream or stage.compiles or not (all(plain) and recipes.is_instant(stage)):
        return 1
    specs = jax.tree.leaves([source.spec() for source in recipes.sources(stage)])
    return _rounded(min(BLOCK_BYTES // max(sum(spec.nbytes for spec in specs), 1), BLOCK_ROWS))


def _start(fetcher: Fetcher, job: Job, context: Context) -> Future:
    return fetcher.submit(job.stage, job.rows(context.epoch), job.start, lazy=bool(context.held))


def _mark(start: int, place: Marks | None, row: int) -> Mark:
    return start + row if place is None else (start + row, place(start + row))


def _finish(context: Context, stage: Stage, job: Job, future: Future) -> Iterator[Block]:
    """If the job failed, it is made again in ever smaller parts, to find the elements at fault."""
    marks = functools.partial(_mark, job.start, job.place)
    try:
        made = result(future)
    except CancelledError:
        raise
    except Exception as error:
        if job.size == 1:
            (context.report_hole or context.report)(error)
            if context.on_left_out:
                context.on_left_out(context.place(stage, marks(0)))
            if context.report_hole:
                yield Block(None, 1, marks)
            return
    else:
        yield Block(columns.part(made, 0, job.size), job.size, marks)
        return
    fetcher = _fetcher(context)
    size = -(-job.size // _PARTS)
    starts = range(job.start, job.start + job.size, size)
    parts = [job._replace(start=at, size=min(size, starts.stop - at)) for at in starts]
    for part, started in [(part, _start(fetcher, part, context)) for part in parts]:
        yield from _finish(context, stage, part, started)
