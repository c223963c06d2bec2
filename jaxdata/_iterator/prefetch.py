"""The one prefetcher: a run through a recipe from some place on, with chunks being made ahead.

Indexed data and streams differ only in how the next `Work` is found.
"""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._device import cpu, program, residency
from jaxdata._device.program import Item, Launch
from jaxdata._device.residency import Held
from jaxdata._device.sharding import Target
from jaxdata._elements.trees import Tree
from jaxdata._iterator import lanes, specs, state, streams
from jaxdata._iterator.agreement import Hosts
from jaxdata._iterator.fetch import Fetcher
from jaxdata._iterator.state import Progress
from jaxdata._threads import concurrency, machine
from jaxdata._threads.concurrency import Width
from jaxdata._threads.pool import Limiter, Pool, ReadAhead, Settings, result
from jaxdata._threads.stats import Stats
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.blocks import Marks
from jaxdata._verbs.map import DeviceMap
from jaxdata._verbs.route import Expr, Route, Rows
from jaxdata._verbs.stage import Stage

# A dispatch costs about as much as a small batch does, so one makes several.
_CHUNK_BYTES = 1 << 22
_LONGEST_DEVICE_CHUNK = 32
_LONGEST_HOST_CHUNK = 1024
# Small batches of a columnar source are read this many records at a time.
_COLUMNAR_ROWS = 64
# Chunks that are queued only to keep threads busy take at most this much.
_SPARE_BYTES = 1 << 28
_MOST_WORKERS = 8
# Routing costs little more for this many rows than for one.
_ROUTED_ROWS = 1 << 14


class Run(NamedTuple):
    """What an iterator hands to each of its prefetchers."""

    stage: Stage
    target: Target
    stats: Stats
    hosts: Hosts | None
    progress: Progress

    @property
    def forced(self) -> bool | None:
        return residency.forced(self.stage)

    def hold(self) -> Held:
        """Loads the sources that are kept whole, once any other hosts have agreed."""
        # After a failed read this process starts again alone, so it must exchange nothing.
        if self.hosts and self.hosts.resident is None:
            self.hosts.agree_on_start(self.stage, self.progress)
        decided = residency.decide(self.stage, self.target)
        for source, where in decided.items():
            if self.forced and not (where.resident or self.target.numpy):
                message = f"resident=True has no effect on {source.name}, which is {where.reason}."
                warnings.warn(message, stacklevel=6)
        if self.hosts:
            decided = self.hosts.agree_on_residency(decided, bool(self.forced))
        return self.stats.timed("read_seconds", residency.hold, decided)


class Work(NamedTuple):
    """Some neighbouring elements, which the program makes together."""

    position: int
    size: int
    place: Marks | None = None
    """From a position to where its stream stood, if it has one."""
    cut: bool = False
    """Whether the stream ended within it."""
    has_rows: bool | None = None
    """Whether this host's lanes are still going, if the hosts must agree on their end."""


class _Started(NamedTuple):
    work: Work
    groups: tuple[int, ...]
    chunk: Future
    taken: Future | None
    """Once the consumer has the chunk, there is room on the devices for another."""


