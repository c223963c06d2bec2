"""`map(..., host=True)`: a user's Python function, run on rows of columns by several threads."""

import functools
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

import jax
import numpy as np

from jaxdata._elements import buffers, columns, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads import concurrency, machine, user_lock
from jaxdata._threads.concurrency import Width
from jaxdata._threads.pool import Limiter
from jaxdata._verbs import checks, recipes, route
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


class HostMap(HostWork, Map):
    mixes_dtypes = True

    def fetch(self, request: Request) -> Future:
        pool = request.threads.pool
        inputs = [request.ask(self.parent, request.rows)]
        width = request.threads.once((Width, self.function), lambda: self.width)
        limiter = request.limiter(self.function, width)
        step = request.threads.once(self.function, lambda: self._locked_step(limiter))
        calls = _Calls(self, request.rows, width, step, lambda: pool.closed)
        apply = request.timed("host_map_seconds", calls.apply)

        def stack(given: Columns, *made: list[Tree]) -> Columns:
            return columns.still_whole(calls.stack(*made), given)

        first, *others = [functools.partial(apply, piece) for piece in calls.pieces(pool.is_inline)]
        if not others and len(request.rows.positions) <= _FEW_ROWS:
            return request.finish(
                lambda given: stack(given, first(given)),
                inputs,
                self.function,
                limiter=limiter,
                may_block=True,
            )
        pieces = [request.piece(piece, inputs, limiter) for piece in (first, *others)]
        return request.finish(stack, [*inputs, *pieces], self.function)

    def _locked_step(self, limiter: Limiter) -> user_lock.Step | None:
        """None if the user asked for threads. Otherwise more come in once the function decodes."""
        if self.threads not in (None, 1):
            return None
        width = self.width

        def widen() -> None:
            if not width.overlaps:
                width.overlaps = True
                limiter.admit()

        return user_lock.Step(widen)

    @property
    def width(self) -> Width:
        if self.threads is None:
            return concurrency.width_of(
                self.function, 1, concurrency.most_threads(), overlaps=False
            )
        if self.threads == checks.AUTOTUNE:
            return concurrency.width_of(
                self.function, machine.cores() + 1, concurrency.most_threads()
            )
        return concurrency.width_of(self.function, self.threads, self.threads)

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
                    made, structure = call(stage, rngs[i : i + 1], element)
                    kept = [self._keep(field, piece.start + i, x) for field, x in enumerate(made)]
                except Exception as error:
                    error.add_note(f"Raised by {stage.describe()} at position {rows.positions[i]}.")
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
        if not (
            columns.is_plain(value)
            and _LEAST_PLACED_BYTES <= value.nbytes <= _MOST_PLACED_BYTES // count
        ):
            return columns.to_array(value)
        if field not in self._wholes:
            self._wholes.setdefault(field, buffers.empty((count, *value.shape), value.dtype))
        place = self._wholes[field][row]
        if (place.shape, place.dtype) != (value.shape, value.dtype):
            return value.copy()
        place[...] = value
        self._placed.add((field, row))
        return place

    def stack(self, *pieces: list[Tree]) -> Columns:
        results = [result for piece in pieces for result in piece]
        treedef, fields = columns.by_field(results, self._stage.describe())
        made = treedef.unflatten([self._column(i, *field) for i, field in enumerate(fields)])
        padded = len(self._repeats) > len(results)
        return columns.take_all(made, self._repeats) if padded else made

    def _column(self, field: int, name: str, rows: list[np.ndarray]) -> Column:
        placed = [(field, row) in self._placed for row in range(len(rows))]
        if all(placed):
            return self._wholes[field]
        # A view among ragged rows would keep the room for all of them alive.
        own = [row.copy() if view else row for row, view in zip(rows, placed, strict=True)]
        return columns.stack_field(own, name)


def call(
    stage: HostMap, rng: list[np.random.Generator], element: Tree
) -> tuple[list[Any], trees.TreeDef]:
    function = stage.function
    # The function may change a dict in place.
    before = jax.tree.map(lambda leaf: leaf, element) if stage.parent.is_padded else None
    try:
        result = function(rng, element)
    except StopIteration as error:
        raise RuntimeError(
            f"{function.name} raised StopIteration, which would cut the epoch short."
        ) from error
    leaves, treedef = trees.flatten(result)
    if not leaves:
        raise TypeError(f"{function.name} returned {result!r}. It must return the new element.")
    if before is not None and route.loses_valid(before, treedef.unflatten(leaves), leaves):
        raise route.lost_valid_error(function)
    return leaves, treedef
