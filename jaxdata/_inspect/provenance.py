"""Where a delivered example came from: its record, and its form before augmentation."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._elements.trees import Tree
from jaxdata._verbs.batch import Batch, PaddedBatch
from jaxdata._verbs.batch_by import BatchBy
from jaxdata._verbs.function import Function
from jaxdata._verbs.host_map import HostMap
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.shuffle import BufferedShuffle
from jaxdata._verbs.stage import Join, Reorder, Stage


class Provenance(NamedTuple):
    source: BuiltinSource | None
    """None where examples cannot be told apart, as in a stream."""
    record: int | None
    is_padding: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Box:
    example: Tree


def batch_axes(stage: Stage) -> int:
    """How many leading axes the recipe's own batching gives each field."""
    return max(sum(map(batch_axes, stage.made_from[:1])) + stage.axes, 0)


def is_one_to_one(stage: Stage) -> bool:
    """Whether it makes each element from its parent's in the same place."""
    return stage.in_order and not (stage.selects or stage.axes)


def trace(stage: Stage, epoch: int, step: int, place: tuple[int, ...]) -> Provenance:
    """Of the example at `place` in a batch. Of a `zip` it follows the first part."""
    row, indices = Rows.at(np.array([step]), epoch), list(place)
    while not stage.is_stream:
        if isinstance(stage, Read):
            if not stage.origin or stage.origin.is_stream:
                return Provenance(stage.source, int(row.positions[0]), not row.live[0])
            stage, row = stage.origin, Rows.at(row.positions)._replace(live=row.live)
        elif above := next(stage.above(row), None):
            stage, row = above
            row = row.pick((slice(None), indices.pop(0))) if len(row.shape) > 1 else row
        else:
            break
    return Provenance(None, None, not row.live[0])


def replays(stage: Stage) -> Iterator[Stage]:
    """Recipes that have, at each step and place, the same example with nothing random done to it.

    The first has it as the host made it, and each next one after another device map. `unboxed`
    gives the example. There is none where a later step, such as a filter, looks at the augmented
    values, or where it would be the example as it is delivered.
    """
    work = {step for step in stage.walk() if step.transforms}
    for device_maps in range(len(work)):
        replay = _replay(stage, device_maps)
        if replay and not work.issubset(replay.walk()):
            yield replay


def unboxed(row: Tree) -> Tree:
    """The example in one row of a replay's batch."""
    leaves = (np.asarray(leaf).item() for leaf in jax.tree.leaves(row))
    return next(leaf.example for leaf in leaves if isinstance(leaf, _Box))


def _replay(stage: Stage, device_maps: int) -> Stage | None:
    """Each example is put in a box, and only what orders and batches the boxes follows."""
    passes = is_one_to_one(stage) or stage.ahead is not None
    passes &= not any(parent.lane_count for parent in stage.parents)
    ignores_values = isinstance(stage, Reorder | BufferedShuffle | Join | Batch | BatchBy)
    work = [step for step in stage.walk() if step.transforms and step.in_order]
    if not (batch_axes(stage) or any(step.randomness for step in work)):
        early = sum(not step.on_host for step in work) <= device_maps
        if early or not (passes or ignores_values):
            return HostMap(stage, Function(_boxed))
    if not (passes or ignores_values):
        return None
    parents = [replay for parent in stage.parents if (replay := _replay(parent, device_maps))]
    if len(parents) < len(stage.parents):
        return None
    if isinstance(stage, PaddedBatch):  # Boxes take no padding of their shapes.
        return Batch(parents[0], stage.size, stage.drop, stage.pad)
    if isinstance(stage, BatchBy):
        return stage.with_parents(tuple(parents), paddings=None)
    return parents[0] if passes else stage.with_parents(tuple(parents))


def _boxed(*parts: Any) -> dict[str, _Box]:
    return {"box": _Box(parts[0] if len(parts) == 1 else parts)}
