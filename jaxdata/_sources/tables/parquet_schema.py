"""One type for a column of several Parquet files."""

from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._plan import columns
from jaxdata._plan.tables import arrow_columns, arrow_types
from jaxdata._plan.tables.arrow_types import Survey
from jaxdata._sources.tables.parquet_file import ParquetFile

_SAMPLED_BYTES = 1 << 28


def join(
    field: str,
    files: list[tuple[ParquetFile, str | None]],
    survey: Survey,
    dtypes: dict[str, np.dtype],
) -> pa.DataType:
    """`files` has each file's name for the field, if it has one. Adds to `survey` and `dtypes`."""
    having = [(file, name) for file, name in files if name is not None]
    if len(having) < len(files):
        survey.see(
            pa.nulls(1, arrow_types.plain(having[0][0].schema.field(having[0][1]).type)), field
        )
    kinds = {file: file.schema.field(name).type for file, name in having}
    # A writer that saw no value in a column has made its type up.
    telling = [file for file, name in having if not all(map(_is_void, file.chunks(name)))]
    joined: Any = pa.null()
    for file in telling or kinds:
        try:
            schemas = [pa.schema({field: k}) for k in (joined, arrow_types.plain(kinds[file]))]
            joined = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            if field not in dtypes or joined.num_fields:
                raise ValueError(
                    f"Cannot read {file.path}: column {field!r} is {kinds[file]}, but {joined} in "
                    f"the files before. Choose one type, as in dtypes={{{field!r}: str}}."
                ) from None
            joined = pa.large_string()
        survey.shapes |= arrow_types.tensors(kinds[file], field)
    if len({kinds[file] for file in telling}) > 1 and not joined.num_fields:
        if field in dtypes:
            text = dtypes[field] is arrow_columns.TEXT
            joined = pa.large_string() if text else pa.from_numpy_dtype(dtypes[field])
        elif joined == pa.float64() and any(pa.types.is_integer(kinds[f]) for f in telling):
            dtypes[field] = columns.WHOLE  # pandas makes floats of integers with a missing one.
    _survey(field, having, joined, survey)
    return joined


def _survey(field: str, files: list[tuple[ParquetFile, str]], kind: Any, survey: Survey) -> None:
    """Reads only what the statistics leave open."""
    budget = _SAMPLED_BYTES if _has_inner_lists(kind) else 0
    for file, name in files:
        for group in np.flatnonzero(file.groups).tolist():
            chunks = file.chunks(name, [group])
            whole = [
                c for c in chunks if c.physical_type in ("BOOLEAN", "INT32", "INT64") or _is_void(c)
            ]
            nulls = {_nulls(chunk) for chunk in whole} - {0}
            if nulls and None not in nulls and not kind.num_fields:
                survey.holes.add(field)
                return
            if nulls or budget > 0:
                budget -= file.nbytes(group, [name])
                for array in file.read(group, [name])[0].chunks:
                    void = array.null_count == len(array)
                    survey.see(pa.nulls(1, kind) if void else array.cast(kind), field)


def _nulls(chunk: Any) -> int | None:
    if chunk.statistics is None or not chunk.statistics.has_null_count:
        return None
    return chunk.statistics.null_count


def _is_void(chunk: Any) -> bool:
    return _nulls(chunk) == chunk.num_values


def _has_inner_lists(kind: Any, in_list: bool = False) -> bool:
    """Whether an object within a list has a list."""
    if arrow_types.is_list(kind):
        return _has_inner_lists(kind.value_type, True)
    inner = [field.type for field in kind] if pa.types.is_struct(kind) else []
    return any((in_list and arrow_types.is_list(k)) or _has_inner_lists(k, in_list) for k in inner)
