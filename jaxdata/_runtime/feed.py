"""One run through a recipe from some position on, with chunks being made ahead."""

import collections
import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from jaxdata._plan import route, survey
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Rows, Stage
from jaxdata._runtime import assemble, machine, pacing, placement, resident
from jaxdata._runtime.assemble import Item
from jaxdata._runtime.fetch import Fetcher
from jaxdata._runtime.placement import Target
from jaxdata._runtime.stats import Stats
from jaxdata._runtime.threads import Pool, Settings

# Routing costs little more for this many rows than for one.
_ROUTED_ROWS = 1 << 14


def verdicts(stage: Stage, target: Target) -> dict[Source, resident.Verdict]:
    compiles = not target.numpy or bool(survey.maps(stage, host=False))
    forced = placement.forced_residency(stage)
    return resident.decide(stage, forced, target.device if compiles else None)


class Feed:
    """It may be left in any state by an exception, and is then thrown away."""

    def __init__(
        self, stage: Stage, epoch: int, start: int, target: Target, stats: Stats, one_by_one: bool
    ) -> None:
        machine.reuse_freed_memory()
        decided = verdicts(stage, target)
        held = {s: resident.Held(s, v.resident) for s, v in decided.items() if v.held}
        if placement.forced_residency(stage) and not target.numpy:
            _warn_unless_resident(decided)
        in_memory = {source for source, whole in held.items() if whole.dense}
        self.pace = pacing.choose(stage, target, in_memory, one_by_one)
        self.pool = Pool(self.pace.threads, Settings.current())
        self._fetcher = Fetcher(self.pool, stats, held)
        self._chunks = _chunks(stage, epoch, start, self.pace)
        self._target, self._stats = target, stats
        self._queue: collections.deque[Future] = collections.deque()
        self.ready: collections.deque[Item] = collections.deque()

    def refill(self) -> None:
        """Waits until `ready` has an element."""
        self._submit()
        chunk = self._stats.timed("wait_seconds", self._queue[0].result)
        self._queue.popleft()
        self.ready.extend(chunk() if callable(chunk) else chunk)
        self._submit()
        # Dispatch returns at once, so the devices make the next chunk while this one is used.
        if callable(chunk) and self._queue and _succeeded(self._queue[0]):
            launch = self._queue[0].result()
            if callable(launch):
                self._queue[0] = _outcome(launch)

    def _submit(self) -> None:
        while len(self._queue) < self.pace.depth and (planned := next(self._chunks, None)):
            position, count, found = planned
            make = functools.partial(
                assemble.to_chunk, found.expr, count, self._target, self._stats
            )
            inputs = self._fetcher.inputs(found, position)
            self._queue.append(self.pool.submit(position, make, inputs))

    def close(self) -> None:
        """Safe from any thread. A consumer that is waiting gets CancelledError."""
        self.pool.close()
        for future in tuple(self._queue):
            future.cancel()


def _succeeded(future: Future) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _outcome(launch: assemble.Launch) -> Future:
    """Launches now, and keeps the result or the error for its turn."""
    future: Future = Future()
    try:
        items = launch()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(lambda: items)
    return future


def _chunks(
    stage: Stage, epoch: int, position: int, pace: pacing.Pace
) -> Iterator[tuple[int, int, route.Route]]:
    """The position, number of elements and route of each chunk."""
    longest = max(_ROUTED_ROWS // (pace.rows * pace.chunk), 1) * pace.chunk
    block = min(pace.chunk * pace.depth, longest)
    while stage.length is None or position < stage.length:
        stop = position + block if stage.length is None else min(position + block, stage.length)
        found = route.route(stage, Rows.at(np.arange(position, stop), epoch))
        count = found.even
        if count < stop - position:
            found = route.route(stage, Rows.at(np.arange(position, position + count), epoch))
        size = 1 if found.short else pace.chunk
        for first in range(0, count, size):
            # The last chunk repeats its last element, so that it needs no program of its own.
            filled = np.minimum(np.arange(first, first + size), count - 1)
            yield position + first, min(size, count - first), found.pick(filled)
        position += count
        block = min(-(-2 * max(count, block // 4) // pace.chunk) * pace.chunk, longest)


def _warn_unless_resident(decided: dict[Source, resident.Verdict]) -> None:
    for source, verdict in decided.items():
        if not verdict.resident:
            message = f"resident=True has no effect on {source.name}, which is {verdict.reason}."
            warnings.warn(message, stacklevel=5)
