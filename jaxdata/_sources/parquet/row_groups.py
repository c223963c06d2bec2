"""Decoded row groups. Parquet cannot be read a row at a time."""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._storage.content import Spool
from jaxdata._threads.memo import Memo

Key = tuple[str, int]
Decode = Callable[[ParquetFile, int], pa.Table]

# Groups stay in memory until there are this many, and they take this much.
_RECENT_GROUPS, _RECENT_BYTES = 2, 1 << 26


class RowGroup:
    """A row group, which is decoded once for all who hold it."""

    def __init__(self, decode: Callable[[], pa.Table]) -> None:
        self._decode, self._memo = decode, Memo()

    @property
    def table(self) -> pa.Table:
        return self._memo.get(None, self._decode)


class RowGroups:
    """Keeps the last few groups that `decode` gave. So that a shuffle does not decode a whole
    group for each row, those read out of order go to a temporary file, uncompressed."""

    def __init__(self, name: str, decode: Decode) -> None:
        self._name, self._decode = name, decode
        self._spool, self._lock = Spool(), threading.Lock()
        self._held: weakref.WeakValueDictionary[Key, RowGroup] = weakref.WeakValueDictionary()
        self._recent: collections.OrderedDict[Key, RowGroup] = collections.OrderedDict()
        self._spooled: dict[Key, tuple[int, int]] = {}
        self._recent_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self._name, self._decode)

    def group(self, file: ParquetFile, number: int) -> RowGroup:
        with self._lock:
            made = RowGroup(lambda: self._decode(file, number))
            return self._held.setdefault((file.path, number), made)

    def forget_recent(self) -> None:
        with self._lock:
            self._recent.clear()
            self._recent_bytes = 0

    def has(self, file: ParquetFile, number: int) -> bool:
        return (key := (file.path, number)) in self._spooled or key in self._recent

    def table(self, file: ParquetFile, number: int, scattered: bool) -> pa.Table:
        if (key := (file.path, number)) in self._spooled:
            return pa.ipc.open_stream(self._spool.view(*self._spooled[key])).read_all()
        group = self.group(file, number)
        table = group.table
        with self._lock:
            if key in self._recent or key in self._spooled:
                return table
            if scattered and self._is_full():
                self._spooled[key] = self._spool.append(self._name, [_stream(table)])
                return table
            while self._is_full():
                self._recent_bytes -= self._recent.popitem(last=False)[1].table.nbytes
            self._recent[key] = group
            self._recent_bytes += table.nbytes
        return table

    def _is_full(self) -> bool:
        return len(self._recent) >= _RECENT_GROUPS and self._recent_bytes >= _RECENT_BYTES


def _stream(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
