"""The iterator: it owns the position, and through its feed the threads and transfers."""

import concurrent.futures
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Self

import jax

from jaxdata._device import placement, resident
from jaxdata._device.placement import Target
from jaxdata._elements.trees import Tree
from jaxdata._iterator import checkpoints, hosts, scan, scan_pieces, specs, state, steady_dtypes
from jaxdata._iterator.feed import Feed, Run
from jaxdata._iterator.streaming.feed import StreamFeed
from jaxdata._threads import pool, user_lock
from jaxdata._threads.stats import Stats
from jaxdata._verbs import order, survey
from jaxdata._verbs.stages import Stage


class Iterator(checkpoints.Checkpointable):
    """One pass over a Dataset. Work starts at the first `next()`.

    After an error, `next()` tries the same element again, so nothing is skipped unseen.

    Attributes:
        host_fields: The text that `prefetch_to_device` kept out of the last element.
    """

    def __init__(self, stage: Stage, epoch: int, start: int, *, numpy: bool) -> None:
        self.host_fields: Tree = {}
        target = Target.of(stage, numpy)
        peers = hosts.Hosts(target.across_hosts) if target.across_hosts else None
        if peers:
            peers.agree_on_recipe(stage, target)
        self._recipe = stage
        self._run = Run(survey.pinned(stage), target, Stats(), peers, state.Progress(epoch, start))
        varies = steady_dtypes.may_vary(stage)
        self._dtypes = steady_dtypes.SteadyDtypes(stage, numpy) if varies else None
        self._delivered = 0
        self._feed: Feed | StreamFeed | None = None
        self._closed = self._ended = False
        self._turn = threading.RLock()
        _check_shardings(self._run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        feed = self._feed
        if (feed is None or not feed.ready) and user_lock.is_held():
            # One thread keeps a map's calls in order, so each gets the element that is its own.
            with user_lock.released(widen=False):
                return next(self)
        with self._turn:
            feed, progress = self._feed, self._run.progress
            if feed is None or not feed.ready:
                feed = self._refill()
            element = feed.ready[0][0]
            if self._dtypes:
                element = self._dtypes.conform(element)
            _, self.host_fields = feed.ready.popleft()
            progress.position += 1
            self._delivered += 1
            if progress.position == self._run.stage.length:
                self._stop()
            return element

    next = __next__

    def _refill(self, one_by_one: bool = False) -> Feed | StreamFeed:
        run = self._run
        if self._closed:
            raise _closed_error()
        if self._ended or run.progress.position == run.stage.length:
            raise StopIteration
        feed = None
        try:
            feed = self._feed or run.stats.timed("wait_seconds", self._start, one_by_one)
            if self._closed:
                raise _closed_error()
            feed.refill()
        except BaseException as error:
            self._stop()
            if self._closed and isinstance(error, concurrent.futures.CancelledError):
                raise _closed_error() from None
            if run.hosts or self._closed or not isinstance(error, Exception):
                raise
            if isinstance(error, resident.DidNotFit) and not run.forced:
                warnings.warn(error.give_up(), stacklevel=3)
            elif feed is not None and feed.chunked:
                one_by_one = True  # The elements before the bad one are still due.
            else:
                raise
        else:
            if feed.ready:
                return feed
            self._ended = True
            self._stop()
        return self._refill(one_by_one)

    def _start(self, one_by_one: bool) -> Feed | StreamFeed:
        feed = (StreamFeed if self._run.stage.is_stream else Feed)(self._run, one_by_one)
        self._finalizer = weakref.finalize(self, feed.pool.close)
        self._feed = feed
        return feed

    def _stop(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            self._finalizer.detach()
            feed.pool.close()

    def get_state(self) -> dict[str, Any]:
        """A small JSON-able dict that counts what was delivered. It is the same on every host."""
        with self._turn:
            return state.encode(self._run.stage, self._run.progress)

    def set_state(self, saved: Mapping[str, Any], *, allow_changed: bool = False) -> None:
        """Goes on from a state that `get_state` gave, on any number of hosts and devices.

        The Dataset's next `iter()` then starts the epoch after it. A state that does not fit is
        a ValueError, and leaves the iterator as it was. So is one whose data has changed, unless
        `allow_changed`: the rest of that epoch may then repeat some examples, and miss others.
        """
        with self._turn:
            if self._closed:
                raise _closed_error()
            progress, seeds = state.decode(self._recipe, saved, allow_changed)
            self._stop()
            for random, seed in zip(order.randomness(self._recipe), seeds, strict=True):
                random.seed, random.next_epoch = seed, progress.epoch + 1
            self._run = self._run._replace(stage=survey.pinned(self._recipe), progress=progress)
            self._ended, self.host_fields = False, {}
            if self._run.hosts:
                self._run.hosts.resident = None

    def _spans_all_processes(self) -> bool:
        return bool(self._run.hosts and len(self._run.hosts.processes) == jax.process_count())

    def _scan(self, step: scan.Step, init: Any) -> tuple[Any, Any]:
        """Scans what is left. The state moves only if all of it succeeds."""
        with self._turn:
            run, before = self._run, dataclasses.replace(self._run.progress)
            delivered = self._delivered
            if self._closed:
                raise _closed_error()
            scan.check(step, init, run)
            self._stop()
            try:
                try:
                    pieces = scan_pieces.fused(run)
                except resident.DidNotFit as error:
                    if run.forced:
                        raise
                    warnings.warn(error.give_up(), stacklevel=3)
                    pieces = None
                stacked = scan_pieces.stacked(self, run.target.device().platform == "cpu")
                with placement.alike_on_hosts(run.hosts), jax.transfer_guard("allow"):
                    result = scan.run_pieces(step, init, pieces or stacked, run)
            except BaseException:
                self._stop()
                self._run, self._ended = run._replace(progress=before), False
                self._delivered = delivered
                raise
            if pieces and run.stage.length is not None:
                self._delivered += run.stage.length - before.position
                run.progress.position = run.stage.length
            return result

    def close(self) -> None:
        """Stops the threads and frees what was prefetched. Dropping the iterator does the same."""
        self._closed = True
        feed = self._feed
        self._stop()
        if feed is not None:
            with user_lock.released(widen=False):  # The threads may be waiting for it.
                pool.shut_down([feed.pool])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, float]:
        """Counts and times so far.

        `wait_seconds` is how long the consumer waited. `read_`, `host_map_`, `transfer_`,
        `device_` and `compile_seconds` are summed over threads. `queued` elements are being made
        ahead, and `ready` of them are done.
        """
        feed = self._feed
        queued, ready = feed.depths() if feed else (0, 0)
        counts = {"delivered": self._delivered, "queued": queued, "ready": ready}
        return counts | self._run.stats.totals()


def _closed_error() -> ValueError:
    return ValueError("This iterator is closed. Call iter() on the Dataset for a new one.")


def _check_shardings(run: Run) -> None:
    """Finds a batch that the devices cannot divide now, and not at the end of the epoch."""
    stage, target = run.stage, run.target
    named = [each for each in target.shardings if isinstance(each, jax.sharding.NamedSharding)]
    counts = {placement.ways(sharding, part) for sharding in named for part in sharding.spec}
    sizes = {size for batch in survey.batches(stage) for size in (batch.size, batch.short)}
    # Finding shapes may run host maps, so it is left out where arithmetic shows that all is well.
    if stage.length != 0 and any(size % count for size in sizes for count in counts):
        for element in specs.variants(stage, run.progress.epoch, run.progress.position):
            target.resolve(element)
