"""`unbatch`."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree
from jaxdata._verbs.blocks import Block, Context, EmptyRepeatGuard, Mark, divided, picked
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
            sizes = np.array([_first_sizes(leaf) for leaf in jax.tree.leaves(batches)])
            bad = np.flatnonzero((sizes != sizes[0]).any(axis=0) | (sizes[0] < 0)).tolist()
            for first, stop in zip([0, *(row + 1 for row in bad)], [*bad, count], strict=True):
                bounds = np.append(0, np.cumsum(sizes[0, first:stop]))
                if own := range(given, bounds[-1]):
                    guard.gave()
                    rows = jax.tree.map(_flattened, columns.part(batches, first, stop))
                    marks = divided(picked(places, range(first, stop)), bounds, own)
                    yield Block(columns.part(rows, own.start, own.stop), len(own), marks)
                given = 0
                if stop < count:
                    context.report(_uneven_error(batches, stop, ordinal + stop))
            guard.read(count)


def _first_sizes(column: Column) -> list[int]:
    if isinstance(column, Ragged):
        return [len(row) if row.ndim else -1 for row in column.rows]
    return [column.shape[1] if column.ndim > 1 else -1] * len(column)


def _flattened(column: Column) -> Column:
    if isinstance(column, Ragged):
        return columns.merge([row for row in column.rows if len(row)], None, "unbatch")
    return column.reshape(len(column) * column.shape[1], *column.shape[2:])


def _uneven_error(batches: Columns, row: int, position: int) -> ValueError:
    leaves, treedef = jax.tree.flatten(batches)
    fields = zip(trees.field_names(treedef), leaves, strict=True)
    shapes = ", ".join(f"{name} has shape {columns.rows_of(x)[row].shape}" for name, x in fields)
    return ValueError(
        f"unbatch needs one first axis in all fields. At position {position}, {shapes}."
    )
