"""The rows of many Parquet files: by position, and file by file for lanes."""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxdata._adapters.stream import LaneTurn
from jaxdata._elements.arrow import arrow_types
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats import indexing
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.record_file import RUN_BYTES, RUN_RECORDS, Mark, RecordRun, Runs
from jaxdata._sources.parquet.file import MOST_AT_ONCE, ParquetFile, read_footers
from jaxdata._storage.content import Spool
from jaxdata._storage.files import stamp
from jaxdata._threads import pool
from jaxdata._threads.memo import Memo

_BYTES_AT_ONCE = 1 << 28
# Groups stay in memory until there are this many, and they take this much.
_RECENT_GROUPS, _RECENT_BYTES = 2, 1 << 26


class RowRange(NamedTuple):
    """Rows `start` up to `stop` of a file that should hold `total`. By default, all of it."""

    file: ParquetFile
    start: int = 0
    stop: int | None = None
    total: int | None = None

    def bounds(self) -> np.ndarray:
        """Where each row group of the file starts, and then its length."""
        path, found = self.file.path, sum(self.file.groups)
        if self.total not in (None, found):
            raise ValueError(f"{path} holds {found} records, but should hold {self.total}.")
        return np.cumsum([0, *self.file.groups])


class ParquetRows:
    """Runs of rows, end to end. A file is first touched when it must be counted or read.

    Parquet cannot be read a row at a time, so the last few groups that `decode` gave are kept. So
    that a shuffle does not decode a group for each row, others then go to a temporary file.
    """

    def __init__(self, name: str, runs: Sequence[Any], decode: Callable[..., pa.Table]) -> None:
        self._name, self.runs, self._decode = name, [RowRange(*run) for run in runs], decode
        self._memo, self._spool, self._lock = Memo(), Spool(), threading.Lock()
        # These three have a path and the number of a group for their key.
        self._held = weakref.WeakValueDictionary[Any, Any]()
        self._recent = collections.OrderedDict[Any, Any]()
        self._spooled = dict[Any, tuple[int, int]]()
        self._recent_bytes = self._jumps = self._taken = self._last = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._name, self.runs, self._decode)

    @property
    def _starts(self) -> np.ndarray:
        def count() -> np.ndarray:
            indexing.index_all([run.file for run in self.runs if run.stop is None])
            return np.cumsum([0, *((run.stop or len(run.file)) - run.start for run in self.runs)])

        return self._memo.get(None, count)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def find(self, index: int) -> tuple[ParquetFile, int]:
        """The file of a row, and its number there."""
        owner = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.runs[owner].file, int(index - self._starts[owner] + self.runs[owner].start)

    def streams(self, parse: Any, spec: Tree, options: Any, **more: Any) -> list[RecordStream]:
        """`parse` takes a table."""
        return [
            RecordStream(_InOrder(run, self), parse, spec, options, run.start, run.stop, **more)
            for run in self.runs
        ]

    def take(self, indices: np.ndarray) -> pa.Table:
        """The rows at `indices`, in that order."""
        order = np.argsort(indices, kind="stable")
        visits, back = list(self._visits(indices[order])), np.argsort(order, kind="stable")
        inner = np.concatenate([rows for _, _, rows in visits])
        scattered = self._is_scattered(indices - inner[back])
        # Only groups that must come from a store are worth fetching side by side.
        sizes = [
            (file.path.size or 0) // len(file.groups)
            for file, number, _ in visits
            if file.path.remote and not self._has((file.path, number))
        ]
        threads = min(len(sizes), MOST_AT_ONCE, _BYTES_AT_ONCE // max([1, *sizes]))
        pieces = indexing.in_parallel(
            lambda visit: self._table(visit[0], visit[1], scattered).take(visit[2]), visits, threads
        )
        table = pieces[0]
        if len(pieces) > 1:  # Each group has dictionaries of its own.
            kind = pa.struct(table.schema)
            plain = self._memo.get(pa.Schema, lambda: pa.schema(arrow_types.plain(kind)))
            table = pa.concat_tables(p if p.schema == plain else p.cast(plain) for p in pieces)
        return table if (np.diff(order) > 0).all() else table.take(back)

    def _visits(self, rising: np.ndarray) -> Iterator[tuple[ParquetFile, int, np.ndarray]]:
        """Each group once, as its file and number, with the rows that are wanted of it."""
        touched = _divided(rising, self._starts)
        read_footers([self.runs[owner].file for owner, _ in touched])
        for owner, inner in touched:
            run = self.runs[owner]
            for number, rows in _divided(inner + run.start, run.bounds()):
                yield run.file, number, rows

    def _is_scattered(self, starts: np.ndarray) -> bool:
        """Whether reads jump back among the groups more often than new passes explain.

        Threads may bring neighbouring reads out of order, so between reads only a far jump counts.
        """
        self._jumps += int((np.diff(starts) < 0).sum() + (starts[0] < self._last - len(self) // 8))
        self._last, self._taken = int(starts[-1]), self._taken + len(starts)
        return self._jumps > 2 + 2 * self._taken // len(self)

    def group(self, file: ParquetFile, number: int) -> Callable[[], pa.Table]:
        """It decodes the group once for all who hold it."""
        made = functools.partial(Memo().get, None, functools.partial(self._decode, file, number))
        with self._lock:
            return self._held.setdefault((file.path, number), made)

    def _has(self, key: tuple[str, int]) -> bool:
        return key in self._recent or key in self._spooled

    def _table(self, file: ParquetFile, number: int, scattered: bool) -> pa.Table:
        if (key := (file.path, number)) in self._spooled:
            return pa.ipc.open_stream(self._spool.view(*self._spooled[key])).read_all()
        table = (group := self.group(file, number))()
        with self._lock:
            if self._has(key):
                return table
            while len(self._recent) >= _RECENT_GROUPS and self._recent_bytes >= _RECENT_BYTES:
                if scattered:
                    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                        writer.write_table(table)
                    self._spooled[key] = self._spool.append(self._name, [sink.getvalue()])
                    return table
                self._recent_bytes -= self._recent.popitem(last=False)[1]().nbytes
            self._recent[key] = group
            self._recent_bytes += table.nbytes
        return table

    def forget_recent(self) -> None:
        with self._lock:
            self._recent.clear()
            self._recent_bytes = 0


class ParquetRecords(ParquetRows):
    """One record in each row, as tfds writes them. It stands where `Shards` does for others."""

    @staticmethod
    def decode(file: ParquetFile, group: int) -> pa.Table:
        file.prepare(["data"])
        return file.read(group, ["data"])

    def read(self, indices: np.ndarray) -> list[bytes]:
        return self.take(indices)[0].to_pylist()

    def fingerprint(self) -> list[Any]:
        return [(stamp(run.file.path), run.start, run.stop) for run in self.runs]

    def streams(self, parse: Any, spec: Tree, options: Any, **more: Any) -> list[RecordStream]:
        return super().streams(functools.partial(_parsed, parse), spec, options, **more)


def _parsed(parse: Callable[[list[bytes]], Any], rows: pa.Table) -> Any:
    return parse(rows[0].to_pylist())


class _InOrder:
    """A file for `RecordStream`. Lanes that share it share its decoded groups."""

    def __init__(self, run: RowRange, rows: ParquetRows) -> None:
        self.path, self._run, self._rows = run.file.path, run, rows

    def __len__(self) -> int:
        return len(self._run.file)

    def where(self, mark: Mark, record: Any) -> str:
        return f"row {mark[0]} of {self.path}"

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        run = self._run
        if not run.file.is_read:  # Footers would add up, file after file.
            run = run._replace(file=ParquetFile(self.path))
        for number, (first, end) in enumerate(itertools.pairwise(run.bounds().tolist())):
            rows = range(max(first, mark[0] if mark else run.start), min(end, run.stop or end))
            if not (rows := rows[turn.among(rows.start)]):
                continue
            group = self._rows.group(run.file, number)
            row_bytes = group().nbytes // (end - first) + 1
            step = min(RUN_BYTES // pool.crowd() // row_bytes + 1, RUN_RECORDS)
            for some in (rows[at : at + step] for at in range(0, len(rows), step)):
                taken = group().take(np.arange(some.start, some.stop, some.step) - first)
                yield RecordRun(list(zip(some)), taken, row_bytes * len(some))


def _divided(rising: np.ndarray, starts: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The number of each part that some places lie in, with those places from its start."""
    cuts = np.searchsorted(rising, starts)
    reached = np.flatnonzero(cuts[1:] > cuts[:-1]).tolist()
    return [(part, rising[cuts[part] : cuts[part + 1]] - starts[part]) for part in reached]
