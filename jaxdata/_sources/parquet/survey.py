"""Learns one type for each column of several Parquet files, and remembers it for later runs."""

import collections
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import jaxdata
from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns, arrow_types
from jaxdata._elements.arrow.arrow_types import FieldStats
from jaxdata._sources import column_names
from jaxdata._sources.formats import indexing
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._sources.parquet.partitions import ParquetTable
from jaxdata._sources.parquet.rows import read_footers
from jaxdata._storage.faults import Refused

SAMPLED_FILES = 16
_NESTED_BYTES = 1 << 26
_SAMPLE_BYTES = 1 << 22
_WHOLE = ("BOOLEAN", "INT32", "INT64")
_is = pa.types


class Choices(NamedTuple):
    """The arguments of `read_parquet`."""

    columns: Sequence[str] | None
    dtypes: dict[str, Any]
    fill: dict[str, Any]


class Matching(NamedTuple):
    """How each file's columns must answer to the fields that files store."""

    fields: list[str]
    first: str
    allows_more: bool
    allows_fewer: bool

    def names_in(self, file: ParquetFile) -> dict[str, str]:
        """What the file calls each field that it holds. Those columns are then ready for use."""
        known, fields = file.schema.names, self.fields
        if self.allows_fewer:
            fields = [field for field in fields if column_names.find(field, known)]
        try:
            if self.allows_more:
                own = [column_names.require(field, known, file.path) for field in fields]
            else:
                own = column_names.match_all(fields, _stored(file), file.path, self.first)
        except ValueError as error:
            raise Refused(str(error)) from None
        counts = collections.Counter(known) | collections.Counter(own)
        for name in own:
            if counts[name] > 1:
                raise Refused(f"{file.path}: column {name!r} is there, or asked for, twice.")
        file.prepare(own)
        return dict(zip(fields, own, strict=True))


class Survey(NamedTuple):
    matching: Matching
    keys: dict[str, str]
    """The partition key that each other field is."""

    is_sample: bool
    """Files that were not looked at may differ."""

    whole: list[str]
    """The fields that have integers in some files, and floats in others."""

    row_bytes: dict[str, float]
    types: pa.Schema
    stats: FieldStats


def of(table: ParquetTable, choices: Choices) -> Survey:
    """From all local files, and from a sample of many remote ones."""
    seen = table.files
    is_sample = len(seen) > SAMPLED_FILES and bool(seen[0].path.remote) and not table.evolves
    if is_sample:
        seen = [seen[at] for at in np.linspace(0, len(seen) - 1, SAMPLED_FILES, dtype=int)]
    topic = (
        jaxdata.__version__,
        pa.__version__,
        choices[:2],
        [*table.keys],
        table.evolves,
        is_sample,
    )
    key = indexing.set_key(topic, seen)
    if noted := indexing.recall(key):
        return _loaded(noted)
    for file in seen:
        file.index.wait_out_tick()
    survey = _learned(table, seen, choices, is_sample)
    indexing.note(key, _saved(survey))
    return survey


def _saved(survey: Survey) -> bytes:
    *plain, types, stats = survey
    facts = [*stats.holes], [*stats.uneven], [*stats.sizes.items()], stats.shapes
    return json.dumps([*plain, types.serialize().to_pybytes().hex(), facts]).encode()


def _loaded(saved: bytes) -> Survey:
    matching, keys, is_sample, whole, row_bytes, types, facts = json.loads(saved)
    holes, uneven, sizes, shapes = facts
    sizes = {tuple(place): size for place, size in sizes}
    stats = FieldStats({*holes}, {*uneven}, sizes, {k: tuple(v) for k, v in shapes.items()})
    types = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(types)))
    return Survey(Matching(*matching), keys, is_sample, whole, row_bytes, types, stats)


def _learned(
    table: ParquetTable, seen: list[ParquetFile], choices: Choices, is_sample: bool
) -> Survey:
    read_footers(seen)
    first = seen[0]
    stored = [name for file in (seen if table.evolves else [first]) for name in _stored(file)]
    known = list(dict.fromkeys([*first.schema.names, *stored, *table.keys]))
    wanted = choices.columns or [*stored, *table.keys]
    chosen = {field: column_names.require(field, known, first.path) for field in wanted}
    if not chosen:
        raise ValueError(f"{first.path} has no columns.")
    keys = {f: name for f, name in chosen.items() if name in table.keys and name not in stored}
    fields = [field for field in chosen if field not in keys]
    matching = Matching(fields, first.path, bool(choices.columns) or table.evolves, table.evolves)
    names, rows = list(map(matching.names_in, seen)), sum(sum(file.groups) for file in seen)
    dtypes, stats, types, row_bytes = by_field(choices.dtypes, [*chosen]), FieldStats(), {}, {}
    given = set(dtypes)
    for field in fields:
        having = [(file, own[field]) for file, own in zip(seen, names, strict=True) if field in own]
        sizes = (f.nbytes(n, [name]) for f, name in having for n in range(len(f.groups)))
        row_bytes[field] = sum(sizes) / max(rows, 1)
        types[field] = _join(field, having, stats, dtypes, is_sample)
        if len(having) < len(seen):
            stats.see(pa.nulls(1, types[field]), field)
        _gather_stats(field, having, types[field], stats, _SAMPLE_BYTES if is_sample else math.inf)
    whole = [field for field in dtypes if field not in given]
    return Survey(matching, keys, is_sample, whole, row_bytes, pa.schema(types), stats)


