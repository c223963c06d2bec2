"""The shapes and dtypes of `tf.Example` features, which the files do not state."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column
from jaxdata._elements.trees import Spec
from jaxdata._sources.formats.example import Examples, Values

_KINDS = {"O": "bytes", "f": "floats", "i": "integers"}
_SURVEY_ALL = (
    "Only a sample of the records was looked at. Pass skip_bad=True, which looks at all of them."
)


class Mismatch(Exception):
    """A sound record that is unlike the others. `row` is its place in the batch."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


@dataclasses.dataclass
class _Feature:
    dtype: np.dtype | None
    """None while no record has had a value."""

    count: int | None
    """None where it varies."""

    def spec(self) -> Spec:
        return Spec(() if self.count == 1 else (self.count,), self.dtype or np.dtype(np.int64))


class Schema:
    """Learns from records, and then turns records into columns that agree with what it learned."""

    def __init__(self) -> None:
        self._features: dict[str, _Feature] = {}
        self._seen = 0

    def spec(self) -> dict[str, Spec]:
        return {name: feature.spec() for name, feature in self._features.items()}

    def learn(self, records: Sequence[bytes]) -> None:
        found = _parse(records)
        for name in sorted({*found, *self._features}):
            flat, counts = found.get(name) or _absent(len(records))
            before = 0 if self._seen else int(counts[0])
            feature = self._features.setdefault(name, _Feature(None, before))
            if feature.dtype is None and len(flat):
                feature.dtype = flat.dtype
            _check_type(name, feature.dtype, flat, counts)
            if (counts != feature.count).any():
                feature.count = None
        self._seen += len(records)

    def columns(self, records: Sequence[bytes]) -> dict[str, Column]:
        found = _parse(records)
        for name in sorted(found.keys() - self._features.keys()):
            row = int(np.argmax(found[name].counts))
            raise Mismatch(row, f"it has a feature {name!r} that others lack. {_SURVEY_ALL}")
        return {
            name: _column(name, feature, found.get(name) or _absent(len(records)))
            for name, feature in self._features.items()
        }


def _absent(length: int) -> Values:
    return Values(np.empty(0), np.zeros(length, np.int64))


def _parse(records: Sequence[bytes]) -> dict[str, Values]:
    try:
        examples = Examples(records)
        found = {name: examples.values(name) for name in examples.names()}
    except ValueError:
        if len(records) > 1:
            _find_type_conflict(records)
        raise
    # Protobuf passes over fields that it does not know, so other messages seem to have no features.
    filled = sum((values.counts for values in found.values()), np.zeros(len(records), np.int64))
    for row in np.flatnonzero(filled == 0).tolist():
        if records[row] not in (b"", b"\n\0") and not Examples([records[row]]).names():
            raise ValueError("it is not a tf.Example")
    return found


def _find_type_conflict(records: Sequence[bytes]) -> None:
    dtypes: dict[str, np.dtype] = {}
    for row, record in enumerate(records):
        for name, (flat, counts) in _parse([record]).items():
            if len(flat):
                _check_type(name, dtypes.setdefault(name, flat.dtype), flat, counts, row)


def _check_type(
    name: str, dtype: np.dtype | None, flat: np.ndarray, counts: np.ndarray, first: int = 0
) -> None:
    if dtype is not None and len(flat) and flat.dtype != dtype:
        raise Mismatch(
            first + int(np.argmax(counts > 0)),
            f"its feature {name!r} holds {_KINDS[flat.dtype.kind]}, where other records hold "
            f"{_KINDS[dtype.kind]}. Write it with one type, or pass parse=False for the bytes.",
        )


def _column(name: str, feature: _Feature, values: Values) -> Column:
    flat, counts = values
    if feature.count is not None and (counts != feature.count).any():
        row = int(np.argmax(counts != feature.count))
        raise Mismatch(
            row,
            f"its feature {name!r} has {counts[row]} values, where others have {feature.count}. "
            + _SURVEY_ALL,
        )
    spec = feature.spec()
    _check_type(name, spec.dtype, flat, counts)
    flat = flat.astype(spec.dtype, copy=False)
    if feature.count is None:
        return columns.stack_rows(np.split(flat, np.cumsum(counts[:-1])))
    return flat if feature.count == 1 else flat.reshape(len(counts), feature.count)
