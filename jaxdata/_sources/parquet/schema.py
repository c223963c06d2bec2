"""One type for each column of several Parquet files, and each file's rows in that form."""

import collections
import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

import jaxdata
from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns, arrow_types
from jaxdata._elements.columns import Columns
from jaxdata._sources import column_names
from jaxdata._sources.formats import indexing
from jaxdata._sources.parquet.file import ParquetFile, null_count, read_footers
from jaxdata._sources.parquet.partitions import ParquetTable
from jaxdata._storage.faults import Refused

SAMPLED_FILES = 16
_NESTED_BYTES = 1 << 26
_SAMPLE_BYTES = 1 << 22
_is = pa.types
Having = list[tuple[ParquetFile, str]]
"""The files that have a field, with their names for it."""


class ParquetSchema:
    """It learns from all local files, or a sample of many remote ones, and remembers for later
    runs. A file that was passed over, and that does not fit, is refused when it is read."""

    def __init__(
        self, table: ParquetTable, asked: Sequence[str] | None, dtypes: Any, fill: Any
    ) -> None:
        seen, self._first = table.files, table.files[0].path
        self._asked, self._evolves = asked, table.evolves
        self._numbers = {str(file.path): number for number, file in enumerate(seen)}
        many = len(seen) > SAMPLED_FILES
        self.is_sample = many and bool(self._first.remote) and not table.evolves
        if self.is_sample:
            seen = [seen[at] for at in np.linspace(0, len(seen) - 1, SAMPLED_FILES, dtype=int)]
        topic = asked, dtypes, [*table.keys], table.evolves, self.is_sample
        key = indexing.set_key((jaxdata.__version__, pa.__version__, topic), seen)
        if not (learned := indexing.recall(key)):
            indexing.remember(key, learned := self._learn(seen, [*table.keys], dtypes))
        stored, keys, self._whole, self._row_bytes, self._stats = learned
        self._types = pa.ipc.read_schema(pa.py_buffer(stored))
        self._fields, self._keys = self._types.names, {}
        self._dtypes, fill = (_by_field(given, [*self._fields, *keys]) for given in (dtypes, fill))
        for field, name in keys.items():
            self._keys[field] = column = table.key_column(name, as_text=field in self._dtypes)
            self._types = self._types.append(pa.field(field, column.type))
            self._stats.see(column, field)
        dtypes = self._dtypes | dict.fromkeys(self._whole, columns.WHOLE)
        kind = pa.struct(self._types)
        self._converter = arrow_columns.RecordConverter(kind, self._stats, dtypes, fill)
        self.spec: Any = self._converter.spec

    def _learn(self, seen: list[ParquetFile], partitions: list[str], dtypes: Any) -> Any:
        """The stored fields' types; the partition key that each other field is; the fields with
        integers in some files and floats in others; each field's bytes in a row; their stats."""
        for file in seen:
            file.wait_out_tick()
        read_footers(seen)
        stored = [name for file in (seen if self._evolves else seen[:1]) for name in _stored(file)]
        known = list(dict.fromkeys([*seen[0].schema.names, *stored, *partitions]))
        if not (wanted := self._asked or [*stored, *partitions]):
            raise ValueError(f"{self._first} has no columns.")
        chosen = {field: column_names.require(field, known, self._first) for field in wanted}
        keys = {f: name for f, name in chosen.items() if name in partitions and name not in stored}
        self._fields, self._stats = [f for f in chosen if f not in keys], arrow_types.FieldStats()
        self._dtypes, self._whole, types, row_bytes = _by_field(dtypes, [*chosen]), [], {}, {}
        names, rows = {f: self._names_in(f) for f in seen}, sum(sum(f.groups) for f in seen)
        for field in self._fields:
            having = [(file, own[field]) for file, own in names.items() if field in own]
            sizes = (f.nbytes(n, [name]) for f, name in having for n in range(len(f.groups)))
            row_bytes[field], types[field] = sum(sizes) / max(rows, 1), self._join(field, having)
            if len(having) < len(seen):
                self._stats.see(pa.nulls(1, types[field]), field)
            self._gather_stats(field, having, types[field])
        return pa.schema(types).serialize().to_pybytes(), keys, self._whole, row_bytes, self._stats

    def _names_in(self, file: ParquetFile) -> dict[str, str]:
        """What the file calls each field that it holds. Those columns are then ready for use."""
        known = file.schema.names
        fields = [f for f in self._fields if not self._evolves or column_names.find(f, known)]
        first = None if self._asked or self._evolves else self._first
        own = column_names.match(fields, _stored(file) if first else known, file.path, first)
        counts = collections.Counter(known) | collections.Counter(own)
        if twice := [name for name in own if counts[name] > 1]:
            raise Refused(f"{file.path}: column {twice[0]!r} is there, or asked for, twice.")
        file.prepare(own)
        return dict(zip(fields, own, strict=True))

    def _join(self, field: str, having: Having) -> pa.DataType:
        # A writer that saw no value in a column has made its type up.
        telling = [(file, name) for file, name in having if file.has_values(name)]
        kinds = {file.schema.field(name).type: file for file, name in reversed(telling or having)}
        timed, dtype, joined = any(map(_is.is_timestamp, kinds)), self._dtypes.get(field), pa.null()
        for kind, file in reversed(kinds.items()):
            self._stats.shapes |= arrow_types.tensors(kind, field)
            plain = pa.timestamp("ms") if timed and _is.is_date(kind) else arrow_types.plain(kind)
            if (both := _unified(joined, plain)) is None and dtype is None:
                raise ValueError(
                    f"Cannot read {file.path}: column {field!r} is {kind}, but {joined} in other "
                    f"files. Choose one type, as in dtypes={{{field!r}: str}}."
                )
            joined = pa.large_string() if both is None else both
        mixed = len(kinds) > 1 and not joined.num_fields
        if dtype is None:
            if mixed and joined == pa.float64() and any(map(_is.is_integer, kinds)):
                self._whole.append(field)  # pandas makes floats of integers with a missing one.
        elif dtype is arrow_columns.TEXT:
            if mixed or (self.is_sample and not arrow_types.is_list(joined)):
                return pa.large_string()
        elif self.is_sample and _has_numbers(joined) and dtype.kind in "iuf":
            # The widest, for what other files may hold.
            return arrow_types.replaced(joined, _has_numbers, pa.from_numpy_dtype(f"{dtype.kind}8"))
        elif mixed:
            return pa.from_numpy_dtype(dtype)
        return joined

    def _gather_stats(self, field: str, having: Having, kind: Any) -> None:
        """Reads only what the footers leave open, such as the lengths of lists within lists."""
        nested = _NESTED_BYTES if _rank(kind) > 1 else 0
        most, done = _SAMPLE_BYTES if self.is_sample else math.inf, 0
        leaves = len(list(arrow_types.leaves(pa.nulls(0, kind))))
        for file, name in having:
            for group in np.flatnonzero(file.groups).tolist():
                chunks = file.chunks([name], group).values()
                nulls = {null_count(chunk) for chunk in chunks if _has_no_nan(chunk)} - {0}
                if nulls and None not in nulls and not kind.num_fields:
                    self._stats.holes.add(field)
                    return
                if done < most and (nulls or done < nested or len(chunks) < leaves):
                    done += file.nbytes(group, [name])
                    for array in _cast(file, field, file.read(group, [name])[0], kind).chunks:
                        self._stats.see(array, field)

    @property
    def row_bytes(self) -> float:
        """About how much a row takes when decoded."""
        return sum(self._row_bytes.get(field, 0) for field in self._types.names)

    def only(self, field: str) -> "ParquetSchema":
        narrow, kind = copy.copy(self), self._types.field(field)
        narrow.spec, narrow._types = {field: self.spec[field]}, pa.schema([kind])
        return narrow

    def decode(self, file: ParquetFile, group: int) -> pa.Table:
        """In one piece, and of the types that all files share, but for dictionaries of text."""
        names, rows, cells = self._names_in(file), file.groups[group], {}
        own = [names[field] for field in self._types.names if field in names]
        table: Any = own and file.read(group, own)
        for field, kind in zip(self._types.names, self._types.types, strict=True):
            if field in self._keys:
                cells[field] = self._keys[field].take(np.full(rows, self._numbers[file.path]))
            elif field in names:
                cells[field] = self._conformed(file, field, names[field], table[names[field]])
            else:
                cells[field] = pa.nulls(rows, kind)
        return pa.table(cells)

    def _conformed(self, file: ParquetFile, field: str, name: str, column: Any) -> Any:
        stored, kind = file.schema.field(name).type, self._types.field(field).type
        if self.is_sample and not self._fits(field, kind, stored) and file.has_values(name):
            fix = "float" if _has_numbers(stored) and _has_numbers(kind) else "str"
            raise Refused(
                f"Cannot read {file.path}: column {field!r} is {stored}, but {kind} in the files "
                f"that were sampled. Choose one type, as in dtypes={{{field!r}: {fix}}}."
            )
        coded = _is.is_dictionary(column.type) and column.num_chunks == 1
        if (arrow_types.plain(column.type) if coded else column.type) != kind:
            column = _cast(file, field, column, kind)
        return column.combine_chunks() if column.num_chunks > 1 else column

    def _fits(self, field: str, kind: Any, stored: Any) -> bool:
        """Whether the field would be the same had a file with this type been in the sample."""
        if field in self._dtypes and not kind.num_fields:
            return True
        if not arrow_types.tensors(stored, field).items() <= self._stats.shapes.items():
            return False
        if _is.is_integer(stored) and _is.is_floating(kind):
            return field in self._whole
        return _unified(kind, arrow_types.plain(stored)) == kind

    def columns(self, rows: pa.Table) -> Columns:
        cells = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in rows.columns]
        return self._converter(pa.StructArray.from_arrays(cells, rows.column_names))


