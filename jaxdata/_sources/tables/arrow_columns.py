"""From Arrow's types and arrays to specs and columns."""

import itertools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._plan import columns
from jaxdata._plan.columns import Columns, Ragged
from jaxdata._plan.trees import Spec, Tree

_is = pa.types


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type that stands for all its encodings."""
    if isinstance(kind, pa.FixedShapeTensorType) and not _permuted(kind):
        inner = kind.value_type
        for size in reversed(kind.shape):
            inner = pa.list_(inner, size)
        return inner
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if _is.is_dictionary(kind) else kind


def _permuted(kind: Any) -> bool:
    return list(kind.permutation or []) not in ([], list(range(len(kind.shape))))


def _is_list(kind: pa.DataType) -> bool:
    return _is.is_list(kind) or _is.is_large_list(kind) or _is.is_fixed_size_list(kind)


def _is_text(kind: pa.DataType) -> bool:
    return _is.is_string(kind) or _is.is_large_string(kind) or _is.is_string_view(kind)


def _is_bytes(kind: pa.DataType) -> bool:
    tests = _is.is_binary, _is.is_large_binary, _is.is_binary_view, _is.is_fixed_size_binary
    return any(test(kind) for test in tests)


def _item_type(kind: Any) -> pa.DataType:
    if _is.is_map(kind):
        return pa.struct([("key", kind.key_type), ("value", kind.item_type)])
    return kind.value_type


def spec(kind: pa.DataType, nulls: Collection[tuple[str, ...]], path: tuple[str, ...]) -> Tree:
    """A cell's spec. A list of structs is a dict of arrays. `nulls` has the leaves with nulls."""
    kind = plain_type(kind)
    if _is.is_struct(kind):
        return {field.name: spec(field.type, nulls, (*path, field.name)) for field in kind}
    if _is_list(kind) or _is.is_map(kind):
        size = kind.list_size if _is.is_fixed_size_list(kind) else None
        inner = spec(_item_type(kind), nulls, path)
        return jax.tree.map(lambda leaf: Spec((size, *leaf.shape), leaf.dtype), inner)
    if _is.is_integer(kind) or _is.is_boolean(kind):
        return Spec((), np.dtype(np.float64 if path in nulls else _numpy_dtype(kind)))
    if _is_text(kind) or _is_bytes(kind):
        return Spec((), np.dtype(object))
    if _is.is_decimal(kind) or _is.is_null(kind):
        return Spec((), np.dtype(np.float64))
    if _is.is_time(kind):
        return Spec((), np.dtype(f"timedelta64[{kind.unit}]"))
    if _is.is_floating(kind) or _is.is_temporal(kind):
        return Spec((), _numpy_dtype(kind))
    raise ValueError(f"column {'.'.join(path)!r} is of type {kind}. Leave it out of columns=[...]")


def _numpy_dtype(kind: pa.DataType) -> np.dtype:
    return pa.array([], kind).to_numpy(zero_copy_only=False).dtype


def _plain(array: Any) -> pa.Array:
    if isinstance(array.type, pa.FixedShapeTensorType) and not _permuted(array.type):
        values = array.storage.values[array.storage.offset * array.storage.type.list_size :]
        values = values[: len(array) * array.storage.type.list_size]
        for size in reversed(array.type.shape):
            values = pa.FixedSizeListArray.from_arrays(values, size)
        return values
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if _is.is_map(array.type):
        item = pa.field("item", array.type.field(0).type, nullable=False)
        return array.cast(pa.list_(item))
    return _plain(array.dictionary_decode()) if _is.is_dictionary(array.type) else array


def _items(array: Any) -> tuple[pa.Array, np.ndarray]:
    """The items of all lists, and how many each has. A null list has none, or nulls if fixed."""
    if _is.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = array.flatten()
        if array.null_count:
            valid = np.repeat(array.is_valid().to_numpy(zero_copy_only=False), size)
            items = items.take(pa.array(np.cumsum(valid) - 1, mask=~valid))
        return items, np.full(len(array), size)
    return array.flatten(), pc.list_value_length(array).fill_null(0).to_numpy()


def null_paths(array: pa.Array, path: tuple[str, ...]) -> set[tuple[str, ...]]:
    array = _plain(array)
    if _is.is_struct(array.type):
        children = zip(array.type, array.flatten(), strict=True)
        return {
            found for field, child in children for found in null_paths(child, (*path, field.name))
        }
    if _is_list(array.type):
        return null_paths(_items(array)[0], path)
    return {path} if array.null_count else set()


def convert(array: pa.Array, wanted: Tree, name: str) -> Columns:
    """Columns of their own memory, to the spec `wanted`."""
    array = _plain(array)
    if _is.is_struct(array.type):
        children = zip(array.type, array.flatten(), strict=True)
        return {field.name: convert(child, wanted[field.name], name) for field, child in children}
    if _is_list(array.type):
        items, counts = _items(array)
        inner = jax.tree.map(lambda leaf: Spec(leaf.shape[1:], leaf.dtype), wanted)
        return jax.tree.map(lambda flat: _rows(flat, counts, name), convert(items, inner, name))
    if _is_text(array.type) or _is_bytes(array.type):
        kind, empty = (pa.large_string(), "") if _is_text(array.type) else (pa.large_binary(), b"")
        return array.cast(kind).fill_null(empty).to_numpy(zero_copy_only=False)
    if _is.is_time(array.type):
        ticks = array.cast(pa.int32() if array.type.bit_width == 32 else pa.int64())
        array = ticks.cast(pa.int64()).cast(pa.duration(array.type.unit))
    elif wanted.dtype == np.float64 and not _is.is_floating(array.type):
        try:
            array = array.cast(pa.float64())
        except pa.ArrowInvalid:
            raise ValueError(
                f"column {name!r} must be float, as it has nulls or floats, and then its large "
                "integers would lose digits. Leave it out of columns=[...]"
            ) from None
    if array.null_count and wanted.dtype.kind in "biu":
        raise ValueError(f"column {name!r} has nulls, though the file's statistics say it has none")
    return array.to_numpy(zero_copy_only=False).astype(wanted.dtype)


def _rows(flat: columns.Column, counts: np.ndarray, name: str) -> columns.Column:
    if len(counts) and (counts == counts[0]).all() and not isinstance(flat, Ragged):
        return flat.reshape(len(counts), counts[0], *flat.shape[1:])
    if not len(counts):
        return np.empty((0, 0, *flat.shape[1:]), flat.dtype)  # type: ignore[union-attr]
    bounds = itertools.pairwise([0, *np.cumsum(counts).tolist()])
    if not isinstance(flat, Ragged):
        return Ragged(columns.objects([flat[start:stop] for start, stop in bounds]))
    like = flat.rows[0]
    rows = [
        columns.stack_rows(list(flat.rows[start:stop]))
        if stop > start
        else np.empty((0, *[0] * like.ndim), like.dtype)
        for start, stop in bounds
    ]
    if any(isinstance(row, Ragged) for row in rows):
        raise ValueError(
            f"a cell of column {name!r} holds lists of different lengths, which make no array. "
            "Leave it out of columns=[...]"
        )
    return columns.stack_rows(rows)  # type: ignore[arg-type]
