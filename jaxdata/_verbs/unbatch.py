"""`unbatch`."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._verbs.blocks import Block, Context, EmptyRepeatGuard, Mark, Marks
from jaxdata._verbs.stage import Sequential, Specs, Unary


class Unbatch(Sequential, Unary):
    distinct = True
    looks_ahead = False
    axes = -1

    def describe(self) -> str:
        return "unbatch()"

    def signature(self) -> str:
        return "unbatch"

    def spec(self, specs: Specs) -> Tree:
        return jax.tree.map(lambda spec: Spec(spec.shape[1:], spec.dtype), specs.of(self.parent))

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """A mark is the place of a batch, and how many of its rows have been given."""
        where, given = mark or (None, 0)
        reader = context.reader(self.parent, where)
        guard = EmptyRepeatGuard(self.parent, self.describe(), mark is not None)
        while reader.wait():
            ordinal = reader.ordinal
            batches, count, places = reader.some()
            leaves, treedef = jax.tree.flatten(batches)
            sizes = np.array([_first_sizes(leaf) for leaf in leaves])
            bad = np.flatnonzero((sizes != sizes[0]).any(axis=0) | (sizes[0] < 0)).tolist()
            for first, stop in zip([0, *(row + 1 for row in bad)], [*bad, count], strict=True):
                bounds = np.append(0, np.cumsum(sizes[0, first:stop]))
                if bounds[-1] > given:
                    guard.gave()
                    rows = jax.tree.map(_flattened, columns.part(batches, first, stop))
                    marks = functools.partial(_inner_mark, places, first, bounds - given)
                    yield Block(
                        columns.part(rows, given, bounds[-1]), int(bounds[-1] - given), marks
                    )
                given = 0
                if stop < count:
                    fields = zip(trees.field_names(treedef), leaves, strict=True)
                    shapes = ", ".join(
                        f"{n} has shape {columns.rows_of(x)[stop].shape}" for n, x in fields
                    )
                    context.report(
                        ValueError(
                            f"unbatch needs one first axis in all fields, but at position "
                            f"{ordinal + stop}, {shapes}."
                        )
                    )
            guard.read(count)


def _first_sizes(column: Column) -> list[int]:
    if isinstance(column, Ragged):
        return [len(row) if row.ndim else -1 for row in column.rows]
    return [column.shape[1] if column.ndim > 1 else -1] * len(column)


def _flattened(column: Column) -> Column:
    if isinstance(column, Ragged):
        return columns.merge([row for row in column.rows if len(row)], None, "unbatch")
    return column.reshape(len(column) * column.shape[1], *column.shape[2:])


def _inner_mark(places: Marks, first: int, bounds: np.ndarray, row: int) -> Mark:
    batch = int(np.searchsorted(bounds, row, side="right")) - 1
    return places(first + batch), row - int(bounds[batch])
