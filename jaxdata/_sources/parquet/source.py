"""`read_parquet` and its source."""

import collections
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from jaxdata._adapters.base import top_field
from jaxdata._adapters.damage import parse_or_locate
from jaxdata._dataset import Dataset
from jaxdata._elements.arrow import arrow_columns, arrow_types
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import column_names
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.parquet import partitions, schema
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._storage.content import Spool
from jaxdata._storage.faults import Refused
from jaxdata._storage.paths import Paths

_RECENT_GROUPS = 2
_SAMPLED_BYTES = 1 << 28


def read_parquet(
    path: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict of cells for each row, in the file's dtypes. Lists are arrays, and structs dicts.

    A list of structs is a dict of arrays. Lists within it that differ in length, such as the tool
    calls of a chat's messages, are JSON text. Decimals are float64, and times with a zone are UTC.
    Files may differ in the width of a type, and a column that is null or empty in one of them has
    the type that the others give it. Page checksums are checked where the writer stored them.

    A null number is NaN, which makes its column float64; a null date is NaT; null text is "". An
    integer that such a column would round, here or on the device, is an error.

    Args:
        path: A file, a folder, a glob, an fsspec URL, or a list of them. Subfolders named
            `key=value` add a column. Of a Delta table, only the current files are read, which
            needs the extra `delta`. One with deletion vectors or column mapping is refused.
        columns: The columns to read; case and spaces do not matter.
        dtypes: A NumPy dtype or `str` for some columns, where `"a/b"` names a nested one. For
            structs and lists of lists, `str` gives JSON text.
        fill: A value for the nulls and NaNs of some columns. Integers then stay integers.
    """
    asked, fill = column_names.check(columns), arrow_columns.by_column(fill, "fill")
    return dataset(ParquetSource(path, asked, arrow_columns.dtypes_of(dtypes), fill))


class ParquetSource(FileSource):
    max_readers = 1  # Reads that come in order decode each group once.

    def __init__(
        self, path: Paths, asked: Sequence[str] | None, dtypes: dict[str, Any], fill: dict[str, Any]
    ) -> None:
        names, keys, evolves = partitions.find(path)
        options = (asked, repr(dtypes), repr(fill)) if dtypes or fill else asked
        super().__init__("read_parquet", names, options)
        spool = Spool()
        self._tables = files = [ParquetFile(name, spool) for name in names]
        stored = [
            name for file in (files if evolves else files[:1]) for name in _stored_names(file)
        ]
        known = list(dict.fromkeys([*files[0].schema.names, *stored, *keys]))
        chosen = {f: column_names.require(f, known, names[0]) for f in asked or [*stored, *keys]}
        if not chosen:
            raise ValueError(f"{names[0]} has no columns.")
        dtypes, fill = (_by_field(given, list(chosen)) for given in (dtypes, fill))
        self._keys = {
            field: partitions.key_column(keys[name], field in dtypes)
            for field, name in chosen.items()
            if name in keys and name not in stored
        }
        fields = [field for field in chosen if field not in self._keys]
        self._names = [self._names_in(file, fields, asked, evolves) for file in files]
        self._groups = [
            (at, n) for at, file in enumerate(files) for n, rows in enumerate(file.groups) if rows
        ]
        self._starts = np.cumsum([0, *(files[at].groups[n] for at, n in self._groups)])
        self._nbytes = self._decoded_bytes(self._names)
        self._is_large = self._nbytes > _SAMPLED_BYTES
        stats, kinds = arrow_types.FieldStats(), {}
        for field in fields:
            having = [(file, own.get(field)) for file, own in zip(files, self._names, strict=True)]
            kinds[field] = schema.join(field, having, stats, dtypes)
        self._schema = pa.schema(kinds)
        for field, values in self._keys.items():
            stats.see(values, field)
            kinds[field] = values.type
        self._converter = arrow_columns.RecordConverter(pa.struct(kinds), stats, dtypes, fill)
        self._spec, self._cache = self._converter.spec, _RowGroupCache(self.name, self._starts)

    def _names_in(
        self, file: ParquetFile, fields: list[str], asked: Any, evolves: bool
    ) -> dict[str, str]:
        """What one file calls each field."""
        known = file.schema.names
        if evolves:
            fields = [field for field in fields if column_names.find(field, known)]
        if asked or evolves:
            own = [column_names.require(field, known, file.path) for field in fields]
        else:
            own = column_names.match_all(fields, _stored_names(file), file.path, self._files[0])
        for name in own:
            if known.count(name) > 1 or own.count(name) > 1:
                raise ValueError(f"{file.path}: column {name!r} is there, or asked for, twice.")
        file.prepare(own)
        return dict(zip(fields, own, strict=True))

    def _decoded_bytes(self, names: list[dict[str, str]]) -> int:
        return sum(self._tables[at].nbytes(n, [*names[at].values()]) for at, n in self._groups)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def spec(self) -> Tree:
        return self._spec

    def nbytes(self) -> int | None:
        # Dictionaries hide how long the texts are, so allow each its Python object at least.
        texts = sum(spec.nbytes for spec in jax.tree.leaves(self._spec) if spec.dtype == object)
        fixed = self.fixed_bytes()
        return fixed + self._nbytes + 8 * texts * len(self) if fixed and texts else fixed

    def columns(self) -> Columns:
        whole = super().columns()
        self._cache.forget_recent()
        return whole

    def sample(self, indices: np.ndarray) -> Columns:
        return self.read(indices[:1] if self._is_large else indices)  # Each row may cost a group.

    def only(self, field: str) -> "ParquetSource":
        if (name := top_field(field, self._spec)) is None:
            return self
        names = [{name: own[name]} if name in own else {} for own in self._names]
        return self.narrowed(
            _spec={name: self._spec[name]},
            _schema=pa.schema(column for column in self._schema if column.name == name),
            _keys={key: values for key, values in self._keys.items() if key == name},
            _names=names,
            _nbytes=self._decoded_bytes(names),
            _cache=_RowGroupCache(self.name, self._starts),
        )

    def locate(self, index: int) -> str:
        group = int(np.searchsorted(self._starts, index, side="right")) - 1
        at, number = self._groups[group]
        row = sum(self._tables[at].groups[:number]) + index - self._starts[group]
        return f"row {row} of {self._files[at]}"

    def read(self, indices: np.ndarray) -> Columns:
        groups = np.searchsorted(self._starts, indices, side="right") - 1
        cells = self._stored_cells(indices, groups) if self._schema else {}
        files = [self._groups[group][0] for group in groups.tolist()] if self._keys else []
        cells |= {field: values.take(files) for field, values in self._keys.items()}
        records = pa.StructArray.from_arrays(cells.values(), list(cells))
        return parse_or_locate(self._converter, records, lambda row: self.locate(int(indices[row])))

    def _stored_cells(self, indices: np.ndarray, groups: np.ndarray) -> dict[str, pa.Array]:
        scattered = self._cache.is_scattered(groups)
        order, pieces = np.argsort(groups, kind="stable"), []
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            group = int(groups[rows[0]])
            table = self._cache.get(group, self._decode, scattered)
            pieces.append(table.take(indices[rows] - self._starts[group]))
        table = pieces[0]
        if len(pieces) > 1:  # Each group has dictionaries of its own.
            pieces = [p if p.schema == self._schema else p.cast(self._schema) for p in pieces]
            table = pa.concat_tables(pieces).take(np.argsort(order))
        parts = zip(self._schema.names, table.columns, strict=True)
        return {f: c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for f, c in parts}

    def _decode(self, group: int) -> pa.Table:
        """In one piece, and of the types that all files share, but for dictionaries of text."""
        at, number = self._groups[group]
        file, own = self._tables[at], self._names[at]
        table = file.read(number, list(own.values())) if own else None
        cells = {}
        for field in self._schema:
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


class _RowGroupCache:
    """Parquet cannot be read a row at a time. So that a shuffle does not decode a whole row group
    for each row, a group that is read out of order goes to a temporary file, uncompressed."""

    def __init__(self, name: str, starts: np.ndarray) -> None:
        self._name, self._starts = name, starts
        self._spool, self._decoding = Spool(), threading.Lock()
        self.recent: collections.OrderedDict[int, pa.Table] = collections.OrderedDict()
        self._spooled: dict[int, tuple[int, int]] = {}
        self._jumps = self._taken = self._last = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroupCache, (self._name, self._starts)

    def is_scattered(self, groups: np.ndarray) -> bool:
        """Whether reads jump back among the groups more often than new passes explain."""
        if len(self._starts) - 1 <= _RECENT_GROUPS:
            return False
        self._jumps += int((np.diff(groups, prepend=self._last) < 0).sum())
        self._last, self._taken = int(groups[-1]), self._taken + len(groups)
        return bool(self._jumps > 2 + 2 * self._taken // self._starts[-1])

    def forget_recent(self) -> None:
        with self._decoding:
            self.recent.clear()

    def get(self, group: int, decode: Callable[[int], pa.Table], scattered: bool) -> pa.Table:
        if group not in self._spooled:
            with self._decoding:
                if (table := self.recent.get(group)) is not None:
                    return table
                if group not in self._spooled:
                    table = decode(group)
                    if not scattered:
                        self.recent[group] = table
                        if len(self.recent) > _RECENT_GROUPS:
                            self.recent.popitem(last=False)
                        return table
                    self._spooled[group] = self._spool.append(self._name, [_stream(table)])
        return pa.ipc.open_stream(self._spool.view(*self._spooled[group])).read_all()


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