def _cast(file: ParquetFile, field: str, column: Any, kind: Any) -> Any:
    try:
        return pa.chunked_array([arrow_columns.cast(chunk, kind) for chunk in column.chunks])
    except pa.ArrowException as error:
        raise Refused(
            f"Cannot read {file.path}: column {field!r} does not fit in {kind}, as other files "
            f"need ({error}). Choose its type in dtypes."
        ) from None


def _by_field(given: dict[str, Any], fields: list[str]) -> dict[str, Any]:
    return {column_names.find(name, fields) or name: value for name, value in given.items()}


def _stored(file: ParquetFile) -> list[str]:
    """Without the unnamed index that pandas adds."""
    return [name for name in file.schema.names if not re.fullmatch(r"__index_level_\d+__", name)]


def _has_no_nan(chunk: Any) -> bool:
    """Whether nulls change its dtype: it is of whole numbers, or it is empty and may be of any."""
    whole = chunk.physical_type in ("BOOLEAN", "INT32", "INT64")
    return whole or null_count(chunk) == chunk.num_values


def _has_numbers(kind: Any) -> bool:
    """Whether its values are numbers, or lists of them with no fixed length."""
    if _is.is_list(kind) or _is.is_large_list(kind):
        return _has_numbers(kind.value_type)
    return _is.is_integer(kind) or _is.is_floating(kind)


def _unified(*kinds: Any) -> Any:
    """The type that holds them all, or None."""
    try:
        schemas = [pa.schema({"": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _rank(kind: Any) -> int:
    """How deep lists are nested in a type."""
    inner = max((_rank(kind.field(i).type) for i in range(kind.num_fields)), default=0)
    return inner + arrow_types.is_list(kind)
