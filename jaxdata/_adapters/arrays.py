"""Sources whose records take no work: arrays, windows over them, and ranges."""

import os
import stat
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, Span, top_field
from jaxdata._elements import columns, pages, sequences
from jaxdata._elements.columns import Column, Columns, LazyGather, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads.memo import Memo


class Arrays(BuiltinSource):
    """Columns that are in memory, or mapped into it."""

    def __init__(self, whole: Columns, name: str) -> None:
        self.name, self._columns, self._given = name, whole, whole
        leaves = jax.tree.leaves(whole)
        self._length = len(leaves[0])
        self._spec = jax.tree.map(lambda column: columns.spec_of(column, 1), whole)
        self._mapped, self._sequences = MappedFiles(leaves), Memo()
        self.instant = not any(isinstance(column, Ragged) for column in leaves)
        self.is_mapped, self.spans = bool(self._mapped), (Span(object(), 0, self._length),)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Columns:
        self._mapped.check()
        taken = columns.take_all(self._columns, indices)
        self._mapped.check()
        return taken

    def read_lazily(self, indices: np.ndarray) -> Columns:
        def rows(column: Column, spec: Spec) -> Any:
            if not pages.is_image(spec):
                return columns.take(column, indices)
            if isinstance(column, Ragged):
                return pages.lazily(pages.views(column, indices), spec)
            return LazyGather(column, indices, None)

        if self.is_mapped:  # A file is checked after it has been read.
            return self.read(indices)
        return jax.tree.map(rows, self._columns, self._spec)

    def spec(self) -> Tree:
        return self._spec

    def fingerprint(self) -> Any:
        """The contents, and the state of the files that a column of paths names."""
        return self._given, [stamps(column.ravel()) for column in self._texts()]

    def files(self) -> Any:
        return next((c for c in self._texts() if c.ndim == 1 and _are_paths(c)), ())

    def only(self, field: str) -> "Arrays":
        name = top_field(field, self._spec)
        if name is None or len(self._spec) == 1 or not jax.tree.leaves(self._spec[name]):
            return self
        one, spec = {name: self._columns[name]}, {name: self._spec[name]}
        return self.narrowed(_columns=one, _spec=spec, _sequences=Memo())

    def sequences(self) -> Tree | None:
        return self._sequences.get(None, lambda: jax.tree.map(sequences.join, self._columns))

    def nbytes(self) -> int | None:
        # A copy might miss what is written through a memmap, so one is held only on request.
        leaves = jax.tree.leaves(self._columns)
        return None if self._mapped.writable else sum(column.nbytes for column in leaves)

    def columns(self) -> Columns:
        """What is held is gathered with no check, so it must not follow a file."""
        self._mapped.check()
        return super().columns() if self.is_mapped else self._columns

    def _texts(self) -> list[np.ndarray]:
        leaves = jax.tree.leaves(self._given)
        return [c for c in leaves if isinstance(c, np.ndarray) and c.dtype.hasobject]


class Windows(Arrays):
    """Overlapping views, which would grow many times over if they were held."""

    can_be_held = False

    def __init__(self, series: Columns, size: int, stride: int) -> None:
        def windows(column: np.ndarray) -> np.ndarray:
            view = np.lib.stride_tricks.sliding_window_view(column, size, axis=0)
            return np.moveaxis(view, -1, 1)[::stride]

        super().__init__(jax.tree.map(windows, series), f"from_windows({size}, {stride})")
        self._arguments, self.overlap = (series, size, stride), (size - 1) // stride

    def fingerprint(self) -> Any:
        return self._arguments

    def sequences(self) -> None:
        return None

    def nbytes(self) -> None:
        return None


class Range(BuiltinSource):
    instant, can_be_held = True, False

    def __init__(self, numbers: range, dtype: np.dtype) -> None:
        self.name = f"range({numbers.start}, {numbers.stop}, {numbers.step})"
        self._numbers, self._dtype = numbers, dtype
        self.spans = (Span(object(), 0, sys.maxsize),)
        if numbers and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if not all(limits.min <= end <= limits.max for end in (numbers[0], numbers[-1])):
                raise ValueError(f"{self.name} does not fit in {dtype}. Use a wider output_type.")

    def __len__(self) -> int:
        return len(self._numbers)

    def read(self, indices: np.ndarray) -> Columns:
        return (self._numbers.start + indices * self._numbers.step).astype(self._dtype, copy=False)

    def spec(self) -> Tree:
        return Spec((), self._dtype)

    def fingerprint(self) -> Any:
        return self._numbers, self._dtype.name


def stamps(items: Sequence[Any] | np.ndarray) -> list[str | None]:
    """The size and time of each file, if the items look like local paths."""
    return list(map(stamp, items)) if _are_paths(items) else []


def _are_paths(items: Sequence[Any] | np.ndarray) -> bool:
    return any(map(stamp, (*items[:8], *items[-1:])))


def stamp(item: Any) -> str | None:
    """A local file's size and time of change. None for anything else."""
    if not isinstance(item, str | bytes | os.PathLike):
        return None
    try:
        status = os.stat(item)
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None
