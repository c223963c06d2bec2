"""Keeps a CSV's columns: in memory if they are few bytes, or else in a temporary file."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from jaxdata._plan import columns, trees
from jaxdata._runtime import machine
from jaxdata._sources.formats.content import Spool

HELD_BYTES = 1 << 24
_TEXT_OBJECT_BYTES = 57  # A str without its characters, and a pointer to it.

Parsed: TypeAlias = np.ndarray | pa.ChunkedArray
Stored: TypeAlias = np.ndarray | pa.LargeStringArray


class _Spilled(NamedTuple):
    length: int
    spans: list[tuple[int, int]]


Piece: TypeAlias = pa.Array | _Spilled


class Shelf:
    """Holds the text of all columns until their types are known, so that one at most is in use."""

    def __init__(self, name: str) -> None:
        self._name, self._spool, self._end = name, Spool(), 0
        self._room = min(HELD_BYTES, machine.host_budget())
        self.spilled = False

    def put(self, cells: pa.Array) -> Piece:
        self._room -= cells.nbytes
        if self._room >= 0 or not len(cells):
            return cells
        spans = [self._spool.append(self._name, part) for part in _parts(pa.chunked_array([cells]))]
        self.spilled, self._end = True, sum(spans[-1])
        return _Spilled(len(cells), spans)

    def get(self, pieces: Iterable[Piece]) -> pa.ChunkedArray:
        view = self._spool.view(0, self._end) if self.spilled else memoryview(b"")
        text = np.dtype(object)
        chunks = [_mapped(view, text, *p) if isinstance(p, _Spilled) else p for p in pieces]
        return pa.chunked_array(chunks, pa.large_string())


def keep(name: str, parsed: Iterable[Parsed], large: bool) -> list[Stored]:
    """Takes one column at a time."""
    if not large:
        return [_own(column) for column in parsed]
    spool, layouts = Spool(), []
    for column in parsed:
        spans = [spool.append(name, part) for part in _parts(column)]
        layouts.append((dtype_of(column), len(column), spans))
        del column
        pa.default_memory_pool().release_unused()
    # One map serves all, since each would hold a file descriptor.
    view = spool.view(0, max((sum(spans[-1]) for *_, spans in layouts), default=0))
    return [_mapped(view, *layout) for layout in layouts]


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


def _parts(column: Parsed) -> list[Iterable[Any]]:
    """The bytes of the values, in pieces; for text, those of the offsets first."""
    if not dtype_of(column).hasobject:
        return [[np.ascontiguousarray(column).view(np.uint8)]]
    if isinstance(column, np.ndarray):
        column = pa.chunked_array([column], pa.large_string())
    chunks = [chunk for chunk in column.chunks if len(chunk)]

    def offsets() -> Iterator[np.ndarray]:
        end = 0
        yield np.zeros(8, np.uint8)
        for own in map(_offsets, chunks):
            yield (own[1:] + (end - own[0])).view(np.uint8)
            end += own[-1] - own[0]

    def characters() -> Iterator[Any]:
        for chunk in chunks:
            own = _offsets(chunk)
            yield (chunk.buffers()[2] or b"")[int(own[0]) : int(own[-1])]

    return [offsets(), characters()]


def _offsets(text: pa.Array) -> np.ndarray:
    return np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)


def _mapped(view: memoryview, dtype: np.dtype, length: int, spans: list[tuple[int, int]]) -> Stored:
    parts = [view[start : start + size] for start, size in spans]
    if not dtype.hasobject:
        return np.frombuffer(parts[0], np.uint8).view(dtype)
    return pa.Array.from_buffers(pa.large_string(), length, [None, *map(pa.py_buffer, parts)])
