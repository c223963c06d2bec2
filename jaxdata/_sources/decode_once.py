"""Keeps the records of a slow source in memory, so that later epochs decode nothing."""

import abc
import concurrent.futures
import copy
import math
import threading
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns, Ragged
from jaxdata._elements.trees import Spec, Tree, TreeDef
from jaxdata._threads import budget, machine, progress
from jaxdata.source import Source

# How much is decoded in one go. It bounds the temporaries.
_CHUNK_BYTES = 1 << 21
_OBJECT_BYTES = 64
_ARRAY_BYTES = 128


class DecodeOnce(Source):
    """A source that decodes each record at its first read, and keeps it if memory allows.

    `spec` describes one element, and `stored_bytes` is the size of all the records as stored.
    `nested` says that an object array may hold arrays, and not text alone.
    """

    def __init__(self, length: int, spec: Tree, stored_bytes: int, *, nested: bool = False) -> None:
        self._length = length
        self._specs = jax.tree.leaves(spec)
        self._treedef: TreeDef = jax.tree.structure(spec)
        self._nested = nested
        self._fixed = not nested and all(None not in spec.shape for spec in self._specs)
        self._estimate = _estimate_size(length, self._specs, stored_bytes)
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._filling = threading.Lock()
        self._kept: list[np.ndarray] = []
        self._have = np.zeros(0, bool)
        self._ragged_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process starts with nothing decoded."""
        return vars(self) | dict.fromkeys(["_lock", "_filling", "_kept", "_have"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @abc.abstractmethod
    def decode(self, indices: np.ndarray) -> Columns:
        """Reads and decodes the records at `indices`, as `read` would with no memory."""

    def __len__(self) -> int:
        return self._length

    def spec(self) -> Tree:
        return self._treedef.unflatten(self._specs)

    def nbytes(self) -> int | None:
        return self._estimate if self._fixed else None

    def read(self, indices: np.ndarray) -> Columns:
        if not (self._kept or budget.claim(self, self._estimate, [budget.HOST])):
            return self.decode(indices)
        self._allocate()
        missing = np.unique(indices[~self._have[indices]])
        if missing.size:
            if not budget.claim(self, max(self._ragged_bytes, self._estimate), [budget.HOST]):
                return self.decode(indices)
            self._keep(missing)
        taken = [
            columns.take(Ragged(kept) if None in spec.shape else kept, indices)
            for spec, kept in zip(self._specs, self._kept, strict=True)
        ]
        return self._treedef.unflatten(copy.deepcopy(taken) if self._nested else taken)

    def columns(self) -> Columns:
        self._allocate()
        with self._filling:
            missing = np.flatnonzero(~self._have)
            if missing.size:
                self._fill(missing)
        return self._treedef.unflatten(
            columns.stack_rows(list(kept)) if None in spec.shape else kept
            for spec, kept in zip(self._specs, self._kept, strict=True)
        )

    def _allocate(self) -> None:
        with self._lock:
            if not self._kept:
                self._have = np.zeros(self._length, bool)
                self._kept = [empty_column(self._length, spec) for spec in self._specs]

    def _fill(self, missing: np.ndarray) -> None:
        step = max(_CHUNK_BYTES * self._length // max(self._estimate, 1), 1)
        chunks = np.split(missing, range(step, len(missing), step))
        pool = concurrent.futures.ThreadPoolExecutor(machine.cores())
        bar = progress.Bar(total=len(missing), desc=f"Decoding {self.name}", unit=" examples")
        try:
            for chunk, _ in zip(chunks, pool.map(self._keep, chunks), strict=True):
                bar.update(len(chunk))
        finally:
            pool.shutdown(cancel_futures=True)
            bar.close()

    def _keep(self, indices: np.ndarray) -> None:
        decoded = jax.tree.leaves(self.decode(indices))
        with self._lock:
            for spec, kept, column in zip(self._specs, self._kept, decoded, strict=True):
                if None not in spec.shape:
                    kept[indices] = column
                    continue
                rows = column.rows if isinstance(column, Ragged) else columns.objects(list(column))
                kept[indices] = rows
                self._ragged_bytes += sum(_ARRAY_BYTES + row.nbytes for row in rows)
            self._have[indices] = True


def empty_column(length: int, spec: Spec) -> np.ndarray:
    """Room for `length` records of a field: one object for each, if their shapes vary."""
    if None in spec.shape:
        return np.empty(length, object)
    shape = (length, *(size or 0 for size in spec.shape))
    return (np.empty if spec.dtype.kind in "OMm" else columns.aligned_empty)(shape, spec.dtype)


def _estimate_size(length: int, specs: list[Spec], stored_bytes: int) -> int:
    """Exact for numbers of fixed shape. Other fields are taken to be the rest of what is stored."""
    exact = overhead = 0
    for spec in specs:
        items = math.prod(size or 0 for size in spec.shape)
        if None in spec.shape:
            overhead += length * _ARRAY_BYTES
        elif spec.dtype == object:
            overhead += length * items * _OBJECT_BYTES
        else:
            exact += length * items * spec.dtype.itemsize
    return max(exact, stored_bytes) + overhead if overhead else exact
