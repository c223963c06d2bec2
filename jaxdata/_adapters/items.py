"""A source for any object with a length and items: a list, or another library's dataset."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.arrays import stamps
from jaxdata._adapters.user_object import UserObject
from jaxdata._elements import columns, libraries, trees
from jaxdata._elements.columns import Columns
from jaxdata._threads import user_lock
from jaxdata._threads.memo import cached_property

_SAMPLED = 1024
_FLOAT = np.dtype(np.float64)


class Items(UserObject):
    def __init__(self, items: Any, readers: int | None) -> None:
        kind = type(items).__name__
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise TypeError(
                f"from_source needs __len__ and __getitem__, or a subclass of jd.Source. A {kind} "
                "is neither."
            )
        if isinstance(items, str | bytes) or (isinstance(items, Mapping) and 0 not in items):
            raise TypeError(
                f"from_source reads items 0, 1, 2 and so on, which a {kind} does not suit. "
                "For a dict of columns, use from_tensor_slices."
            )
        # A Series looks its items up by label.
        by_position = items.array if libraries.is_instance(items, "pandas", "Series") else items
        super().__init__(by_position, f"from_source({kind})", readers)

    def read(self, indices: np.ndarray) -> Columns:
        # Padding repeats a record, which need not be read again.
        new = np.concatenate(([True], indices[1:] != indices[:-1]))
        with self._turn() as turn:
            records = self._records(indices[new].tolist(), turn)
        for index, record in zip(indices[new], records, strict=True):
            if record is None:
                raise ValueError(
                    f"{self.name} gave None at item {index}, as a filtered Grain dataset does. "
                    "Filter after from_source instead."
                )
            if not jax.tree.leaves(record):
                raise ValueError(f"{self.name} gave {record!r}, with no value, at item {index}.")
        made = columns.stack([records[i] for i in (new.cumsum() - 1).tolist()], self.name)
        if not self._floats:
            return made
        fields, treedef = jax.tree.flatten(made)
        for field, name in enumerate(trees.field_names(treedef)):
            column = fields[field]
            if columns.spec_of(column).dtype == np.int64 and name in self._floats:
                rows = [columns.promote(row, _FLOAT, name) for row in columns.rows_of(column)]
                fields[field] = columns.stack_field(rows, name)
        return treedef.unflatten(fields)

    def fingerprint(self) -> Any:
        listed = self._given if isinstance(self._given, list | tuple) else ()
        return self.ends(), self._given, stamps(jax.tree.leaves(listed))

    @cached_property
    def _floats(self) -> set[str]:
        """The fields in which a list has floats, so that a batch of its ints is float too."""
        listed = self._given if type(self._given) in (list, tuple) else ()
        sample = map(trees.flatten, listed[:: len(listed) // _SAMPLED + 1])
        return {
            name
            for leaves, treedef in sample
            for name, leaf in zip(trees.field_names(treedef), leaves, strict=True)
            if any(isinstance(number, float) for number in jax.tree.leaves(leaf))
        }

    def _records(self, indices: list[int], turn: user_lock.Turn) -> list[Any]:
        where, records = f"one of the items {indices[0]}, ..., {indices[-1]}", []
        try:
            if getattr(self._given, "__getitems__", None):
                return self._batch(indices)
            for index in indices:
                where = f"item {index}"
                turn.next_call()
                records.append(columns.capture(self._given[index]))
        except Exception as error:
            raise self._placed(error, where)  # noqa: B904
        return records

    def _batch(self, indices: list[int]) -> list[Any]:
        records = self._given.__getitems__(indices)
        if isinstance(records, Mapping) or len(records) != len(indices):
            raise ValueError(
                f"__getitems__ must return a list of {len(indices)} elements, one for each index. "
                f"Got a {type(records).__name__} of {len(records)}."
            )
        return [columns.capture(record) for record in records]
