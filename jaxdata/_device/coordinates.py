"""Catches boxes and keypoints that reach a device map in pixels.

An op refuses them only where their values are known, and in a compiled program they are not. So
where examples first look like that, the map is traced once more with those values as constants.
"""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._device.hosts import LocalRows
from jaxdata._elements import columns, trees
from jaxdata._elements.trees import Tree
from jaxdata._image_fields import PLAINLY_PIXELS, InPixels, shape_of
from jaxdata._verbs import route
from jaxdata._verbs.function import Function

_FIELDS = ("boxes", "keypoints", "bbox")

Maps = Sequence[tuple[Function, bool]]
"""Neighbouring device maps in order, each with whether it takes a key."""


def fields(tree: Tree) -> list[Any]:
    """What may hold coordinates. Beside an image, `with_fields` may say so of any name."""
    beside_image = isinstance(tree, dict) and "image" in tree

    def may_hold(name: Any, leaf: Any) -> bool:
        if isinstance(getattr(leaf, "column", leaf), columns.Ragged) or not hasattr(leaf, "dtype"):
            return False
        if name in _FIELDS:
            return trees.is_numeric(leaf.dtype)
        floats = beside_image and name != "image" and jax.dtypes.issubdtype(leaf.dtype, np.floating)
        return floats and leaf.shape[-1:] in ((2,), (4,))

    leaves = jax.tree.leaves_with_path(tree)
    return [leaf for path, leaf in leaves if path and may_hold(getattr(path[-1], "key", ""), leaf)]


def _has_large(element: Tree) -> bool:
    known = (values for values in fields(element) if not isinstance(values, jax.core.Tracer))
    return any(np.any(np.asarray(values) > PLAINLY_PIXELS) for values in known)


def check_example(maps: Maps, example: Tree) -> None:
    """Raises the op's own error if the maps would move coordinates that are in pixels."""

    def applied(key: jax.Array, image: dict[str, jax.Array]) -> None:
        element = jax.tree.map(copy.copy, example)  # The map may change an array in place.
        element = element | image if image else element
        with jax.ensure_compile_time_eval():  # So that `jnp` keeps known values known.
            for function, keyed in maps:
                element = function([key] if keyed else [], element)
                if not _has_large(element):  # They were converted, or are no longer known.
                    break

    if _has_large(example):
        # The image is traced, so that no pixel is computed.
        image = example.get("image") if isinstance(example, dict) else None
        traced = {"image": image} if len(shape_of(image)) > 1 else {}
        try:
            jax.eval_shape(applied, jax.eval_shape(jax.random.key, 0), traced)
        except Exception as error:  # Any other may come of passing NumPy, and is no fault.
            if isinstance(error.__context__, InPixels):
                raise


def check_inputs(expr: route.Expr, inputs: Sequence[Tree], maps: Maps = (), depth: int = 0) -> bool:
    """Checks the row with the largest coordinate, in each input that goes straight to maps.

    Returns whether later inputs need checking. They do not once the maps have accepted large
    values, which shows that they convert those or leave them alone.
    """
    match expr:
        case route.Apply():
            below = [(expr.function, expr.key is not None), *maps]
            return check_inputs(expr.child, inputs, below, expr.depth)
        case route.Group() | route.Pick():
            return check_inputs(expr.child, inputs)
        case route.Nest():
            return any([check_inputs(child, inputs) for child in expr.children])  # noqa: C419
    found = [*map(_own_rows, fields(inputs[expr.index]))] if maps else []
    large = [values for values in found if np.any(values > PLAINLY_PIXELS)]
    for values in large:
        row = np.unravel_index(np.nanargmax(values), values.shape)[:depth]
        check_example(maps, columns.row(jax.tree.map(_own_rows, inputs[expr.index]), row))
    return len(found) > 0 and not large


def _own_rows(leaf: Any) -> Any:
    return leaf.column if isinstance(leaf, LocalRows) else columns.gathered(leaf)
