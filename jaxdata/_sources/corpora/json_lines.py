"""The layout of `read_json_lines`."""

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json

from jaxdata._elements.arrow import arrow_columns, arrow_types, json_fields
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import wording
from jaxdata._sources.corpora import text

_SEEN_AT_ONCE = 256
_PLAIN, _AS_WRITTEN = json.JSONDecoder(), json.JSONDecoder(parse_float=json_fields.Written)


class JsonLines(text.TextLines):
    reader = "read_json_lines"
    keep_blank = False
    surveyed = 100_000
    columnar = True

    def __init__(
        self,
        chosen: Sequence[str] | None,
        dtypes: Any,
        fill: Any,
        encoding: str | None,
        thorough: bool,
    ) -> None:
        super().__init__(encoding)
        dtypes, fill = arrow_columns.dtypes_of(dtypes), arrow_columns.by_column(fill, "fill")
        self.options = (encoding, chosen, {name: dtype.str for name, dtype in dtypes.items()})
        self.options += (repr(fill),) if fill else ()
        self._rules = json_fields.Rules(chosen, dtypes, fill)
        self._root = json_fields.Field(self._rules)
        self._thorough = thorough
        self._pending: list[Any] = []
        self._first_keys: list[str] = []

    def learn(self, record: bytes) -> None:
        value = _parsed(record)
        self._first_keys = self._first_keys or (list(value) if type(value) is dict else [])
        self._pending.append(value)
        if len(self._pending) >= _SEEN_AT_ONCE or len(record) > 1 << 16:
            self._see_pending()

    def _see_pending(self) -> None:
        pending, self._pending = self._pending, []
        self._root.see(pending)

    def settle(self, name: str, rest: Iterable[list[bytes]] | None) -> None:
        rules, root = self._rules, self._root
        self._see_pending()
        named = [*(rules.chosen or ()), *rules.dtypes, *rules.fill]
        # The sample leaves open what a field is if it was always null or empty, or never there.
        known = {field.path for field in root.walk()}
        open_ = {f.path for f in root.walk() if not f.votes and f.path not in rules.dtypes}
        open_ |= set(named) - known
        if rest is not None and (open_ or self._thorough):
            self._search(rest, {""} if self._thorough else open_)
        known = {field.path for field in root.walk()}
        for key in named:
            if key in known:
                continue
            if key not in rules.dtypes or not (rest is None or key in (rules.chosen or ())):
                listed = sorted(known.union(self._first_keys) - {""})
                late = f" If it comes later, add dtypes={{{key!r}: str}} or float." * (rest is None)
                raise ValueError(wording.unknown("field", key, name, listed) + late)
            root.add(key.split("/"))
        self._kind = root.settle(root.seen, rest is None)
        # Arrow can pass over the keys that were not chosen only if it may do so at every depth.
        self._skips = rules.chosen and not any(f.keys for f in root.walk() if f is not root)
        self._records = arrow_columns.Records(self._kind, rules.survey, rules.dtypes, rules.fill)
        if not self._records.cells:
            raise ValueError(f"The lines of {name} hold no fields.")

    def _search(self, rest: Iterable[list[bytes]], sought: set[str]) -> None:
        """Learns from the lines that may give one of the fields `sought` a value."""
        keys = [path.rpartition("/")[2] for path in sought]
        plain = all(re.fullmatch(r"[\w -]+", key, re.ASCII) for key in keys)
        valued = rf'"(?:{"|".join(keys)})"\s*:\s*+(?!null|\[\])' if plain else ""
        wanted = re.compile(valued.encode()).search
        for records in rest:
            for record in filter(wanted, records):
                with contextlib.suppress(ValueError):
                    self.learn(record)
        self._see_pending()

    def spec(self) -> Tree:
        return self._records.spec

    def columns(self, records: list[bytes]) -> Columns:
        try:
            array = self._quickly(records)
        except (ValueError, OverflowError, pa.ArrowException):
            values = [_parsed(record, _AS_WRITTEN) for record in records]
            array = json_fields.array(self._root, self._kind, values)
        return self._records(array)

    def _quickly(self, records: list[bytes]) -> pa.Array:
        """Arrow's parser is strict, so whatever it takes has the types that were learned."""
        # It reads only objects, and a line may hold any value.
        data = b'{"v":' + b'}\n{"v":'.join(records) + b"}"
        [column] = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                pa.schema({"v": self._kind}),
                unexpected_field_behavior="ignore" if self._skips else "error",
            ),
        )
        array = column.combine_chunks()
        array.validate(full=True)
        floats = (x for x in arrow_types.leaves(array) if pa.types.is_floating(x.type))
        rounded = (abs(x.to_numpy(False)) >= json_fields.EXACT_IN_FLOAT for x in floats)
        if len(array) != len(records) or array.null_count or any(x.any() for x in rounded):
            raise ValueError("These lines need a closer look.")
        return array


def _parsed(record: bytes, decoder: json.JSONDecoder = _PLAIN) -> Any:
    try:
        return decoder.decode(text.decoded(record))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}. "
            "Each line must hold one whole value, with no comma after it. For a file that is "
            "one JSON list, use Dataset.from_source(json.load(file))."
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None
