"""`map(..., host=True)`: a user's Python function, of each row or of the columns of many."""

import functools
import itertools
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any

import jax
import numpy as np

from jaxdata._elements import buffers, columns, trees
from jaxdata._elements.columns import Column, Columns, Ragged, Runs
from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._storage import faults
from jaxdata._threads import concurrency, machine, user_lock
from jaxdata._threads.concurrency import Width
from jaxdata._threads.pool import Limiter
from jaxdata._verbs import checks, gathering, recipes, route
from jaxdata._verbs.executor import Request
from jaxdata._verbs.map import Map
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import HostWork

# A smaller array costs less to copy twice than to find a place for.
_LEAST_PLACED_BYTES = 1 << 10
# Room is made for every row on the evidence of one, which may be a giant among ragged rows.
_MOST_PLACED_BYTES = 1 << 29
# Stacking so few takes less than passing them to another thread.
_FEW_ROWS = 8
# Python's lists of tokens take ten times the memory of their text.
_CALL_BYTES = 1 << 24


class HostMap(HostWork, Map):
    mixes_dtypes = True

    def fetch(self, request: Request) -> Future:
        pool, inputs = request.threads.pool, [request.ask(self.parent, request.rows)]
        width, limiter, step = self._shared(request)
        calls = _Calls(self, request.rows, width, step, lambda: pool.closed)
        apply = request.timed("host_map_seconds", calls.apply)
        tasks = [functools.partial(apply, piece) for piece in calls.pieces(pool.is_inline)]
        if len(tasks) > 1 or len(request.rows.positions) > _FEW_ROWS:
            pieces = [request.piece(task, inputs, limiter) for task in tasks]
            return request.finish(calls.stack, [*inputs, *pieces], self.function)

        def both(given: Columns) -> Columns:
            return calls.stack(given, tasks[0](given))

        return request.finish(both, inputs, self.function, limiter=limiter, may_block=True)

    def call(self, rng: list[np.random.Generator], element: Tree) -> tuple[list[Any], TreeDef]:
        name = self.function.name
        # The function may change a dict in place.
        before = jax.tree.map(lambda leaf: leaf, element) if self.parent.is_padded else None
        try:
            result = self.function(rng, element)
        except StopIteration as error:
            raise RuntimeError(
                f"{name} raised StopIteration, which would cut the epoch short."
            ) from error
        leaves, treedef = trees.flatten(result)
        if not leaves:
            raise TypeError(f"{name} returned {result!r}. It must return the new element.")
        if before is not None and route.loses_valid(before, treedef.unflatten(leaves), leaves):
            raise route.lost_valid_error(self.function)
        return leaves, treedef

    def _shared(self, request: Request) -> tuple[Width, Limiter, user_lock.Step | None]:
        """What the requests of a pass share. There is no `Step` if the user asked for threads."""
        width = request.threads.once((Width, self.function), lambda: self.width)
        limiter = request.limiter(self.function, width)

        def widen() -> None:  # More threads come in once the function decodes.
            if not width.overlaps:
                width.overlaps = True
                limiter.admit()

        if self.threads not in (None, 1):
            return width, limiter, None
        return width, limiter, request.threads.once(self.function, lambda: user_lock.Step(widen))

    @property
    def width(self) -> Width:
        least = machine.cores() + 1 if self.threads == checks.AUTOTUNE else self.threads or 1
        most = concurrency.most_threads() if self.threads in (None, checks.AUTOTUNE) else least
        return concurrency.width_of(self.function, least, most, overlaps=self.threads is not None)

    def role(self) -> str:
        most = self.width.most
        if self.threads is None:
            return f"on the host, one call at a time, but on up to {most} threads within jd.io"
        return f"on {'' if self.threads > 0 else 'up to '}{most} host threads, in order"


