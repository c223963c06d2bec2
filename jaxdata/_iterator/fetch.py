"""The threads that make the host's share of a route."""

import functools
from concurrent.futures import Future
from typing import Self

import numpy as np
from jax.sharding import NamedSharding

from jaxdata._device import hosts, program
from jaxdata._device.residency import Held
from jaxdata._threads.pool import Pool, Settings, done
from jaxdata._threads.stats import Stats
from jaxdata._verbs.executor import Request, Threads
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Fetch, Input, Route, Rows
from jaxdata._verbs.stage import Stage


class Fetcher(Threads):
    def __init__(self, pool: Pool, stats: Stats, held: Held) -> None:
        super().__init__(pool, stats)
        self._held = held

    @classmethod
    def inline(cls, held: Held | None = None) -> Self:
        """One that works on the caller's thread."""
        return cls(Pool(0, Settings.current()), Stats(), held or {})

    @classmethod
    def for_lane(cls, pool: Pool, stats: Stats, held: Held) -> Self:
        """One whose limits on threads are those of all the pool's lanes together."""
        fetcher = cls(pool, stats, held)
        fetcher.once = pool.shared.get  # type: ignore[assignment, method-assign]
        return fetcher

    def submit(self, stage: Stage, rows: Rows, priority: int, lazy: bool = False) -> Future:
        route, count = Route.to(stage, rows), len(rows.positions)
        inputs = self.inputs(route, priority, lazy=lazy)
        if isinstance(route.expr, Input) and (lazy or not self._held):
            return inputs[route.expr.index]
        make = functools.partial(program.to_columns, route.expr, count, self.stats, lazy=lazy)
        return self.pool.submit(priority, make, inputs)

    def inputs(
        self,
        route: Route,
        priority: int,
        across_hosts: NamedSharding | None = None,
        lazy: bool = False,
    ) -> list[Future]:
        """With `across_hosts`, only the rows that it puts on this process's devices are made."""
        return [self._input(wanted, priority, across_hosts, lazy) for wanted in route.inputs]

    def _input(
        self,
        wanted: Fetch | np.ndarray,
        priority: int,
        across_hosts: NamedSharding | None,
        lazy: bool,
    ) -> Future:
        if isinstance(wanted, np.ndarray):
            return done(wanted)
        stage, rows = wanted
        if isinstance(stage, Read) and stage.source in self._held:
            return done(self._held[stage.source].rows(rows.positions))
        share = hosts.share(across_hosts, rows.shape) if across_hosts else None
        own = rows if share is None else rows.pick(share.mask)
        made = stage.fetch(Request(self, own.flat(), own.shape, priority, lazy))
        return made if share is None else self.pool.submit(priority, share.wrap, [made])
