"""The source of `read_parquet`.

Parquet cannot be read a row at a time. So that a shuffle does not decode a whole row group for
each row, a group that is read out of order goes to a temporary file, uncompressed.
"""

import collections
import copy
import re
import threading
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from jaxdata._elements.arrow import arrow_columns, arrow_types
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import column_names
from jaxdata._sources.file_source import FileSource
from jaxdata._sources.tables import parquet_folders, parquet_schema
from jaxdata._sources.tables.parquet_file import ParquetFile
from jaxdata._storage import paths
from jaxdata._storage.content import Spool
from jaxdata._storage.limits import Refused

_RECENT_GROUPS = 2
_SAMPLED_BYTES = 1 << 28


class Parquet(FileSource):
    max_readers = 1  # Reads that come in order decode each group once.

    def __init__(self, path: paths.Paths, asked: Any, dtypes: Any, fill: Any) -> None:
        asked, dtypes = column_names.check(asked), arrow_columns.dtypes_of(dtypes)
        fill = arrow_columns.by_column(fill, "fill")
        found, keys, evolves = parquet_folders.find(path)
        options = (asked, repr(dtypes), repr(fill)) if dtypes or fill else asked
        super().__init__("read_parquet", found, options)
        self._spool = Spool()
        self._tables = [ParquetFile(name, self._spool) for name in found]
        stored = list(
            dict.fromkeys(
                n for t in self._tables[: None if evolves else 1] for n in _stored_names(t)
            )
        )
        known = list(dict.fromkeys([*self._tables[0].schema.names, *stored, *keys]))
        chosen = {f: column_names.require(f, known, found[0]) for f in asked or [*stored, *keys]}
        if not chosen:
            raise ValueError(f"{found[0]} has no columns.")
        dtypes, fill = (_by_field(given, list(chosen)) for given in (dtypes, fill))
        self._keys = {
            field: parquet_folders.typed(keys[name], field in dtypes)
            for field, name in chosen.items()
            if name in keys and name not in stored
        }
        fields = [field for field in chosen if field not in self._keys]
        self._names = [self._names_in(table, fields, asked, evolves) for table in self._tables]
        self._groups = [
            (at, n) for at, t in enumerate(self._tables) for n, rows in enumerate(t.groups) if rows
        ]
        self._starts = np.cumsum([0, *(self._tables[at].groups[n] for at, n in self._groups)])
        self.stored = int(self._starts[-1])
        self._nbytes = sum(
            self._tables[at].nbytes(n, list(self._names[at].values())) for at, n in self._groups
        )
        survey, kinds = arrow_types.Survey(), {}
        for field in fields:
            files = [(t, own.get(field)) for t, own in zip(self._tables, self._names, strict=True)]
            kinds[field] = parquet_schema.join(field, files, survey, dtypes)
        self._schema = pa.schema(kinds)
        for field, values in self._keys.items():
            survey.see(values, field)
            kinds[field] = values.type
        self._records = arrow_columns.Records(pa.struct(kinds), survey, dtypes, fill)
        self._forget()

    def _forget(self) -> None:
        self._decoding = threading.Lock()
        self._recent: collections.OrderedDict[int, pa.Table] = collections.OrderedDict()
        self._spooled: dict[int, tuple[int, int]] = {}
        self._jumps = self._taken = self._last = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(["_decoding", "_recent", "_spooled"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def _names_in(
        self, table: ParquetFile, fields: list[str], asked: Any, evolves: bool
    ) -> dict[str, str]:
        """What one file calls each field."""
        if evolves:
            fields = [field for field in fields if column_names.find(field, table.schema.names)]
        if asked or evolves:
            own = [column_names.require(field, table.schema.names, table.path) for field in fields]
        else:
            own = column_names.match_all(fields, _stored_names(table), table.path, self._files[0])
        for name in own:
            if table.schema.names.count(name) > 1 or own.count(name) > 1:
                raise ValueError(f"{table.path}: column {name!r} is there, or asked for, twice.")
        table.keep_nanoseconds(own)
        return dict(zip(fields, own, strict=True))

    def spec(self) -> Tree:
        return self._records.spec

    def nbytes(self) -> int | None:
        specs = jax.tree.leaves(self.spec())
        if any(None in spec.shape for spec in specs):
            return None
        # Dictionaries hide how long the texts are, so allow each its Python object at least.
        texts = sum(spec.nbytes for spec in specs if spec.dtype == object)
        return self.fixed_bytes() + (self._nbytes + 8 * texts * len(self) if texts else 0)

    def columns(self) -> Columns:
        whole = super().columns()
        self._recent.clear()
        return whole

    def sample(self, indices: np.ndarray) -> Columns:
        # Each of the rows could cost a whole group.
        return self.read(indices if self._nbytes <= _SAMPLED_BYTES else indices[:1])

    def only(self, field: str) -> "Parquet":
        kept = [f for f in self._schema.names if f"{field}/".startswith(f"{f}/")]
        narrow = copy.copy(self)
        narrow._schema = pa.schema(map(self._schema.field, kept))
        narrow._names = [{f: own[f] for f in kept if f in own} for own in self._names]
        return narrow

    def locate_stored(self, index: int) -> str:
        group = int(np.searchsorted(self._starts, index, side="right")) - 1
        at, number = self._groups[group]
        row = sum(self._tables[at].groups[:number]) + index - self._starts[group]
        return f"row {row} of {self._files[at]}"

    def read_stored(self, indices: np.ndarray) -> Columns:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        order = np.argsort(owners, kind="stable")
        scattered = len(self._groups) > _RECENT_GROUPS and self._is_scattered(owners)
        pieces = []
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            group = int(owners[rows[0]])
            pieces.append(self._table(group, scattered).take(indices[rows] - self._starts[group]))
        table = pieces[0]
        if len(pieces) > 1 and self._schema:  # Each group has dictionaries of its own.
            table = pa.concat_tables(
                [p if p.schema == self._schema else p.cast(self._schema) for p in pieces]
            )
            table = table.take(np.argsort(order))
        parts = zip(self._schema.names, table.columns, strict=False)
        cells = {f: c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for f, c in parts}
        files = [self._groups[group][0] for group in owners.tolist()] if self._keys else []
        cells |= {field: values.take(files) for field, values in self._keys.items()}
        records = pa.StructArray.from_arrays(cells.values(), list(cells))
        return self._records.located(records, lambda row: self.locate_stored(int(indices[row])))

    def _is_scattered(self, owners: np.ndarray) -> bool:
        """Whether reads jump back among the groups more often than new passes explain."""
        self._jumps += int((np.diff(owners, prepend=self._last) < 0).sum())
        self._last, self._taken = int(owners[-1]), self._taken + len(owners)
        return bool(self._jumps > 2 + 2 * self._taken // self.stored)

    def _table(self, group: int, scattered: bool) -> pa.Table:
        if group not in self._spooled:
            with self._decoding:
                if group in self._recent:
                    return self._recent[group]
                if group not in self._spooled:
                    table = self._decode(group)
                    if not scattered:
                        self._recent[group] = table
                        if len(self._recent) > _RECENT_GROUPS:
                            self._recent.popitem(last=False)
                        return table
                    self._spooled[group] = self._spool.append(self.name, [_stream(table)])
        return pa.ipc.open_stream(self._spool.view(*self._spooled[group])).read_all()

    def _decode(self, group: int) -> pa.Table:
        """In one piece, and of the types that all files share, but for dictionaries of text."""
        at, number = self._groups[group]
        file, own = self._tables[at], self._names[at]
        table = file.read(number, list(own.values())) if own else None
        cells = {}
        for field in self._schema or [pa.field("", pa.null())]:
            if table and field.name in own:
                column = table[own[field.name]]
            else:
                column = pa.chunked_array([pa.nulls(file.groups[number])])
            coded = pa.types.is_dictionary(column.type) and column.num_chunks == 1
            if (arrow_types.plain(column.type) if coded else column.type) != field.type:
                try:
                    column = pa.chunked_array(
                        [arrow_columns.cast(c, field.type) for c in column.chunks]
                    )
                except pa.ArrowException as error:
                    raise Refused(
                        f"Cannot read {file.path}: column {field.name!r} does not fit in "
                        f"{field.type}, as other files need ({error}). Choose its type in dtypes."
                    ) from None
            cells[field.name] = column.combine_chunks() if column.num_chunks > 1 else column
        return pa.table(cells)


def _stream(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _by_field(given: dict[str, Any], fields: list[str]) -> dict[str, Any]:
    return {column_names.find(name, fields) or name: value for name, value in given.items()}


def _stored_names(table: ParquetFile) -> list[str]:
    """Without the unnamed index that pandas adds."""
    return [name for name in table.schema.names if not re.fullmatch(r"__index_level_\d+__", name)]
