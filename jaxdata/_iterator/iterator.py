"""The iterator: it owns the position, and through its prefetcher the threads and transfers."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import json
import threading
import weakref
from collections.abc import Awaitable, Mapping
from typing import Any, Self

import jax

from jaxdata._device import hosts, program, residency, sharding
from jaxdata._device.sharding import Target
from jaxdata._elements.trees import Spec, Tree
from jaxdata._iterator import agreement, checkpoints, lanes, scan, specs, state, steady_dtypes
from jaxdata._iterator.fetch import Fetcher
from jaxdata._iterator.prefetch import Prefetcher, Run
from jaxdata._iterator.tallies import Tallies
from jaxdata._threads import pool, user_lock
from jaxdata._threads.pool import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.route import Route, Rows
from jaxdata._verbs.stage import Stage


class Iterator:
    """One pass over a Dataset. Work starts at the first `next()`.

    After an error, `next()` tries the same element again, so nothing is skipped unseen.

    Attributes:
        host_fields: The text that `prefetch_to_device` kept out of the last element.
    """

    def __init__(self, stage: Stage, epoch: int, start: int, *, numpy: bool) -> None:
        self.host_fields: Tree = {}
        target = Target.of(stage, numpy)
        peers = agreement.Hosts(target.across_hosts) if target.across_hosts else None
        if peers:
            peers.agree_on_recipe(stage, target)
        self._recipe = stage
        own = lanes.assigned(recipes.pinned(stage), target)
        self._run = Run(own, target, Stats(), peers, state.Progress(epoch, start))
        varies = steady_dtypes.may_vary(stage)
        self._dtypes = steady_dtypes.SteadyDtypes(stage, numpy) if varies else None
        self._delivered, self._tallies = 0, Tallies(self._run.stats, start)
        self._prefetcher: Prefetcher | None = None
        self._closed = self._ended = False
        self._turn = threading.RLock()
        _check_shardings(self._run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        prefetcher = self._prefetcher
        if (prefetcher is None or not prefetcher.ready) and user_lock.is_held():
            # One thread keeps a map's calls in order, so each gets the element that is its own.
            with user_lock.released(widen=False):
                return next(self)
        with self._turn:
            prefetcher, progress = self._prefetcher, self._run.progress
            if prefetcher is None or not prefetcher.ready:
                prefetcher = self._refill()
            element = prefetcher.ready[0][0]
            if self._dtypes:
                element = self._dtypes.conform(element)
            _, self.host_fields = prefetcher.ready.popleft()
            progress.position += 1
            self._delivered += 1
            if progress.position == self._run.stage.length:
                self._stop()
            return element

    next = __next__

    def _refill(self, one_by_one: bool = False) -> Prefetcher:
        run = self._run
        if self._closed:
            raise _closed_error()
        if self._ended or run.progress.position == run.stage.length:
            raise StopIteration
        prefetcher = self._prefetcher
        try:
            if prefetcher is None:
                prefetcher = run.stats.timed("wait_seconds", Prefetcher, run, one_by_one)
                self._finalizer = weakref.finalize(self, prefetcher.pool.close)
                self._prefetcher = prefetcher
            if self._closed:
                raise _closed_error()
            prefetcher.refill()
        except BaseException as error:
            self._stop()
            if self._closed and isinstance(error, concurrent.futures.CancelledError):
                raise _closed_error() from None
            if run.hosts or self._closed or not isinstance(error, Exception):
                raise
            if isinstance(error, residency.DidNotFit) and not run.forced:
                error.give_up()
            elif prefetcher is not None and prefetcher.chunked:
                one_by_one = True  # The elements before the bad one are still due.
            else:
                raise
        else:
            if prefetcher.ready:
                return prefetcher
            self._ended = True
            self._stop()
        return self._refill(one_by_one)

    def _stop(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            self._finalizer.detach()
            prefetcher.pool.close()

    def get_state(self) -> dict[str, Any]:
        """Returns the place in the data as a small dict for JSON. It is the same on every host.

        With `lanes` on several hosts, every process must call it, after the same batch.
        """
        with self._turn:
            stage, _, _, peers, progress = self._run
            divided = peers and lanes.is_divided(stage)
            return state.encode(stage, progress, peers.share_marks if peers and divided else None)

    def set_state(self, saved: Mapping[str, Any], *, allow_changed: bool = False) -> None:
        """Goes on from a state that `get_state` gave, on any number of hosts and devices.

        The Dataset's next `iter()` then starts the epoch after it. A state from another pipeline or
        from changed data raises ValueError, and leaves the iterator as it was. `allow_changed`
        accepts changed data, so the rest of that epoch may repeat or miss examples.
        """
        with self._turn:
            if self._closed:
                raise _closed_error()
            progress, seeds = state.decode(self._recipe, saved, allow_changed)
            self._stop()
            for random, seed in zip(recipes.randomness(self._recipe), seeds, strict=True):
                random.seed, random.next_epoch = seed, progress.epoch + 1
            own = lanes.assigned(recipes.pinned(self._recipe), self._run.target)
            self._run = self._run._replace(stage=own, progress=progress)
            self._ended, self.host_fields = False, {}
            self._tallies = Tallies(self._run.stats, progress.position)
            if self._run.hosts:
                self._run.hosts.start_again()

    async def save(self, directory: Any) -> Awaitable[None]:
        """Orbax's `save_checkpointables` calls this. The state is taken now, and written later."""
        text, peers = json.dumps(self.get_state()), self._run.hosts
        is_copy = jax.process_index() and peers and len(peers.processes) == jax.process_count()
        return checkpoints.write(directory, None if is_copy else text)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Orbax's `load_checkpointables` calls this. It restores the iterator in place."""
        # Orbax would report an error from the background as a fault of its handlers.
        self.set_state(checkpoints.read(directory))
        return asyncio.sleep(0)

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
                result = scan.scan(step, init, run, self)
            except BaseException:
                self._stop()
                self._run, self._ended = run._replace(progress=before), False
                self._delivered = delivered
                raise
            if run.stage.length is not None and not run.stage.is_stream:
                self._delivered = delivered + run.stage.length - before.position
                run.progress.position = run.stage.length
            return result

    def close(self) -> None:
        """Stops the threads and frees what was prefetched. Dropping the iterator does the same."""
        self._closed = True
        prefetcher = self._prefetcher
        self._stop()
        if prefetcher is not None:
            with user_lock.released(widen=False):  # The threads may be waiting for it.
                pool.shut_down([prefetcher.pool])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, float]:
        """Counts and times so far.

        `wait_seconds` is how long your loop waited. `read_`, `host_map_`, `transfer_`, `device_`
        and `compile_seconds` are summed over threads. `queued` counts the prefetched elements, and
        `ready` the finished ones. A mixture adds `mixture_part_0` and so on, and `pack` with
        `too_long` adds `cut_documents` or `dropped_documents`.
        """
        prefetcher = self._prefetcher
        queued, ready = prefetcher.depths() if prefetcher else (0, 0)
        counts = {"delivered": self._delivered, "queued": queued, "ready": ready}
        stage, progress = self._run.stage, self._run.progress
        tallies = self._tallies.report(stage, progress.epoch, progress.position)
        return counts | self._run.stats.totals() | tallies


