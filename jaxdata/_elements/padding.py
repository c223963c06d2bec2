"""Pads rows of unequal shape into one batch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import buffers, columns, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree

Shape = tuple[int | None, ...]
_MOST_BYTES = 1 << 34


def filled(shape: tuple[int, ...], rows: Sequence[np.ndarray], value: Any, name: str) -> np.ndarray:
    dtype = rows[0].dtype
    if Spec(shape, dtype).nbytes > _MOST_BYTES:
        raise ValueError(f"Padding {name} to {shape} would take over 16 GiB. Use a smaller length.")
    if not trees.is_numeric(dtype):
        item = next((row.flat[0] for row in rows if row.size), "")
        blank = item[:0] if isinstance(item, str | bytes) else None
        return np.full(shape, value if isinstance(value, str | bytes) else blank, dtype)
    if not (value is None or trees.is_numeric(np.asarray(value).dtype)) or np.ndim(value):
        raise TypeError(f"The padding value for {name} must be one number. Got {value!r}.")
    out = buffers.empty(shape, dtype)
    with np.errstate(all="ignore"):
        out[...] = fill = np.asarray(value or 0).astype(dtype)
    if dtype.kind in "biu" and fill != (value or 0):
        raise ValueError(f"The padding value {value} does not fit in {dtype}, the dtype of {name}.")
    return out


def informed(rows: Columns, element: Callable[[], Tree]) -> Columns:
    """Gives a column of nothing but empty lists the dtype and the other axes of its field."""

    def blank(column: Any) -> bool:
        if isinstance(column, columns.Ragged):
            return all(row.shape == (0,) for row in column.rows)
        return isinstance(column, np.ndarray) and column.shape[1:] == (0,)

    def shaped(column: Column, spec: Spec) -> Column:
        if not (blank(column) and spec.shape):
            return column
        return np.empty((len(column), 0, *(size or 0 for size in spec.shape[1:])), spec.dtype)

    return jax.tree.map(shaped, rows, element()) if any(map(blank, jax.tree.leaves(rows))) else rows


class Known(NamedTuple):
    """The specs of an element, if there are any. Those from a sample are not `certain`."""

    element: Tree = None
    certain: bool = False


_UNKNOWN = Known()


def _first_open(largest: tuple[int, ...], sampled: Spec | None) -> Shape:
    """Opens the first axis that varied in the sample or differs from it, or with none the first."""
    for axis, size in enumerate(largest):
        if sampled is None or sampled.shape[axis : axis + 1] != (size,):
            return (*largest[:axis], None, *largest[axis + 1 :])
    return largest


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """`shapes` and `values` are None, one for every field, or trees like an element."""

    shapes: Any
    values: Any

    def batch(self, rows: Columns, length: int | None = None, known: Known = _UNKNOWN) -> Tree:
        """One batch. Sizes that `shapes` leaves open become `length`, or the largest.

        Where `shapes` says nothing, `length` is for the axes that `known` leaves open.
        """
        leaves, treedef = jax.tree.flatten(rows)
        specs = jax.tree.leaves(known.element) or [None] * len(leaves)
        batched = []
        for column, spec, wanted, value, name in zip(leaves, specs, *self._each(rows), strict=True):
            each = _of_one_rank(columns.rows_of(column), name)
            largest = tuple(map(max, zip(*{row.shape for row in each}, strict=True)))
            fixed = _shape(wanted, len(largest), name)
            if wanted is None and length is not None and largest:
                fixed = spec.shape if known.certain else _first_open(largest, spec)
            shape = [
                n if n is not None else length or m for n, m in zip(fixed, largest, strict=True)
            ]
            if any(n < m for n, m in zip(shape, largest, strict=True)):
                raise ValueError(
                    f"A row of {name} has the shape {largest}, more than the padded shape "
                    f"{tuple(shape)}. Raise that in padded_shapes, or cut rows with pad_to."
                )
            out = filled((len(each), *shape), each, value, name)
            if len(shape) == 1:
                for target, row in zip(out, each, strict=True):
                    target[: len(row)] = row
            else:
                for index, row in enumerate(each):
                    out[index : index + 1][:, *map(slice, row.shape)] = row
            batched.append(out)
        return treedef.unflatten(batched)

    def spec(self, element: Tree, size: int | None) -> Tree:
        specs, treedef = jax.tree.flatten(element)
        padded = []
        for spec, wanted, _, name in zip(specs, *self._each(element), strict=True):
            fixed = _shape(wanted, len(spec.shape), name)
            shape = (m if n is None else n for n, m in zip(fixed, spec.shape, strict=True))
            padded.append(Spec((size, *shape), spec.dtype))
        return treedef.unflatten(padded)

    def _each(self, element: Tree) -> tuple[list[Any], list[Any], Sequence[str]]:
        names = trees.field_names(jax.tree.structure(element))
        shapes = _spread(self.shapes, element, "padded_shapes")
        return shapes, _spread(self.values, element, "padding_values"), names


def _of_one_rank(rows: list[np.ndarray], name: str) -> list[np.ndarray]:
    ranks = {row.ndim for row in rows}
    if len(ranks) == 1:
        return rows
    # An empty Python list says nothing of the other axes.
    rows = [row.reshape((0,) * max(ranks)) if row.shape == (0,) else row for row in rows]
    if len({row.ndim for row in rows}) > 1:
        raise ValueError(f"The rows of {name} differ in rank, so they cannot be padded.")
    return rows


def _spread(given: Any, element: Tree, argument: str) -> list[Any]:
    """What `given` says for each leaf of `element`. A dict may leave fields out."""
    if isinstance(element, dict) and isinstance(given, Mapping):
        if unknown := [key for key in given if key not in element]:
            raise ValueError(f"{argument} names {unknown}, but the fields are {list(element)}.")
        return [
            x for key in sorted(element) for x in _spread(given.get(key), element[key], argument)
        ]
    if isinstance(element, tuple) and isinstance(given, tuple):
        if len(given) != len(element):
            raise ValueError(f"{argument} has {len(given)} items, and an element {len(element)}.")
        return [x for pair in zip(given, element, strict=True) for x in _spread(*pair, argument)]
    return [given] * len(jax.tree.leaves(element))


def _shape(wanted: Any, rank: int, name: str) -> Shape:
    if wanted is None:
        return (None,) * rank
    shape = tuple(wanted) if np.iterable(wanted) else (wanted,)
    if len(shape) != rank or not all(n is None or isinstance(n, int | np.integer) for n in shape):
        raise ValueError(
            f"padded_shapes gives {wanted!r} for {name}, which has {rank} axes. "
            "Give a size or None for each axis."
        )
    return tuple(None if n is None or n < 0 else int(n) for n in shape)
