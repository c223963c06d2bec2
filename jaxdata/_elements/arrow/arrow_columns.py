"""The one place where Arrow's columns become ours, with the rules for missing cells."""

import base64
import itertools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_types
from jaxdata._elements.arrow.arrow_types import FieldStats, below
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._storage.faults import Refused

_is = pa.types
TEXT = np.dtype(object)


def by_column(given: Any, argument: str) -> dict[str, Any]:
    """Checks `fill` or `dtypes`."""
    if not (given is None or (isinstance(given, Mapping) and all(type(k) is str for k in given))):
        example = {"fill": "0", "dtypes": "float"}[argument]
        raise TypeError(f"{argument} must be a dict, as in {{'age': {example}}}. Got {given!r}.")
    return dict(given or {})


def dtypes_of(given: Any) -> dict[str, np.dtype]:
    found = {name: np.dtype(wanted) for name, wanted in by_column(given, "dtypes").items()}
    return {name: TEXT if dtype.kind in "UT" else dtype for name, dtype in found.items()}


class ColumnConverter:
    """Converts one field of single values. Its `dtype` is the same for any of its rows.

    A missing cell is `fill`, or else NaN, NaT or empty text. `holes` says that there are some.
    """

    def __init__(
        self, name: str, kind: Any, holes: bool, dtype: np.dtype | None = None, fill: Any = None
    ) -> None:
        self._name, self._fill, kind = name, fill, arrow_types.plain(kind)
        self._bytes = _is.is_large_binary(kind) and dtype is None
        self.dtype = self._natural(kind, holes) if dtype is None else dtype
        if fill is None:
            return
        if self._bytes and isinstance(fill, str):
            self._fill = fill.encode()
        try:
            with np.errstate(over="raise", invalid="raise"):
                made = np.array(fill).astype(self.dtype)
            kinds = {"O": "US", "M": "UOM", "m": "Om"}.get(self.dtype.kind, "biuf")
            fits = np.array(fill).dtype.kind in kinds and not made.ndim
        except (ValueError, TypeError, ArithmeticError):
            fits = False
        if not fits or (self.dtype.kind in "biu" and made != fill):
            raise ValueError(
                f"fill gives {fill!r} for column {name!r}, which is {Spec((), self.dtype)}. "
                "Pass a value of that kind, or another kind in dtypes."
            )

    def _natural(self, kind: Any, holes: bool) -> np.dtype:
        fill = self._fill
        if _is.is_large_string(kind) or self._bytes or (_is.is_null(kind) and type(fill) is str):
            return TEXT
        if _is.is_null(kind):
            return np.dtype(type(fill) if type(fill) in (int, bool) else float)
        if _is.is_decimal(kind):
            exact = np.dtype(np.int64) if type(fill) is int else columns.WHOLE
            return np.dtype(float) if kind.scale > 0 else exact
        if _is.is_time(kind):
            return np.dtype(f"timedelta64[{kind.unit}]")
        if not _is.is_primitive(kind) or _is.is_interval(kind):
            raise ValueError(f"Column {self._name!r} is {kind}. Leave it out of columns=[...].")
        own = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        if own.kind not in "biu" or not (holes or fill is not None):
            return own
        if isinstance(fill, int | np.integer | np.bool_):
            fits = fill in (0, 1) or (
                own.kind != "b" and np.iinfo(own).min <= fill <= np.iinfo(own).max
            )
            wider = own if fits else np.result_type(own, np.min_scalar_type(fill))
            return columns.WHOLE if wider.kind == "f" else wider
        return columns.WHOLE

    def __call__(self, array: Any) -> np.ndarray:
        """An array of its own memory."""
        if _is.is_dictionary(array.type) and self.dtype == TEXT:
            # Each text is made once, however many rows have it.
            codes = array.indices.dictionary_encode(null_encoding="encode")
            return self(array.dictionary.take(codes.dictionary))[codes.indices.to_numpy()]
        if array.type != (kind := arrow_types.plain(array.type)):
            array = array.cast(kind)
        if not (array.null_count or (_is.is_floating(kind) and self._fill is not None)):
            return self._cast(array)
        missing = array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        blanks = {"O": b"" if self._bytes else "", "M": "NaT", "m": "NaT"}
        blank = blanks.get(self.dtype.kind, np.nan)
        if self._fill is None and self.dtype.kind in "biu":
            raise Refused(
                f"column {self._name!r} lacks a value, which {self.dtype} cannot show. Pass "
                f"fill={{{self._name!r}: 0}} or the like, or dtypes={{{self._name!r}: float}}."
            )
        out = np.empty(len(array), self.dtype)
        out[missing] = blank if self._fill is None else self._fill
        out[~missing] = self._cast(array.filter(~missing))
        return out

    def _cast(self, array: Any) -> np.ndarray:
        dtype, kind = self.dtype, array.type
        try:
            if dtype == TEXT:
                kept = self._bytes or _is.is_large_string(kind)
                return _texts(array if kept else array.cast(pa.large_string()))
            if dtype.kind in "iu" and kind == pa.from_numpy_dtype(dtype):
                return array.to_numpy().copy()
            if _is.is_time(kind):
                array = (
                    array.cast(f"int{kind.bit_width}").cast("int64").cast(pa.duration(kind.unit))
                )
            elif _is.is_decimal(kind) and columns.is_whole(dtype):
                array = array.cast(pa.int64())
            elif _is.is_decimal(kind) and dtype.kind not in "iu":
                array = array.cast(pa.string())  # Arrow's own cast makes 0.3 a little more.
            if dtype.kind in "fV" and not _is.is_floating(array.type):
                array = array.cast(pa.float64(), safe=columns.is_whole(dtype))
            elif dtype.kind == "b" and (_is.is_integer(kind) or _is.is_floating(kind)):
                if not np.isin(array.to_numpy(), (0, 1)).all():
                    raise ValueError("it is neither 0 nor 1")
            elif dtype.kind not in "fV":
                array = array.cast(pa.from_numpy_dtype(dtype))
            with np.errstate(over="raise"):
                return array.to_numpy(zero_copy_only=False).astype(dtype)
        except (pa.ArrowException, ValueError, FloatingPointError) as error:
            name = repr(self._name)
            fix = f"has a value that does not fit in {dtype} ({error}). Pass"
            if columns.is_whole(dtype):
                fix = f"would lose digits as floats ({error}). Pass fill={{{name}: 0}} or"
            raise Refused(f"column {name} {fix} dtypes={{{name}: str}}.") from None