def element_at(stage: Stage, position: int) -> Any:
    """One element of epoch 0, made on the caller's thread if the data is indexed."""
    positions = checks.indices([position], stage.length)
    target = Target.of(stage, numpy=False)
    if target.across_hosts:  # One process may ask alone, so no program may span them.
        local = recipes.rebuilt(stage, lambda s: {"sharding": None} if s.places else {})
        return hosts.spread(element_at(local, position), target)
    if stage.is_stream:
        with Iterator(
            recipes.between(stage, position, position + 1), 0, 0, numpy=False
        ) as iterator:
            for element in iterator:
                return element
        raise IndexError(f"The stream ends before element {position}.")
    route = Route.to(stage, Rows.at(positions))
    # The caller may be tracing, as when it makes a model's shapes from the first element.
    with Settings.current().applied(), jax.core.eval_context(), user_lock.released():
        inputs = [future.result() for future in Fetcher.inline().inputs(route, 0)]
        chunk = program.to_chunk(route.expr, 1, target, Stats(), *inputs)
        return (chunk.run() if isinstance(chunk, program.Launch) else chunk)[0][0]


def _closed_error() -> ValueError:
    return ValueError("This iterator is closed. Call iter() on the Dataset for a new one.")


def _check_shardings(run: Run) -> None:
    """Finds a batch that the devices cannot divide now, and not at the end of the epoch."""
    stage, target = run.stage, run.target
    named = [each for each in target.shardings if isinstance(each, jax.sharding.NamedSharding)]
    counts = {sharding.ways(each, part) for each in named for part in each.spec}
    batches = recipes.batches(stage)
    scattered = {size for batch in batches if counts for size in batch.short_sizes}
    sizes = scattered | {size for batch in batches for size in (batch.batch_size or 0, batch.short)}
    # Finding shapes may run host maps, so it is left out where arithmetic shows that all is well.
    if stage.length != 0 and any(size % count for size in sizes for count in counts):
        for element in specs.variants(stage, run.progress.epoch, run.progress.position):
            for size in scattered or [None]:
                target.resolve(jax.tree.map(functools.partial(_with_rows, size), element))


def _with_rows(size: int | None, spec: Spec) -> Spec:
    return Spec((size, *spec.shape[1:]), spec.dtype) if spec.shape[:1] == (None,) else spec
