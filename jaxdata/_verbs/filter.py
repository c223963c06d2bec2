"""`filter` and `take_while`.

Rows of a source in memory pass as indices, so that they are still gathered on the device.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Ragged
from jaxdata._elements.trees import Tree
from jaxdata._verbs.blocks import Block, Context, EmptyRepeatGuard, Mark, picked
from jaxdata._verbs.map import answers
from jaxdata._verbs.stage import Sequential, Specs, Stage, Unary


class Filter(Sequential, Unary):
    """Its parent gives pairs of an element and a bool. With `stops`, the first False is the end."""

    stops: bool

    selects = distinct = keeps_order = True
    looks_ahead = needs_values = False

    def describe(self) -> str:
        return "take_while" if self.stops else "filter"

    def signature(self) -> str:
        return self.describe()

    def never_ends(self) -> bool:
        return self.parent.endless and not self.stops

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)[0]

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        guard = EmptyRepeatGuard(self.parent, self.parent.describe(), mark is not None)
        for block in context.blocks(self.parent, mark, lazy=True):
            rows, keep = answers(self, block.columns, "b", "bool")
            if self.stops:
                keep = np.logical_and.accumulate(keep)
            if keep.any():
                guard.gave()
                kept = np.flatnonzero(keep)
                rows = jax.tree.map(functools.partial(_kept, kept), rows)
                yield Block(rows, len(kept), picked(block.marks, kept))
            if self.stops and not keep.all():
                return
            guard.read(block.size)

    def dealt(self) -> Stage | None:
        return None if self.stops else self

    def role(self) -> None:
        return None  # Its function is the stage above.


def _kept(kept: np.ndarray, column: Column) -> Column:
    if isinstance(column, Ragged):  # Nobody else has these rows, so they need no copy.
        return columns.stack_rows(column.rows[kept].tolist())
    return columns.take(column, kept)
