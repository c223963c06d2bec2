"""`batch_by`: batches of rows from one group. Groups are known beforehand, so it stays indexed."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata._elements import columns, sequences
from jaxdata._elements.padding import Padding
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import hashing, recipes
from jaxdata._verbs.batch import PadRows, Stacking
from jaxdata._verbs.route import Expr, Fetch, Route, Rows
from jaxdata._verbs.stage import Elementwise, Reorder, Specs, Stage

_KEPT_PLANS = 3


class _Plan(NamedTuple):
    """One epoch. Batch `i` is `positions[starts[i]:][:sizes[i]]` of the parent."""

    positions: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    groups: np.ndarray


def batch_by(
    stage: Stage,
    groups: Any,
    size: int,
    drop: bool,
    pad: bool,
    padding: Padding,
    element: Callable[[], Tree],
) -> Stage:
    if stage.length is None or any(step.axes for step in stage.walk()):
        raise ValueError("batch_by takes one pass of single examples. Call it before repeat().")
    steps, source = [], stage
    while isinstance(source, Elementwise | Reorder):
        steps.append(source)
        source = source.parent
    given = np.asarray(groups)
    if given.shape != (source.length,) or (given.size and given.dtype.kind not in "biu"):
        raise ValueError(
            f"groups must have an integer for each of the {source.length:,} records of "
            f"{source.describe()}, in its order. Got {given.dtype} of shape {given.shape}."
        )
    if any(step.selects for step in source.lineage()):
        raise ValueError(
            f"batch_by cannot tell which record each element of {source.describe()} is. Shuffle, "
            "slice and select after that step."
        )
    drawn = [number for number, step in enumerate(steps) if step.selects and step.redraws]
    for step in steps[: drawn[-1] + 1] if drawn else ():
        if step.selects and not step.keeps_all:
            raise ValueError(
                f"{step.describe()} would give batch_by other records in each epoch, and so "
                "another number of batches. Call it before any shuffle, or after batch_by."
            )
    numbers, dense = np.unique(given.astype(np.int64), return_inverse=True)
    shapes, values, paddings = padding.shapes, padding.values, None
    if shapes is not None:
        by_number = shapes if isinstance(shapes, Mapping) else dict(enumerate(shapes))
        if lacking := [number for number in numbers.tolist() if number not in by_number]:
            raise ValueError(f"padded_shapes has one item for each group, but none for {lacking}.")
        paddings = tuple(Padding(by_number[number], values) for number in numbers.tolist())
    elif values is not None:
        raise ValueError("padding_values has no effect without padded_shapes.")
    dense = dense.astype(np.min_scalar_type(len(numbers)))
    made = BatchBy(stage, size, drop, pad, dense, paddings, element)
    _ = made.rows_of_group  # It checks the shapes.
    return made


class BatchBy(Stacking):
    groups: np.ndarray
    """For each record, from 0 on."""
    paddings: tuple[Padding, ...] | None
    element: Callable[[], Tree] = dataclasses.field(compare=False)

    distinct = True
    instant = False  # Neighbouring batches are seldom alike, so they are made one by one.
    rounds = None
    verb = "batch_by"

    def signature(self) -> str:
        return f"{self.describe()} of groups {hashing.digest(self.groups.astype('<i8'))}"

    def count_elements(self) -> int:
        return len(self._plan(0).starts)

    @cached_property
    def rows_of_group(self) -> list[Stage]:
        if self.paddings:
            return [PadRows(self.parent, how, self.element) for how in self.paddings]
        return [self.parent] * (int(self.groups.max(initial=0)) + 1)

    def spec(self, specs: Specs) -> Tree:
        if not self.paddings and any(step.guesses(specs) for step in self.parent.walk()):
            return specs.probe(self)  # A few rows may all be of one group.
        row = columns.common_spec([*map(specs.of, {*self.rows_of_group})], self.describe())
        return self._stacked(row, self.size if self.drop or self.pad else None)

    def _plan(self, epoch: int) -> _Plan:
        return recipes.recent(self, epoch, lambda: self._planned(epoch), _KEPT_PLANS)

    def _planned(self, epoch: int) -> _Plan:
        """Each batch comes when its last row has, as it would from buckets."""
        every = np.arange(self.parent.length or 0)
        groups = self.groups[recipes.records(self.parent, every, epoch)]
        positions, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
        ends = np.repeat(counts.cumsum(), counts)
        within = sequences.ranges(0, counts)
        starts = np.flatnonzero(within % self.size == 0)
        sizes = np.minimum(ends[starts] - starts, self.size)
        order = np.argsort(positions[starts + sizes - 1])
        order = order[sizes[order] == self.size] if self.drop else order
        return _Plan(positions, starts[order], sizes[order], groups[positions[starts[order]]])

    def _plans(self, rows: Rows) -> Iterator[tuple[_Plan, np.ndarray, np.ndarray]]:
        """For each epoch: its plan, a mask over `rows`, and the numbers of those batches."""
        for epoch in np.unique(hashing.collapse(rows.epochs)).tolist():
            own = rows.epochs == epoch
            yield self._plan(epoch), own, rows.positions[own]

    def kinds(self, rows: Rows) -> np.ndarray:
        """Each is `group * size`, plus the rows that the batch lacks when it is delivered."""
        kinds = np.empty(rows.shape, np.int64)
        for plan, own, batches in self._plans(rows):
            lacking = 0 if self.pad else self.size - plan.sizes[batches]
            kinds[own] = plan.groups[batches].astype(np.int64) * self.size + lacking
        return kinds

    def locate(self, rows: Rows) -> Rows:
        """Adds an axis. Batches that are shorter than the longest are padded."""
        positions = np.empty((*rows.shape, self.size), np.int64)
        sizes, steps = np.empty((*rows.shape, 1), np.int64), np.arange(self.size)
        for plan, own, batches in self._plans(rows):
            sizes[own] = plan.sizes[batches, None]
            within = np.minimum(steps, sizes[own] - 1)
            positions[own] = plan.positions[plan.starts[batches, None] + within]
        epochs = np.broadcast_to(rows.epochs[..., None], positions.shape)
        above = Rows(positions, epochs, rows.live[..., None] & (steps < sizes))
        return above if self.pad else above.pick((..., slice(sizes.max())))

    def route(self, rows: Rows, route: Route) -> Expr:
        kinds = self.kinds(rows)
        group, lacking = divmod(int(kinds.flat[0]), self.size)
        route.groups += (group,)
        route.short |= lacking > 0
        if not self._are_alike(kinds, route):
            return route.feed(Fetch(self, rows))
        return self._grouped(self.rows_of_group[group], self.locate(rows), route)

    @property
    def short_sizes(self) -> set[int]:
        return set() if self.pad else {*np.unique(self._plan(0).sizes).tolist()} - {self.size}
