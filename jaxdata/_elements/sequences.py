"""Sequences of unequal length, joined end to end."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Column, Ragged
from jaxdata._elements.trees import Spec, is_numeric

_BLOCK_ROWS = 64
# A saved set may read a whole block for each record that it is asked for.
_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences:
    """One field of all records, joined on its first axis. Record i is `bounds[i]:bounds[i + 1]`."""

    values: Any
    """An array, or what has its `dtype`, its `shape`, and `runs(starts, sizes)` for some slices.

    In place of `runs`, it may have a `joined` of its own. If reads may wait, its `instant`
    is False.
    """
    bounds: Any
    """An int64 array, or what has its `len`, its indexing by arrays and slices, and `searchsorted`.

    None if each record is one number. `values` is then indexed by an array of records.
    """

    @property
    def spec(self) -> Spec:
        return Spec(
            () if self.bounds is None else (None, *self.values.shape[1:]), self.values.dtype
        )

    def lengths(self, records: np.ndarray | slice) -> np.ndarray:
        if isinstance(records, slice):
            return np.diff(self.bounds[records.start : records.stop + 1])
        return self.spans(records)[1]

    def spans(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where some records start, and their lengths."""
        if isinstance(self.bounds, np.ndarray):
            return (starts := self.bounds[records]), self.bounds[records + 1] - starts
        pairs = np.stack([records, records + 1], axis=1)
        for own in _chunks(len(records)):
            pairs[own] = self.bounds[pairs[own]]
        return pairs[:, 0], pairs[:, 1] - pairs[:, 0]

    def part(self, start: int, stop: int) -> "Sequences":
        """Some neighbouring records of an array, as a view."""
        if self.bounds is None:
            return Sequences(self.values[start:stop], None)
        bounds = self.bounds[start : stop + 1]
        return Sequences(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])

    def joined(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """A copy of some runs of the values, end to end. Each lies within one record."""
        values, total = self.values, int(sizes.sum())
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if hasattr(values, "joined"):
            return values.joined(starts, sizes)
        if isinstance(values, np.ndarray) and total and (np.diff(starts) == sizes[:-1]).all():
            return buffers.copy(values[starts[0] : starts[0] + total])
        out, ends = buffers.empty((total, *values.shape[1:]), values.dtype), running(sizes)
        if isinstance(values, np.ndarray) and values.flags.c_contiguous and out.size:
            _copy_runs(values, starts, sizes.astype(np.int64), out, ends[:-1])
            return out
        for own in _chunks(len(sizes)):
            if isinstance(values, np.ndarray):
                runs = _slices(np.asarray(values), starts[own], sizes[own])
            else:
                runs = values.runs(starts[own], sizes[own])
            np.concatenate(runs, out=out[ends[own.start] : ends[own.stop]])
        return out


def _copy_runs(values: np.ndarray, starts: Any, sizes: Any, out: np.ndarray, targets: Any) -> None:
    """Copies blocks of rows as single items, with no Python for each run and without the GIL."""

    def blocks(array: np.ndarray, width: int) -> np.ndarray:
        """One begins at each row."""
        step, data = out.strides[0], array.reshape(-1).view(np.uint8)
        return np.ndarray(len(array) - width + 1, f"V{width * step}", data, strides=(step,))

    for width, fits in ((_BLOCK_ROWS, sizes >= _BLOCK_ROWS), (1, sizes < _BLOCK_ROWS)):
        if fits.any():
            counts = -(-sizes[fits] // width)
            # A run's last block ends where the run does, and may overlap the one before.
            within = np.minimum(ranges(0, counts) * width, (sizes[fits] - width).repeat(counts))
            taken = blocks(values, width)[starts[fits].repeat(counts) + within]
            blocks(out, width)[targets[fits].repeat(counts) + within] = taken


def _slices(values: Any, starts: np.ndarray, sizes: np.ndarray) -> list[Any]:
    return [values[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]


def _chunks(count: int) -> list[slice]:
    return [slice(first, min(first + _AT_ONCE, count)) for first in range(0, count, _AT_ONCE)]


@dataclasses.dataclass(frozen=True)
class Even:
    """The bounds of `count` records that are all `step` long."""

    count: int
    step: int

    def __len__(self) -> int:
        return self.count + 1

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        numbers = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        return numbers * self.step

    def searchsorted(self, values: np.ndarray, side: str = "left") -> np.ndarray:
        return np.clip((values - (side == "left")) // max(self.step, 1) + 1, 0, len(self))


def join(column: Column) -> Sequences | None:
    """None unless each row is a number, or a sequence whose other axes are the same in all."""
    if isinstance(column, columns.Runs):
        return Sequences(column.values, column.bounds)
    if not is_numeric((column.rows[0] if isinstance(column, Ragged) else column).dtype):
        return None
    if not isinstance(column, Ragged):
        if column.ndim == 1:
            return Sequences(column, None)
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return Sequences(values, Even(len(column), column.shape[1]))
    try:
        sizes = np.fromiter(map(len, column.rows), np.int64)
        filled = column.rows[sizes > 0].tolist() or [column.rows[0]]
        return Sequences(np.concatenate(filled), running(sizes))
    except (TypeError, ValueError):  # A row is one number, or differs in its other axes.
        return None


def end_to_end(parts: list[Sequences], name: str) -> Sequences:
    """The records of several arrays."""
    filled = [part.values for part in parts if len(part.values)] or [parts[0].values]
    if len({(p.bounds is None) for p in parts}) > 1 or len({v.shape[1:] for v in filled}) > 1:
        raise ValueError(f"The rows of {name} differ in other axes than the first.")
    values = columns.merge(filled, None, name)
    if parts[0].bounds is None:
        return Sequences(values, None)
    return Sequences(values, running(np.concatenate([np.diff(part.bounds[:]) for part in parts])))


def running(sizes: np.ndarray) -> np.ndarray:
    """The bounds of runs of these sizes, laid end to end."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def ranges(starts: Any, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each, joined."""
    numbers = (starts + sizes - sizes.cumsum()).repeat(sizes)
    numbers += np.arange(len(numbers))
    return numbers
