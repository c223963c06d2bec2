"""The verb `on_workers`."""

import dataclasses
import sys
import warnings
import weakref
from typing import Any

from jaxdata._adapters.arrays import Arrays
from jaxdata._cache.cached import Cached
from jaxdata._threads import machine
from jaxdata._threads.memo import Memo
from jaxdata._threads.pool import Pool, Settings
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.executor import Executor, Threads
from jaxdata._verbs.host_map import HostMap
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.on_workers import OnWorkers, last_maps
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage
from jaxdata._workers import nodes

_MOST_WORKERS = 1024
# What all the lanes and inner Datasets of a pass share, such as each pickled recipe.
_SHARED: weakref.WeakKeyDictionary[Pool, Memo] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Cluster:
    """Ray's at `address`. With none, the Ray that the program has joined, or local processes."""

    address: str | None
    workers: int | None
    cores: float = 0
    """As last heard. Nodes may join at any time."""

    @property
    def is_local(self) -> bool:
        ray = sys.modules.get("ray")
        return not (self.address or (ray and ray.is_initialized()))

    def connect(self, shared: tuple[object, ...], threads: Threads) -> Executor:
        from jaxdata._workers import local, packaging

        memo = _SHARED.setdefault(threads.pool, Memo())
        parcel = memo.get(shared, lambda: packaging.Parcel(shared))
        if self.is_local:
            self.cores = machine.cores()
            limit = self.workers or self.cores
            callers = memo.get(self, lambda: _ending_with(threads.pool, limit))
            return local.LocalExecutor(parcel, self, limit, callers, threads)
        nodes.import_ray(self.address)
        from jaxdata._workers.service import RayExecutor

        return RayExecutor(parcel, self, threads)

    def requests(self) -> int:
        return 2 * min(self.workers or int(self.cores), _MOST_WORKERS)

    def spread(self, stage: Stage) -> Stage:
        """Wraps the host stages nearest to the end. Device maps below stay with the trainer."""
        if isinstance(stage, OnWorkers):
            return stage
        if isinstance(stage, Read) and isinstance(stage.source, Cached) and stage.origin:
            origin = self.spread(stage.origin)
            return stage if origin is stage.origin else Read(stage.source.of(origin), origin)
        if self._takes_whole(stage):
            return OnWorkers(stage, self)
        if maps := last_maps(stage):
            above = self.spread(maps[0].parent)
            for step in maps:
                above = step.with_parents((above,))
            return OnWorkers(above, self, fed=True)
        fields = {}
        if isinstance(stage, Interleave) and self._inner not in stage.filters:
            fields["filters"] = (*stage.filters, self._inner)
        return stage.with_parents(tuple(map(self.spread, stage.parents)), **fields)

    def _takes_whole(self, stage: Stage) -> bool:
        """Local workers are fed what is in memory, rather than each given a copy of it all."""
        if not stage.on_host or stage.is_stream or recipes.remotes(stage):
            return False
        reads = [s.source for s in stage.walk() if isinstance(s, Read) and s.origin is None]
        if not all(isinstance(source, Arrays) or source.instant for source in reads):
            return True
        if self.is_local:
            return not isinstance(stage, Read | HostMap) and stage.width is not None
        return any(not isinstance(step, Read) and step.width for step in stage.walk())

    def _inner(self, stage: Stage) -> Stage:
        return self.spread(stage) if recipes.maps(stage, host=True) else stage


def _ending_with(pool: Pool, size: int) -> Pool:
    other = Pool(size, Settings.current())
    pool.future().add_done_callback(lambda _: other.close())
    return other


def on_workers(stage: Stage, address: Any, workers: Any) -> Stage:
    if address is not None:
        nodes.split(address)
        nodes.check_installed()
    count = checks.count(workers, "workers")
    if count is not None and not 1 <= count <= _MOST_WORKERS:
        raise ValueError(f"workers must be from 1 to {_MOST_WORKERS}, or None. Got {count}.")
    made = Cluster(address, count).spread(stage)
    if made is stage:
        warnings.warn(
            "on_workers finds nothing to spread. Workers take the host maps above it, and the "
            "reads of indexed data that is not in memory.",
            stacklevel=3,
        )
    return made
