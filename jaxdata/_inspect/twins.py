"""A stream has no indices by which to fetch an example's earlier form. A twin recipe gives it.

The twin is the same up to a point. There each example is sealed in a box, and only the stages that
order and batch the boxes follow. So it has the same example at each step and place.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxdata._elements.trees import Tree
from jaxdata._inspect import provenance
from jaxdata._verbs import remote, stages, streams
from jaxdata._verbs.function import Function
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.stages import Stage, Unary

_KEEPS_PLACES = stages.Map | stages.Field | stages.Enumerate | PadTo | remote.Remote
_IGNORES_VALUES = stages.Slice | stages.Repeat | streams.Buffer | stages.Batch


@dataclasses.dataclass(frozen=True, eq=False)
class _Box:
    example: Tree


def twins(stage: Stage) -> Iterator[Stage]:
    """Twins that stop before any random map: first as the host made it, then after each device map.

    There is none where a later step, such as a filter, looks at the augmented values.
    """
    below: list[Unary] = []
    while isinstance(stage, _KEEPS_PLACES | _IGNORES_VALUES | stages.Prefetch):
        below.insert(0, stage)
        stage = stage.parent
    if any(isinstance(s, stages.Map) and s.random for s in stage.lineage()):
        return
    for i, step in enumerate(below):
        if provenance.batch_axes(step.parent):
            return
        if isinstance(step, stages.Batch):
            if any(isinstance(later, stages.Map) for later in below[i:]):
                yield _twin(step.parent, below[i:])
        elif isinstance(step, stages.Map) and (step.random or not step.host):
            yield _twin(step.parent, below[i:])
            if step.random:
                return


def opened(row: Tree) -> Tree:
    """The example in one row of a twin's batch."""
    return row["box"].example


def _twin(above: Stage, below: list[Unary]) -> Stage:
    stage: Stage = stages.Map(above, Function(_sealed), host=True)
    for step in below:
        if isinstance(step, stages.Batch):
            stage = stages.Batch(stage, step.size, step.drop, step.pad)
        elif isinstance(step, _IGNORES_VALUES):
            stage = dataclasses.replace(step, parent=stage)
    return stage


def _sealed(*parts: Any) -> dict[str, _Box]:
    return {"box": _Box(parts[0] if len(parts) == 1 else parts)}
