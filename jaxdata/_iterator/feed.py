"""One run through an indexed recipe from some position on, with chunks being made ahead."""

import collections
import functools
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jaxdata._device import assemble, placement, resident
from jaxdata._device.assemble import Chunk, Item, Launch
from jaxdata._device.placement import Target
from jaxdata._iterator import pacing
from jaxdata._iterator.fetch import Fetcher
from jaxdata._iterator.hosts import Hosts
from jaxdata._iterator.state import Progress
from jaxdata._threads import machine
from jaxdata._threads.pool import Pool
from jaxdata._threads.settings import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import route, survey
from jaxdata._verbs.stages import Rows, Stage
from jaxdata.source import Source

# Routing costs little more for this many rows than for one.
_ROUTED_ROWS = 1 << 14


class Run(NamedTuple):
    """What an iterator hands to each of its feeds."""

    stage: Stage
    target: Target
    stats: Stats
    hosts: Hosts | None
    progress: Progress

    @property
    def forced(self) -> bool | None:
        return placement.forced_residency(self.stage)

    def hold(self) -> dict[Source, resident.Held]:
        """Loads the sources that are kept whole, once any other hosts have agreed."""
        machine.reuse_freed_memory()
        # After a failed read this process starts again alone, so it must exchange nothing.
        if self.hosts and self.hosts.resident is None:
            self.hosts.agree_on_start(self.stage, self.progress)
        decided = verdicts(self.stage, self.target)
        for source, verdict in decided.items():
            if self.forced and not (verdict.resident or self.target.numpy):
                message = (
                    f"resident=True has no effect on {source.name}, which is {verdict.reason}."
                )
                warnings.warn(message, stacklevel=6)
        if self.hosts:
            decided = self._agreed(decided)
        return self.stats.timed("read_seconds", resident.hold, decided)

    def _agreed(self, decided: dict[Source, resident.Verdict]) -> dict[Source, resident.Verdict]:
        """Machines differ in memory, but must run one program. Data is resident on all or none."""
        assert self.hosts is not None
        assert self.target.across_hosts is not None
        if self.hosts.resident is None:
            everywhere = placement.replicated(self.target.across_hosts.mesh)
            own = [
                verdict.resident and resident.upload(source, everywhere, bool(self.forced))
                for source, verdict in decided.items()
            ]
            answers = self.hosts.exchange("loading the data", own)
            self.hosts.resident = [*map(all, zip(*answers, strict=True))]
        agreed = zip(decided, self.hosts.resident, strict=True)
        return {source: resident.Verdict(yes, yes, "") for source, yes in agreed}

    def launched(self, chunk: Chunk) -> list[Item]:
        if not isinstance(chunk, Launch):
            return chunk
        if self.hosts and chunk.local_rows:
            self.hosts.agree_on_rows(chunk.local_rows)
        return chunk.run()


def verdicts(stage: Stage, target: Target) -> dict[Source, resident.Verdict]:
    compiles = not target.numpy or bool(survey.maps(stage, host=False))
    forced = placement.forced_residency(stage)
    return resident.decide(stage, forced, functools.partial(_devices, target) if compiles else None)


def _devices(target: Target) -> list[Any]:
    used = {device for s in filter(None, target.shardings) for device in s.addressable_devices}
    return list(used or [target.device()])


