"""The verb `on_workers`."""

import dataclasses
import warnings
from typing import Any

from jaxdata._adapters.arrays import Arrays
from jaxdata._cache.cached import Cached
from jaxdata._verbs import checks
from jaxdata._verbs.executor import Executor, Threads
from jaxdata._verbs.on_workers import OnWorkers, spread
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage
from jaxdata._workers import addresses

_MOST_WORKERS = 1024


@dataclasses.dataclass
class RayWorkers:
    address: str | None
    workers: int | None
    cores: float = 0
    """The cluster's, as last heard. Nodes may join at any time."""

    def connect(self, stage: Stage, threads: Threads) -> Executor:
        addresses.import_ray(self.address)
        from jaxdata._workers.executor import RayExecutor

        return RayExecutor(stage, self, threads)

    def requests(self) -> int:
        return 2 * min(self.workers or int(self.cores), _MOST_WORKERS)


def on_workers(stage: Stage, address: Any, workers: Any) -> Stage:
    if address is not None:
        addresses.split(address)
    count = checks.count(workers, "workers")
    if count is not None and not 1 <= count <= _MOST_WORKERS:
        raise ValueError(f"workers must be from 1 to {_MOST_WORKERS}, or None. Got {count}.")
    addresses.check_installed()

    def wrap(step: Stage) -> Stage:
        if isinstance(step, Read) and isinstance(step.source, Cached) and step.origin:
            origin = spread(step.origin, wrap)
            return step if origin is step.origin else Read(step.source.of(origin), origin)
        return OnWorkers(step, RayWorkers(address, count)) if _has_work(step) else step

    made = spread(stage, wrap)
    if made is stage:
        warnings.warn(
            "on_workers finds nothing to spread. Workers take the reads and host maps of indexed "
            "data above it, but not a stream's, nor arrays that are already in memory.",
            stacklevel=3,
        )
    return made


def _has_work(stage: Stage) -> bool:
    """Whether making it takes more than copying from memory or from a cache."""
    reads = [s.source for s in stage.walk() if isinstance(s, Read) and s.origin is None]
    slow = [source for source in reads if not (isinstance(source, Arrays) or source.instant)]
    return bool(slow) or any(not isinstance(s, Read) and s.width for s in stage.walk())
