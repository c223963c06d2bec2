"""Questions about a whole recipe, answered from its stages alone."""

import collections
import dataclasses
import math
import threading
from collections.abc import Iterator

import numpy as np

from jaxdata._plan import stages
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Rows, Stage

_EPOCH_LOCK = threading.Lock()
_SURVEYED_ELEMENTS = 1 << 16


def next_epoch(stage: Stage) -> int:
    """Takes the largest counter of the recipe's random stages, and sets them all to one more."""
    random = [s.random for s in stage.walk() if isinstance(s, stages.Map | stages.Shuffle)]
    counters = [counter for counter in random if counter is not None]
    with _EPOCH_LOCK:
        epoch = max((counter.next_epoch for counter in counters), default=0)
        for counter in counters:
            counter.next_epoch = epoch + 1
    return epoch


def maps(stage: Stage, *, host: bool) -> list[stages.Map]:
    return [s for s in stage.walk() if isinstance(s, stages.Map) and s.host == host]


def sources(stage: Stage) -> list[Source]:
    return [s.source for s in stage.walk() if isinstance(s, stages.Read)]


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
    if isinstance(stage, stages.Concatenate) or (isinstance(stage, stages.Map) and stage.host):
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
    if isinstance(stage, stages.Unary):
        return _meets_short(stage.parent, stage.locate(rows))
    if isinstance(stage, stages.Concatenate):
        return any(_meets_short(part, own) for part, _, own in stage.divide(rows))
    return any(_meets_short(parent, rows) for parent in stage.parents)


def reshuffles(stage: Stage) -> Iterator[stages.Shuffle]:
    """The shuffles that change which example a position holds, looking up as far as a repeat."""
    if isinstance(stage, stages.Shuffle) and stage.reshuffle and stage.rounds is None:
        yield stage
    if not isinstance(stage, stages.Repeat):
        for parent in stage.parents:
            yield from reshuffles(parent)


def frozen(stage: Stage) -> Stage:
    """The recipe with every shuffle held at one order. Random maps still draw afresh."""
    if isinstance(stage, stages.Join):
        return dataclasses.replace(stage, parts=tuple(map(frozen, stage.parts)))
    if isinstance(stage, stages.Shuffle):
        return dataclasses.replace(stage, parent=frozen(stage.parent), reshuffle=False)
    if isinstance(stage, stages.Unary):
        return dataclasses.replace(stage, parent=frozen(stage.parent))
    return stage
