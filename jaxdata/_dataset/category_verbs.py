"""The verbs that turn categories into integers."""

import collections
import dataclasses
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxdata._dataset.reading import Readable
from jaxdata._elements.columns import Columns
from jaxdata._iterator.streaming import running
from jaxdata._verbs import categories, checks, stages
from jaxdata._verbs.function import Function
from jaxdata._verbs.stages import Stage

# These choose among the records, and change none.
_CHOOSING = (stages.Shuffle, stages.Slice, stages.Select, stages.Sample, stages.Repeat)


class CategoryVerbs(Readable):
    def vocabulary(self, field: str, *, max_size: int | None = None) -> list[Any]:
        """The distinct values of a field, sorted, for `encode`. It reads the field once.

        Missing values, which are empty text, NaN and NaT, are left out. Dates are given as text.

        Args:
            field: Its name. `"a/b"` is a nested one, and `"0/b"` one in a tuple's first item.
            max_size: Keeps only so many of the most frequent.
        """
        most = None if max_size is None else checks.integer(max_size, "max_size", 1)
        if self._stage.endless:
            raise ValueError("This Dataset never ends. Take its vocabulary before repeat.")
        counts: collections.Counter[Any] = collections.Counter()
        for rows in _all_rows(self._stage, field):
            cells = categories.cells(categories.by_path(rows, [field])[field])
            # No NaN equals another, so each would be counted apart.
            counts.update([cell for cell in cells if cell == cell])
        found = sorted(value for value in counts if categories.key(value))
        if most is not None:
            found = sorted(sorted(found, key=counts.__getitem__, reverse=True)[:most])
        if all(isinstance(value, float) and value.is_integer() for value in found):
            return list(map(int, found))
        return [categories.key(v) if isinstance(v, np.generic) else v for v in found]

    def encode(self, fields: Mapping[str, Sequence[Any] | int]) -> Self:
        """Replaces categories with int32 ids, by a vocabulary or a count of hash buckets.

        With `n` words or buckets, ids run from 0 to `n - 1`, and what is unknown or missing is
        `n`. So an embedding needs `n + 1` rows. Numbers count as their text: 7, 7.0 and "7" are
        one category. A bucket is the 8-byte BLAKE2b digest of the UTF-8, little-endian, modulo
        `n`, on every machine. It is fastest before any map, where a table can stay on the device.

        >>> import jaxdata as jd
        >>> ds = jd.Dataset.from_tensor_slices({"city": ["Oslo", "Lima", "", "Rome"]})
        >>> cities = ds.take(3).vocabulary("city")
        >>> cities, ds.encode({"city": cities}).batch(4)[0]["city"].tolist()
        (['Lima', 'Oslo'], [1, 0, 2, 2])
        """
        if not (isinstance(fields, Mapping) and fields):
            raise TypeError(
                "encode takes a dict, as in {'city': ds.vocabulary('city'), 'user': 1000}. "
                f"Got {fields!r}."
            )
        encoder = categories.Encoder({str(name): _rule(name, v) for name, v in fields.items()})
        if _table_of(self._stage):
            return self._with(_with_encoded_source(self._stage, encoder))
        function = Function(encoder)
        return self._with(stages.Map(self._stage, function, host=True, batched=True))


def _rule(field: str, given: Any) -> dict[str, int] | int:
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        if not 0 < int(given) <= np.iinfo(categories.ID).max:
            raise ValueError(f"{field!r} needs from 1 to 2**31 - 1 buckets. Got {given}.")
        return int(given)
    # A set has another order in each process, and a dict's ids would be ignored.
    if isinstance(given, str | bytes) or not isinstance(given, Sequence | np.ndarray):
        raise TypeError(
            f"encode needs a list of categories or a count of hash buckets for {field!r}. "
            f"Got a {type(given).__name__}."
        )
    ids: dict[str, int] = {}
    for number, value in enumerate(given):
        plain = value.item() if isinstance(value, np.number | np.bool_) else value
        if ids.setdefault(categories.key(plain), number) != number:
            raise ValueError(f"The vocabulary of {field!r} has {value!r} twice.")
    return ids


def _table_of(stage: Stage) -> stages.Read | None:
    """The source, if it knows its fields and the elements are its records, or batches of them."""
    while type(stage) in (*_CHOOSING, stages.Batch):
        stage = stage.parents[0]
    plain = isinstance(stage, stages.Read) and not stage.origin and stage.source.spec() is not None
    return stage if plain else None  # type: ignore[return-value]


def _with_encoded_source(stage: Any, encoder: categories.Encoder) -> Stage:
    if isinstance(stage, stages.Read):
        return stages.Read(categories.Encoded(stage.source, encoder))
    return dataclasses.replace(stage, parent=_with_encoded_source(stage.parent, encoder))


def _all_rows(stage: Any, field: str) -> Iterator[Columns]:
    """Columns with the field of epoch 0's elements, in whatever order is quickest."""
    read = _table_of(stage)
    if read is None or any(isinstance(step, stages.Batch) for step in stage.walk()):
        with running.blocks(stage) as blocks:
            yield from (block.columns for block in blocks)
        return
    categories.by_path(read.source.spec(), [field])
    rows, source = stages.Rows.at(np.arange(stage.length)), read.source.only(field)
    while stage is not read and stage.length:
        rows, stage = stage.locate(rows), stage.parent
    indices = np.sort(rows.positions)
    for start in range(0, len(indices), categories.ROWS_AT_ONCE):
        yield source.read(indices[start : start + categories.ROWS_AT_ONCE])
