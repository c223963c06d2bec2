"""Runs maps, batches and slices for a stream, with the machinery of indexed data.

Rows are pulled from the stream first. They then stand in as a source under a copy of the stages
above, which learn the length only if the stream has ended.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._iterator import fetch, pacing
from jaxdata._iterator.streaming import blocks
from jaxdata._iterator.streaming.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Context, Mark, Marks
from jaxdata._iterator.streaming.pump import Pump
from jaxdata._threads import concurrency
from jaxdata._verbs import stages, streams, survey
from jaxdata._verbs.stages import Rows, Stage
from jaxdata.source import Source

_UNENDED = 2**61
_DEPTH = 3


class Job(NamedTuple):
    """Some neighbouring elements of an indexed stage."""

    stage: Stage
    start: int
    size: int
    place: Marks | None = None
    """From a position to where its stream stood, if it has one."""
    cut: bool = False
    """Whether the stream ended within it."""

    def rows(self, epoch: int) -> Rows:
        # Device maps compile for each number of rows, so that is kept to powers of two.
        padded = 1 << (self.size - 1).bit_length() if survey.maps(self.stage, host=False) else 0
        return Rows.at(
            self.start + np.minimum(np.arange(padded or self.size), self.size - 1), epoch
        )


@dataclasses.dataclass(eq=False)
class _Pulled(Source):
    name: str
    length: int
    first: int = 0
    rows: Columns = None

    instant = True

    def __len__(self) -> int:
        return self.length

    def read(self, indices: np.ndarray) -> Columns:
        return columns.take_all(self.rows, indices - self.first)


def base_of(stage: Stage) -> Stage:
    """The stream under the last run of maps, batches and slices."""
    while streams.in_segment(stage):
        stage = stage.parent
    return stage


def _over(stage: Stage, pulled: _Pulled) -> Stage:
    if streams.in_segment(stage):
        return dataclasses.replace(stage, parent=_over(stage.parent, pulled))
    return stages.Read(pulled, origin=stage)


def _span(stage: Stage, first: int, last: int) -> tuple[int, int]:
    """The first and last rows of the stream that these elements are made from."""
    while isinstance(stage, stages.Unary):
        if isinstance(stage, stages.Batch):
            assert stage.parent.length is not None
            first, last = first * stage.size, min((last + 1) * stage.size, stage.parent.length) - 1
        elif isinstance(stage, stages.Slice):
            first, last = (stage.start + end * stage.step for end in (first, last))
        stage = stage.parent
    return first, last


class Sizing:
    """Grows jobs for as long as what they read and make stays within a block's bytes."""

    def __init__(self, fetcher: fetch.Fetcher, first: int = 1, growth: int = 32) -> None:
        self._largest, self._growth = fetcher.largest, growth
        self._size = self._longest = first

    def __call__(self) -> int:
        return self._size

    def saw(self, size: int, nbytes: int) -> None:
        self._longest = max(self._longest, size)
        each = max(nbytes // size, self._largest.nbytes // self._longest, 1)
        self._size = _rounded(min(self._longest * self._growth, BLOCK_BYTES // each))


def pulled_jobs(
    context: Context, stage: Stage, mark: Mark, most: Callable[[], int]
) -> Iterator[Job]:
    """Jobs of up to `most()` elements. A mark is a position, and a place at or before its rows."""
    position, where = mark or (0, None)
    base = base_of(stage)
    reader, name = context.reader(base, where), base.describe()
    unended = _over(stage, _Pulled(name, _UNENDED))
    limit = unended.length or 0
    while position < limit:
        first, last = _span(unended, position, position)
        reader.skip_to(first)
        size, ready = 1, first + reader.wait()
        while (
            2 * size <= min(most(), limit - position)
            and _span(unended, position, position + 2 * size - 1)[1] < ready
        ):
            size *= 2
        last = _span(unended, position, position + size - 1)[1]
        rows, _, places = reader.take(last + 1 - first)
        ended = reader.ordinal <= last
        over = _over(stage, _Pulled(name, reader.ordinal if ended else _UNENDED, first, rows))
        if (over.length or 0) < position:
            raise blocks.shorter_error(name)
        if over.length == position:
            return
        yield Job(over, position, size, functools.partial(_place, unended, first, places), ended)
        position += size


def _place(stage: Stage, first: int, places: Marks, position: int) -> Mark:
    return places(_span(stage, position, position)[0] - first)


def segment(context: Context, stage: Stage, mark: Mark) -> Iterator[Block]:
    fetcher = fetch.Fetcher(context.pool, context.stats, {})
    most = Sizing(fetcher)
    alone = context.one_by_one
    jobs = pulled_jobs(context.without_holes(), stage, mark, lambda: 1 if alone() else most())
    started = ((job, _start(fetcher, job, context)) for job in jobs)
    widths = [concurrency.of_map(step) for step in survey.maps(stage, host=True)]
    pump = Pump(context.pool, started, _DEPTH, held=alone)
    for ((job, future),) in pump.drain():
        for block in _finish(context, stage, job, future):
            most.saw(block.size, columns.nbytes(block.columns))
            pump.room = _depth(widths, job.size, fetcher)
            yield block


def indexed(context: Context, stage: Stage, mark: Mark) -> Iterator[Block]:
    """Blocks start small, so that the first rows come soon. A mark is a position."""
    fetcher = fetch.Fetcher(context.pool, context.stats, {})
    widths = concurrency.of_recipe(stage)
    growth = 2 if survey.maps(stage, host=True) and not survey.maps(stage, host=False) else 32
    position, size = mark or 0, _first_size(stage)
    if size > 1 and (stage.length or size) < size:
        fetcher = fetch.inline()  # A small inner dataset takes less than passing it to a thread.
    most = Sizing(fetcher, size, growth)
    end = _UNENDED if stage.length is None else stage.length
    if position > end:
        raise blocks.shorter_error(stage.describe())
    queue: collections.deque[tuple[Job, Future]] = collections.deque()
    depth, costly = _DEPTH, size == 1
    while queue or position < end:
        if costly and context.one_by_one():
            size = depth = 1
        while position < end and len(queue) < depth:
            job = Job(stage, position, min(size, end - position))
            queue.append((job, _start(fetcher, job, context)))
            position += job.size
        job, future = queue.popleft()
        for block in _finish(context, stage, job, future):
            most.saw(block.size, columns.nbytes(block.columns))
            size = most()
            depth = _depth(widths, size, fetcher)
            yield block


def _depth(widths: list[concurrency.Width], size: int, fetcher: fetch.Fetcher) -> int:
    """Enough jobs of `size` elements to keep every thread at work."""
    wanted = max(_DEPTH, concurrency.requests(widths, size))
    return pacing.within_bytes(wanted, fetcher.largest.nbytes)


def _rounded(rows: int) -> int:
    return 1 << max(min(rows, BLOCK_ROWS), 1).bit_length() - 1


def _first_size(stage: Stage) -> int:
    """One, unless rows are in memory and cost nothing but their bytes."""
    plain = stages.Read | stages.Slice | stages.Shuffle | stages.Repeat | stages.Field | stages.Zip
    sources = survey.sources(stage)
    if not (all(isinstance(s, plain) for s in stage.walk()) and all(s.instant for s in sources)):
        return 1
    nbytes = sum(spec.nbytes for source in sources for spec in jax.tree.leaves(source.spec()))
    return _rounded(BLOCK_BYTES // max(nbytes, 1))


def _start(fetcher: fetch.Fetcher, job: Job, context: Context) -> Future:
    return fetcher.columns(job.stage, job.rows(context.epoch), job.start)


def _mark(start: int, place: Marks | None, row: int) -> Mark:
    return start + row if place is None else (start + row, place(start + row))


def _finish(context: Context, stage: Stage, job: Job, future: Future) -> Iterator[Block]:
    """If the job failed, its elements are made one by one, to find which are at fault."""
    marks = functools.partial(_mark, job.start, job.place)
    try:
        made = future.result()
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
    fetcher = fetch.Fetcher(context.pool, context.stats, {})
    singles = [job._replace(start=job.start + i, size=1) for i in range(job.size)]
    for single, started in [(single, _start(fetcher, single, context)) for single in singles]:
        yield from _finish(context, stage, single, started)
