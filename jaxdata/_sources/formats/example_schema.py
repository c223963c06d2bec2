"""The shapes and dtypes of `tf.Example` features, which the files do not state."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column
from jaxdata._elements.trees import Spec
from jaxdata._sources.formats.example import Examples, Values
from jaxdata._storage.faults import Refused

_KINDS = {"O": "bytes", "f": "floats", "i": "integers"}
_SURVEY_ALL = (
    "Only a sample of the records was looked at. Pass skip_bad=True, which looks at all of them."
)


@dataclasses.dataclass
class _Feature:
    name: str
    count: int | None
    """How many values each record has. None where that varies."""
    dtype: np.dtype | None = None
    """None while no record has had a value."""

    def spec(self) -> Spec:
        return Spec(() if self.count == 1 else (self.count,), self.dtype or np.dtype(np.int64))

    def learn(self, values: Values) -> None:
        if self.dtype is None and len(values.flat):
            self.dtype = values.flat.dtype
        self._check_type(values.flat)
        if (values.counts != self.count).any():
            self.count = None

    def column(self, values: Values) -> Column:
        flat, counts = values
        if self.count is not None and (odd := counts[counts != self.count]).size:
            raise Refused(
                f"its feature {self.name!r} has {odd[0]} values, where others have {self.count}. "
                + _SURVEY_ALL
            )
        self._check_type(flat)
        flat = flat.astype(self.spec().dtype, copy=False)
        if self.count is None:
            return columns.stack_rows(np.split(flat, np.cumsum(counts[:-1])))
        return flat if self.count == 1 else flat.reshape(len(counts), self.count)

    def _check_type(self, flat: np.ndarray) -> None:
        if len(flat) and flat.dtype != (dtype := self.spec().dtype):
            raise Refused(
                f"its feature {self.name!r} holds {_KINDS[flat.dtype.kind]}, where other records "
                f"hold {_KINDS[dtype.kind]}. Write it with one type, or pass parse=False for the "
                "bytes."
            )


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
        # All is parsed first, so that nothing is learned from a damaged record.
        found = {name: examples.values(name) for name in {*examples.names(), *self.features}}
        for name, values in sorted(found.items()):
            count = 0 if self.has_learned else int(values.counts[0])
            self.features.setdefault(name, _Feature(name, count)).learn(values)
        self.has_learned = True

    def columns(self, records: Sequence[bytes]) -> dict[str, Column]:
        examples = _parse(records)
        if not self.is_partial and (new := set(examples.names()) - self.features.keys()):
            raise Refused(f"it has a feature {min(new)!r} that others lack. {_SURVEY_ALL}")
        return {name: each.column(examples.values(name)) for name, each in self.features.items()}


def _parse(records: Sequence[bytes]) -> Examples:
    """Protobuf passes over fields that it does not know, so other messages seem to be empty."""
    examples = Examples(records)
    if any(records[row] not in (b"", b"\n\0") for row in examples.empty_rows()):
        raise ValueError("it is not a tf.Example")
    return examples
