"""Hugging Face datasets, whose records get the form that Parquet and JSON Lines give."""

import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from jaxdata._adapters.base import top_field
from jaxdata._adapters.damage import find_bad, parse_or_locate
from jaxdata._adapters.stream import Piece, Stream
from jaxdata._adapters.user_objects import Items
from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns, arrow_types, json_fields
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._storage.faults import Refused
from jaxdata._threads import user_lock

_SEEN_AT_ONCE = 1024
_DECODED_AT_ONCE = 16
# These formats give every integer in 64 bits, and every float in 32.
_TENSOR_FORMATS = ("numpy", "jax", "torch", "tensorflow")
_TENSOR_DTYPES = {"i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(np.float32)}
_JSON_VALUES = {str, int, float, bool}


class _Form:
    """Converts columns, which are Arrow's or lists of JSON's values. It learns from a `sample`."""

    def __init__(
        self, sample: Mapping[str, Any], options: tuple[Any, Any], more: bool, tensors: bool
    ) -> None:
        """`more` says that there are rows beyond the sample."""
        rules, self.kinds, self._json = json_fields.JsonRules(None, *options), {}, {}
        for name, column in sample.items():
            if isinstance(column, list) or _holds_json(column.type):  # JSON states no types.
                self._json[name] = field = json_fields.JsonField(rules, name)
                for start in range(0, len(column), _SEEN_AT_ONCE):
                    field.see(_loaded(column[start : start + _SEEN_AT_ONCE]))
                self.kinds[name] = field.settle(field.seen, more)
            else:
                self.kinds[name] = kind = arrow_types.plain(column.type)
                rules.stats.shapes |= arrow_types.tensors(column.type, name)
                for chunk in column.chunks:
                    rules.stats.see(chunk.cast(kind) if kind.num_fields else chunk, name)
        converter = functools.partial(
            arrow_columns.RecordConverter, pa.struct(self.kinds), rules.stats
        )
        self.converter = converter(*options)
        if tensors:
            formatted = {
                name: _TENSOR_DTYPES[cell.dtype.kind]
                for name, cell in self.converter.cells.items()
                if cell.dtype.kind in _TENSOR_DTYPES and not columns.is_whole(cell.dtype)
            }
            self.converter = converter(formatted | options[0], options[1])

    def __call__(self, table: Any, names: Sequence[str], where: Callable[[int], str]) -> Columns:
        def convert(rows: range) -> Columns:
            arrays = [self._array(name, table[name][rows.start : rows.stop]) for name in names]
            return self.converter(pa.StructArray.from_arrays(arrays, list(names)))

        return parse_or_locate(convert, range(len(table[names[0]])), where) if names else {}

    def _array(self, name: str, column: Any) -> pa.Array:
        if name in self._json:
            return json_fields.array(self._json[name], self.kinds[name], _loaded(column))
        return column.cast(self.kinds[name]).combine_chunks()


class HuggingFace(Items):
    """Reads from its Arrow table, but for the images and sound that the library decodes."""

    def __init__(self, items: Any, readers: int, dtypes: Any, fill: Any) -> None:
        super().__init__(copy.copy(items), readers)  # `set_format` works in place.
        self._options = _options(dtypes, fill)
        form, features = items.format, items.features
        shown = items.column_names if form["output_all_columns"] else form["columns"]
        tensors = form["type"] in _TENSOR_FORMATS
        decoding = self._given if tensors else items.with_format(None)
        media = (name for name in shown if _decodes(features[name]))
        self._media = {name: _Medium(decoding.select_columns([name]), readers) for name in media}
        self._names = [name for name in shown if name not in self._media]
        self._table = items.with_format("arrow", columns=self._names)
        sample = {name: items.data.column(name) for name in self._names}
        self._form = _Form(sample, self._options, more=False, tensors=tensors)
        self._spec = self._form.converter.spec
        self._narrowed_from: tuple[HuggingFace, str] | None = None
        if "label" in shown and (names := getattr(features["label"], "names", None)):
            self.class_names = tuple(names)

    def __reduce__(self) -> Any:
        if self._narrowed_from:
            return HuggingFace.only, self._narrowed_from
        return HuggingFace, (self._given, self.max_readers, *self._options)

    def read(self, indices: np.ndarray) -> Columns:
        with self._turns.limit:
            table = self._table[indices.tolist()] if self._names else None
        made = self._form(table, self._names, lambda row: self.locate(int(indices[row])))
        for medium in self._media.values():
            made |= medium.read(indices)
        return made

    def spec(self) -> Tree | None:
        return super().spec() if self._media else self._spec

    def only(self, field: str) -> "HuggingFace":
        name = top_field(field, [*self._spec, *self._media])
        if name is None or self._narrowed_from:
            return self
        narrow = self.narrowed(_narrowed_from=(self, field), _media={}, _names=[])
        if name in self._media:
            narrow._media = {name: self._media[name]}
        else:
            narrow._names, narrow._spec = [name], {name: self._spec[name]}
            narrow._table = self._given.with_format("arrow", columns=[name])
        return narrow

    def fingerprint(self) -> Any:
        if self._narrowed_from:
            return self._narrowed_from[0].fingerprint()
        inner = super().fingerprint()
        return (inner, repr(self._options)) if any(self._options) else inner


class _Medium(Items):
    """One column of images or sound."""

    def _batch(self, indices: list[int]) -> list[Any]:
        records = super()._batch(indices)
        for index, record in zip(indices, records, strict=True):
            _check_present(record, f"item {index} of {self.name}")
        return records


class HuggingFaceStream(Stream):
    """An `IterableDataset`. Its first rows settle the dtypes, as those of compressed files do."""

    name = "from_source(IterableDataset)"

    def __init__(self, items: Any, dtypes: Any, fill: Any) -> None:
        self._items, self._options = _apart(items), _options(dtypes, fill)

    def fingerprint(self) -> Any:
        return {"generator": self._items, "args": (repr(self._options),)}

    def pieces(self, mark: Any, report: Callable[[Exception], None]) -> Iterator[Piece]:
        form, start, first = None, 0, mark or 0
        for table in self._tables():
            count = len(next(iter(table.values())))
            if form is None:
                known, media = set(table), [name for name in table if self._is_medium(name, table)]
                plain = {name: column for name, column in table.items() if name not in media}
                form = _Form(plain, self._options, more=True, tensors=False)
            if new := sorted(set(table) - known):
                raise ValueError(
                    f"{self.name} has the field {new[0]!r} only after position {start - 1}. Give "
                    "every example the same fields, or state them in its `features`."
                )
            table = dict.fromkeys(known, [None] * count) | table
            convert = functools.partial(self._piece, form, media, table, start)
            step = _DECODED_AT_ONCE if media else count
            for at in range(max(first - start, 0), count, step):
                for _, piece in find_bad(convert, range(at, min(at + step, count))):
                    if isinstance(piece, Exception):
                        report(piece)
                    else:
                        yield piece
            start += count
        if start < first:
            raise ValueError(f"{self.name} now ends before position {first}.")

    def _tables(self) -> Iterator[dict[str, Any]]:
        """Arrow's columns if their types are stated. After a `map` they are lists."""
        typed, step = self._items.features is not None, user_lock.Step()
        tables = _apart(self._items).with_format("arrow" if typed else None).iter(_SEEN_AT_ONCE)
        for number in itertools.count():
            try:
                with user_lock.Turn(step):
                    table = next(tables, None)
            except Exception as error:  # It cannot go on, so even `ignore_errors` gets this.
                error.add_note(f"Raised by {self.name} from position {number * _SEEN_AT_ONCE} on.")
                raise
            if table is None:
                return
            yield dict(zip(table.column_names, table.columns, strict=True)) if typed else table

    def _is_medium(self, name: str, table: dict[str, Any]) -> bool:
        if (features := self._items.features) is not None:
            return _decodes(features[name])
        return not _JSON_VALUES.issuperset(map(type, jax.tree.leaves(table[name])))

    def _piece(
        self, form: _Form, media: list[str], table: dict[str, Any], start: int, rows: range
    ) -> Piece:
        places = range(start + rows.start, start + rows.stop)
        own = {name: column[rows.start : rows.stop] for name, column in table.items()}
        made = form(own, list(form.kinds), lambda row: f"position {places[row]} of {self.name}")
        for name in media:
            values = own[name]
            if not isinstance(values, list):
                values = self._items.features.decode_column(values.to_pylist(), name)
            for place, value in zip(places, values, strict=True):
                _check_present({name: value}, f"position {place} of {self.name}")
            made[name] = columns.stack(list(map(columns.capture, values)), self.name)
        return Piece(made, places, columns.nbytes(made))


def _apart(value: Any) -> Any:
    """A copy of an iterable dataset's steps, each of which keeps its place in itself."""
    if type(value) is list:
        return list(map(_apart, value))
    if type(value).__module__ != "datasets.iterable_dataset" or callable(value):
        return value
    own = object.__new__(type(value))
    vars(own).update({name: _apart(part) for name, part in vars(value).items()})
    return own


def _options(dtypes: Any, fill: Any) -> tuple[Any, Any]:
    return arrow_columns.dtypes_of(dtypes), arrow_columns.by_column(fill, "fill")


def _check_present(record: dict[str, Any], where: str) -> None:
    for name, value in record.items():
        if value is None:
            raise Refused(
                f"Cannot read {where}: its {name!r} is missing, and nothing can stand for that. "
                "Leave such rows out with ignore_errors(), or with the dataset's own filter."
            )


def _holds_json(kind: pa.DataType) -> bool:
    """The library keeps irregular objects so."""
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(_holds_json, inner))


def _loaded(array: Any) -> list[Any]:
    """With the JSON in it parsed. The library's own parser loses the last digits of floats."""

    def load(value: Any, kind: Any) -> Any:
        if isinstance(value, dict):
            return {field.name: load(value[field.name], field.type) for field in kind}
        if isinstance(value, list):
            return [load(item, kind.value_type) for item in value]
        return json.loads(value) if value and isinstance(kind, pa.JsonType) else value

    if isinstance(array, list):
        return array
    return [load(value, array.type) for value in array.to_pylist()]


def _decodes(feature: Any) -> bool:
    """Whether it holds a feature that the library decodes, such as `Image`."""
    if isinstance(feature, dict | list):
        return any(map(_decodes, feature.values() if isinstance(feature, dict) else feature))
    if hasattr(feature, "feature"):
        return _decodes(feature.feature)
    decodes = hasattr(feature, "decode_example") and getattr(feature, "decode", True)
    return bool(decodes) and type(feature).__name__ != "Json"
