"""The records of a source that are held in memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.chunks import chunks, map_chunks
from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads import machine
from jaxdata._threads.memo import Memo

ARRAY_BYTES = 128
"""What an array takes besides its values."""


class Memory:
    """Fills as records are asked for. A copy for another process starts empty."""

    def __init__(self, slots: dict[Any, "_Slots"] | None = None) -> None:
        self.slots = {} if slots is None else slots
        """By the path of each field. Sources of fewer fields share them."""
        self.spec: Tree | None = None
        """For a source that states none: that of the records, once all are in."""
        self.narrow_sources: dict[str, Any] = {}
        """By field. A device keeps its copy of a source for as long as that source lives."""
        self._fields: tuple[list[_Slots], Any] | None = None
        self._whole = Memo()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memory, ()

    def has_room_for(self, source: Any) -> bool:
        """Whether every field has its array already, even if through another source."""
        if self._fields or not self.slots:
            return bool(self._fields)
        return all(path in self.slots for path, _ in jax.tree.leaves_with_path(source.spec()))

    def missing(self, source: Any, indices: np.ndarray) -> np.ndarray:
        have = [field.have[indices] for field in self._fields_of(source)[0]]
        return indices[~functools.reduce(np.logical_and, have)] if have else indices[:0]

    def load(self, source: Any, indices: np.ndarray) -> None:
        """Reads and stores some distinct records."""
        made = jax.tree.leaves(source.read(indices))
        for field, column in zip(self._fields_of(source)[0], made, strict=True):
            field.put(indices, column)

    def take(self, source: Any, indices: np.ndarray) -> Columns:
        fields, treedef = self._fields_of(source)
        return treedef.unflatten([columns.take(field.column(), indices) for field in fields])

    def whole(self, source: Any) -> Columns:
        return self.once(lambda: self._load_all(source))

    def once(self, make: Callable[[], Columns]) -> Columns:
        """All records, from a source that has a quicker way than reading them."""
        return self._whole.get(None, make)

    def _load_all(self, source: Any) -> Columns:
        def each(fn: Callable[[np.ndarray], Any], indices: np.ndarray) -> list[Any]:
            nbytes = (source.nbytes() or source.fixed_bytes() or 0) // max(len(source), 1)
            parts = (indices[part] for part in chunks(len(indices), nbytes * len(indices)))
            # Threads would read the same group of a columnar file side by side.
            threads = 1 if source.columnar else min(machine.cores(), source.max_readers or 1 << 16)
            return list(map_chunks(fn, parts, len(indices), f"Loading {source.name}", threads))

        everything = np.arange(len(source))
        if source.spec() is None:
            whole = columns.merge(each(source.read, everything), None, source.name)
            self.spec = jax.tree.map(lambda column: columns.spec_of(column, 1), whole)
            return whole
        each(functools.partial(self.load, source), self.missing(source, everything))
        fields, treedef = self._fields_of(source)
        return treedef.unflatten([field.whole() for field in fields])

    def _fields_of(self, source: Any) -> tuple[list["_Slots"], Any]:
        if self._fields is None:
            specs, treedef = jax.tree.flatten_with_path(source.spec())
            for path, spec in specs:
                if path not in self.slots:
                    self.slots.setdefault(path, _Slots(len(source), spec))
            self._fields = [self.slots[path] for path, _ in specs], treedef
        return self._fields


class _Slots:
    """One field of every record. Threads need no lock, since they can only write equal values."""

    def __init__(self, length: int, spec: Spec) -> None:
        self.have, self.ragged_bytes = np.zeros(length, bool), 0
        self._is_ragged = None in spec.shape
        self._stacked: Column | None = None
        self._rows = np.empty(length, object) if self._is_ragged else buffers.rows(length, spec)

    def put(self, indices: np.ndarray, column: Column) -> None:
        if self.have[indices].all():
            return
        if self._is_ragged:
            column = columns.objects(columns.rows_of(column))
            self.ragged_bytes += sum(ARRAY_BYTES + row.nbytes for row in column)
        self._rows[indices] = column
        self.have[indices] = True

    def column(self) -> Column:
        return Ragged(self._rows) if self._is_ragged else self._rows

    def whole(self) -> Column:
        """Dense if the shapes turn out to be equal."""
        if not (self._is_ragged and len(self._rows)):
            return self._rows
        if self._stacked is None:
            self._stacked = stacked = columns.stack_rows(list(self._rows))
            self._rows = columns.objects(columns.rows_of(stacked))
        return self._stacked
