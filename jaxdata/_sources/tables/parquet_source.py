"""The source of `read_parquet`.

Parquet cannot be read a row at a time. So that a shuffle does not decode a whole row group for
each row, a group that is read out of order goes to a temporary file, uncompressed.
"""

import collections
import os
import re
import threading
import urllib.parse
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from jaxdata._plan import columns
from jaxdata._plan.columns import Columns
from jaxdata._plan.trees import Spec, Tree
from jaxdata._runtime import paths
from jaxdata._sources.file_source import FileSource
from jaxdata._sources.formats import file_sets
from jaxdata._sources.formats.content import Spool
from jaxdata._sources.tables import arrow_columns, names
from jaxdata._sources.tables.parquet_file import ParquetFile

_USUAL = r"\.(parquet|parq|pq)$"
_RECENT_GROUPS = 2


class _Group(NamedTuple):
    file: int
    number: int


class Parquet(FileSource):
    max_readers = 1  # Reads that come in order decode each group once.

    def __init__(self, path: paths.Paths, asked: tuple[str, ...] | None) -> None:
        found, keys = _find(path)
        super().__init__("read_parquet", found, asked)
        self._spool = Spool()
        self._tables = [ParquetFile(name, self._spool) for name in found]
        stored = _stored_names(self._tables[0])
        keys = {key: values for key, values in keys.items() if key not in stored}
        known = [*self._tables[0].schema.names, *keys]
        chosen = {f: names.require(f, known, found[0]) for f in asked or [*stored, *keys]}
        self._keys = {field: keys[name] for field, name in chosen.items() if name in keys}
        self._fields = [field for field in chosen if field not in self._keys]
        self._names = [self._names_in(table, asked) for table in self._tables]
        self._groups = [
            _Group(at, number)
            for at, table in enumerate(self._tables)
            for number, rows in enumerate(table.groups)
            if rows
        ]
        self._starts = np.cumsum([0, *(self._tables[at].groups[n] for at, n in self._groups)])
        self.stored = int(self._starts[-1])
        self._nbytes = sum(self._tables[at].nbytes(n, self._names[at]) for at, n in self._groups)
        self._spec = {field: self._spec_of(i) for i, field in enumerate(self._fields)}
        self._spec |= {field: Spec((), values.dtype) for field, values in self._keys.items()}
        if not jax.tree.leaves(self._spec):
            raise ValueError(f"{found[0]} has no columns.")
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

    def _names_in(self, table: ParquetFile, asked: tuple[str, ...] | None) -> list[str]:
        if asked:
            own = [names.require(field, table.schema.names, table.path) for field in self._fields]
        else:
            own = names.match_all(self._fields, _stored_names(table), table.path, self._files[0])
        for name in own:
            if table.schema.names.count(name) > 1 or own.count(name) > 1:
                raise ValueError(f"{table.path}: column {name!r} is there, or asked for, twice.")
        return own

    def _spec_of(self, at: int) -> Tree:
        field, files = self._fields[at], list(zip(self._tables, self._names, strict=True))
        nulls = {path for table, own in files for path in table.null_paths(own[at], field)}
        merged = None
        for table, own in files:
            kind = table.schema.field(own[at]).type
            try:
                spec = arrow_columns.spec(kind, nulls, (field,))
                merged = spec if merged is None else jax.tree.map(_widest, merged, spec)
            except (ValueError, TypeError) as error:
                first = self._tables[0].schema.field(self._names[0][at]).type
                differs = f"column {field!r} is {kind}, but {first} in {self._files[0]}"
                cause = error if merged is None else differs
                raise ValueError(f"Cannot read {table.path}: {cause}.") from None
        return merged

    def spec(self) -> Tree:
        return self._spec

    def nbytes(self) -> int | None:
        specs = jax.tree.leaves(self._spec)
        if any(None in spec.shape for spec in specs):
            return None
        # Dictionaries hide how long the texts are, so allow each its Python object at least.
        texts = sum(spec.nbytes for spec in specs if spec.dtype == object)
        return self.fixed_bytes() + (self._nbytes + 8 * texts * len(self) if texts else 0)

    def columns(self) -> Columns:
        whole = super().columns()
        self._recent.clear()
        return whole

    def locate_stored(self, index: int) -> str:
        group = int(np.searchsorted(self._starts, index, side="right")) - 1
        at, number = self._groups[group]
        row = sum(self._tables[at].groups[:number]) + index - self._starts[group]
        return f"row {row} of {self._files[at]}"

    def read_stored(self, indices: np.ndarray) -> Columns:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        order = np.argsort(owners, kind="stable")
        scattered = len(self._groups) > _RECENT_GROUPS and self._is_scattered(owners)
        by_schema: dict[Any, list[tuple[np.ndarray, pa.Table]]] = {}
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            group = int(owners[rows[0]])
            table = self._table(group, scattered).take(indices[rows] - self._starts[group])
            by_schema.setdefault(tuple(table.schema.types), []).append((rows, table))
        parts = [self._convert(pieces, indices) for pieces in by_schema.values()]
        order = np.concatenate([rows for pieces in by_schema.values() for rows, _ in pieces])
        made = columns.merge(parts, np.argsort(order), self.name) if self._fields else {}
        files = [self._groups[group].file for group in owners.tolist()] if self._keys else []
        return made | {field: values[files] for field, values in self._keys.items()}

    def _is_scattered(self, owners: np.ndarray) -> bool:
        """Whether reads jump back among the groups more often than new passes explain."""
        self._jumps += int((np.diff(owners, prepend=self._last) < 0).sum())
        self._last, self._taken = int(owners[-1]), self._taken + len(owners)
        return bool(self._jumps > 2 + 2 * self._taken // self.stored)

    def _convert(self, pieces: list[tuple[np.ndarray, pa.Table]], indices: np.ndarray) -> Columns:
        def convert(table: pa.Table) -> Columns:
            return {
                field: arrow_columns.convert(
                    table[field].combine_chunks(), self._spec[field], field
                )
                for field in self._fields
            }

        try:
            return convert(pa.concat_tables([table for _, table in pieces]))
        except ValueError:
            for rows, table in pieces:
                for at, index in enumerate(indices[rows].tolist()):
                    try:
                        convert(table[at : at + 1])
                    except ValueError as error:
                        where = self.locate_stored(index)
                        raise ValueError(f"Cannot read {where}: {error}.") from None
            raise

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
        at, number = self._groups[group]
        if not self._fields:
            return pa.table({"": pa.nulls(self._tables[at].groups[number])})
        table = self._tables[at].read(number, self._names[at])
        return pa.table([_takeable(column) for column in table.columns], self._fields)


def _takeable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In one piece, of a type that `take` supports and that has room for over 2 GB."""
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        column = column.cast(pa.large_string())
    elif pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        column = column.cast(pa.large_binary())
    elif pa.types.is_dictionary(kind):
        column = column.cast(kind.value_type)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _stream(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _widest(one: Spec, other: Spec) -> Spec:
    kinds = {one.dtype.kind, other.dtype.kind}
    if one.shape != other.shape or not (len(kinds) == 1 or kinds <= set("iuf")):
        raise TypeError
    return Spec(one.shape, np.result_type(one.dtype, other.dtype))


def _stored_names(table: ParquetFile) -> list[str]:
    """Without the unnamed index that pandas adds."""
    return [name for name in table.schema.names if not re.fullmatch(r"__index_level_\d+__", name)]


def _find(path: paths.Paths) -> tuple[list[str], dict[str, np.ndarray]]:
    """The files, and for each `key=value` folder below what was typed, each file's value."""
    files, pairs = [], []
    for typed in paths.items(path):
        above = re.split(r"[/\\]", f"{os.getcwd()}/{typed}")
        for folder in filter(paths.is_folder, paths.expand(typed)):
            if any(paths.base(name) == "_delta_log" for name, _ in paths.children(folder)):
                raise ValueError(
                    f"{folder} is a Delta table, whose folder also holds deleted rows. Pass the "
                    "current files, as from deltalake.DeltaTable(path).file_uris()."
                )
        for name in file_sets.find(typed, _USUAL):
            parts = re.split(r"[/\\]", name)[:-1]
            files.append(name)
            pairs.append(dict(p.split("=", 1) for p in parts if "=" in p and p not in above))
    keys = {}
    for key in pairs[0]:
        if all(key in each for each in pairs):
            values = [urllib.parse.unquote(each[key]) for each in pairs]
            values = ["" if value == "__HIVE_DEFAULT_PARTITION__" else value for value in values]
            whole = all(re.fullmatch(r"-?\d{1,18}", value) for value in values)
            keys[key] = np.array(values, np.int64) if whole else columns.objects(values)
    return files, keys