def by_field(given: dict[str, Any], fields: list[str]) -> dict[str, Any]:
    return {column_names.find(name, fields) or name: value for name, value in given.items()}


def _stored(file: ParquetFile) -> list[str]:
    """Without the unnamed index that pandas adds."""
    return [name for name in file.schema.names if not re.fullmatch(r"__index_level_\d+__", name)]


def has_numbers(kind: Any) -> bool:
    """Whether its values are numbers, or lists of them with no fixed length."""
    if _is.is_list(kind) or _is.is_large_list(kind):
        return has_numbers(kind.value_type)
    return _is.is_integer(kind) or _is.is_floating(kind)


def unified(one: Any, other: Any) -> Any:
    """The type that holds both, or None."""
    try:
        schemas = [pa.schema({"": one}), pa.schema({"": other})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _join(
    field: str,
    having: list[tuple[ParquetFile, str]],
    stats: FieldStats,
    dtypes: dict[str, np.dtype],
    is_sample: bool,
) -> pa.DataType:
    """`having` has each file's name for the field. Adds to `stats` and `dtypes`."""
    # A writer that saw no value in a column has made its type up.
    telling = [(f, name) for f, name in having if has_values(f, name)]
    kinds = {file.schema.field(name).type: file for file, name in reversed(telling or having)}
    timed = any(map(pa.types.is_timestamp, kinds))
    joined: Any = pa.null()
    for kind, file in reversed(kinds.items()):
        stats.shapes |= arrow_types.tensors(kind, field)
        plain = pa.timestamp("ms") if timed and pa.types.is_date(kind) else arrow_types.plain(kind)
        if (both := unified(joined, plain)) is None and field not in dtypes:
            raise ValueError(
                f"Cannot read {file.path}: column {field!r} is {kind}, but {joined} in other "
                f"files. Choose one type, as in dtypes={{{field!r}: str}}."
            )
        joined = pa.large_string() if both is None else both
    if is_sample and field in dtypes and has_numbers(joined) and dtypes[field].kind in "iuf":
        widest = pa.from_numpy_dtype(f"{dtypes[field].kind}8")  # For what other files may hold.
        joined = arrow_types.replaced(joined, has_numbers, widest)
    elif is_sample and dtypes.get(field) is arrow_columns.TEXT and not arrow_types.is_list(joined):
        joined = pa.large_string()
    elif len(kinds) > 1 and not joined.num_fields:
        if field in dtypes:
            text = dtypes[field] is arrow_columns.TEXT
            joined = pa.large_string() if text else pa.from_numpy_dtype(dtypes[field])
        elif joined == pa.float64() and any(map(pa.types.is_integer, kinds)):
            dtypes[field] = columns.WHOLE  # pandas makes floats of integers with a missing one.
    return joined


def _gather_stats(
    field: str, files: list[tuple[ParquetFile, str]], kind: Any, stats: FieldStats, most: float
) -> None:
    """Reads only what the statistics leave open, and stops after `most` bytes."""
    # The lengths of lists within lists are in no footer.
    budget = _NESTED_BYTES if _rank(kind) > 1 else 0
    leaves = len(list(arrow_types.leaves(pa.nulls(0, kind))))
    for file, name in files:
        for group in np.flatnonzero(file.groups).tolist():
            chunks = file.chunks([name], group).values()
            nulls = {_nulls(c) for c in chunks if c.physical_type in _WHOLE or _is_void(c)} - {0}
            if nulls and None not in nulls and not kind.num_fields:
                stats.holes.add(field)
                return
            if most > 0 and (nulls or budget > 0 or len(chunks) < leaves):
                size = file.nbytes(group, [name])
                budget, most = budget - size, most - size
                for array in file.read(group, [name])[0].chunks:
                    stats.see(arrow_columns.cast(array, kind), field)


def has_values(file: ParquetFile, name: str) -> bool:
    groups = (group for group, rows in enumerate(file.groups) if rows)
    return not all(_is_void(c) for group in groups for c in file.chunks([name], group).values())


def _nulls(chunk: Any) -> int | None:
    # Here a damaged width would make pyarrow abort the process.
    statistics = None if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY" else chunk.statistics
    return statistics.null_count if statistics and statistics.has_null_count else None


def _is_void(chunk: Any) -> bool:
    return _nulls(chunk) == chunk.num_values


def _rank(kind: Any) -> int:
    """How deep lists are nested in a type."""
    inner = max((_rank(kind.field(i).type) for i in range(kind.num_fields)), default=0)
    return inner + arrow_types.is_list(kind)
