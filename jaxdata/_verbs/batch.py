"""`batch` and `padded_batch`. A batch adds an axis to the rows that are fetched."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, padding, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.padding import Padding
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads.memo import cached_property
from jaxdata._verbs.executor import Request
from jaxdata._verbs.route import VALID, Expr, Fetch, Group, Route, Rows, with_valid
from jaxdata._verbs.stage import Columnwise, HostWork, Rounds, Specs, Stage, Unary

_FIXED = (
    "With lanes or pad_remainder, padded_batch needs fixed shapes. Give padded_shapes a size for "
    "each axis that varies, as in padded_shapes={'tokens': [512]}."
)


class Stacking(Unary, kind=True):
    """Makes batches of `size`. One that lacks rows is short, dropped or padded."""

    size: int
    drop: bool
    pad: bool

    regroups = True
    axes = 1
    verb = "batch"

    def describe(self) -> str:
        option = ", drop_remainder=True" * self.drop + ", pad_remainder=True" * self.pad
        return f"{self.verb}({self.size}{option})"

    @property
    def batch_size(self) -> int:
        return self.size

    @property
    def batch_sizes(self) -> range:
        # The last batch's size is not asked for, since that may mean counting the elements.
        return range(self.size if self.drop or self.pad else 1, self.size + 1)

    @cached_property
    def is_padded(self) -> bool:
        return self.pad or self.parent.is_padded

    def _stacked(self, row: Tree, size: int | None) -> Tree:
        batch = jax.tree.map(lambda spec: Spec((size, *spec.shape), spec.dtype), row)
        valid = Spec((size,), np.dtype(bool))
        return with_valid(batch, valid, self.parent.is_padded) if self.pad else batch

    def _are_alike(self, kinds: np.ndarray, route: Route) -> bool:
        """It also tells the route how many of its elements are like the first."""
        unlike = (kinds != kinds[:1]).reshape(len(kinds), -1).any(axis=1)
        route.even = int(min([route.even, *np.flatnonzero(unlike)[:1]]))
        return bool((kinds == kinds.flat[0]).all())

    def _grouped(self, parent: Stage, rows: Rows, route: Route) -> Expr:
        """Batches of the parent's `rows`."""
        child = parent.route(rows, route)
        valid = route.feed(self.valid(rows)) if self.pad else None
        return Group(child, len(rows.shape) - 1, valid, self.pad and self.parent.is_padded)

    def valid(self, rows: Rows) -> Fetch | np.ndarray:
        return rows.live

    def fetch(self, request: Request) -> Future:
        """Batches of different kinds are made apart."""
        kinds = self.kinds(request.rows)
        masks = (kinds == kind for kind in np.unique(kinds))
        return request.merge([(self, m, request.rows.pick(m)) for m in masks], self.describe())

    def role(self) -> str | None:
        return super().role() if self.on_host else "chooses indices, and moves no data"