def _texts(array: Any) -> np.ndarray:
    try:
        return array.to_numpy(zero_copy_only=False)
    except pa.ArrowException:  # JSON can hold half of a surrogate pair, as where an emoji was cut.
        raw = array.view(pa.large_binary()).to_pylist()
        return columns.objects([text.decode(errors="surrogatepass") for text in raw])


def column(array: Any, name: str, dtype: np.dtype | None = None, fill: Any = None) -> np.ndarray:
    """A whole column of single values."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return ColumnConverter(name, array.type, bool(array.null_count), dtype, fill)(array)


class RecordConverter:
    """Converts values of a plain type. A struct is a dict, and a list of them a dict of arrays."""

    def __init__(
        self, kind: Any, stats: FieldStats, dtypes: Mapping[str, np.dtype], fill: Mapping[str, Any]
    ) -> None:
        self._stats, self._dtypes, self._fill = stats, dtypes, fill
        self._as_json: set[str] = set()
        self.cells: dict[str, ColumnConverter] = {}
        self.spec = self._spec(kind, "", ())
        for name in sorted({*dtypes, *fill} - set(self.cells))[:1]:
            raise ValueError(
                f"{'fill' if name in fill else 'dtypes'} names {name!r}, which is no column of "
                f"values. The columns are {list(self.cells)}."
            )

    def _spec(self, kind: Any, path: str, shape: tuple[int | None, ...]) -> Tree:
        dtype = self._dtypes.get(path)
        if self._stats.is_text(kind, path, len(shape), dtype is TEXT):
            self._as_json.add(path)
            kind, dtype = pa.large_string(), None
        while arrow_types.is_list(kind):
            shape, kind = (*shape, getattr(kind, "list_size", None)), kind.value_type
        if _is.is_struct(kind):
            specs = {f.name: self._spec(f.type, below(path, f.name), shape) for f in kind}
            return {name: spec for name, spec in specs.items() if spec != {}}
        if path in self._stats.shapes and path not in self._as_json:
            shape = shape[:-1] + self._stats.shapes[path]
        if path in self.cells:
            raise ValueError(f"Two fields have the path {path!r}. Rename the one with a slash.")
        self.cells[path] = ColumnConverter(
            path, kind, path in self._stats.holes, dtype, self._fill.get(path)
        )
        return Spec(shape, self.cells[path].dtype)

    def __call__(self, array: Any, path: str = "", rank: int = 0) -> Columns:
        if path in self._as_json:
            return self.cells[path](cast(array, pa.large_string()))
        if _is.is_struct(array.type):
            children = zip(array.type, array.flatten(), strict=True)
            made = {f.name: self(child, below(path, f.name), rank) for f, child in children}
            return {name: part for name, part in made.items() if jax.tree.leaves(part)}
        if not arrow_types.is_list(array.type):
            return self.cells[path](array)
        items, counts = arrow_types.items(array)
        flat = self(items, path, rank + 1)
        if path in self._stats.shapes and not arrow_types.is_list(items.type):
            return flat.reshape(len(counts), *self._stats.shapes[path])
        # An empty list of boxes has the shape (0, 4), whichever rows are read with it.
        usual = getattr(array.type, "list_size", self._stats.sizes.get((path, rank), 0))
        none = self(items[:0], path, rank + 1) if len(items) and not counts.all() else flat

        def rows(keys: Any, column: Column, empty: Any) -> Column:
            name = "/".join(filter(None, [path, *(key.key for key in keys)]))
            return _rows(column, counts, usual, empty, name)

        return jax.tree.map_with_path(rows, flat, none)


def cast(array: Any, kind: pa.DataType) -> Any:
    """As Arrow casts, but nulls become any type, and what is nested becomes JSON as text."""
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if array.type.num_fields and _is.is_large_string(kind):
        # Python's own times have no nanoseconds.
        array = array.cast(
            arrow_types.replaced(arrow_types.plain(array.type), _is.is_temporal, kind)
        )
        return pa.array([as_json(_without_nulls(value)) for value in array.to_pylist()], kind)
    return array.cast(kind)


def as_json(value: Any) -> str | None:
    """Text stays as it is. Bytes within a value are in Base64."""

    def spelled(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=spelled)


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row has, with null where this row's object had none."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _rows(flat: Column, counts: np.ndarray, usual: int, empty: Any, name: str) -> Column:
    if not isinstance(flat, Ragged) and (counts == counts[:1]).all():
        return flat.reshape(len(counts), counts[0] if len(counts) else usual, *flat.shape[1:])
    parts = [flat[a:b] for a, b in itertools.pairwise([0, *np.cumsum(counts).tolist()])]
    if isinstance(flat, Ragged):
        parts = [columns.stack_rows(list(part)) if len(part) else part for part in parts]  # type: ignore[misc]
    if any(isinstance(part, Ragged) for part in parts):
        raise Refused(
            f"column {name!r} holds lists of different lengths, which make no array. "
            f"To keep them as JSON text, pass dtypes={{{name!r}: str}}."
        )
    return columns.stack_rows([part if len(part) else empty for part in parts])
