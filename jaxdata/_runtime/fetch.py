"""Schedules the host's share of a route: reads, host maps and concatenation."""

import functools
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxdata._plan import columns, route, stages, survey
from jaxdata._plan.columns import Columns
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Rows, Stage
from jaxdata._runtime import assemble, host_map, machine
from jaxdata._runtime.resident import Held
from jaxdata._runtime.stats import Stats
from jaxdata._runtime.threads import Lanes, Pool, Settings


def threads_of(stage: stages.Map) -> int:
    """Two more than the cores, so that a function that waits for files keeps them busy."""
    return stage.threads or min(32, machine.cores() + 2)


class Fetcher:
    """Only one thread calls it. The tasks that it submits hold no reference to an iterator."""

    def __init__(self, pool: Pool, stats: Stats, held: Mapping[Source, Held]) -> None:
        self._pool, self._stats, self._held = pool, stats, held
        self._lanes: dict[Any, Lanes] = {}

    def inputs(self, found: route.Route, priority: int) -> list[Future]:
        return [
            self._fetch(x.stage, x.rows, priority) if isinstance(x, route.Fetch) else _done(x)
            for x in found.inputs
        ]

    def columns(self, stage: Stage, rows: Rows, priority: int) -> Future:
        """The elements at `rows`, which have one axis, as host columns."""
        found = route.route(stage, rows)
        make = functools.partial(assemble.to_columns, found.expr, len(rows.positions), self._stats)
        return self._pool.submit(priority, make, self.inputs(found, priority))

    def _fetch(self, stage: Stage, rows: Rows, priority: int) -> Future:
        if isinstance(stage, stages.Read):
            return self._read(stage.source, rows.positions, priority)
        flat = rows.flat()
        if isinstance(stage, stages.Map):
            return self._map(stage, flat, rows.shape, priority)
        parts: Iterable[tuple[Stage, np.ndarray, Rows]]
        if isinstance(stage, stages.Concatenate):
            parts = stage.divide(flat)
        else:
            assert isinstance(stage, stages.Batch)
            short = stage.is_short(flat)
            parts = [(stage, mask, flat.pick(mask)) for mask in (short, ~short)]
        return self._merge(parts, rows.shape, stage.describe(), priority)

    def _read(self, source: Source, indices: np.ndarray, priority: int) -> Future:
        if source in self._held:
            return _done(self._held[source].rows(indices))
        stats = self._stats

        def read() -> Columns:
            return _fold(stats.timed("read_seconds", source.read, indices.ravel()), indices.shape)

        lanes = self._lanes_of(source, source.max_readers) if source.max_readers else None
        return self._pool.submit(priority, read, lanes=lanes, foreign=True)

    def _map(self, stage: stages.Map, rows: Rows, lead: tuple[int, ...], priority: int) -> Future:
        pool, threads = self._pool, threads_of(stage)
        inputs = [self.columns(stage.parent, rows, priority)]
        indices, which = host_map.distinct(rows)
        timed = functools.partial(self._stats.timed, "host_map_seconds", host_map.apply)
        pieces = [
            pool.submit(
                priority,
                functools.partial(timed, stage, rows, piece, lambda: pool.closed),
                inputs,
                lanes=self._lanes_of(stage, threads),
                foreign=True,
            )
            for piece in np.array_split(indices, min(threads, len(indices)))
        ]
        return pool.submit(
            priority, lambda *made: _fold(host_map.stack(stage, which, *made), lead), pieces
        )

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

    def _lanes_of(self, owner: Any, width: int) -> Lanes:
        return self._lanes.setdefault(owner, Lanes(width))


def inline() -> Fetcher:
    """A fetcher that works on the caller's thread."""
    return Fetcher(Pool(0, Settings.current()), Stats(), {})


def _fold(flat: Columns, lead: tuple[int, ...]) -> Columns:
    return jax.tree.map(lambda column: columns.fold(column, lead), flat)


def _done(value: Any) -> Future:
    future: Future = Future()
    future.set_result(value)
    return future
