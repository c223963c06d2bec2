"""Catches boxes and keypoints that reach a device map in pixels.

An op refuses them only where their values are known, and in a compiled program they are not. So
where the first examples look like that, the map is traced once more with those values as constants.
"""

import contextlib
import copy
from typing import Any

import jax
import numpy as np

from jaxdata._plan import columns, remote, stages, trees
from jaxdata._plan.stages import Stage
from jaxdata._plan.trees import Tree
from jaxdata._runtime import specs
from jaxdata._runtime.streaming import running
from jaxdata.augment._annotations import PLAINLY_PIXELS, InPixels

_FIELDS = ("boxes", "keypoints", "bbox")
_EXAMPLES = 4


def check(stage: stages.Map) -> None:
    """Raises the op's own error if a device map would move coordinates that are in pixels."""
    maps, above = [stage], stage.parent
    while isinstance(above, stages.Map) and not above.host:
        maps, above = [above, *maps], above.parent
    for example in _first(above):
        if any(np.any(values > PLAINLY_PIXELS) for values in _coordinates(example)):
            try:
                _trace(maps, example)
            except Exception as error:  # Any other may come of passing NumPy, and is no fault.
                if isinstance(error.__context__, InPixels):
                    raise


def _first(stage: Stage) -> list[Tree]:
    """A few elements, if they have coordinates, and no cache or worker must start for them."""
    found: list[Tree] = []
    cached = any(isinstance(step, stages.Read) and step.origin for step in stage.walk())
    with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
        if not (cached or remote.remotes(stage)) and _coordinates(specs.of(stage, False)):
            with running.blocks(stages.Slice(stage, "take", stop=_EXAMPLES)) as blocks:
                found += [columns.row(b.columns, i) for b in blocks for i in range(b.size)]
    return found


def _coordinates(tree: Tree) -> list[Any]:
    return [
        leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if path and getattr(path[-1], "key", None) in _FIELDS and trees.is_numeric(leaf.dtype)
    ]


def _trace(maps: list[stages.Map], example: Tree) -> None:
    def applied(key: jax.Array) -> None:
        element = jax.tree.map(copy.copy, example)  # The map may change an array in place.
        for step in maps:
            element = step.function([key] if step.random else [], element)

    jax.eval_shape(applied, jax.eval_shape(jax.random.key, 0))
