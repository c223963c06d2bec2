"""Keeps the records of a slow source as they are read, so that later epochs decode nothing."""

import copy
from collections.abc import Sequence

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, Wrapper
from jaxdata._adapters.memory import ARRAY_BYTES
from jaxdata._adapters.stream import FileStream
from jaxdata._elements.columns import Columns
from jaxdata._threads import machine
from jaxdata._threads.memo import cached_property

_OBJECT_BYTES = 64


class InMemory(Wrapper):
    """Reads each record of `inner` once, for as long as the host's budget has room.

    Args:
        inner: It has a spec, and always gives the same records.
        stored_bytes: The size of all records as stored. It stands in for sizes that vary.
        nested: An object array may hold arrays, and not text alone.
    """

    def __init__(self, inner: BuiltinSource, stored_bytes: int = 0, nested: bool = False) -> None:
        super().__init__(inner)
        self.stored_bytes, self.nested = stored_bytes, nested

    @cached_property
    def can_be_held(self) -> bool:  # type: ignore[override]
        return self.nbytes() is not None

    def by_file(self) -> Sequence[FileStream] | None:
        return self.inner.by_file()

    def read(self, indices: np.ndarray) -> Columns:
        if not self.keeps_records():
            return self.inner.read(indices)
        if (missing := self.memory.missing(self.inner, indices)).size:
            if not self._claim():  # Shapes that vary have proved larger than was thought.
                return self.inner.read(indices)
            self.memory.load(self.inner, np.unique(missing))
        taken = self.memory.take(self.inner, indices)
        return copy.deepcopy(taken) if self.nested else taken

    def keeps_records(self) -> bool:
        return self.memory.has_room_for(self.inner) or self._claim()

    def nbytes(self) -> int | None:
        return None if self.nested or self.fixed_bytes() is None else self._estimate

    def columns(self) -> Columns:
        return self.memory.whole(self.inner)

    def only(self, field: str) -> "InMemory":
        narrow: InMemory = super().only(field)
        for name in ("can_be_held", "_estimate"):
            vars(narrow).pop(name, None)
        return narrow

    def _claim(self) -> bool:
        stored = sum(field.ragged_bytes for field in tuple(self.memory.slots.values()))
        return machine.claim(self, max(self._estimate, stored), [machine.HOST])

    @cached_property
    def _estimate(self) -> int:
        """Exact for numbers of fixed shape. Other fields count as the rest of what is stored."""
        exact = overhead = 0
        for spec in jax.tree.leaves(self.spec()):
            if None in spec.shape:
                overhead += len(self) * ARRAY_BYTES
            elif spec.dtype == object:
                overhead += len(self) * spec.nbytes // spec.dtype.itemsize * _OBJECT_BYTES
            else:
                exact += len(self) * spec.nbytes
        return max(exact, self.stored_bytes) + overhead if overhead else exact
