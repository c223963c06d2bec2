"""Turns the arrays, lists and specs that users give into columns and `Spec`s."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._elements import buffers, columns, libraries, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._storage.urls import Url
from jaxdata._threads import machine


def slices(tree: Tree) -> Columns:
    """For `from_tensor_slices`. A memmap or a huge array is not copied."""

    def convert(value: Any, name: str) -> Column:
        value = libraries.unmasked(value, name)
        if is_numbers(value) and (
            isinstance(value, np.memmap) or value.nbytes > machine.host_budget()
        ):
            return value
        return column(value, name, "Pass an array or a list; for one element, use from_tensors.")

    return _columns(tree, "from_tensor_slices", convert)


def series(tree: Tree, size: int) -> Columns:
    """For `from_windows`. No array is copied."""

    def convert(value: Any, name: str) -> np.ndarray:
        value = libraries.unmasked(value, name)
        rows = value if is_numbers(value) else column(value, name, "Pass an array or a list.")
        if not isinstance(rows, np.ndarray):
            raise ValueError(f"from_windows needs rows of one shape, and those of {name} differ.")
        if len(rows) < size:
            raise ValueError(f"A window of {size} does not fit in the {len(rows)} rows of {name}.")
        return rows

    return _columns(tree, "from_windows", convert)


def single(tree: Tree) -> Columns:
    """For `from_tensors`."""
    return _columns(tree, "from_tensors", lambda value, _: columns.to_array(value)[None])


def _columns(tree: Tree, verb: str, convert: Callable[[Any, str], Column]) -> Columns:
    if libraries.is_instance(tree, "pandas", "DataFrame") and len(set(tree.dtypes)) > 1:
        raise TypeError(f"The table's columns differ in dtype. Pass {verb}(dict(table)).")
    leaves, treedef = trees.flatten(tree)
    if not leaves:
        raise ValueError(f"{verb} needs at least one array. Got {tree!r}.")
    names = trees.field_names(treedef)
    made = list(map(convert, leaves, names))
    for rows, name in zip(made, names, strict=True):
        if len(rows) != len(made[0]):
            raise ValueError(
                f"{verb} needs fields of one length, but {names[0]} has "
                f"{len(made[0])} rows and {name} has {len(rows)}."
            )
    return treedef.unflatten(made)


def is_numbers(value: Any) -> bool:
    """Whether it can serve as a column as it is."""
    has_rows = isinstance(value, np.ndarray) and value.ndim > 0
    return has_rows and trees.is_numeric(value.dtype) and value.dtype.isnative


def column(value: Any, name: str, advice: str) -> Column:
    """A private copy, with a row for each item. `advice` is for a value that has no items."""
    if isinstance(value, list):
        return _from_rows(value, name)
    array = value if is_numbers(value) else columns.to_array(value)
    if not array.ndim:
        kind = type(value).__name__
        raise ValueError(f"Rows lie along the first axis, and {name} ({kind}) has none. {advice}")
    if not trees.is_numeric(array.dtype):
        return _from_rows(array, name) if array.dtype == object and array.ndim == 1 else array
    return buffers.copy(array)


def _from_rows(rows: Sequence[Any] | np.ndarray, name: str) -> Column:
    kinds = set(map(type, rows))
    if any(issubclass(kind, dict) for kind in kinds):
        raise TypeError(
            f"A list is one array, and {name} is a list of dicts. Pass a dict of lists, "
            "or use Dataset.from_source(the_list)."
        )
    if kinds and kinds <= {str, bytes, Url}:
        return columns.objects(list(rows))
    if kinds <= {int, float} or kinds == {bool}:
        return columns.to_array(list(rows))
    if kinds == {np.ndarray} and (runs := columns.Runs.of(list(rows))):
        return runs if (stacked := runs.stacked()) is runs else buffers.copy(stacked)
    if all(issubclass(kind, os.PathLike | str) for kind in kinds):
        return columns.objects([str(os.fspath(row)) for row in rows])
    return columns.stack([columns.to_array(row) for row in rows], name)


def specs(signature: Tree, argument: str) -> Tree:
    """From a tree of anything with a shape and a dtype."""
    leaves, treedef = trees.flatten(signature)
    made = []
    for leaf, name in zip(leaves, trees.field_names(treedef), strict=True):
        if isinstance(leaf, type) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise TypeError(
                f"{argument} needs a shape and a dtype for {name}, as in "
                f"jd.Spec((None, 3), np.float32). Got {leaf!r}."
            )
        dtype = np.dtype(getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype))
        shape = tuple(None if size is None or size < 0 else int(size) for size in leaf.shape)
        made.append(Spec(shape, np.dtype(object) if dtype.kind in "SUT" else dtype))
    return treedef.unflatten(made)


def has_shape(shape: tuple[int | None, ...], spec: Spec) -> bool:
    sizes = zip(shape, spec.shape, strict=False)
    return len(shape) == len(spec.shape) and all(stated in (n, None) for n, stated in sizes)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """None if that would change more than the last digits of a float."""
    if array.dtype == dtype:
        return array
    if not (trees.is_numeric(array.dtype) and trees.is_numeric(dtype)):
        return None
    with np.errstate(all="ignore"):
        made = array.astype(dtype)
    same = made == array if dtype.kind in "biu" else np.isfinite(made) == np.isfinite(array)
    return made if same.all() else None