class Prefetcher:
    """It may be left in any state by an exception, and is then thrown away.

    Attributes:
        chunked: Whether the last elements that it waited for were made together.
    """

    def __init__(self, run: Run, one_by_one: bool) -> None:
        self._run, self.chunked = run, False
        self.ready: collections.deque[Item] = collections.deque()
        held = run.hold()
        self._pace = pace = choose_pace(run.stage, run.target, held, one_by_one)
        self.pool = Pool(pace.threads, Settings.current())
        self._fetcher = Fetcher(self.pool, run.stats, held)
        self._sizing = None
        if run.stage.is_stream:
            growth = 32 if run.target.numpy and not one_by_one else 1
            self._sizing = streams.Sizing(self._fetcher, growth=growth)
            work = _stream_work(run, self.pool, held, pace.chunk, self._sizing)
        else:
            work = _indexed_work(run, pace)
        started = self._fetcher.gathering.started(
            _started(work, run, self._fetcher, pace), steady=not run.stage.is_stream
        )
        self._ahead = ReadAhead(
            self.pool, started, pace.device_depth, may_block=run.stage.is_stream
        )
        self._dispatched: Future | None = None
        self._steady = False  # Full chunks of held data are all alike, so one is measured.

    def depths(self) -> tuple[int, int]:
        """How many elements are being made ahead, and how many of those are done."""
        ahead = self._ahead.items()
        made = sum(each.work.size for each in ahead if _succeeded(each.chunk))
        return len(self.ready) + sum(each.work.size for each in ahead), len(self.ready) + made

    def refill(self) -> None:
        """Waits until `ready` has an element, unless a stream has ended."""
        run, self.chunked = self._run, False
        started, chunk = run.stats.timed("wait_seconds", self._next)
        if started is None or self._is_past_the_end(started.work):
            return
        if isinstance(chunk, Launch):
            if run.hosts and chunk.local_rows:
                run.hosts.agree_on_rows(chunk.local_rows, started.groups)
            chunk = chunk.run()
        self.ready.extend(chunk)
        if started.work.place:
            run.progress.place, run.progress.cut = started.work.place, started.work.cut
        if not self._steady:
            self._measure()
        if started.taken:
            started.taken.cancel()  # Unlike a result, harmless after another thread's `close`.
        self._ahead.fill()
        # Dispatch returns at once, so the devices can make the next chunk while this one is used.
        # Across hosts, the order of programs must not depend on what happens to be done.
        following = None if run.hosts else self._ahead.peek()
        launch = following and _succeeded(following.chunk) and following.chunk.result()
        if isinstance(launch, Launch):
            self._dispatched = dispatch_early(launch)

    def _is_past_the_end(self, work: Work) -> bool:
        if work.has_rows is None or self._run.hosts is None:
            return False
        ahead = (each.work for each in self._ahead.items())
        known = (each.position for each in (work, *ahead) if each.has_rows)
        return not self._run.hosts.agree_to_go_on(work.position, max(known, default=-1))

    def _next(self) -> tuple[_Started | None, Any]:
        for started in self._ahead.get():
            self.chunked = started.work.size > 1
            future, self._dispatched = self._dispatched or started.chunk, None
            return started, result(future)
        return None, None

    def _measure(self) -> None:
        """What the host holds can be far larger than what a device map makes of it, or smaller."""
        pace, count = self._pace, len(self.ready)
        delivered = local_bytes(self.ready[0]) * count
        if self._sizing:
            self._sizing.saw(count, delivered)
        self._ahead.room = depth = concurrency.within_bytes(pace.depth, self._fetcher.request_bytes)
        pace.device_depth = concurrency.within_bytes(depth, delivered)
        pace.waits_for_room = pace.device_depth < depth
        self._steady = count == pace.chunk > 1 and not pace.widths


def _started(
    routed: Iterator[tuple[Work, Route]], run: Run, fetcher: Fetcher, pace: "Pace"
) -> Iterator[_Started]:
    on_devices = Limiter(lambda: pace.device_depth)
    across_hosts = lanes.dividing(run.stage, run.target)
    for work, route in routed:
        inputs = fetcher.inputs(route, work.position, across_hosts)
        make = functools.partial(program.to_chunk, route.expr, work.size, run.target, run.stats)
        taken = fetcher.pool.future() if pace.waits_for_room else None
        limiter = on_devices if taken else None
        chunk = fetcher.pool.submit(work.position, make, inputs, limiter=limiter, until=taken)
        yield _Started(work, route.groups, chunk, taken)


def _succeeded(future: Future) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def dispatch_early(launch: Launch) -> Future:
    """Keeps the result or the error for its turn."""
    future: Future = Future()
    try:
        future.set_result(launch.dispatched())
    except Exception as error:
        future.set_exception(error)
    return future


