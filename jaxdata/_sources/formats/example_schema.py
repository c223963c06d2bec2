"""The shapes and dtypes of `tf.Example` features, which the files do not state."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column
from jaxdata._elements.trees import Spec
from jaxdata._sources.formats.example import Examples, Values
from jaxdata._storage.faults import Refused

_KINDS = {"O": "bytes", "f": "floats", "i": "integers"}
_EMPTY = (b"", b"\n\0", b"\x12\0", b"\n\0\x12\0")
_SURVEY_ALL = (
    "Only a sample of the records was looked at. Pass skip_bad=True, which looks at all of them."
)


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
        return columns.stack_rows(_split(flat, counts)) if self.count is None else flat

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
            steps = columns.objects(_split(steps, values[0].counts))
        return columns.stack_rows(_split(steps, values[1]))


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
        examples = _parse(records)
        features = self._new(examples) | self.features
        # All is parsed first, so that nothing is learned from a damaged record.
        found = {name: feature.values(examples) for name, feature in features.items()}
        for name in sorted(found):
            self.features.setdefault(name, features[name]).learn(found[name], not self.has_learned)
        self.has_learned = True

    def columns(self, records: Sequence[bytes]) -> dict[str, Column]:
        examples = _parse(records)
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


def _parse(records: Sequence[bytes]) -> Examples:
    """Protobuf passes over fields that it does not know, so other messages seem to be empty."""
    examples = Examples(records)
    if any(records[row] not in _EMPTY for row in examples.empty_rows()):
        raise ValueError("it is not a tf.Example")
    return examples
