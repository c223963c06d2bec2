"""Gives each field one dtype throughout a pass.

Python's `0` is an int and `0.5` a float, so the dtype of a batch could depend on which it holds.
"""

from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import specs
from jaxdata._verbs.stage import Stage

_TEXT = np.dtype(object)
_PYTHON_NUMBERS = {np.dtype(np.int32), np.dtype(np.float32)}


def may_vary(stage: Stage) -> bool:
    return any(step.mixes_dtypes for step in stage.walk())


class SteadyDtypes:
    """The first element that has values in a field sets its dtype. Later ones are cast to it."""

    def __init__(self, stage: Stage, numpy: bool) -> None:
        self._stage, self._numpy = stage, numpy
        self._treedef: Any = None
        self._dtypes: list[Any] = []

    def conform(self, element: Tree) -> Tree:
        leaves, treedef = jax.tree.flatten(element)
        dtypes = [getattr(leaf, "dtype", _TEXT) for leaf in leaves]
        if self._treedef is None or treedef != self._treedef:
            self._treedef, self._dtypes = treedef, self._declared(dtypes)
        for field, (dtype, steady) in enumerate(zip(dtypes, self._dtypes, strict=True)):
            if steady is None:
                self._dtypes[field] = dtype if getattr(leaves[field], "size", 1) else None
            elif dtype != steady:
                leaves[field] = _cast(leaves[field], steady, trees.field_names(treedef)[field])
                element = treedef.unflatten(leaves)
        return element

    def _declared(self, first: list[Any]) -> list[Any]:
        """The parts of a join may differ, and then the first need not have the widest dtype."""
        joined = any(step.on_host and len(step.parents) > 1 for step in self._stage.walk())
        known = jax.tree.leaves(specs.declared(self._stage)) if joined else []
        numeric = (spec.dtype for spec in known if trees.is_numeric(spec.dtype))
        wanted = numeric if self._numpy else map(narrowing.device_dtype, numeric)
        return [next(wanted, None) if trees.is_numeric(dtype) else None for dtype in first]


def _cast(leaf: Any, dtype: np.dtype, name: str) -> Any:
    own = getattr(leaf, "dtype", _TEXT)
    if not getattr(leaf, "size", 1):  # An empty Python list has no dtype of its own.
        return (leaf if trees.is_numeric(dtype) else np.asarray(leaf)).astype(dtype)
    # Other pairs hide a mistake, such as a uint8 image that missed its scaling.
    narrow = {columns.narrow_dtype(own), columns.narrow_dtype(dtype)}
    if len(narrow) == 1 or narrow == _PYTHON_NUMBERS:
        local = [s.data for s in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
        if all(_fits(np.asarray(part), dtype, name) for part in local):
            return leaf.astype(dtype)
    before, now = ("text" if each == _TEXT else each.name for each in (dtype, own))
    raise TypeError(
        f"The dtype of {name} changes from {before} to {now} within a pass. Give all its values "
        "one dtype where they are made, as with 0.0 for 0, or np.float32(x)."
    )


def _fits(values: np.ndarray, dtype: np.dtype, name: str) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(columns.promote(values, dtype, name), values, equal_nan=True)
