"""The rows of many Parquet files: by position, and file by file for lanes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jaxdata._adapters.stream import LaneTurn
from jaxdata._elements.arrow import arrow_types
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats import indexing
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.formats.record_file import RUN_BYTES, RUN_RECORDS, Mark, RecordRun, Runs
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._sources.parquet.row_groups import Decode, RowGroups
from jaxdata._storage.files import stamp
from jaxdata._threads import pool
from jaxdata._threads.memo import Memo

_MOST_AT_ONCE, _BYTES_AT_ONCE = 64, 1 << 28


class RowRange(NamedTuple):
    """Rows `start` up to `stop` of a file that should hold `total`. By default, all of it."""

    file: ParquetFile
    start: int = 0
    stop: int | None = None
    total: int | None = None

    def bounds(self) -> np.ndarray:
        """Where each row group of the file starts, and then its length."""
        if self.total not in (None, found := sum(self.file.groups)):
            raise ValueError(
                f"{self.file.path} holds {found} records, but should hold {self.total}."
            )
        return np.cumsum([0, *self.file.groups])


class _Visit(NamedTuple):
    """Some rows of one group, and their places in a read."""

    file: ParquetFile
    group: int
    rows: np.ndarray
    places: np.ndarray


def read_footers(files: Sequence[ParquetFile]) -> None:
    if unread := [file for file in files if not file.is_read]:
        threads = _MOST_AT_ONCE if unread[0].path.remote else 1
        indexing.in_parallel(lambda file: file.groups, unread, threads)


class ParquetRows:
    """Runs of rows, end to end. A file is first touched when it must be counted or read."""

    def __init__(self, name: str, runs: Sequence[RowRange], decode: Decode) -> None:
        self.runs, self.groups, self._memo = runs, RowGroups(name, decode), Memo()
        self._jumps = self._taken = self._last = 0

    @property
    def _starts(self) -> np.ndarray:
        return self._memo.get(None, self._count)

    def _count(self) -> np.ndarray:
        indexing.index_all([run.file for run in self.runs if run.stop is None])
        return np.cumsum([0, *((run.stop or len(run.file)) - run.start for run in self.runs)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def find(self, index: int) -> tuple[ParquetFile, int]:
        """The file of a row, and its number there."""
        owner = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.runs[owner].file, int(index - self._starts[owner] + self.runs[owner].start)

    def fingerprint(self) -> list[Any]:
        return [(stamp(run.file.path), run.start, run.stop) for run in self.runs]

    def streams(
        self, parse: Callable[[Any], Columns], spec: Tree, options: Any
    ) -> list[RecordStream]:
        """`parse` takes a table."""
        return [
            RecordStream(_InOrder(run, self.groups), parse, spec, options, run.start, run.stop)
            for run in self.runs
        ]

    def take(self, indices: np.ndarray) -> pa.Table:
        """The rows at `indices`, in that order."""
        visits = list(self._visits(indices))
        order = np.argsort(np.concatenate([visit.places for visit in visits]), kind="stable")
        starts = indices - np.concatenate([visit.rows for visit in visits])[order]
        scattered = self._is_scattered(starts)

        def piece(visit: _Visit) -> pa.Table:
            return self.groups.table(visit.file, visit.group, scattered).take(visit.rows)

        pieces = indexing.in_parallel(piece, visits, self._threads(visits))
        if len(pieces) > 1:  # Each group has dictionaries of its own.
            stored = pieces[0].schema
            plain = self._memo.get(pa.Schema, lambda: _plain(stored))
            pieces = [each if each.schema == plain else each.cast(plain) for each in pieces]
        table = pa.concat_tables(pieces) if len(pieces) > 1 else pieces[0]
        return table if (np.diff(order) > 0).all() else table.take(order)

    def _visits(self, indices: np.ndarray) -> Iterator[_Visit]:
        order = np.argsort(indices, kind="stable")
        owners = np.searchsorted(self._starts, indices[order], side="right") - 1
        touched = _equal_runs(owners)
        read_footers([self.runs[owner].file for owner, _ in touched])
        for owner, some in touched:
            run, places = self.runs[owner], order[some]
            rows, bounds = indices[places] - self._starts[owner] + run.start, run.bounds()
            for group, own in _equal_runs(np.searchsorted(bounds, rows, side="right") - 1):
                yield _Visit(run.file, group, rows[own] - bounds[group], places[own])

    def _threads(self, visits: list[_Visit]) -> int:
        """Only groups that must come from a store are worth fetching side by side."""
        sizes = [
            (file.path.size or 0) // len(file.groups)
            for file, group, *_ in visits
            if file.path.remote and not self.groups.has(file, group)
        ]
        return min(len(sizes), _MOST_AT_ONCE, _BYTES_AT_ONCE // max([1, *sizes]))

    def _is_scattered(self, starts: np.ndarray) -> bool:
        """Whether reads jump back among the groups more often than new passes explain.

        Threads may bring neighbouring reads out of order, so between reads only a far jump counts.
        """
        self._jumps += int((np.diff(starts) < 0).sum() + (starts[0] < self._last - len(self) // 8))
        self._last, self._taken = int(starts[-1]), self._taken + len(starts)
        return self._jumps > 2 + 2 * self._taken // len(self)


class _InOrder:
    """A file for `RecordStream`. Lanes that share it share its decoded groups."""

    def __init__(self, run: RowRange, groups: RowGroups) -> None:
        self.path, self._run, self._groups = run.file.path, run, groups

    def __len__(self) -> int:
        return len(self._run.file)

    def where(self, mark: Mark, record: Any) -> str:
        return f"row {mark[0]} of {self.path}"

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        run = self._run
        if not run.file.is_read:  # Footers would add up, file after file.
            run = run._replace(file=ParquetFile(self.path))
        start = mark[0] if mark else run.start
        for number, (first, end) in enumerate(itertools.pairwise(run.bounds().tolist())):
            rows = range(max(first, start), min(end, run.stop or end))
            if not (rows := rows[turn.among(rows.start)]):
                continue
            group = self._groups.group(run.file, number)
            row_bytes = group.table.nbytes // (end - first) + 1
            step = min(RUN_BYTES // pool.crowd() // row_bytes + 1, RUN_RECORDS)
            for some in (rows[at : at + step] for at in range(0, len(rows), step)):
                taken = group.table.take(np.arange(some.start, some.stop, some.step) - first)
                yield RecordRun(list(zip(some)), taken, row_bytes * len(some))


def _plain(schema: pa.Schema) -> pa.Schema:
    return pa.schema({field.name: arrow_types.plain(field.type) for field in schema})


def _equal_runs(values: np.ndarray) -> list[tuple[int, slice]]:
    """Each of some rising values once, with where it stands."""
    if values[0] == values[-1]:
        return [(int(values[0]), slice(None))]
    cuts = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return [(int(values[start]), slice(start, stop)) for start, stop in itertools.pairwise(cuts)]
