"""Brings rows of unequal shape to one: `pad_to` and `padded_batch`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._plan import columns, stages, trees
from jaxdata._plan.columns import Column, Columns
from jaxdata._plan.trees import Spec, Tree

Shape = tuple[int | None, ...]
_MOST_BYTES = 1 << 34


def _filled(
    shape: tuple[int, ...], rows: Sequence[np.ndarray], value: Any, name: str
) -> np.ndarray:
    dtype = rows[0].dtype
    if Spec(shape, dtype).nbytes > _MOST_BYTES:
        raise ValueError(f"Padding {name} to {shape} would take over 16 GiB. Use a smaller length.")
    if not trees.is_numeric(dtype):
        item = next((row.flat[0] for row in rows if row.size), "")
        blank = item[:0] if isinstance(item, str | bytes) else None
        return np.full(shape, value if isinstance(value, str | bytes) else blank, dtype)
    if not (value is None or trees.is_numeric(np.asarray(value).dtype)) or np.ndim(value):
        raise TypeError(f"The padding value for {name} must be one number. Got {value!r}.")
    out = columns.aligned_empty(shape, dtype)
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


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """`shapes` and `values` are None, one for every field, or trees like an element."""

    shapes: Any
    values: Any

    def batch(self, rows: Columns, length: int | None = None, declared: Tree = None) -> Tree:
        """One batch. Sizes that `shapes` leaves open become `length`, or the largest.

        Where `shapes` says nothing, `length` is for what varies in the specs `declared`, or
        without those for the first axis.
        """
        leaves, treedef = jax.tree.flatten(rows)
        specs = jax.tree.leaves(declared) or [None] * len(leaves)
        batched = []
        for column, spec, wanted, value, name in zip(leaves, specs, *self._each(rows), strict=True):
            each = _of_one_rank(columns.rows_of(column), name)
            largest = tuple(map(max, zip(*{row.shape for row in each}, strict=True)))
            fixed = _shape(wanted, len(largest), name)
            if wanted is None and length is not None and largest:
                fixed = spec.shape if spec else (None, *largest[1:])
            shape = [
                n if n is not None else length or m for n, m in zip(fixed, largest, strict=True)
            ]
            if any(n < m for n, m in zip(shape, largest, strict=True)):
                raise ValueError(
                    f"A row of {name} has the shape {largest}, more than the padded shape "
                    f"{tuple(shape)}. Raise that in padded_shapes, or cut rows with pad_to."
                )
            out = _filled((len(each), *shape), each, value, name)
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


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedBatch(stages.Batch):
    padding: Padding
    element: Callable[[], Tree]
    """Gives the specs of the parent's elements."""

    on_host = True

    def finish(self, rows: Columns, count: int) -> Columns:
        """`count` batches, from all their rows."""
        size = len(jax.tree.leaves(rows)[0]) // count
        parts = (columns.part(rows, i * size, (i + 1) * size) for i in range(count))
        made = [self.padding.batch(informed(part, self.element)) for part in parts]
        if count == 1:
            return jax.tree.map(lambda array: array[None], made[0])
        return columns.stack(made, "padded_batch")

    def describe(self) -> str:
        return f"padded_{super().describe()}"


@dataclasses.dataclass(frozen=True, eq=False)
class PadTo(stages.Unary):
    """`lengths` maps a path of keys to a length. The empty path is the whole element."""

    lengths: Mapping[tuple[Any, ...], int]
    value: Any
    element: Callable[[], Tree]

    on_host = True

    def finish(self, rows: Columns, _: int) -> Columns:
        """Takes columns, or one element's specs."""
        rows = informed(rows, self.element)
        for path, length in self.lengths.items():
            rows = self._pad(rows, path, length, ())
        return rows

    def _pad(self, tree: Tree, path: tuple[Any, ...], length: int, above: tuple[Any, ...]) -> Tree:
        if not path:
            if not jax.tree_util.all_leaves([tree]):
                raise TypeError("These elements have fields, so pass pad_to({field: length}).")
            return self._column(tree, length, "the element")
        key, name = path[0], "/".join(map(str, (*above, path[0])))
        if not isinstance(tree, dict):
            raise TypeError(
                f"pad_to needs a dict to find {name!r} in. For bare arrays, pass pad_to({length})."
            )
        if key not in tree:
            raise KeyError(f"pad_to finds no field {name!r}. The fields are {list(tree)}.")
        if path[1:]:
            return {**tree, key: self._pad(tree[key], path[1:], length, (*above, key))}
        leaves, treedef = jax.tree.flatten(tree[key])
        pairs = [self._column(leaf, length, f"field {name!r}") for leaf in leaves]
        padded, valid = treedef.unflatten([pair[0] for pair in pairs]), pairs[0][1]
        if isinstance(valid, np.ndarray) and any((valid != pair[1]).any() for pair in pairs):
            raise ValueError(f"The fields of {name!r} differ in length. Name each one in pad_to.")
        if isinstance(padded, dict) and "bbox" in padded:  # Where `augment` looks for it.
            return {**tree, key: _with_mask(padded, "bbox_valid", valid)}
        return _with_mask({**tree, key: padded}, f"{key}_valid", valid)

    def _column(self, column: Column | Spec, length: int, name: str) -> tuple[Any, Any]:
        spec = column if isinstance(column, Spec) else columns.spec_of(column, 1)
        if not spec.shape:
            raise ValueError(f"pad_to pads along the first axis, and {name} has none.")
        if isinstance(column, Spec):
            return Spec((length, *spec.shape[1:]), spec.dtype), Spec((length,), np.dtype(bool))
        rows = columns.rows_of(column)
        # An empty Python list says nothing of the other axes, or of the dtype.
        known = [row for row in rows if len(row)] or [max(rows, key=lambda row: row.shape[1:])]
        if len(inner := {row.shape[1:] for row in known}) > 1:
            raise ValueError(
                f"pad_to pads the first axis of {name}, but its others differ too: {sorted(inner)}."
            )
        out = _filled((len(rows), length, *inner.pop()), known, self.value, name)
        for target, row in zip(out, rows, strict=True):
            if len(row):
                target[: len(row)] = row[:length]
        return out, np.arange(length) < np.array([len(row) for row in rows])[:, None]

    def describe(self) -> str:
        shown = {"/".join(map(str, path)): length for path, length in self.lengths.items()}
        return f"pad_to({shown.get('', shown)})"


def _with_mask(tree: dict[Any, Any], name: str, valid: Any) -> dict[Any, Any]:
    """Adds the mask, and keeps False what an earlier one cleared.

    An earlier one keeps any further axes, as for the joints of each person.
    """
    if name not in tree:
        return {**tree, name: valid}
    if isinstance(valid, Spec):
        return {**tree, name: Spec((*valid.shape, *tree[name].shape[1:]), valid.dtype)}
    rows = columns.rows_of(tree[name])
    inner = {row.shape[1:] for row in rows if row.shape != (0,)} or {()}
    if len(inner) > 1 or any(not row.ndim or (row.size and row.dtype != bool) for row in rows):
        raise ValueError(
            f"pad_to adds a field {name!r}, but there is one, and it is not bools with an entry "
            "for each row. Make it that, or rename it."
        )
    masks = np.zeros((*valid.shape, *inner.pop()), bool)
    masks[valid] = True
    for mask, earlier in zip(masks, rows, strict=True):
        if earlier.size:
            mask[: len(earlier)] &= earlier[: len(mask)]
    return {**tree, name: masks}
