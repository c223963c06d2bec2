"""`map(..., host=True, batched=True)`: a user's Python function of the columns of many rows."""

import functools
import itertools
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Columns, Ragged, Runs
from jaxdata._storage import faults
from jaxdata._threads import user_lock
from jaxdata._verbs import gathering
from jaxdata._verbs.executor import Request
from jaxdata._verbs.host_map import HostMap, call
from jaxdata._verbs.route import Rows

# Python's lists of tokens take ten times the memory of their text.
_CALL_BYTES = 1 << 24


class BatchedMap(HostMap):
    gathers: bool = True
    """A field, so that a cache tells this from a plain map of the same function."""

    def describe(self) -> str:
        return f"map({self.function.name}, host=True, batched=True)"

    def fetch(self, request: Request) -> Future:
        limiter = request.limiter(self.function, self.width)
        step = request.threads.once(self.function, lambda: self._locked_step(limiter))
        apply = request.timed("host_map_seconds", functools.partial(self._apply, step))
        pool, priority = request.threads.pool, request.priority

        def make(rows: Rows, given: Future) -> Future:
            work = functools.partial(apply, rows.positions)
            return pool.submit(priority, work, [given], limiter=limiter, may_block=True)

        given = request.ask(self.parent, request.rows)
        made = request.gathered(self.function, make, given, ahead=self.width())
        return request.finish(lambda rows: rows, [made], self.function)

    def role(self) -> str:
        return f"{super().role()}, about {gathering.ROWS:,} rows in each call"

    def _apply(self, step: user_lock.Step | None, positions: np.ndarray, given: Columns) -> Columns:
        ways = max(round(len(positions) / gathering.ROWS), columns.nbytes(given) // _CALL_BYTES, 1)
        ways = min(ways, len(positions))
        bounds = [len(positions) * i // ways for i in range(ways + 1)]
        with user_lock.Turn(step) as turn:
            made = []
            for start, stop in itertools.pairwise(bounds):
                turn.next_call()
                made.append(self._located(positions[start:stop], columns.part(given, start, stop)))
        return made[0] if ways == 1 else columns.merge(made, None, self.describe())

    def _located(self, positions: np.ndarray, given: Columns) -> Columns:
        """After an error, halves are tried, to name the first row that fails alone."""
        count = len(positions)
        try:
            return self._call(given, count)
        except Exception as error:
            failure = error
        if count > 1 and faults.is_damage(failure):
            for start, stop in ((0, count // 2), (count // 2, count)):
                self._located(positions[start:stop], columns.part(given, start, stop))
        where = f"at position {positions[0]}" if count == 1 else f"for {count} rows together"
        failure.add_note(f"Raised by {self.describe()} {where}.")
        raise failure

    def _call(self, given: Columns, count: int) -> Columns:
        leaves, treedef = call(self, [], jax.tree.map(_as_argument, given))
        fields = zip(trees.field_names(treedef), leaves, strict=True)
        made = [_as_column(leaf, count, field, self.function.name) for field, leaf in fields]
        return columns.still_whole(treedef.unflatten(made), given)


def _as_argument(column: Column) -> Any:
    """Text comes in lists, as tokenizers take it. Arrays are copies, which may be changed."""
    if isinstance(column, Ragged):
        return [_as_argument(row) for row in column.rows]
    return column.tolist() if column.dtype.hasobject else column.copy()


def _as_column(value: Any, count: int, field: str, name: str) -> Columns:
    if not isinstance(value, list | str | bytes):
        array = columns.to_array(value)
        value = value if not array.ndim else list(array) if array.dtype.hasobject else array
    rows = len(value) if isinstance(value, list) or np.ndim(value) else None
    if rows != count:
        got = f"one {type(value).__name__}" if rows is None else f"{rows:,}"
        error = ValueError(
            f"{name} was given {count:,} rows, and returned {got} in {field}. A batched map "
            "returns a list or an array with one row for each. To leave rows out use filter, "
            "and to make more use flat_map or unbatch."
        )
        raise faults.no_damage(error)
    if not isinstance(value, list):
        return value
    if any(row is None for row in value):
        raise TypeError(f"{name} returned None for a row of {field}. To leave it out, use filter.")
    if isinstance(value[0], Mapping | tuple):
        return columns.stack([columns.capture(row) for row in value], name)
    if (runs := _as_runs(value)) is not None:
        return runs.stacked()
    return columns.stack_field([columns.to_array(row) for row in value], f"{field} of {name}")


def _as_runs(rows: list[Any]) -> Runs | None:
    """Rows of tokens are converted together, which is several times as quick."""
    kinds = set(map(type, rows))
    if kinds == {np.ndarray}:
        return Runs.of(rows)
    if kinds != {list} or {type(row[0]) for row in rows if row} != {int}:
        return None
    try:
        packed = bytearray().join([_packer(len(row))(*row) for row in rows])
    except struct.error:  # It takes nothing but integers of 64 bits.
        return None
    return Runs(np.frombuffer(packed, np.int64), np.fromiter(map(len, rows), np.int64, len(rows)))


@functools.lru_cache(1 << 12)
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}q").pack
