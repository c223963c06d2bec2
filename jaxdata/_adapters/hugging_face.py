"""A Hugging Face dataset, whose records get the form that Parquet and JSON Lines give."""

import copy
import json
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._adapters.base import top_field
from jaxdata._adapters.damage import parse_or_locate
from jaxdata._adapters.items import Items
from jaxdata._elements.arrow import arrow_columns, arrow_types, json_fields
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree

_SEEN_AT_ONCE = 1024


class HuggingFace(Items):
    """Reads from its Arrow table, but for the images and sound that the library decodes."""

    def __init__(self, items: Any, readers: int, dtypes: Any, fill: Any) -> None:
        super().__init__(copy.copy(items), readers)  # `set_format` works in place.
        self._options = arrow_columns.dtypes_of(dtypes), arrow_columns.by_column(fill, "fill")
        form, features = items.format, items.features
        shown = items.column_names if form["output_all_columns"] else form["columns"]
        media = [name for name in shown if _decoded(features[name]) - {"Json"}]
        loose = [name for name in shown if name not in media and _decoded(features[name])]
        plain = [name for name in shown if name not in media + loose]
        self._media_names = media
        self._media = Items(items.select_columns(media), readers) if media else None
        self._table = items.with_format("arrow", columns=plain + loose)
        rules, self._kinds, self._json = json_fields.JsonRules(None, *self._options), {}, {}
        for name in plain:
            column = items.data.column(name)
            self._kinds[name] = kind = arrow_types.plain(column.type)
            rules.stats.shapes |= arrow_types.tensors(column.type, name)
            for chunk in column.chunks:
                rules.stats.see(chunk.cast(kind) if kind.num_fields else chunk, name)
        for name in loose:  # The library keeps irregular objects as JSON, which states no types.
            self._json[name] = field = json_fields.JsonField(rules, name)
            for chunk in items.data.column(name).chunks:
                for start in range(0, len(chunk), _SEEN_AT_ONCE):
                    field.see(_loaded(chunk[start : start + _SEEN_AT_ONCE]))
            self._kinds[name] = field.settle(field.seen, more=False)
        self._form = arrow_columns.RecordConverter(
            pa.struct(self._kinds), rules.stats, *self._options
        )
        self._spec = self._form.spec
        self._narrowed_from: tuple[HuggingFace, str] | None = None

    def __reduce__(self) -> Any:
        if self._narrowed_from:
            return HuggingFace.only, self._narrowed_from
        return HuggingFace, (self._given, self.max_readers, *self._options)

    def read(self, indices: np.ndarray) -> Columns:
        made = self._media.read(indices) if self._media else {}
        if not self._kinds:
            return made
        with self._turns.limit:
            table = self._table[indices.tolist()]
        arrays = [
            json_fields.array(self._json[name], kind, _loaded(table[name]))
            if name in self._json
            else table[name].cast(kind).combine_chunks()
            for name, kind in self._kinds.items()
        ]
        records = pa.StructArray.from_arrays(arrays, list(self._kinds))
        return made | parse_or_locate(
            self._form, records, lambda row: self.locate(int(indices[row]))
        )

    def spec(self) -> Tree | None:
        return super().spec() if self._media else self._spec

    def only(self, field: str) -> "HuggingFace":
        name = top_field(field, [*self._spec, *self._media_names])
        if name is None or self._narrowed_from:
            return self
        narrow = self.narrowed(_narrowed_from=(self, field), _media=None, _kinds={})
        if name in self._media_names:
            narrow._media = Items(self._given.select_columns([name]), self.max_readers)
        else:
            narrow._kinds, narrow._spec = {name: self._kinds[name]}, {name: self._spec[name]}
            narrow._table = self._given.with_format("arrow", columns=[name])
        return narrow

    def fingerprint(self) -> Any:
        if self._narrowed_from:
            return self._narrowed_from[0].fingerprint()
        inner = super().fingerprint()
        return (inner, repr(self._options)) if any(self._options) else inner


def _loaded(array: Any) -> list[Any]:
    """With the JSON in it parsed. The library's own parser loses the last digits of floats."""

    def load(value: Any, kind: Any) -> Any:
        if isinstance(value, dict):
            return {field.name: load(value[field.name], field.type) for field in kind}
        if isinstance(value, list):
            return [load(item, kind.value_type) for item in value]
        return json.loads(value) if value and isinstance(kind, pa.JsonType) else value

    return [load(value, array.type) for value in array.to_pylist()]


def _decoded(feature: Any) -> set[str]:
    """The kinds of feature within this one that the library decodes, such as `Image`."""
    if isinstance(feature, dict | list):
        return set().union(
            *map(_decoded, feature.values() if isinstance(feature, dict) else feature)
        )
    if hasattr(feature, "feature"):
        return _decoded(feature.feature)
    decodes = hasattr(feature, "decode_example") and getattr(feature, "decode", True)
    return {type(feature).__name__} if decodes else set()
