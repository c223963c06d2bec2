"""Sources for arrays and ranges."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, libraries, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._memory.arrays import Arrays
from jaxdata._threads import machine
from jaxdata.source import Source


class Range(Source):
    instant = True

    def __init__(self, numbers: range, dtype: np.dtype) -> None:
        self.name = f"range({numbers.start}, {numbers.stop}, {numbers.step})"
        self._numbers, self._dtype = numbers, dtype
        if numbers and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if not all(limits.min <= end <= limits.max for end in (numbers[0], numbers[-1])):
                raise ValueError(f"{self.name} does not fit in {dtype}. Use a wider output_type.")

    def __len__(self) -> int:
        return len(self._numbers)

    def read(self, indices: np.ndarray) -> Columns:
        return (self._numbers.start + indices * self._numbers.step).astype(self._dtype, copy=False)

    def spec(self) -> Tree:
        return Spec((), self._dtype)

    def fingerprint(self) -> Any:
        return self._numbers, self._dtype.name


class Windows(Arrays):
    """Overlapping views, which would grow many times over if they were made resident."""

    def __init__(self, series: Columns, size: int, stride: int) -> None:
        def windows(column: np.ndarray) -> np.ndarray:
            view = np.lib.stride_tricks.sliding_window_view(column, size, axis=0)
            return np.moveaxis(view, -1, 1)[::stride]

        super().__init__(jax.tree.map(windows, series), f"from_windows({size}, {stride})")
        self._identity = (series, size, stride)
        self.overlap = (size - 1) // stride
        """With how many of the next windows each one shares a row."""

    def fingerprint(self) -> Any:
        return self._identity

    def sequences(self) -> None:
        return None

    def nbytes(self) -> None:
        return None


def slices(tree: Tree) -> Arrays:
    return Arrays(_columns(tree, "from_tensor_slices", _column), "from_tensor_slices")


def windows(tree: Tree, size: int, stride: int) -> Windows:
    def series(value: Any, name: str) -> np.ndarray:
        value = libraries.unmasked(value, name)
        shared = isinstance(value, np.ndarray) and value.ndim and trees.is_numeric(value.dtype)
        column = value if shared and value.dtype.isnative else _column(value, name)
        if not isinstance(column, np.ndarray):
            raise ValueError(f"from_windows needs rows of one shape, and those of {name} differ.")
        if len(column) < size:
            raise ValueError(
                f"A window of {size} does not fit in the {len(column)} rows of {name}."
            )
        return column

    return Windows(_columns(tree, "from_windows", series), size, stride)


def _columns(tree: Tree, verb: str, convert: Callable[[Any, str], Column]) -> Columns:
    leaves, treedef = _fields(tree, verb)
    names = trees.field_names(treedef)
    made = [convert(leaf, name) for leaf, name in zip(leaves, names, strict=True)]
    for column, name in zip(made, names, strict=True):
        if len(column) != len(made[0]):
            raise ValueError(
                f"{verb} needs fields of one length, but {names[0]} has "
                f"{len(made[0])} rows and {name} has {len(column)}."
            )
    return treedef.unflatten(made)


def single(tree: Tree) -> Arrays:
    leaves, treedef = _fields(tree, "from_tensors")
    return Arrays(treedef.unflatten([columns.to_array(x)[None] for x in leaves]), "from_tensors")


def _fields(tree: Tree, verb: str) -> tuple[list[Any], Any]:
    if libraries.is_instance(tree, "pandas", "DataFrame") and len(set(tree.dtypes)) > 1:
        raise TypeError(f"The table's columns differ in dtype. Pass {verb}(dict(table)).")
    leaves, treedef = trees.flatten(tree)
    if not leaves:
        raise ValueError(f"{verb} needs at least one array. Got {tree!r}.")
    return leaves, treedef


def _column(value: Any, name: str) -> Column:
    value = libraries.unmasked(value, name)
    if isinstance(value, np.ndarray) and value.ndim and trees.is_numeric(value.dtype):
        # What is not copied is read as it is at the time.
        shared = isinstance(value, np.memmap) or value.nbytes > machine.host_budget()
        if shared and value.dtype.isnative:
            return value
        return _aligned_copy(value)
    if isinstance(value, list):
        return _from_rows(value, name)
    array = columns.to_array(value)
    if not array.ndim:
        raise ValueError(
            f"from_tensor_slices slices along the first axis, and {name} ({type(value).__name__}) "
            "has none. Pass an array or a list; for one element, use from_tensors."
        )
    if array.dtype == object and array.ndim == 1:
        return _from_rows(array, name)
    return _aligned_copy(array) if trees.is_numeric(array.dtype) else array


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = columns.aligned_empty(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def _from_rows(rows: Sequence[Any] | np.ndarray, name: str) -> Column:
    kinds = set(map(type, rows))
    if any(issubclass(kind, dict) for kind in kinds):
        raise TypeError(
            f"A list is one array, and {name} is a list of dicts. Pass a dict of lists, "
            "or use Dataset.from_source(the_list)."
        )
    if kinds and kinds <= {str, bytes}:
        return columns.objects(list(rows))
    if not kinds or (kinds <= {int, float} or kinds == {bool}):
        return columns.to_array(list(rows))
    if all(issubclass(kind, os.PathLike | str) for kind in kinds):
        return columns.objects([str(os.fspath(row)) for row in rows])
    return columns.stack([columns.to_array(row) for row in rows], name)