def _indexed_work(run: Run, pace: "Pace") -> Iterator[tuple[Work, Route]]:
    chunk, epoch, start = pace.chunk, run.progress.epoch, run.progress.position
    most = max(_ROUTED_ROWS // (pace.rows * chunk), 1)
    for position, route in _routes(run.stage, epoch, start, chunk, pace.device_depth, most):
        size = 1 if route.short else chunk
        for start in range(0, route.even, size):
            # The last chunk repeats its last element, so that it needs no program of its own.
            filled = np.minimum(np.arange(start, start + size), route.even - 1)
            yield Work(position + start, min(size, route.even - start)), route.pick(filled)


def fetched_inline(run: Run, held: Held, size: int) -> Iterator[tuple[Expr, tuple[Any, ...]]]:
    """The expression and inputs of up to `size` like elements at a time, made on this thread."""
    fetcher, progress = Fetcher(Pool(0, Settings.current()), run.stats, held), run.progress
    for _, route in _routes(run.stage, progress.epoch, progress.position, 1, size, size):
        with jax.set_mesh(None):  # As on the pool's threads, whose tables these are too.
            inputs = tuple(future.result() for future in fetcher.inputs(route, 0))
        yield route.expr, inputs


def _routes(
    stage: Stage, epoch: int, position: int, unit: int, first: int, most: int
) -> Iterator[tuple[int, Route]]:
    """The position and route of each run of like elements. Runs grow from `first` to `most`
    units, and end early only where batches change size."""
    units = min(first, most)
    while stage.length is None or position < stage.length:
        stop = position + units * unit
        stop = stop if stage.length is None else min(stop, stage.length)
        route = Route.to(stage, Rows.at(np.arange(position, stop), epoch))
        if route.even < stop - position:
            route = Route.to(stage, Rows.at(np.arange(position, position + route.even), epoch))
        yield position, route
        position += route.even
        units = min(max(-(-2 * route.even // unit), units // 2), most) if first < most else most


def _stream_work(
    run: Run, pool: Pool, held: Held, chunk: int, sizing: streams.Sizing
) -> Iterator[tuple[Work, Route]]:
    """It never waits for more rows than one element needs."""
    progress = run.progress
    context = streams.start(progress.epoch, run.stats, pool=pool, held=held)
    if progress.unchecked:
        check = functools.partial(state.check_replayed, run.stage, progress.unchecked)
        context = dataclasses.replace(context, on_inner=check)
    mark, fixed = (progress.position, progress.where()), chunk > 1 and not run.target.numpy
    pads = lanes.is_divided(run.stage) and not streams.base_of(run.stage).endless

    def work(job: streams.Job) -> tuple[Work, Route]:
        route = Route.to(job.stage, job.rows(progress.epoch, chunk if fixed else 1))
        route = route.pick([0]) if route.short else route
        has_rows = lanes.has_rows(job) if pads else None
        return Work(job.start, job.size, job.place, job.cut, has_rows), route

    jobs = streams.pulled_jobs(
        context, run.stage, mark, (lambda: chunk) if fixed else sizing, fixed
    )
    return (work(job) for job in jobs)


@dataclasses.dataclass
class Pace:
    """How much is made at once, and how far ahead. None of it changes an element."""

    chunk: int
    """Elements in each piece of work: a power of two."""
    least_depth: int
    device_depth: int
    """How many chunks may be on the devices, ahead of the consumer."""
    threads: int
    rows: int
    """Records in one element."""
    widths: list[Width]
    remotes: list[Stage]
    waits_for_room: bool = False
    """Whether the host reads further ahead than the devices have room for."""

    @property
    def depth(self) -> int:
        """Chunks that are being made or are waiting for the consumer, if they are small."""
        remote = (stage.remote_requests or 0 for stage in self.remotes)
        local = concurrency.requests(self.widths, self.rows * self.chunk)
        return max(self.least_depth, local, *remote)


def choose_pace(stage: Stage, target: Target, held: Held, one_by_one: bool = False) -> Pace:
    in_memory = {source for source, whole in held.items() if whole.dense}
    asked = [step.ahead for step in stage.walk() if step.ahead is not None]
    ahead = asked[-1] if asked else checks.DEFAULT_PREFETCH
    rows = max(int(sum(recipes.demand(stage, 1).values())), 1)
    workers = min(machine.cores(), _MOST_WORKERS)
    chunk, busy = 1, workers
    most = 1 if one_by_one else _LONGEST_HOST_CHUNK
    together = recipes.is_instant(stage, in_memory)
    if not (together or stage.is_stream) and 2 * rows <= _COLUMNAR_ROWS:
        columnar = {source for source in recipes.sources(stage) if source.columnar}
        together = recipes.is_instant(stage, in_memory | columnar)
        most = min(most, _COLUMNAR_ROWS // rows)
    # How much of a stream is ready differs between hosts, and they must all run one program.
    if together and not (stage.is_stream and target.across_hosts):
        last = streams.as_indexed(stage) if stage.is_stream else stage
        if nbytes := _element_bytes(last):
            chunk = min(most, _chunk(last, target, nbytes, residency.is_all(stage, held)))
            chunk = 1 << chunk.bit_length() - 1
            workers += cpu.spare_threads(target)
            busy = min(workers, max(_SPARE_BYTES // (nbytes * chunk), 1))
    depth = max(math.ceil(ahead / chunk), busy) + 1
    first_depth = min(depth, busy + 1 if rows == 1 or chunk > 1 else checks.DEFAULT_PREFETCH + 1)
    remotes = recipes.remotes(stage)
    widths = [] if remotes else recipes.widths(stage, in_memory)
    # With a thread for every read and call in flight, one that blocks holds up no earlier one.
    threads = workers + sum(width.most for width in widths)
    if remotes or stage.is_stream:
        threads = streams.MOST_THREADS
    return Pace(chunk, depth, first_depth, threads, rows, widths, remotes)


def local_bytes(element: Tree) -> int:
    """What an element takes on this host and its devices, with every copy and no other's share."""
    total = 0
    for leaf in jax.tree.leaves(element):
        nbytes = getattr(leaf, "nbytes", 0)
        if nbytes and (sharding := getattr(leaf, "sharding", None)) and sharding.num_devices > 1:
            shard = nbytes // leaf.size * math.prod(sharding.shard_shape(leaf.shape))
            nbytes = shard * len(sharding.addressable_devices)
        total += nbytes
    return total


def _made(stage: Stage) -> list[Stage]:
    return [*(step for parent in stage.fetched_from for step in _made(parent)), stage]


def _element_bytes(stage: Stage) -> int | None:
    """The most that an element takes at any stage, or None if a size varies."""
    sizes = []
    for step in _made(stage):
        if step.on_host or isinstance(step, DeviceMap):
            leaves = jax.tree.leaves(specs.of(step))
            if any(None in spec.shape for spec in leaves):
                return None
            sizes.append(sum(spec.nbytes for spec in leaves) * recipes.copies(step, stage))
    return max(*sizes, 1)


def _chunk(stage: Stage, target: Target, nbytes: int, resident: bool) -> int:
    # A chunk is filled up with repeats, which a `jax.debug.print` would show.
    traces = [t for s in recipes.maps(stage, host=False) for t in s.function.traces.values()]
    if any(traced.jaxpr.effects for traced in traces):
        return 1
    fit, length = max(_CHUNK_BYTES // nbytes, 1), stage.length
    if target.numpy:
        whole = _LONGEST_HOST_CHUNK if length is None else 1 << max(length - 1, 0).bit_length()
        return min(fit, whole)
    # Each element of a chunk adds to the time to compile, which a short pass would not win back.
    repaid = _LONGEST_DEVICE_CHUNK
    if length is not None:
        repaid = min(repaid, max(math.isqrt(length) // 2, 1))
    if target.is_cpu:
        fit, repaid = cpu.chunk_limits(fit, repaid, target, nbytes, stage, resident)
    return min(fit, repaid)
