"""Questions about a whole recipe, answered from its stages alone."""

import collections
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdata._verbs import hashing, packing, stages
from jaxdata._verbs.stages import Rows, Stage
from jaxdata.source import Skipped, Source

_EPOCH_LOCK = threading.Lock()
_SURVEYED_ELEMENTS = 1 << 16


def next_epoch(stage: Stage) -> int:
    """Takes the largest counter of the recipe's random stages, and sets them all to one more."""
    counters = [s.randomness for s in stage.walk() if s.randomness]
    with _EPOCH_LOCK:
        epoch = max((counter.next_epoch for counter in counters), default=0)
        for counter in counters:
            counter.next_epoch = epoch + 1
    return epoch


def maps(stage: Stage, *, host: bool) -> list[stages.Map]:
    return [s for s in stage.walk() if isinstance(s, stages.Map) and s.host == host]


def sources(stage: Stage, *, cached: bool = False) -> list[Source]:
    """With `cached`, what caches were made from stands in their place."""
    if cached:
        return [s.source for s in stage.lineage() if isinstance(s, stages.Read) and not s.origin]
    return [s.source for s in stage.walk() if isinstance(s, stages.Read)]


def class_names(stage: Stage) -> tuple[str, ...] | None:
    named = {source.class_names for source in sources(stage) if source.class_names is not None}
    return named.pop() if len(named) == 1 else None


def skipped(stage: Stage) -> list[Skipped]:
    return [bad for source in dict.fromkeys(sources(stage)) for bad in source.skipped]


def demand(stage: Stage, elements: float = math.inf) -> dict[Source, float]:
    """At most how many records each source gives for this many elements."""
    elements = min(elements, math.inf if stage.length is None else stage.length)
    if isinstance(stage, stages.Read):
        return {stage.source: elements}
    total: dict[Source, float] = collections.defaultdict(float)
    for parent in stage.parents:
        each = stage.size if isinstance(stage, stages.Batch) else 1
        for source, records in demand(parent, elements * each).items():
            total[source] += records
    return total


def copies(inner: Stage, stage: Stage) -> int:
    """How many elements of `inner` go into one of `stage`."""
    if stage is inner:
        return 1
    each = 1
    if isinstance(stage, stages.Batch):
        each = stage.short if stage.short and stage.length == 1 else stage.size
    return each * sum(copies(inner, parent) for parent in stage.parents)


def direct_sources(stage: Stage) -> list[Source]:
    """The sources whose records reach the delivering program with no host work on the way."""
    if isinstance(stage, stages.Read):
        return [stage.source]
    if stage.on_host or stage.is_stream:
        return []
    return [source for parent in stage.parents for source in direct_sources(parent)]


def batches(stage: Stage) -> list[stages.Batch]:
    return [s for s in stage.walk() if isinstance(s, stages.Batch)]


def delivers_short_batch(stage: Stage, epoch: int, start: int) -> bool:
    """Whether a pass meets a short batch. A long pass is judged by its two ends."""
    stop = start + 2 * _SURVEYED_ELEMENTS if stage.length is None else stage.length
    head = np.arange(start, min(stop, start + _SURVEYED_ELEMENTS))
    tail = np.arange(max(start, stop - _SURVEYED_ELEMENTS), stop)
    return start < stop and _meets_short(stage, Rows.at(np.concatenate([head, tail]), epoch))


def _meets_short(stage: Stage, rows: Rows) -> bool:
    if isinstance(stage, stages.Batch):
        return bool(stage.is_short(rows).any())
    if isinstance(stage, packing.Pack):
        return False
    if isinstance(stage, stages.Unary):
        return _meets_short(stage.parent, stage.locate(rows))
    if isinstance(stage, stages.Union):
        return any(_meets_short(part, own) for part, _, own in stage.divide(rows))
    return any(_meets_short(parent, rows) for parent in stage.parents)


def reshuffles(stage: Stage) -> Iterator[Stage]:
    """The shuffles that change which example a position holds, looking up as far as a repeat."""
    if getattr(stage, "reshuffle", False) and (stage.is_stream or stage.rounds is None):
        yield stage
    if not isinstance(stage, stages.Repeat):
        for parent in stage.parents:
            yield from reshuffles(parent)


def rebuilt(stage: Stage, changes: Callable[[Stage], dict[str, Any]]) -> Stage:
    """The recipe with other values in some stages' fields. What stays the same is shared."""
    fields = changes(stage)
    return with_parents(stage, tuple(rebuilt(p, changes) for p in stage.parents), **fields)


def with_parents(stage: Stage, parents: tuple[Stage, ...], /, **fields: Any) -> Stage:
    """A copy with these parents and fields, or the stage itself if nothing differs."""
    if parents != stage.parents:
        fields |= {"parts": parents} if isinstance(stage, stages.Join) else {"parent": parents[0]}
    return dataclasses.replace(stage, **fields) if fields else stage


def frozen(stage: Stage) -> Stage:
    """The recipe with every shuffle held at one order. Random maps still draw afresh."""
    return rebuilt(stage, lambda s: {"reshuffle": False} if hasattr(s, "reshuffle") else {})


def pinned(stage: Stage) -> Stage:
    """The recipe with its drawn seeds as they are now, safe from another iterator's restore."""
    return reseeded(stage, lambda random: random.seed)


def seeded(stage: Stage, seed: int) -> Stage:
    """The recipe with seeds made from `seed` in place of those that were drawn."""
    numbers = itertools.count()
    return reseeded(stage, lambda _: int(hashing.fold(hashing.INNER, seed, next(numbers))[0]))


def reseeded(stage: Stage, seed_for: Callable[[stages.Randomness], int]) -> Stage:
    """The recipe with `seed_for(random)` in place of each seed that was drawn."""
    seed_for = functools.cache(seed_for)  # Stages that share a draw keep doing so.

    def changes(step: Stage) -> dict[str, Any]:
        if isinstance(step, stages.Read) and step.origin is not None:
            origin = rebuilt(step.origin, changes)
            same = origin is step.origin
            return {} if same else {"source": step.source.reseeded(origin), "origin": origin}
        random = step.randomness
        if random is None or random.given:
            return {}
        return {"random": stages.Randomness(seed_for(random), given=False)}

    return rebuilt(stage, changes)
