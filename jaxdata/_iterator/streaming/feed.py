"""One run through a stream from some mark on, with chunks being made ahead."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import Future

import jax

from jaxdata._device import assemble
from jaxdata._device.assemble import Item
from jaxdata._iterator import feed, fetch, pacing, state
from jaxdata._iterator.streaming import running, segments
from jaxdata._iterator.streaming.blocks import Context, Mark
from jaxdata._iterator.streaming.pump import Pump
from jaxdata._iterator.streaming.segments import Job
from jaxdata._verbs import route


class StreamFeed:
    """Like `Feed`, but it also keeps the stream's place in the run's progress."""

    def __init__(self, run: feed.Run, one_by_one: bool) -> None:
        run.hold()
        context = running.start(run.progress.epoch, run.stats)
        if run.progress.unchecked:
            check = functools.partial(state.check_replayed, run.stage, run.progress.unchecked)
            context = dataclasses.replace(context, on_inner=check)
        self.pool, self._run = context.pool, run
        self.chunked = False
        self.ready: collections.deque[Item] = collections.deque()
        self._pace = pacing.choose(run.stage, run.target, {})
        fetcher = fetch.Fetcher(self.pool, run.stats, {})
        self._largest = fetcher.largest
        self._most = segments.Sizing(
            fetcher, growth=32 if run.target.numpy and not one_by_one else 1
        )
        mark = (run.progress.position, run.progress.where())
        started = _started(context, run, fetcher, mark, self._most)
        self._pump = Pump(self.pool, started, self._pace.first_depth)

    def depths(self) -> tuple[int, int]:
        queue = [(future, job.size) for future, job in self._pump.items()]
        return feed.depths(queue, len(self.ready))

    def refill(self) -> None:
        """Waits until `ready` has an element, unless the stream has ended."""
        run, self.chunked = self._run, False
        for future, job in run.stats.timed("wait_seconds", self._pump.get):
            self.chunked = job.size > 1
            self.ready.extend(run.launched(run.stats.timed("wait_seconds", future.result)))
            run.progress.place, run.progress.cut = job.place, job.cut
            sample = jax.tree.leaves(self.ready[0])
            self._most.saw(job.size, job.size * sum(getattr(x, "nbytes", 0) for x in sample))
            held = max(pacing.local_bytes(sample) * job.size, self._largest.nbytes)
            self._pump.room = pacing.within_bytes(self._pace.depth, held)


def _started(
    context: Context, run: feed.Run, fetcher: fetch.Fetcher, mark: Mark, most: segments.Sizing
) -> Iterator[tuple[Future, Job]]:
    for job in segments.pulled_jobs(context, run.stage, mark, most):
        found = route.route(job.stage, job.rows(context.epoch))
        make = functools.partial(assemble.to_chunk, found.expr, job.size, run.target, run.stats)
        yield context.pool.submit(job.start, make, fetcher.inputs(found, job.start)), job