class Feed:
    """It may be left in any state by an exception, and is then thrown away."""

    def __init__(self, run: Run, one_by_one: bool) -> None:
        held = run.hold()
        self._pace = pacing.choose(run.stage, run.target, held, one_by_one)
        self._depth = self._device_depth = self._pace.first_depth
        self.chunked = self._pace.chunk > 1
        self._steady = False  # Full chunks of held data are all alike, so one is measured.
        self.pool = Pool(self._pace.threads, Settings.current())
        self._fetcher = Fetcher(self.pool, run.stats, held)
        self._chunks = _chunks(run.stage, run.progress.epoch, run.progress.position, self._pace)
        self._run = run
        self._fetching: collections.deque[tuple[int, int, route.Expr, list[Future]]] = (
            collections.deque()
        )
        self._queue: collections.deque[tuple[Future, int]] = collections.deque()
        self.ready: collections.deque[Item] = collections.deque()

    def depths(self) -> tuple[int, int]:
        queued, ready = depths(tuple(self._queue), len(self.ready))
        return queued + sum(count for _, count, _, _ in tuple(self._fetching)), ready

    def refill(self) -> None:
        """Waits until `ready` has an element."""
        self._submit()
        chunk = self._run.stats.timed("wait_seconds", self._queue[0][0].result)
        self._queue.popleft()
        self.ready.extend(self._run.launched(chunk))
        if not self._steady:
            self._measure()
        self._submit()
        # Dispatch returns at once, so the devices can make the next chunk while this one is used.
        # Across hosts, the order of programs must not depend on what happens to be done.
        if self._queue and not self._run.hosts:
            future, count = self._queue[0]
            if _succeeded(future) and isinstance(future.result(), Launch):
                self._queue[0] = _launch_early(future.result()), count

    def _measure(self) -> None:
        """What the host holds can be far larger than what a device map makes of it, or smaller."""
        self._depth = pacing.within_bytes(self._pace.depth, self._fetcher.largest.nbytes)
        delivered = pacing.local_bytes(self.ready[0]) * len(self.ready)
        self._device_depth = pacing.within_bytes(self._depth, delivered)
        self._steady = len(self.ready) == self._pace.chunk > 1 and not self._pace.widths

    def _submit(self) -> None:
        target, stats = self._run.target, self._run.stats
        fetching, queue = self._fetching, self._queue
        while True:
            if fetching and len(queue) < self._device_depth:
                position, count, expr, inputs = fetching.popleft()
                make = functools.partial(assemble.to_chunk, expr, count, target, stats)
                queue.append((self.pool.submit(position, make, inputs), count))
            elif len(fetching) + len(queue) < self._depth and (planned := next(self._chunks, None)):
                position, count, found = planned
                inputs = self._fetcher.inputs(found, position, target.across_hosts)
                fetching.append((position, count, found.expr, inputs))
            else:
                return


def depths(queue: Iterable[tuple[Future, int]], ready: int) -> tuple[int, int]:
    """How many elements are being made ahead, and how many of those are done."""
    counts = [(count, count * _succeeded(future)) for future, count in queue]
    return ready + sum(all_ for all_, _ in counts), ready + sum(done for _, done in counts)


def _succeeded(future: Future) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _launch_early(launch: Launch) -> Future:
    """Keeps the result or the error for its turn."""
    future: Future = Future()
    try:
        future.set_result(launch.dispatched())
    except Exception as error:
        future.set_exception(error)
    return future


def routes(
    stage: Stage, epoch: int, position: int, unit: int, first: int, most: int
) -> Iterator[tuple[int, route.Route]]:
    """The position and route of each run of like elements. Runs grow from `first` to `most`
    units, and end early only where batches change size."""
    units = min(first, most)
    while stage.length is None or position < stage.length:
        stop = position + units * unit
        stop = stop if stage.length is None else min(stop, stage.length)
        found = route.route(stage, Rows.at(np.arange(position, stop), epoch))
        if found.even < stop - position:
            found = route.route(stage, Rows.at(np.arange(position, position + found.even), epoch))
        yield position, found
        position += found.even
        units = min(max(-(-2 * found.even // unit), units // 2), most) if first < most else most


def _chunks(
    stage: Stage, epoch: int, start: int, pace: pacing.Pace
) -> Iterator[tuple[int, int, route.Route]]:
    """The position, number of elements and route of each chunk."""
    most = max(_ROUTED_ROWS // (pace.rows * pace.chunk), 1)
    for position, found in routes(stage, epoch, start, pace.chunk, pace.first_depth, most):
        size = 1 if found.short else pace.chunk
        for first in range(0, found.even, size):
            # The last chunk repeats its last element, so that it needs no program of its own.
            filled = np.minimum(np.arange(first, first + size), found.even - 1)
            yield position + first, min(size, found.even - first), found.pick(filled)
