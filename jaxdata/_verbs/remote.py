"""`on_workers`: which stages of a recipe are made on other machines."""

import dataclasses
from collections.abc import Callable

from jaxdata._memory.arrays import Arrays
from jaxdata._verbs import stages, survey
from jaxdata._verbs.stages import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class Remote(stages.Unary):
    """Its parent, a host stage of indexed data, is made by workers."""

    address: str | None
    workers: int | None

    on_host = True

    def describe(self) -> str:
        return "on_workers()"


def spread(stage: Stage, wrap: Callable[[Stage], Stage]) -> Stage:
    """Wraps the host stages nearest to the end. Device maps below them stay with the trainer."""
    if isinstance(stage, Remote):
        return stage
    if stage.on_host and not stage.is_stream and not remotes(stage):
        return wrap(stage)
    return survey.with_parents(stage, tuple(spread(parent, wrap) for parent in stage.parents))


def remotes(stage: Stage) -> list[Remote]:
    return [step for step in stage.walk() if isinstance(step, Remote)]


def has_work(stage: Stage) -> bool:
    """Whether making it takes more than copying from memory or from a cache."""
    reads = [s.source for s in stage.walk() if isinstance(s, stages.Read) and s.origin is None]
    slow = [source for source in reads if not (isinstance(source, Arrays) or source.instant)]
    return bool(slow or survey.maps(stage, host=True))
