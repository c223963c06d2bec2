"""`read_json_lines`."""

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json

from jaxdata._adapters import damage
from jaxdata._dataset import Dataset
from jaxdata._elements.arrow import arrow_columns, arrow_types, json_fields
from jaxdata._elements.columns import Columns
from jaxdata._sources import column_names, messages, record_sets, text_lines
from jaxdata._storage import compression
from jaxdata._storage.faults import Refused
from jaxdata._storage.paths import Options, Paths

# Python parses this much before Arrow has started.
_FEW_BYTES = 1024
_PLAIN, _AS_WRITTEN = json.JSONDecoder(), json.JSONDecoder(parse_float=json_fields.WrittenFloat)


def read_json_lines(
    pattern: Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    skip_bad: bool = False,
    storage_options: Options = None,
) -> Dataset:
    """One element for each line of JSON. Objects become dicts, and lists become arrays.

    Fields are int64, float64, bool or text, in the form that `read_parquet` gives. What is null or
    absent is NaN, `""` or an empty array. A list of objects is a dict of arrays of one length, and
    anything in it that cannot be an array, such as a chat's tool calls, is JSON text.

    The fields are learned at the start, from all lines or from a sample of large or remote files.
    A line that contradicts the sample is an error that names the argument to pass.

    Args:
        pattern: As in `read_text_lines`, and so is `encoding`.
        columns: The keys to keep, where `"a/b"` names a nested one. None keeps all.
        dtypes: A NumPy dtype or `str` for some fields. For objects and lists of lists, `str`
            gives JSON text.
        fill: A value for the missing cells of some fields. Integers then stay integers.
        skip_bad: Learns the fields from every line, and leaves out the lines that are damaged.
        storage_options: As in `read_text_lines`.
    """
    form = JsonLines(column_names.check(columns), dtypes, fill, encoding, skip_bad)
    return record_sets.read(form, pattern, skip_bad, storage_options)


class JsonLines(text_lines.TextLines):
    reader = "read_json_lines"
    usual = rf"\.(jsonl|ndjson|jsonlines){compression.SUFFIX}$"
    keep_blank = False
    sample_size = 100_000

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
        self._rules = json_fields.JsonRules(chosen, dtypes, fill)
        self.learned = json_fields.JsonField(self._rules), self._rules.stats, list[str]()
        self._named = [*(chosen or ()), *dtypes, *fill]
        self._thorough = thorough
        self._only: str | None = None

    def learn(self, records: list[bytes]) -> None:
        values, (root, _, first_keys) = list(map(_parsed, records)), self.learned
        first_keys += () if first_keys else next((x for x in values if type(x) is dict), ())
        root.see(values)

    def search(self, rest: Iterable[list[bytes]]) -> None:
        """The sample leaves open what a field is if it was always null or empty, or never there."""
        fields = list(self.learned[0].walk())
        sought = {f.path for f in fields if not f.votes and f.path not in self._rules.dtypes}
        sought |= set(self._named) - {field.path for field in fields}
        keys = [""] if self._thorough else [path.rpartition("/")[2] for path in sought]
        plain = all(re.fullmatch(r"[\w -]+", key, re.ASCII) for key in keys)
        valued = rf'"(?:{"|".join(keys)})"\s*:\s*+(?!null|\[\])' if plain else ""
        wanted = re.compile(valued.encode()).search
        for records in rest if keys else ():
            for _ in damage.find_bad(self.learn, list(filter(wanted, records))):
                pass

    def settle(self, name: str, more: bool) -> None:
        rules, (root, stats, first_keys) = self._rules, self.learned
        self._root = root
        known = {field.path for field in root.walk()}
        for key in self._named:
            if key in known:
                continue
            if key not in rules.dtypes or not (more or key in (rules.chosen or ())):
                listed = sorted(known.union(first_keys) - {""})
                late = f" If it comes later, add dtypes={{{key!r}: str}} or float." * more
                raise ValueError(messages.unknown("field", key, name, listed) + late)
            root.add(key.split("/"))
        self._kind = root.settle(root.seen, more)
        # Arrow can pass over the keys that were not chosen only if it may do so at every depth.
        self._skips = rules.chosen and not any(f.keys for f in root.walk() if f is not root)
        self._converter = arrow_columns.RecordConverter(self._kind, stats, rules.dtypes, rules.fill)
        self.spec = self._converter.spec
        if not self._converter.cells:
            raise ValueError(f"The lines of {name} hold no fields.")

    def only(self, field: str, files: list[Any]) -> tuple["JsonLines", list[Any]]:
        narrow = copy.copy(self)
        if pa.types.is_struct(self._kind):
            narrow._only, narrow.spec = field, {field: self.spec[field]}
        return narrow, files

    def parse(self, records: list[bytes]) -> Columns:
        array = None
        if sum(map(len, records)) > _FEW_BYTES:
            with contextlib.suppress(ValueError, OverflowError, pa.ArrowException):
                array = self._quickly(records)
        if array is None:
            values = [_parsed(record, _AS_WRITTEN) for record in records]
            try:
                array = json_fields.array(self._root, self._kind, values)
            except ValueError as error:
                # The line is sound, and only a sample says that its kind of value is a stray one.
                has_fix = self.is_sample and "dtypes=" in str(error)
                raise Refused(str(error)) if has_fix else error from None
        if self._only is not None:  # Whole lines are parsed, but making objects costs more.
            array = pa.StructArray.from_arrays([array.field(self._only)], [self._only])
        return self._converter(array)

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
        return decoder.decode(text_lines.decoded(record))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}. "
            "Each line must hold one whole value, with no comma after it. For a file that is "
            "one JSON list, use Dataset.from_source(json.load(file))."
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None
