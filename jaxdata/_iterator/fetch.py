"""Schedules the host's share of a route: reads, host maps, padding and joins."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdata._device import assemble, local_rows
from jaxdata._device.resident import Held
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._iterator import host_map
from jaxdata._threads import concurrency, user_lock
from jaxdata._threads.pool import Limiter, Pool, done
from jaxdata._threads.settings import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import mixture, packing, padding, remote, route, stages, survey
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.stages import Rows, Stage
from jaxdata._workers import client
from jaxdata.source import Source


class Largest:
    """What one request takes on this host: the sum of each step's largest result so far."""

    def __init__(self) -> None:
        self.each: dict[Any, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(tuple(self.each.values()))

    def see(self, step: Any, made: Columns) -> Columns:
        nbytes = columns.nbytes(made)
        self.each[step] = max(self.each.get(step, 0), nbytes)
        return made


class Fetcher:
    """Only one thread calls it. The tasks that it submits hold no reference to an iterator."""

    def __init__(self, pool: Pool, stats: Stats, held: Mapping[Source, Held]) -> None:
        self._pool, self._stats, self._held = pool, stats, held
        self._lanes: dict[Any, Limiter] = {}
        self._steps: dict[Any, user_lock.Step | None] = {}
        self._warned: set[tuple[Stage, int]] = set()
        self._clients: dict[Stage, client.Client] = {}
        self.largest = Largest()

    def inputs(
        self, found: route.Route, priority: int, across_hosts: NamedSharding | None = None
    ) -> list[Future]:
        """With `across_hosts`, only the rows that it puts on this process's devices are made."""
        return [self._input(wanted, priority, across_hosts) for wanted in found.inputs]

    def _input(
        self, wanted: route.Fetch | np.ndarray, priority: int, across_hosts: NamedSharding | None
    ) -> Future:
        if isinstance(wanted, np.ndarray):
            return done(wanted)
        stage, rows = wanted
        share = local_rows.share(across_hosts, rows.shape) if across_hosts else None
        if share is None or (isinstance(stage, stages.Read) and stage.source in self._held):
            return self._fetch(stage, rows, priority)
        local = self._fetch(stage, rows.pick(share.mask), priority)
        return self._pool.submit(priority, share.wrap, [local])

    def columns(self, stage: Stage, rows: Rows, priority: int) -> Future:
        """The elements at `rows`, which have one axis, as host columns."""
        found = route.route(stage, rows)
        make = functools.partial(assemble.to_columns, found.expr, len(rows.positions), self._stats)
        return self._pool.submit(priority, make, self.inputs(found, priority))

    def _fetch(self, stage: Stage, rows: Rows, priority: int) -> Future:
        if isinstance(stage, stages.Read):
            return self._read(stage, rows.positions, priority)
        flat, lead = rows.flat(), rows.shape
        if isinstance(stage, stages.Map):
            return self._map(stage, flat, lead, priority)
        if isinstance(stage, remote.Remote):
            return self._remote(stage, flat, lead, priority)
        if isinstance(stage, packing.Pack):
            read = functools.partial(self._stats.timed, "read_seconds", stage.read, flat)
            return self._pool.submit(priority, lambda: _fold(read(), lead))
        if isinstance(stage, mixture.Mixture):
            self._warn_of_spent_parts(stage, flat)
        if isinstance(stage, stages.Union):
            return self._merge(stage.divide(flat), lead, stage.describe(), priority)
        if isinstance(stage, stages.Batch) and (short := stage.is_short(flat)).any() != short.all():
            parts = [(stage, mask, flat.pick(mask)) for mask in (short, ~short)]
            return self._merge(parts, lead, stage.describe(), priority)
        assert isinstance(stage, PadTo | padding.PaddedBatch)
        above = self.columns(stage.parent, stage.locate(flat).flat(), priority)
        finish = functools.partial(self._stats.timed, "host_map_seconds", stage.finish)
        return self._pool.submit(
            priority, lambda made: _fold(finish(made, math.prod(lead)), lead), [above]
        )

    def _warn_of_spent_parts(self, stage: mixture.Mixture, rows: Rows) -> None:
        for part in stage.spent(int(rows.positions.max())):
            if (stage, part) not in self._warned:
                self._warned.add((stage, part))
                warnings.warn(mixture.ran_out(part), stacklevel=1)

    def _read(self, stage: stages.Read, indices: np.ndarray, priority: int) -> Future:
        source, pool, stats = stage.source, self._pool, self._stats
        if source in self._held:
            return done(self._held[source].rows(indices))
        largest, step = self.largest, stage.origin or source
        flat, width = indices.ravel(), concurrency.of_source(source)

        def read(piece: np.ndarray) -> Columns:
            start = concurrency.clocks()
            records = stats.timed("read_seconds", source.read, piece)
            width.saw(start, len(piece))
            return records

        def join(*parts: Columns) -> Columns:
            whole = parts[0] if len(parts) == 1 else columns.merge(parts, None, source.name)
            largest.see(step, whole)
            width.record_bytes = largest.each[step] // len(flat)
            return _fold(whole, indices.shape)

        lanes = None if source.instant else self._lanes_of(source, width)
        submit = functools.partial(pool.submit, priority, lanes=lanes, foreign=True)
        pieces = _cut(flat, 1 if pool.is_inline else width.pieces(len(flat)))
        if len(pieces) == 1:
            return submit(lambda: join(read(flat)))
        return pool.submit(priority, join, [submit(functools.partial(read, p)) for p in pieces])

    def _map(self, stage: stages.Map, rows: Rows, lead: tuple[int, ...], priority: int) -> Future:
        pool, see = self._pool, functools.partial(self.largest.see, stage.function)
        inputs = [self.columns(stage.parent, rows, priority)]
        if stage.batched:
            whole = functools.partial(self._stats.timed, "host_map_seconds", stage.function.fn)
            return pool.submit(priority, lambda given: _fold(see(whole(given)), lead), inputs)
        lanes = self._lanes_of(stage.function, concurrency.of_map(stage))
        if stage.function not in self._steps:
            self._steps[stage.function] = host_map.locked_step(stage, lanes)
        batch = host_map.Batch(stage, rows, self._steps[stage.function], lambda: pool.closed)
        apply = functools.partial(self._stats.timed, "host_map_seconds", batch.apply)
        pieces = [
            pool.submit(
                priority, functools.partial(apply, piece), inputs, lanes=lanes, foreign=True
            )
            for piece in batch.pieces(pool.is_inline)
        ]

        def stack(given: Columns, *made: list[Any]) -> Columns:
            return _fold(see(columns.still_whole(batch.stack(*made), given)), lead)

        return pool.submit(priority, stack, [*inputs, *pieces])

    def _remote(
        self, stage: remote.Remote, rows: Rows, lead: tuple[int, ...], priority: int
    ) -> Future:
        pool, stats = self._pool, self._stats
        see = functools.partial(self.largest.see, stage)
        if pool.is_inline:  # One look at an element does not start a cluster.
            made = self.columns(stage.parent, rows, priority)
            return pool.submit(priority, lambda flat: _fold(flat, lead), [made])
        if stage not in self._clients:
            self._clients[stage] = client.Client(stage)
        ask = functools.partial(self._clients[stage].fetch, rows, stats, lambda: pool.closed)
        lanes = self._lanes_of(stage, lambda: stage.workers or 1) if stage.workers else None
        return pool.submit(priority, lambda: _fold(see(ask()), lead), lanes=lanes, foreign=True)

    def _merge(
        self,
        parts: Iterable[tuple[Stage, np.ndarray, Rows]],
        lead: tuple[int, ...],
        origin: str,
        priority: int,
    ) -> Future:
        total = math.prod(lead)
        order = np.empty(total, np.int64)
        futures, offset = [], 0
        for part, mask, rows in parts:
            count = len(rows.positions)
            order[mask] = np.arange(offset, offset + count)
            if survey.maps(part, host=False):
                # One size of request means one compile, however the rows fall among the parts.
                rows = rows.pick(np.minimum(np.arange(total), count - 1))
            offset += len(rows.positions)
            futures.append(self.columns(part, rows, priority))
        return self._pool.submit(
            priority, lambda *made: _fold(columns.merge(made, order, origin), lead), futures
        )

    def _lanes_of(self, owner: Any, width: Callable[[], int]) -> Limiter:
        return self._lanes.setdefault(owner, Limiter(width))


def inline() -> Fetcher:
    """A fetcher that works on the caller's thread."""
    return Fetcher(Pool(0, Settings.current()), Stats(), {})


def _cut(indices: np.ndarray, ways: int) -> list[np.ndarray]:
    """Padding repeats a record, and the copies stay together so that it can be read once."""
    if ways == 1:
        return [indices]
    starts = np.flatnonzero(np.diff(indices, prepend=-1))
    ways = min(ways, len(starts))
    return np.split(indices, starts[len(starts) * np.arange(1, ways) // ways])


def _fold(flat: Columns, lead: tuple[int, ...]) -> Columns:
    return jax.tree.map(lambda column: columns.fold(column, lead), flat)
