"""Many elements at once, on the host.

*Columns* are a pytree with the structure of one element, whose leaves have a leading axis of
rows. A leaf is a numeric array, an object array of text, or `Ragged` where rows differ in shape.
"""

import dataclasses
import itertools
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._elements import buffers, libraries, trees
from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._threads.memo import cached_property

Columns = Any
# A device copies fewer bytes than this in less time than it takes to align them.
_LEAST_ALIGNED = 1 << 12
_NUMBERS = (np.number, float)
_EXACT_IN_FLOAT32 = 1 << 24

WHOLE = np.dtype(np.float64, metadata={"whole": True})
"""Floats among which are integers, stored so for the sake of NaN or of others. They must not round.

It equals float64, so only `is_whole` tells the two apart.
"""


def is_whole(dtype: Any) -> bool:
    return getattr(dtype, "metadata", None) == WHOLE.metadata


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """A column whose rows differ in shape. `rows` is an object array that holds one array each."""

    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def nbytes(self) -> int:
        return sum(map(operator.attrgetter("nbytes"), self.rows.flat))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.rows[index]


class Runs(Ragged):
    """Ragged rows of one axis, end to end in one array. Row i is `bounds[i]:bounds[i + 1]`."""

    values: np.ndarray
    bounds: np.ndarray

    def __init__(self, values: np.ndarray, sizes: np.ndarray) -> None:
        vars(self).update(values=values, bounds=np.concatenate([[0], np.cumsum(sizes)]))

    @classmethod
    def of(cls, rows: Sequence[np.ndarray]) -> "Runs | None":
        """A copy of the rows, if all have one axis and the same plain dtype."""
        (rank, dtype), *others = set(map(operator.attrgetter("ndim", "dtype"), rows))
        if others or rank != 1 or not is_plain(rows[0]) or dtype == WHOLE:
            return None
        return cls(np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows)))

    @cached_property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        return objects([self.values[a:b] for a, b in itertools.pairwise(self.bounds.tolist())])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self),)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (self.values, np.diff(self.bounds))

    def part(self, start: int, stop: int) -> "Runs":
        bounds = self.bounds[start : stop + 1]
        return Runs(self.values[bounds[0] : bounds[-1]], np.diff(bounds))

    def stacked(self) -> "Column":
        """One array, if the rows are equally long."""
        sizes = np.diff(self.bounds)
        return self if (sizes != sizes[0]).any() else self.values.reshape(len(sizes), sizes[0])


