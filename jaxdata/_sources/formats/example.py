"""Parses `tf.Example` and `tf.SequenceExample` records, a batch at a time.

Protobuf merges messages that are laid end to end, and appends their repeated fields. So with a
schema that reads the same bytes as parallel lists of keys and values, one call into protobuf
parses a whole batch, and Python never visits a record's features one by one.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from jaxdata._elements.columns import Column, objects, stack_rows
from jaxdata._elements.trees import Spec
from jaxdata._storage.faults import Refused

# Each message's fields in the order of their numbers. A lower-case type is repeated.
_SCHEMA = {
    "Example": {"features": "Features", "feature_lists": "bytes"},
    "Features": {"entries": "Entries"},
    "Entries": {"keys": "bytes", "values": "bytes"},
    "Feature": {"bytes_list": "Bytes", "float_list": "Floats", "int64_list": "Integers"},
    "Bytes": {"value": "bytes"},
    "Floats": {"value": "float"},
    "Integers": {"value": "int64"},
}
_DTYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}


def _message_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        proto = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            field = proto.field.add(name=field_name, number=number)
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, kind
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
                field.label = field.LABEL_REPEATED
    pool = descriptor_pool.DescriptorPool()  # Private, so that TensorFlow's names cannot clash.
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


# Feature lists are laid out as `Features` are, and the steps of one as `Bytes`.
_Example, _Values, _Lists, _Steps = _message_classes("Example", "Feature", "Features", "Bytes")

# An entry that marks where a record ends. Real keys are UTF-8, which never holds this byte.
_END_KEY = b"\xff"
_END = _Example(features={"entries": {"keys": [_END_KEY], "values": [b""]}}).SerializeToString()
# Protobuf refuses a message of 2 GiB.
_MOST_BYTES = 1 << 28
_KINDS = {"O": "bytes", "f": "floats", "i": "integers"}
_EMPTY = (b"", b"\n\0", b"\x12\0", b"\n\0\x12\0")
_SURVEY_ALL = (
    "Only a sample of the records was looked at. Pass skip_bad=True, which looks at all of them."
)


class Values(NamedTuple):
    """One feature of many records."""

    flat: np.ndarray
    """All values, end to end: int64, float32, or bytes in an object array."""

    counts: np.ndarray
    """How many belong to each record. One that lacks the feature has none."""


class Examples:
    """A batch of serialized records. A `SequenceExample` is an `Example` with feature lists too.

    What is neither raises ValueError.
    """

    def __init__(self, records: Sequence[bytes]) -> None:
        self._length = len(records)
        keys, values, has_lists = _entries(records)
        self._lists = list(map(_feature_lists, records)) if has_lists else []
        self._codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
        self._keys = np.fromiter(map(self._codes.__getitem__, keys), np.int64, len(keys))
        self._values = objects(values)
        self._rows = np.cumsum(self._keys == self._codes.get(_END_KEY))
        if len(keys) != len(values) or not keys or self._rows[-1] != len(records):
            raise ValueError("it is not a tf.Example")

    def names(self) -> list[str]:
        """The features that any of the records has."""
        return _texts(self._codes.keys() - {_END_KEY})

    def list_names(self) -> list[str]:
        """The same for feature lists."""
        return _texts(set().union(*self._lists))

    def empty_rows(self) -> list[int]:
        """The records that have no feature and no feature list."""
        ends = np.flatnonzero(self._keys == self._codes[_END_KEY])
        rows = np.flatnonzero(np.diff(ends, prepend=-1) == 1).tolist()
        return [row for row in rows if not (self._lists and self._lists[row])]

    def values(self, key: str) -> Values:
        found = np.flatnonzero(self._keys == self._codes.get(key.encode(), -1))
        aligned = np.empty(self._length, object)
        aligned.fill(b"")
        aligned[self._rows[found]] = self._values[found]
        return _values(key, aligned.tolist())

    def steps(self, key: str) -> tuple[Values, np.ndarray]:
        """The values of every step of a feature list, and how many steps each record has."""
        stored = [lists.get(key.encode(), b"") for lists in self._lists or [{}] * self._length]
        steps = [_parse(_Steps, each).value for each in stored]
        values = _values(key, [step for own in steps for step in own])
        return values, np.array(list(map(len, steps)))


def _texts(keys: Iterable[bytes]) -> list[str]:
    try:
        return [key.decode() for key in keys]
    except UnicodeDecodeError:
        raise ValueError("it is not a tf.Example") from None


def _values(key: str, features: list[bytes]) -> Values:
    if not features:
        return Values(np.empty(0, np.int64), np.empty(0, np.int64))
    sizes = list(map(len, features))
    # A list with a value in it takes three bytes or more. If all have one, and there are as
    # many values as records, each has exactly one.
    if min(sizes) > 2 and sum(sizes) < _MOST_BYTES and len(_decode(features[0])) == 1:
        flat = _decode(b"".join(features))
        if len(flat) == len(features) and not _hollow(features):
            return Values(flat, np.ones(len(features), np.int64))
    lists = [_decode(feature) for feature in features]
    filled = [values for values in lists if len(values)] or lists[:1]
    if len({values.dtype for values in filled}) > 1:
        raise ValueError(f"the type of {key!r} differs between records")
    return Values(np.concatenate(filled), np.array([len(values) for values in lists]))


def _hollow(features: list[bytes]) -> bool:
    """Whether any is a packed list of nothing, which some writers spell out in four bytes."""
    return b"\x12\x02\n\x00" in features or b"\x1a\x02\n\x00" in features


def _entries(records: Sequence[bytes]) -> tuple[list[bytes], list[bytes], bool]:
    """The keys and the values of all features, and whether there are feature lists too."""
    if len(records) > 1 and sum(map(len, records)) > _MOST_BYTES:
        half = len(records) // 2
        first, second = _entries(records[:half]), _entries(records[half:])
        return first[0] + second[0], first[1] + second[1], first[2] or second[2]
    merged = _parse(_Example, _END.join([*records, b""]))
    entries = merged.features.entries
    return entries.keys[:], entries.values[:], any(merged.feature_lists)


def _feature_lists(record: bytes) -> dict[bytes, bytes]:
    stored = b"".join(_parse(_Example, record).feature_lists)
    entries = _parse(_Lists, stored).entries
    if len(entries.keys) != len(entries.values) or (stored and not entries.keys):
        raise ValueError("it is not a tf.Example")
    return dict(zip(entries.keys, entries.values, strict=True))


def _decode(serialized: bytes) -> np.ndarray:
    """The values of a serialized `Feature`, or of several laid end to end."""
    lists = [(field.name, box.value) for field, box in _parse(_Values, serialized).ListFields()]
    lists = [(kind, values) for kind, values in lists if values] or lists[:1]
    if not lists:
        return np.empty(0, np.int64)
    if len(lists) > 1:
        raise ValueError("a feature's type differs between records")
    kind, values = lists[0]
    return objects(values[:]) if kind == "bytes_list" else np.array(values, _DTYPES[kind])


def _parse(kind: Any, serialized: bytes) -> Any:
    try:
        return kind.FromString(serialized)
    except message.DecodeError:
        raise ValueError("it is not a tf.Example") from None


@dataclasses.dataclass
class _Feature:
    name: str
    count: int | None = 0
    """How many values each record has. None where that varies."""
    dtype: np.dtype | None = None
    """None while no record has had a value."""

    def spec(self) -> Spec:
        return Spec(() if self.count == 1 else (self.count,), self.dtype or np.dtype(np.int64))

    def values(self, examples: Examples) -> Any:
        return examples.values(self.name)

    def learn(self, values: Any, is_first: bool) -> None:
        if is_first:
            self.count = int(values.counts[0])
        if self.dtype is None and len(values.flat):
            self.dtype = values.flat.dtype
        self._check_type(values.flat)
        if (values.counts != self.count).any():
            self.count = None

    def column(self, values: Any) -> Column:
        flat, counts = self._checked(values), values.counts
        return stack_rows(_split(flat, counts)) if self.count is None else flat

    def _checked(self, values: Values) -> np.ndarray:
        """With a row for each count if they are all the same, and else flat."""
        flat, counts = values
        if self.count is not None and (odd := counts[counts != self.count]).size:
            raise Refused(
                f"its feature {self.name!r} has {odd[0]} values, where others have {self.count}. "
                + _SURVEY_ALL
            )
        self._check_type(flat)
        flat = flat.astype(self.dtype or np.int64, copy=False)
        return flat if self.count in (None, 1) else flat.reshape(len(counts), self.count)

    def _check_type(self, flat: np.ndarray) -> None:
        if len(flat) and flat.dtype != (dtype := self.dtype or np.dtype(np.int64)):
            raise Refused(
                f"its feature {self.name!r} holds {_KINDS[flat.dtype.kind]}, where other records "
                f"hold {_KINDS[dtype.kind]}. Write it with one type, or pass parse=False for the "
                "bytes."
            )


@dataclasses.dataclass
class _FeatureList(_Feature):
    """`count` is that of each step. Steps that differ in it make an object array of arrays."""

    has_steps: bool = False

    def spec(self) -> Spec:
        step = super().spec()
        if self.count is None:
            return Spec((None,), np.dtype(object))
        return Spec((None, *step.shape), step.dtype)

    def values(self, examples: Examples) -> tuple[Values, np.ndarray]:
        return examples.steps(self.name)

    def learn(self, values: Any, is_first: bool) -> None:
        if values[1].any():
            super().learn(values[0], not self.has_steps)
            self.has_steps = True

    def column(self, values: Any) -> Column:
        steps = self._checked(values[0])
        if self.count is None:
            steps = objects(_split(steps, values[0].counts))
        return stack_rows(_split(steps, values[1]))


def _split(flat: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    return np.split(flat, np.cumsum(counts))[:-1]


@dataclasses.dataclass
class Schema:
    """Learns from records, and then turns records into columns that agree with what it learned.

    A record that is sound, but unlike the others, raises `Refused`.
    """

    features: dict[str, _Feature] = dataclasses.field(default_factory=dict)
    is_partial: bool = False
    has_learned: bool = False

    def spec(self) -> dict[str, Spec]:
        return {name: feature.spec() for name, feature in self.features.items()}

    def only(self, name: str) -> "Schema":
        return Schema({name: self.features[name]}, is_partial=True)

    def learn(self, records: Sequence[bytes]) -> None:
        examples = _examples(records)
        features = self._new(examples) | self.features
        # All is parsed first, so that nothing is learned from a damaged record.
        found = {name: feature.values(examples) for name, feature in features.items()}
        for name in sorted(found):
            self.features.setdefault(name, features[name]).learn(found[name], not self.has_learned)
        self.has_learned = True

    def columns(self, records: Sequence[bytes]) -> dict[str, Column]:
        examples = _examples(records)
        if (new := self._new(examples)) and not self.is_partial:
            raise Refused(f"it has a feature {min(new)!r} that others lack. {_SURVEY_ALL}")
        return {name: each.column(each.values(examples)) for name, each in self.features.items()}

    def _new(self, examples: Examples) -> dict[str, _Feature]:
        known = dict(self.features)
        for kind, names in (_Feature, examples.names()), (_FeatureList, examples.list_names()):
            for name in names:
                if type(known.setdefault(name, kind(name))) is not kind:
                    raise Refused(
                        f"{name!r} names both a feature and a feature list. Rename one, or pass "
                        "parse=False for the bytes."
                    )
        return {name: known[name] for name in known.keys() - self.features.keys()}


def _examples(records: Sequence[bytes]) -> Examples:
    """Protobuf passes over fields that it does not know, so other messages seem to be empty."""
    examples = Examples(records)
    if any(records[row] not in _EMPTY for row in examples.empty_rows()):
        raise ValueError("it is not a tf.Example")
    return examples