class Batch(Stacking):
    in_order = True

    def signature(self) -> str:
        return f"batch({self.size}, drop_remainder={self.drop}, pad_remainder={self.pad})"

    def count_elements(self) -> int | None:
        available = self.parent.length
        if available is None:
            return None
        return available // self.size if self.drop else -(-available // self.size)

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parent.rounds
        return inner and inner._replace(step=inner.step * self.size)

    def spec(self, specs: Specs) -> Tree:
        return self._stacked(specs.of(self.parent), self._size_in(specs))

    def _size_in(self, specs: Specs) -> int | None:
        if self.is_stream:
            return self.size if self.drop or self.pad or self.parent.endless else None
        return self.short if self.short and (specs.short or self.length == 1) else self.size

    def locate(self, rows: Rows) -> Rows:
        """Adds an axis. Unless every batch asked for is the short one, short ones are padded."""
        size = self.short if self.short and self.kinds(rows).all() else self.size
        positions = rows.positions[..., None] * self.size + self.order(size)
        epochs = np.broadcast_to(rows.epochs[..., None], positions.shape)
        live = np.broadcast_to(rows.live[..., None], positions.shape)
        available = self.parent.length
        if available is None:
            return Rows(positions, epochs, live)
        return Rows(np.minimum(positions, available - 1), epochs, live & (positions < available))

    def order(self, size: int) -> np.ndarray:
        """Which of a batch's elements each of its rows holds."""
        return np.arange(size)

    def span(self, first: int, last: int) -> tuple[int, int]:
        stop, available = (last + 1) * self.size, self.parent.length
        return first * self.size, (stop if available is None else min(stop, available)) - 1

    def route(self, rows: Rows, route: Route) -> Expr:
        if self.short:
            short = self.kinds(rows)
            route.short |= bool(short[0].any())
            if not self._are_alike(short, route):
                return route.feed(Fetch(self, rows))
        return self._grouped(self.parent, self.locate(rows), route)

    def only(self, field: str) -> Stage:
        return self if field == VALID else self.with_parents((self.parent.only(field),))

    @property
    def short(self) -> int:
        return 0 if self.drop or self.pad else (self.parent.length or 0) % self.size

    def kinds(self, rows: Rows) -> np.ndarray:
        """Whether each is the short one."""
        return rows.positions == (self.length - 1 if self.length and self.short else -1)

    def is_cut(self, rows: Rows) -> bool:
        uneven = not self.drop and (self.parent.length or 0) % self.size
        return bool(uneven and (rows.positions + 1 == self.length).any())

    def reach(self, above: float) -> float:
        return -(-above // self.size)


class PaddedBatch(HostWork, Batch):
    padding: Padding
    element: Callable[[], Tree] = dataclasses.field(compare=False)
    """Gives the specs of the parent's elements."""

    def describe(self) -> str:
        return f"padded_{super().describe()}"

    def spec(self, specs: Specs) -> Tree:
        return self.padding.spec(specs.of(self.parent), self._size_in(specs))

    def fetch(self, request: Request) -> Future:
        rows, short = request.rows, self.kinds(request.rows)
        if short.any() != short.all():
            return Batch.fetch(self, request)
        above = request.ask(self.parent, self.locate(rows).flat())
        pad = functools.partial(self._padded, len(rows.positions))
        return request.finish(request.timed("host_map_seconds", pad), [above])

    def _padded(self, count: int, rows: Columns) -> Columns:
        """`count` batches, from all their rows."""
        size = len(jax.tree.leaves(rows)[0]) // count
        parts = (columns.part(rows, i * size, (i + 1) * size) for i in range(count))
        made = [self.padding.batch(padding.informed(part, self.element)) for part in parts]
        if count == 1:
            return jax.tree.map(lambda array: array[None], made[0])
        return columns.stack(made, "padded_batch")

    def only(self, field: str) -> Stage:
        return self  # The padding may name the other fields.


class PadRows(Columnwise):
    """The padding of `padded_batch`, where it needs no other row, as all shapes are fixed."""

    padding: Padding
    element: Callable[[], Tree] = dataclasses.field(compare=False)

    def __post_init__(self) -> None:
        shapes = jax.tree.leaves(self.padding.shapes, is_leaf=lambda node: isinstance(node, list))
        if not shapes or any(isinstance(s, list) and {None, -1} & set(s) for s in shapes):
            raise ValueError(_FIXED)

    def describe(self) -> str:
        return "the padding of padded_batch"

    def spec(self, specs: Specs) -> Tree:
        batch = self.padding.spec(specs.of(self.parent), 1)
        return jax.tree.map(lambda spec: Spec(spec.shape[1:], spec.dtype), batch)

    def apply(self, rows: Columns) -> Columns:
        rows = padding.informed(rows, self.element)
        padded = self.padding.batch(rows)

        def given(column: Any, made: np.ndarray) -> Spec:
            same = not isinstance(column, columns.Ragged)
            shapes = {made.shape[1:]} if same else {row.shape for row in column.rows} - {(0,)}
            blank = not same and any(row.shape == (0,) for row in column.rows)
            shape = trees.common_shape(shapes or {made.shape[1:]})
            return Spec((None, *shape[1:]) if blank else shape, made.dtype)

        specs = self.padding.spec(jax.tree.map(given, rows, padded), 1)
        if any(None in spec.shape for spec in jax.tree.leaves(specs)):
            raise ValueError(f"The padded rows would be {specs}. {_FIXED}")
        return padded
