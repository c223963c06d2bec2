"""One type for a column of several Parquet files."""

from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns, arrow_types
from jaxdata._elements.arrow.arrow_types import FieldStats
from jaxdata._sources.parquet.file import ParquetFile

_SAMPLED_BYTES = 1 << 26
_WHOLE = ("BOOLEAN", "INT32", "INT64")


def join(
    field: str,
    files: list[tuple[ParquetFile, str | None]],
    stats: FieldStats,
    dtypes: dict[str, np.dtype],
) -> pa.DataType:
    """`files` has each file's name for the field, if it has one. Adds to `stats` and `dtypes`."""
    having = [(file, name) for file, name in files if name is not None]
    # A writer that saw no value in a column has made its type up.
    telling = [(f, name) for f, name in having if _has_values(f, name)]
    kinds = {file.schema.field(name).type: file for file, name in reversed(telling or having)}
    timed = any(map(pa.types.is_timestamp, kinds))
    joined: Any = pa.null()
    for kind, file in reversed(kinds.items()):
        stats.shapes |= arrow_types.tensors(kind, field)
        plain = pa.timestamp("ms") if timed and pa.types.is_date(kind) else arrow_types.plain(kind)
        try:
            schemas = [pa.schema({field: each}) for each in (joined, plain)]
            joined = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            if field not in dtypes:
                raise ValueError(
                    f"Cannot read {file.path}: column {field!r} is {kind}, but {joined} in other "
                    f"files. Choose one type, as in dtypes={{{field!r}: str}}."
                ) from None
            joined = pa.large_string()
    if len(kinds) > 1 and not joined.num_fields:
        if field in dtypes:
            text = dtypes[field] is arrow_columns.TEXT
            joined = pa.large_string() if text else pa.from_numpy_dtype(dtypes[field])
        elif joined == pa.float64() and any(map(pa.types.is_integer, kinds)):
            dtypes[field] = columns.WHOLE  # pandas makes floats of integers with a missing one.
    if len(having) < len(files):
        stats.see(pa.nulls(1, joined), field)
    _gather_stats(field, having, joined, stats)
    return joined


def _gather_stats(
    field: str, files: list[tuple[ParquetFile, str]], kind: Any, stats: FieldStats
) -> None:
    """Reads only what the statistics leave open."""
    # The lengths of lists within lists are in no footer.
    budget = _SAMPLED_BYTES if _rank(kind) > 1 else 0
    leaves = len(list(arrow_types.leaves(pa.nulls(0, kind))))
    for file, name in files:
        for group in np.flatnonzero(file.groups).tolist():
            chunks = file.chunks([name], group).values()
            nulls = {_nulls(c) for c in chunks if c.physical_type in _WHOLE or _is_void(c)} - {0}
            if nulls and None not in nulls and not kind.num_fields:
                stats.holes.add(field)
                return
            if nulls or budget > 0 or len(chunks) < leaves:
                budget -= file.nbytes(group, [name])
                for array in file.read(group, [name])[0].chunks:
                    stats.see(arrow_columns.cast(array, kind), field)


def _has_values(file: ParquetFile, name: str) -> bool:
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
