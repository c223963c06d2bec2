"""`batch_by`: batches of rows from one group. Groups are known beforehand, so it stays indexed."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.padding import Padding
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import hashing, recipes
from jaxdata._verbs.batch import PadRows, Stacking
from jaxdata._verbs.executor import Request
from jaxdata._verbs.route import Expr, Fetch, Group, Route, Rows, with_valid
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
    shapes: Any,
    values: Any,
    element: Callable[[], Tree],
) -> Stage:
    if stage.length is None or any(step.axes for step in stage.walk()):
        raise ValueError("batch_by takes one pass of single examples. Call it before repeat().")
    *steps, source = _steps(stage)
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
    paddings = None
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


def _steps(stage: Stage) -> list[Any]:
    """From `stage` up to the first stage whose elements cannot be followed further."""
    follows = isinstance(stage, Elementwise | Reorder)
    return [stage, *(_steps(stage.parents[0]) if follows else ())]


class BatchBy(Stacking):
    groups: np.ndarray
    """For each record, from 0 on."""
    paddings: tuple[Padding, ...] | None
    element: Callable[[], Tree] = dataclasses.field(compare=False)

    distinct = True
    verb = "batch_by"

    def signature(self) -> str:
        return f"{self.describe()} of groups {hashing.digest(self.groups.astype('<i8'))}"

    def count_elements(self) -> int:
        return len(self._plan(0).starts)

    @property
    def rounds(self) -> None:
        return None

    @cached_property
    def rows_of_group(self) -> list[Stage]:
        padded: list[Stage] = [
            PadRows(self.parent, how, self.element) for how in self.paddings or ()
        ]
        return padded or [self.parent] * (int(self.groups.max(initial=0)) + 1)

    def spec(self, specs: Specs) -> Tree:
        row = columns.common_spec([*map(specs.of, {*self.rows_of_group})], self.describe())
        size = self.size if self.drop or self.pad else None
        batch = jax.tree.map(lambda spec: Spec((size, *spec.shape), spec.dtype), row)
        valid = Spec((size,), np.dtype(bool))
        return with_valid(batch, valid, self.parent.is_padded) if self.pad else batch

    @cached_property
    def _plans(self) -> dict[Any, _Plan]:
        return {}

    def _plan(self, epoch: int) -> _Plan:
        # Restoring a state may change the seeds.
        key = epoch, *(random.seed for random in recipes.randomness(self.parent))
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._planned(epoch)
            for old in list(self._plans)[:-_KEPT_PLANS]:
                self._plans.pop(old, None)
        return plan

    def _planned(self, epoch: int) -> _Plan:
        """Each batch comes when its last row has, as it would from buckets."""
        rows = Rows.at(np.arange(self.parent.length or 0), epoch)
        for step in _steps(self.parent)[:-1] if len(rows.positions) else ():
            rows = step.locate(rows)
        groups = self.groups[rows.positions]
        positions, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
        ends = np.repeat(counts.cumsum(), counts)
        (starts,) = np.nonzero(
            (np.arange(len(ends)) - ends + np.repeat(counts, counts)) % self.size == 0
        )
        sizes = np.minimum(ends[starts] - starts, self.size)
        order = np.argsort(positions[starts + sizes - 1])
        order = order[sizes[order] == self.size] if self.drop else order
        return _Plan(positions, starts[order], sizes[order], groups[positions[starts[order]]])

    def _found(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """The parent's rows, padded; and the group and the delivered size of each batch."""
        positions = np.empty((*rows.shape, self.size), np.int64)
        kinds, lead = np.empty((*rows.shape, 2), np.int64), (*rows.shape, 1)
        for epoch in np.unique(rows.epochs).tolist():
            plan, own = self._plan(epoch), rows.epochs == epoch
            batches = rows.positions[own]
            within = np.minimum(np.arange(self.size), plan.sizes[batches, None] - 1)
            positions[own] = plan.positions[plan.starts[batches, None] + within]
            kinds[own] = np.stack([plan.groups[batches], plan.sizes[batches]], -1)
        live = rows.live.reshape(lead) & (np.arange(self.size) < kinds[..., 1:])
        if self.pad:
            kinds[..., 1] = self.size
        return Rows(positions, np.broadcast_to(rows.epochs.reshape(lead), live.shape), live), kinds

    def locate(self, rows: Rows) -> Rows:
        above, kinds = self._found(rows)
        return above.pick((..., slice(kinds[..., 1].max())))

    def route(self, rows: Rows, route: Route) -> Expr:
        above, kinds = self._found(rows)
        group, size = kinds.reshape(-1, 2)[0]
        route.groups += (int(group),)
        route.short |= bool(size < self.size)
        unlike = (kinds != kinds[:1]).reshape(len(kinds), -1).any(1)
        route.even = int(min([route.even, *np.flatnonzero(unlike)[:1]]))
        if (kinds != (group, size)).any():
            return route.feed(Fetch(self, rows))
        above = above.pick((..., slice(size)))
        child = self.rows_of_group[group].route(above, route)
        valid = route.feed(above.live) if self.pad else None
        return Group(child, len(rows.shape), valid, self.pad and self.parent.is_padded)

    def fetch(self, request: Request) -> Future:
        """Batches of different groups and sizes are made apart."""
        _, kinds = self._found(request.rows)
        masks = [(kinds == kind).all(1) for kind in np.unique(kinds, axis=0)]
        return request.merge([(self, m, request.rows.pick(m)) for m in masks], self.describe())

    @property
    def short_sizes(self) -> set[int]:
        return set() if self.pad else {*np.unique(self._plan(0).sizes).tolist()} - {self.size}

    @property
    def instant(self) -> bool:
        return False  # Neighbouring batches are seldom alike, so they are made one by one.

    def role(self) -> str:
        return "chooses indices, and moves no data"
