"""The source for columns that are already in memory, or mapped into it."""

import functools
import os
import stat
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, sequences
from jaxdata._elements.columns import Columns, Ragged
from jaxdata._elements.trees import Tree
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads.memo import Memo
from jaxdata.source import Source


class Arrays(Source):
    def __init__(self, whole: Columns, name: str) -> None:
        self.name = name
        self._columns = whole
        self._leaves = jax.tree.leaves(whole)
        self._spec = jax.tree.map(lambda column: columns.spec_of(column, 1), whole)
        self.instant = not any(isinstance(column, Ragged) for column in self._leaves)
        self._mapped = MappedFiles(self._leaves)
        self.is_mapped, self._copied = bool(self._mapped), Memo()

    def __len__(self) -> int:
        return len(self._leaves[0])

    def read(self, indices: np.ndarray) -> Columns:
        self._mapped.check()
        taken = columns.take_all(self._columns, indices)
        self._mapped.check()
        return taken

    def spec(self) -> Tree:
        return self._spec

    def fingerprint(self) -> Any:
        """The contents, and the state of the files that a column of paths names."""
        return self._columns, [stamps(c.ravel()) for c in self._leaves if _is_text(c)]

    def files(self) -> Any:
        texts = (c for c in self._leaves if _is_text(c) and c.ndim == 1)
        return next(filter(_are_paths, texts), ())

    def sequences(self) -> Tree:
        return self._sequences

    @functools.cached_property
    def _sequences(self) -> Tree:
        return jax.tree.map(sequences.join, self._columns)

    @property
    def can_be_held(self) -> bool:
        arrays = [column for column in self._leaves if isinstance(column, np.ndarray)]
        dense = all(array.flags.c_contiguous for array in arrays)  # Windows would grow.
        return self.nbytes() is not None or (self._mapped.writable and dense)

    def nbytes(self) -> int | None:
        # A copy might miss what is written through a memmap, so one is held only on request.
        return None if self._mapped.writable else sum(column.nbytes for column in self._leaves)

    def columns(self) -> Columns:
        """What is held is gathered with no check, so it must not follow a file."""
        self._mapped.check()
        return self._copied.get(None, self._copy) if self.is_mapped else self._columns

    def _copy(self) -> Columns:
        return self.read(np.arange(len(self)))


def _is_text(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.hasobject


def stamps(items: Any) -> list[str | None]:
    """The size and time of each file, if the items look like local paths."""
    return list(map(_stamp, items)) if _are_paths(items) else []


def _are_paths(items: Any) -> bool:
    return any(map(_stamp, (*items[:8], *items[-1:])))


def _stamp(item: Any) -> str | None:
    if not isinstance(item, str | bytes | os.PathLike):
        return None
    try:
        status = os.stat(item)
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None
