"""A source for any object with a length and items: a list, or another library's dataset."""

import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, libraries, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._memory import arrays
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads import user_lock
from jaxdata._threads.memo import Memo, cached_property
from jaxdata.source import Source

_HELD_AT_ONCE = 1024
_SAMPLED = 1024
_FLOAT = np.dtype(np.float64)


class Foreign(Source):
    """Reads on one thread at a time unless told otherwise, since few objects are thread-safe."""

    can_be_held = True

    def __init__(self, items: Any, readers: int) -> None:
        kind = type(items).__name__
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise TypeError(f"from_source needs __len__ and __getitem__, and a {kind} lacks one.")
        if isinstance(items, str | bytes) or (isinstance(items, Mapping) and 0 not in items):
            raise TypeError(
                f"from_source reads items 0, 1, 2 and so on, which a {kind} does not suit. "
                "For a dict of columns, use from_tensor_slices."
            )
        self.name = f"from_source({kind})"
        self.max_readers = readers
        # A Series looks its items up by label.
        self._items = items.array if libraries.is_instance(items, "pandas", "Series") else items
        self._length = len(items)
        self._turns = threading.Semaphore(readers)
        self._step = user_lock.Step() if readers == 1 else None
        self._whole = Memo()
        self._mapped = MappedFiles([items])

    def __reduce__(self) -> tuple[type, tuple[Any, int | None]]:
        return Foreign, (self._items, self.max_readers)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Columns:
        # Padding repeats a record, which need not be read again.
        new = np.append(True, np.diff(indices) != 0)
        self._mapped.check()
        with self._turns, user_lock.Turn(self._step) as turn:
            records = self._records(indices[new].tolist(), turn)
        self._mapped.check()
        for index, record in zip(indices[new], records, strict=True):
            if record is None:
                raise ValueError(
                    f"{self.name} gave None at item {index}, as a filtered Grain dataset does. "
                    "Filter after from_source instead."
                )
        made = columns.stack([records[i] for i in np.cumsum(new) - 1], self.name)
        fields, treedef = jax.tree.flatten(made)
        for field, name in enumerate(trees.field_names(treedef)):
            column = fields[field]
            if columns.spec_of(column).dtype == np.int64 and name in self._floats:
                rows = [columns.promote(row, _FLOAT, name) for row in columns.rows_of(column)]
                fields[field] = columns.stack_field(rows, name)
        return treedef.unflatten(fields)

    @cached_property
    def _floats(self) -> set[str]:
        """The fields in which a list has floats, so that a batch of its ints is float too."""
        listed = self._items if type(self._items) in (list, tuple) else ()
        sample = map(trees.flatten, listed[:: len(listed) // _SAMPLED + 1])
        return {
            name
            for leaves, treedef in sample
            for name, leaf in zip(trees.field_names(treedef), leaves, strict=True)
            if any(isinstance(number, float) for number in jax.tree.leaves(leaf))
        }

    def _records(self, indices: list[int], turn: user_lock.Turn) -> list[Any]:
        if (length := len(self._items)) != self._length:
            raise RuntimeError(
                f"{self.name} had {self._length} items and now has {length}. "
                "Build the Dataset again after you change the object."
            )
        where = f"one of the items {indices[0]}, ..., {indices[-1]}"
        try:
            if getattr(self._items, "__getitems__", None):
                return self._batch(indices)
            records = []
            for index in indices:
                where = f"item {index}"
                turn.next_call()
                records.append(columns.capture(self._items[index]))
            return records
        except StopIteration as error:
            message = (
                f"{self.name} raised StopIteration at {where}, which would cut the epoch short."
            )
            raise RuntimeError(message) from error
        except Exception as error:
            error.add_note(f"Raised by {self.name} at {where}.")
            raise

    def _batch(self, indices: list[int]) -> list[Any]:
        records = self._items.__getitems__(indices)
        if isinstance(records, Mapping) or len(records) != len(indices):
            raise ValueError(
                f"__getitems__ must return a list of {len(indices)} elements, one for each index. "
                f"Got a {type(records).__name__} of {len(records)}."
            )
        return [columns.capture(record) for record in records]

    def fingerprint(self) -> Any:
        ends = self.read(np.array([0, self._length - 1])) if self._length else None
        listed = self._items if isinstance(self._items, list | tuple) else ()
        return ends, self._items, arrays.stamps(jax.tree.leaves(listed))

    def spec(self) -> Tree | None:
        whole = next(iter(self._whole.values()), None)
        return jax.tree.map(lambda column: columns.spec_of(column, 1), whole)

    def columns(self) -> Columns:
        def read_all() -> Columns:
            everything = np.arange(self._length)
            pieces = np.split(everything, range(_HELD_AT_ONCE, self._length, _HELD_AT_ONCE))
            return columns.merge([self.read(piece) for piece in pieces], None, self.name)

        return self._whole.get(None, read_all)
