"""The arguments of `read_csv`, checked and brought to one form."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata._elements import trees
from jaxdata._sources import column_names
from jaxdata._sources.formats import encodings
from jaxdata._verbs import checks

AS_WRITTEN = "text"


class Options(NamedTuple):
    columns: tuple[str, ...] | None
    dtypes: dict[str, str]
    """`AS_WRITTEN`, a date format, or the name of a NumPy dtype."""

    default_dtype: str | None
    delimiter: str | None
    decimal: str | None
    encoding: str | None
    skip_rows: int | tuple[int, ...] | None
    keep_all: bool


def check(
    columns: Any,
    dtypes: Any,
    delimiter: Any,
    decimal: Any,
    encoding: Any,
    skip_rows: Any,
    keep_all: Any,
) -> Options:
    if delimiter is not None:
        if not isinstance(delimiter, str) or not delimiter or set(delimiter) & set('"\r\n'):
            raise ValueError(f"delimiter must be text such as ';' or '\\t'. Got {delimiter!r}.")
        delimiter = {r"\s+": " ", r"\t": "\t"}.get(delimiter, delimiter.strip(" ") or " ")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','. Got {decimal!r}.")
    encoding = encodings.check(encoding)
    if isinstance(skip_rows, Iterable) and not isinstance(skip_rows, str):
        skip_rows = tuple(checks.integer(line, "A line in skip_rows") for line in skip_rows)
    elif skip_rows is not None:
        skip_rows = checks.integer(skip_rows, "skip_rows", 0)
    each, default = {}, None
    if isinstance(dtypes, Mapping):
        each = {str(name): _dtype(value) for name, value in dtypes.items()}
    elif dtypes is not None:
        default = _dtype(dtypes)
    columns = column_names.check(columns)
    return Options(columns, each, default, delimiter, decimal, encoding, skip_rows, bool(keep_all))


def _dtype(value: Any) -> str:
    if isinstance(value, str) and ("%" in value or value in (AS_WRITTEN, "string")):
        return value if "%" in value else AS_WRITTEN
    try:
        dtype = None if value is None or isinstance(value, list | tuple) else np.dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and dtype.kind in "OUT":
        return AS_WRITTEN
    if dtype is None or dtype.kind == "c" or not (trees.is_numeric(dtype) or dtype.kind == "M"):
        raise TypeError(
            "dtypes takes a dict from a column to a dtype of numbers, bools or dates, to str, or "
            f"to a date format, as in {{'age': 'float32', 'day': '%d/%m/%Y'}}. Got {value!r}."
        )
    return dtype.name