@dataclasses.dataclass(frozen=True, eq=False)
class LazyGather:
    """Rows of a column that is in memory. They are gathered where they are needed, or not at all.

    `take`, `part`, `fold` and `merge` move only the indices. All else needs `gathered` first.
    """

    column: Any
    """An array, or from `pages` what has its `shape`, `dtype` and indexing."""
    indices: np.ndarray
    table: Any
    """The column's copy on the devices, or None."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape + self.column.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype

    def __getitem__(self, index: Any) -> "LazyGather":
        return self.at(self.indices[index])

    def at(self, indices: np.ndarray) -> "LazyGather":
        return LazyGather(self.column, indices, self.table)


Column = np.ndarray | Ragged


def gathered(columns: Columns) -> Columns:
    return jax.tree.map(
        lambda c: take(c.column, c.indices) if isinstance(c, LazyGather) else c, columns
    )


def spec_of(column: Column | LazyGather, axes: int = 0) -> trees.Spec:
    """The shape and dtype of a column, without its first `axes` axes."""
    if not isinstance(column, Ragged):
        return trees.Spec(column.shape[axes:], column.dtype)
    if isinstance(column, Runs):
        sizes = np.unique(np.diff(column.bounds)).tolist()
        size = sizes[0] if len(sizes) == 1 else None
        return trees.Spec((*column.shape[axes:], size), column.values.dtype)
    rows = column.rows.ravel()
    shape = trees.common_shape(row.shape for row in rows)
    return trees.Spec(column.shape[axes:] + shape, rows[0].dtype)


def objects(values: Sequence[Any]) -> np.ndarray:
    """A one-axis object array of exactly these values, whatever they are."""
    return np.fromiter(values, object, len(values))


def stack_rows(rows: Sequence[np.ndarray]) -> Column:
    """One column from one array for each row. Ragged rows are kept, not copied."""
    shape = rows[0].shape
    if any(row.shape != shape for row in rows):
        return Ragged(objects(rows))
    if not trees.is_numeric(rows[0].dtype):
        return np.stack(rows)
    if not shape or rows[0].nbytes * len(rows) < _LEAST_ALIGNED:
        return np.array(rows, rows[0].dtype)
    out = buffers.empty((len(rows), *shape), rows[0].dtype)
    np.concatenate(rows, out=out.reshape(len(rows) * shape[0], *shape[1:]))
    return out


def stack_field(rows: list[np.ndarray], name: str) -> Column:
    """`stack_rows` for rows whose dtypes may differ. `name` is for the error if they must not."""
    return stack_rows(unify(rows, name))


def take(column: Any, indices: np.ndarray) -> Any:
    """Copies out the rows at `indices`, which are in range and may have several axes."""
    if isinstance(column, Runs) and indices.ndim == 1 and indices.size:
        sizes = column.bounds[indices + 1] - column.bounds[indices]
        return Runs(np.concatenate(column.rows[indices].tolist()), sizes).stacked()
    if isinstance(column, Ragged):
        flat = stack_rows([row.copy() for row in column.rows[indices.ravel()]])
        return fold(flat, indices.shape)
    if not isinstance(column, np.ndarray):
        return column[indices]
    small = column[:1].nbytes * indices.size < _LEAST_ALIGNED
    if small or not (trees.is_numeric(column.dtype) and column.flags.c_contiguous):
        return np.asarray(column[indices])  # np.take would first copy a strided column whole.
    out = buffers.empty(indices.shape + column.shape[1:], column.dtype)
    return np.take(np.asarray(column), indices, axis=0, out=out, mode="clip")


def fold(column: Any, lead: tuple[int, ...]) -> Any:
    """Reshapes the axis of rows into the axes `lead`."""
    if isinstance(column, LazyGather):
        return column.at(column.indices.reshape(lead + column.indices.shape[1:]))
    if isinstance(column, Ragged):
        return Ragged(column.rows.reshape(lead))
    return column.reshape(lead + column.shape[1:])


def rows_of(column: Column) -> list[np.ndarray]:
    """Each row as an array, even where it is one number or one text."""
    if isinstance(column, Ragged):
        return list(column.rows)
    return [column[i, ...] for i in range(len(column))]


def row(columns: Columns, index: Any) -> Tree:
    """One element, as views."""
    return jax.tree.map(lambda column: column[index], columns)


def elements(rows: Columns) -> list[Tree]:
    """Each row as an element. They are copies, so that one keeps no others alive."""
    leaves, treedef = jax.tree.flatten(rows)
    each = ([row.copy() for row in rows_of(leaf)] for leaf in leaves)
    return [treedef.unflatten(row) for row in zip(*each, strict=True)]


def part(columns: Columns, start: int, stop: int) -> Columns:
    """Some neighbouring rows, as views."""

    def cut(column: Any) -> Any:
        if isinstance(column, Runs) and start < len(column) and start < stop:
            return column.part(start, stop)
        return Ragged(column.rows[start:stop]) if isinstance(column, Ragged) else column[start:stop]

    return jax.tree.map(cut, columns)


def take_all(columns: Columns, indices: np.ndarray) -> Columns:
    return jax.tree.map(lambda column: take(column, indices), columns)


def nbytes(columns: Columns) -> int:
    """The memory that columns take, with their text."""
    total = 0
    for column in jax.tree.leaves(columns):
        if isinstance(column, np.ndarray) and column.dtype.hasobject:
            total += sum(map(sys.getsizeof, column.flat))
        else:
            total += (column.indices if isinstance(column, LazyGather) else column).nbytes
    return total


def is_plain(value: Any) -> bool:
    """Whether this is an array of numbers that needs no conversion."""
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative


def to_array(value: Any) -> np.ndarray:
    """A private NumPy copy of one field. Text and unknown objects go into an object array."""
    if is_plain(value):
        return value.copy()  # The common cases skip the slower checks below.
    if isinstance(value, _NUMBERS) or (type(value) is int and abs(value) < 2**63):
        return np.array(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | bytes):
        return objects([value.item() if isinstance(value, np.generic) else value]).reshape(())
    if isinstance(value, list | tuple):
        return _from_list(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OverflowError(f"{value} does not fit in 64 bits. Store it as text or as a float.")
    if isinstance(value, jax.Array) and trees.is_key(value.dtype):
        value = jax.random.key_data(value)
    array = libraries.to_numpy(value)
    if array.dtype.kind in "SUT":
        return array.astype(object)
    if array.dtype.kind == "f":
        promoted = [promote(ints, array.dtype, "a table") for ints in libraries.integers(value)]
        array = _marked_alike([array, *promoted])[0]
    return array.astype(array.dtype.newbyteorder("="))


def _from_list(values: Sequence[Any]) -> np.ndarray:
    if {type(value) for value in values} in ({int}, {float}, {int, float}, {bool}, set()):
        array = np.array(values)
        if array.dtype.kind in "biu":
            return array
        if array.dtype.kind == "f" and float in map(type, values):
            large = np.flatnonzero(np.abs(array) > _EXACT_IN_FLOAT32).tolist()
            integers = [to_array(values[i]) for i in large if type(values[i]) is int]
            return _marked_alike([array, *(promote(n, array.dtype, "a list") for n in integers)])[0]
    column = stack_field([to_array(v) for v in values], "a list") if values else np.empty(0)
    if isinstance(column, Ragged):
        raise ValueError(
            "A list is one array, but the items of this one differ in shape. "
            "Use a tuple or a dict to keep them apart."
        )
    return column


def capture(element: Tree) -> Tree:
    """A private NumPy copy of an element, so that its maker may reuse its buffers."""
    leaves, treedef = trees.flatten(element)
    return treedef.unflatten([to_array(leaf) for leaf in leaves])


def stack(elements: Sequence[Tree], origin: str) -> Columns:
    """Columns from captured elements. `origin` says where they came from, for errors."""
    treedef, fields = by_field(elements, origin)
    return treedef.unflatten([stack_field(rows, name) for name, rows in fields])


def merge(parts: Sequence[Columns], order: np.ndarray | None, origin: str) -> Columns:
    """Joins columns end to end, and takes the rows at `order`, or all."""
    treedef, fields = by_field(parts, origin)
    merged = [_end_to_end(pieces, name) for name, pieces in fields]
    return treedef.unflatten(merged if order is None else [take(c, order) for c in merged])


def _end_to_end(pieces: list[Any], name: str) -> Any:
    first = pieces[0]
    if LazyGather in map(type, pieces):
        if len({(id(getattr(p, "column", p)), p.shape[1:]) for p in pieces}) == 1:
            return first.at(np.concatenate([piece.indices for piece in pieces]))
        joins = all(hasattr(getattr(piece, "column", None), "joined") for piece in pieces)
        if joins and len({(piece.shape[1:], piece.dtype) for piece in pieces}) == 1:
            return first.column.joined(pieces)
        pieces = gathered(pieces)
    if all(isinstance(p, np.ndarray) and p.shape[1:] == first.shape[1:] for p in pieces):
        return _joined(unify(pieces, name))
    return stack_field([row for piece in pieces for row in rows_of(piece)], name)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    if not trees.is_numeric(pieces[0].dtype):
        return np.concatenate(pieces)
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    return np.concatenate(pieces, out=buffers.empty(shape, pieces[0].dtype))


def still_whole(made: Columns, inputs: Columns) -> Columns:
    """Marks the `WHOLE` inputs that a function has passed on, one plain float at a time."""
    wholes = [c for c in jax.tree.leaves(inputs) if is_whole(getattr(c, "dtype", None))]

    def marked(column: Any) -> Column:
        if isinstance(column, Ragged) or column.dtype != WHOLE:
            return column
        same = any(np.array_equal(column, whole, equal_nan=True) for whole in wholes)
        return column.view(WHOLE) if same else column

    return jax.tree.map(marked, made) if wholes else made


def by_field(parts: Sequence[Tree], origin: str) -> tuple[TreeDef, list[tuple[str, list[Any]]]]:
    """The common structure of trees, and for each field its name and its value in each."""
    flat = [jax.tree.flatten(part) for part in parts]
    treedef = flat[0][1]
    for _, other in flat:
        if other != treedef:
            raise ValueError(
                f"The elements of {origin} differ in structure: {trees.outline(treedef)} and "
                f"{trees.outline(other)}. Give every element the same fields."
            )
    fields = zip(trees.field_names(treedef), *(leaves for leaves, _ in flat), strict=True)
    return treedef, [(f"{name} of {origin}", values) for name, *values in fields]


def common_spec(specs: list[Tree], origin: str) -> Tree:
    """The spec that fits the elements of all `specs`."""
    treedef, fields = by_field(specs, origin)
    return treedef.unflatten(
        trees.Spec(
            trees.common_shape(spec.shape for spec in each),
            common_dtype({spec.dtype for spec in each}, name),
        )
        for name, each in fields
    )


def unify(rows: list[np.ndarray], name: str) -> list[np.ndarray]:
    """The arrays in one dtype."""
    if len({row.dtype for row in rows}) > 1:
        # An empty Python list has no dtype of its own.
        dtypes = {row.dtype for row in rows if row.size} or {rows[0].dtype}
        dtype = common_dtype(dtypes, name)
        rows = [promote(row, dtype, name) for row in rows]
    return _marked_alike(rows)


def _marked_alike(arrays: list[np.ndarray]) -> list[np.ndarray]:
    if arrays[0].dtype == WHOLE and any(array.dtype.metadata for array in arrays):
        return [array.view(WHOLE) for array in arrays]
    return arrays


def promote(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """`array` in the dtype of its neighbours. No integer rounds, here or later on a device."""
    if array.dtype == dtype:
        return array
    cast = array.astype(dtype)
    if array.dtype.kind not in "iu" or dtype.kind != "f":
        return cast
    with np.errstate(invalid="ignore"):
        # The largest integer rounds up out of range, and some processors clip it back.
        rounded = array[
            (cast.astype(array.dtype) != array) | (cast >= np.iinfo(array.dtype).max + 1.0)
        ]
    if rounded.size:
        raise ValueError(
            f"The values in {name} mix floats with the integer {rounded[0]}, which {dtype} would "
            "round. Give them all one dtype, or keep the integers in a field of their own."
        )
    return cast.view(WHOLE) if dtype == WHOLE and (cast.astype(np.float32) != cast).any() else cast


def common_dtype(dtypes: set[np.dtype], name: str) -> np.dtype:
    """The dtype for all, where that cannot hide a mistake such as uint8 beside float32."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if len({narrow_dtype(dtype) for dtype in dtypes}) > 1 and dtypes != _PYTHON_NUMBERS:
        found = " and ".join(sorted("text" if d.kind == "O" else d.name for d in dtypes))
        raise TypeError(f"The values in {name} mix {found}. Cast them all to one dtype.")
    return np.result_type(*dtypes)


_PYTHON_NUMBERS = {np.dtype(np.int64), np.dtype(np.float64)}
_NARROW = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}


def narrow_dtype(dtype: np.dtype) -> np.dtype:
    """What a dtype becomes on a device when JAX's 64-bit mode is off."""
    return _NARROW.get(dtype, dtype)
