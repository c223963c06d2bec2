"""Keeps a CSV's parsed columns: in memory if they are few bytes, or else in a temporary file."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from jaxdata._plan import columns, trees
from jaxdata._runtime import machine
from jaxdata._sources.formats.content import Spool

HELD_BYTES = 1 << 24
_TEXT_OBJECT_BYTES = 57  # A str without its characters, and a pointer to it.

Parsed: TypeAlias = np.ndarray | pa.ChunkedArray
Stored: TypeAlias = np.ndarray | pa.LargeStringArray


def keep(name: str, parsed: Iterable[Parsed], text_bytes: int) -> list[Stored]:
    """Takes one column at a time. `text_bytes` is the size of all before they were parsed."""
    if text_bytes <= min(HELD_BYTES, machine.host_budget()) or not text_bytes:
        return [_own(column) for column in parsed]
    spool, layouts = Spool(), []
    for column in parsed:
        spans = [spool.append(name, [part]) for part in _parts(column)]
        layouts.append((dtype_of(column), len(column), spans))
    # One map serves all, since each would hold a file descriptor.
    view = spool.view(0, max((sum(spans[-1]) for *_, spans in layouts), default=0))
    return [
        _mapped(dtype, length, [view[start : start + size] for start, size in spans])
        for dtype, length, spans in layouts
    ]


def dtype_of(column: Parsed | Stored) -> np.dtype:
    return column.dtype if isinstance(column, np.ndarray) else np.dtype(object)


def take(column: Stored, indices: np.ndarray) -> Any:
    if isinstance(column, np.ndarray):
        return columns.take(column, indices)
    return whole(column.take(indices))


def whole(column: Stored) -> np.ndarray:
    return column if isinstance(column, np.ndarray) else column.to_numpy(zero_copy_only=False)


def nbytes(column: Stored) -> int:
    """About the size of `whole(column)`."""
    return column.nbytes + (
        0 if isinstance(column, np.ndarray) else _TEXT_OBJECT_BYTES * len(column)
    )


def _own(column: Parsed) -> np.ndarray:
    """A copy that holds none of pyarrow's memory."""
    if not isinstance(column, np.ndarray):
        return column.to_numpy()
    if not trees.is_numeric(column.dtype):
        return column.copy()
    copy = columns.aligned_empty(column.shape, column.dtype)
    copy[...] = column
    return copy


def _parts(column: Parsed) -> list[Any]:
    """The bytes of the values; for text, those of the offsets first."""
    if not dtype_of(column).hasobject:
        return [np.ascontiguousarray(column).view(np.uint8)]
    kind = pa.large_string()
    text = (
        pa.array(column, kind)
        if isinstance(column, np.ndarray)
        else pa.concat_arrays(column.chunks)
    )
    return [buffer or b"" for buffer in text.buffers()[1:]]


def _mapped(dtype: np.dtype, length: int, parts: list[memoryview]) -> Stored:
    if not dtype.hasobject:
        return np.frombuffer(parts[0], np.uint8).view(dtype)
    return pa.Array.from_buffers(pa.large_string(), length, [None, *map(pa.py_buffer, parts)])
