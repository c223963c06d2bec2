"""What the types of Arrow's columns come to, and what only their values can tell."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_is = pa.types


def plain(kind: Any) -> pa.DataType:
    """The type that stands for all its encodings, and that has room for over 2 GB."""
    if _is.is_primitive(kind):
        return pa.timestamp(kind.unit) if _is.is_timestamp(kind) else kind
    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if _is.is_dictionary(kind):
        return plain(kind.value_type)
    if _is.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if _is.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type), kind.list_size)
    if _is.is_list(kind) or _is.is_large_list(kind) or _is.is_map(kind):
        return pa.large_list(plain(kind.field(0).type))
    if _is.is_string(kind) or _is.is_string_view(kind):
        return pa.large_string()
    if _is.is_binary(kind) or _is.is_binary_view(kind) or _is.is_fixed_size_binary(kind):
        return pa.large_binary()
    return kind


def replaced(kind: Any, which: Callable[[Any], bool], other: pa.DataType) -> pa.DataType:
    """A plain type, with `other` for some of the types of single values in it."""
    if _is.is_struct(kind):
        return pa.struct({field.name: replaced(field.type, which, other) for field in kind})
    if is_list(kind):
        return pa.large_list(replaced(kind.value_type, which, other))
    return other if which(kind) else kind


def tensors(kind: Any, path: str = "") -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors in a type, which are stored flat."""
    if isinstance(kind, pa.FixedShapeTensorType):
        order = list(kind.permutation or [])
        return {path: tuple(kind.shape)} if order == sorted(order) else {}
    found: dict[str, tuple[int, ...]] = {}
    for field in map(kind.field, range(kind.num_fields)):
        found |= tensors(field.type, below(path, field.name) if _is.is_struct(kind) else path)
    return found


def below(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def is_list(kind: pa.DataType) -> bool:
    return _is.is_large_list(kind) or _is.is_list(kind) or _is.is_fixed_size_list(kind)


def items(array: Any) -> tuple[pa.Array, np.ndarray]:
    """The items of all lists, and how many each has. A null list has none, or nulls if fixed."""
    flat = array.flatten()
    if not _is.is_fixed_size_list(array.type):
        return flat, pc.list_value_length(array).fill_null(0).to_numpy()
    if array.null_count:
        valid = np.repeat(array.is_valid().to_numpy(zero_copy_only=False), array.type.list_size)
        flat = flat.take(pa.array(np.cumsum(valid) - 1, mask=~valid))
    return flat, np.full(len(array), array.type.list_size)


def leaves(data: Any) -> Iterator[pa.Array]:
    """The arrays of single values in a table or a nested array."""
    if isinstance(data, pa.Table):
        parts = [chunk for column in data.columns for chunk in column.chunks]
    elif data.type.num_fields:
        parts = data.flatten() if pa.types.is_struct(data.type) else [data.values]
    else:
        yield data
        return
    for part in parts:
        yield from leaves(part)


@dataclasses.dataclass
class FieldStats:
    """Facts about fields, each named by a path such as `"objects/label"`."""

    holes: set[str] = dataclasses.field(default_factory=set)
    """Those with a missing value."""
    uneven: set[str] = dataclasses.field(default_factory=set)
    """Those with lists of unequal length in one row."""
    sizes: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)
    """The length of a field's first list that is not empty, under so many other lists."""
    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """Of tensors, which are stored flat."""

    def see(self, array: Any, path: str, rank: int = 0, rows: np.ndarray | None = None) -> None:
        """Takes in an array of a plain type. Within lists, `rows` has the row of each item."""
        if _is.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                self.see(child, below(path, field.name), rank, rows)
        elif is_list(array.type):
            flat, counts = items(array)
            rows = np.arange(len(counts)) if rows is None else rows
            if counts.any():
                self.sizes.setdefault((path, rank), int(counts[counts > 0][0]))
            if ((np.diff(rows) == 0) & (np.diff(counts) != 0)).any():
                self.uneven.add(path)
            self.see(
                flat, path, rank + 1, np.repeat(rows, counts) if flat.type.num_fields else None
            )
        elif array.null_count:
            self.holes.add(path)

    def is_text(self, kind: Any, path: str, rank: int, asked: bool) -> bool:
        """Whether a field under `rank` lists is kept as JSON text, or `str` was `asked` and can
        mean nothing else. Lists in a list of objects, such as tool calls, need no asking."""
        depth = 0
        while is_list(kind):
            kind, depth = kind.value_type, depth + 1
        if asked and (_is.is_struct(kind) or (depth and rank + depth > 1)):
            return True
        unseen = _is.is_struct(kind) and (path, rank) not in self.sizes
        return bool(rank and depth) and (unseen or path in self.uneven)
