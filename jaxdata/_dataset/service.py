"""The verb `on_workers`."""

import warnings
from typing import Any

from jaxdata._cache.cached import Cached
from jaxdata._verbs import checks, remote, stages
from jaxdata._verbs.stages import Stage
from jaxdata._workers import addresses, connection

_MOST_WORKERS = 1024


def on_workers(stage: Stage, address: Any, workers: Any) -> Stage:
    if address is not None:
        addresses.split(address)
    count = checks.count(workers, "workers")
    if count is not None and not 1 <= count <= _MOST_WORKERS:
        raise ValueError(f"workers must be from 1 to {_MOST_WORKERS}, or None. Got {count}.")
    connection.check_installed()

    def wrap(step: Stage) -> Stage:
        if isinstance(step, stages.Read) and isinstance(step.source, Cached) and step.origin:
            origin = remote.spread(step.origin, wrap)
            return step if origin is step.origin else stages.Read(step.source.of(origin), origin)
        return remote.Remote(step, address, count) if remote.has_work(step) else step

    spread = remote.spread(stage, wrap)
    if spread is stage:
        warnings.warn(
            "on_workers finds nothing to spread. Workers take the reads and host maps of indexed "
            "data above it, but not a stream's, nor arrays that are already in memory.",
            stacklevel=3,
        )
    return spread