class _Calls:
    """One request to a host map. Several threads each `apply` it to a piece, and one stacks."""

    def __init__(
        self,
        stage: HostMap,
        rows: Rows,
        width: Width,
        step: user_lock.Step | None,
        abandoned: Callable[[], bool],
    ) -> None:
        self._stage, self._width, self._step, self._abandoned = stage, width, step, abandoned
        # Padding repeats a row, and a function with side effects should still see it once.
        positions, epochs, _ = rows
        new = np.ones(len(positions), bool)
        new[1:] = (positions[1:] != positions[:-1]) | (epochs[1:] != epochs[:-1])
        self._indices, self._repeats = new.nonzero()[0].tolist(), new.cumsum() - 1
        self._rows = rows.pick(new)
        self._wholes: dict[int, np.ndarray] = {}
        self._placed: set[tuple[int, int]] = set()

    def pieces(self, inline: bool) -> list[slice]:
        count = len(self._indices)
        ways = 1 if inline else self._width.pieces(count)
        return [slice(count * i // ways, count * (i + 1) // ways) for i in range(ways)]

    def apply(self, piece: slice, inputs: Columns) -> list[Tree]:
        """Private copies of the results for some of the rows."""
        stage, rows = self._stage, self._rows.pick(piece)
        # Whatever can be done for all rows is done now, as each call leaves the caches cold.
        leaves, treedef = jax.tree.flatten(inputs)
        elements = [treedef.unflatten([leaf[i] for leaf in leaves]) for i in self._indices[piece]]
        bits = stage.key_bits(rows).tolist() if stage.random else []
        rngs = [np.random.Generator(np.random.PCG64(seed)) for seed in bits]
        results, start = [], concurrency.clocks()
        with user_lock.Turn(self._step) as turn:
            for i, element in enumerate(elements):
                turn.next_call()
                if self._abandoned():
                    raise CancelledError  # Its future may be read before the pool cancels it.
                try:
                    made, structure = stage.call(rngs[i : i + 1], element)
                    kept = [self._keep(field, piece.start + i, x) for field, x in enumerate(made)]
                except Exception as error:
                    error.add_note(f"Raised by {stage.describe()} at position {rows.positions[i]}.")
                    if isinstance(error, KeyError) and isinstance(element, dict):
                        error.add_note(f"The element has the fields {list(element)}.")
                    # A file's bytes have no name, but their record has.
                    is_file = any(isinstance(leaf, bytes) for leaf in jax.tree.leaves(element))
                    if is_file and (where := recipes.whereabouts(stage, rows.pick([i]))):
                        error.add_note(f"That element is from {where}.")
                    raise
                results.append(structure.unflatten(kept))
        self._width.saw(start, len(results), turn.released_seconds if self._step else None)
        return results

    def _keep(self, field: int, row: int, value: Any) -> np.ndarray:
        """A copy, which for a large array is made straight into its row of the batch."""
        count = len(self._indices)
        nbytes = value.nbytes if columns.is_plain(value) else 0
        if not _LEAST_PLACED_BYTES <= nbytes <= _MOST_PLACED_BYTES // count:
            return columns.to_array(value)
        if field not in self._wholes:
            self._wholes.setdefault(field, buffers.empty((count, *value.shape), value.dtype))
        place = self._wholes[field][row]
        if (place.shape, place.dtype) != (value.shape, value.dtype):
            return value.copy()
        place[...] = value
        self._placed.add((field, row))
        return place

    def stack(self, given: Columns, *pieces: list[Tree]) -> Columns:
        results = [result for piece in pieces for result in piece]
        treedef, fields = columns.by_field(results, self._stage.describe())
        made = treedef.unflatten([self._column(i, *field) for i, field in enumerate(fields)])
        made = columns.take_all(made, self._repeats) if len(self._repeats) > len(results) else made
        return columns.still_whole(made, given)

    def _column(self, field: int, name: str, rows: list[np.ndarray]) -> Column:
        placed = [(field, row) in self._placed for row in range(len(rows))]
        if all(placed):
            return self._wholes[field]
        # A view among ragged rows would keep the room for all of them alive.
        own = [row.copy() if view else row for row, view in zip(rows, placed, strict=True)]
        return columns.stack_field(own, name)


class BatchedMap(HostMap):
    gathers: bool = True
    """A field, so that a cache tells this from a plain map of the same function."""

    def describe(self) -> str:
        return f"map({self.function.name}, host=True, batched=True)"

    def fetch(self, request: Request) -> Future:
        width, limiter, step = self._shared(request)
        apply = request.timed("host_map_seconds", functools.partial(self._apply, step))
        pool, priority = request.threads.pool, request.priority

        def make(rows: Rows, given: Future) -> Future:
            work = functools.partial(apply, rows.positions)
            return pool.submit(priority, work, [given], limiter=limiter, may_block=True)

        given = request.ask(self.parent, request.rows)
        made = request.gathered(self.function, make, given, ahead=width())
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
        leaves, treedef = self.call([], jax.tree.map(_as_argument, given))
        fields = zip(trees.field_names(treedef), leaves, strict=True)
        made = [_as_column(leaf, count, field, self.function.name) for field, leaf in fields]
        return columns.still_whole(treedef.unflatten(made), given)


def _as_argument(column: Column) -> Any:
    """Text comes in lists, as tokenizers take it. Arrays are copies, which may be changed."""
    if isinstance(column, Ragged):
        rows = column.rows.tolist()
        return list(map(_as_argument if rows[0].dtype.hasobject else np.ndarray.copy, rows))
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
    kinds = set(map(type, value))
    if type(None) in kinds:
        raise TypeError(f"{name} returned None for a row of {field}. To leave it out, use filter.")
    if isinstance(value[0], Mapping | tuple):
        return columns.stack([columns.capture(row) for row in value], name)
    # Rows of tokens are converted together, which is several times as quick.
    if runs := (kinds == {np.ndarray} and Runs.of(value)) or (kinds == {list} and _packed(value)):
        return runs.stacked()
    return columns.stack_field([columns.to_array(row) for row in value], f"{field} of {name}")


def _packed(rows: list[list[Any]]) -> Runs | None:
    """None unless the lists hold nothing but integers of 64 bits."""
    if {type(row[0]) for row in rows if row} != {int}:
        return None
    try:
        packed = bytearray().join([_packer(len(row))(*row) for row in rows])
    except struct.error:
        return None
    return Runs(np.frombuffer(packed, np.int64), np.fromiter(map(len, rows), np.int64, len(rows)))


@functools.lru_cache(1 << 12)
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}q").pack
