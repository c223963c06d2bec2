"""A stream has no indices by which to fetch an example's earlier form. A twin recipe gives it.

The twin is the same up to a point. There each example is sealed in a box, and only the stages that
order and batch the boxes follow. So it has the same example at each step and place.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxdata._elements.trees import Tree
from jaxdata._inspect import provenance
from jaxdata._verbs.batch import Batch
from jaxdata._verbs.enumerate import Enumerate
from jaxdata._verbs.field import Field
from jaxdata._verbs.function import Function
from jaxdata._verbs.host_map import HostMap
from jaxdata._verbs.map import Map
from jaxdata._verbs.on_workers import OnWorkers
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.prefetch import Prefetch
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.shuffle import BufferedShuffle
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage, Unary

_KEEPS_PLACES = Map | Field | Enumerate | PadTo | OnWorkers
_IGNORES_VALUES = Slice | Repeat | BufferedShuffle | Batch


@dataclasses.dataclass(frozen=True, eq=False)
class _Box:
    example: Tree


def twins(stage: Stage) -> Iterator[Stage]:
    """Twins that stop before any random map: first as the host made it, then after each device map.

    There is none where a later step, such as a filter, looks at the augmented values.
    """
    below: list[Unary] = []
    while isinstance(stage, _KEEPS_PLACES | _IGNORES_VALUES | Prefetch):
        below.insert(0, stage)
        stage = stage.parent
    if any(isinstance(s, Map) and s.random for s in stage.lineage()):
        return
    for i, step in enumerate(below):
        if provenance.batch_axes(step.parent):
            return
        if isinstance(step, Batch):
            if any(isinstance(later, Map) for later in below[i:]):
                yield _twin(step.parent, below[i:])
        elif isinstance(step, Map) and (step.random or not step.on_host):
            yield _twin(step.parent, below[i:])
            if step.random:
                return


def opened(row: Tree) -> Tree:
    """The example in one row of a twin's batch."""
    return row["box"].example


def _twin(above: Stage, below: list[Unary]) -> Stage:
    stage: Stage = HostMap(above, Function(_sealed))
    for step in below:
        if isinstance(step, Batch):
            stage = Batch(stage, step.size, step.drop, step.pad)
        elif isinstance(step, _IGNORES_VALUES):
            stage = dataclasses.replace(step, parent=stage)
    return stage


def _sealed(*parts: Any) -> dict[str, _Box]:
    return {"box": _Box(parts[0] if len(parts) == 1 else parts)}
