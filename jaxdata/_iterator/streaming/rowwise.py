"""Stream stages that read one parent straight through."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator

import jax
import numpy as np

from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._iterator.streaming.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Context, Mark, Marks
from jaxdata._iterator.streaming.futility import Watch
from jaxdata._iterator.streaming.pump import Pump
from jaxdata._storage import faults
from jaxdata._verbs import stages, streams
from jaxdata.source import Piece

_MOST_WARNINGS = 5
_REST = "all or the rest of a file or an inner Dataset, an unknown number of elements"
_HOPELESS_ERRORS = 1000
_HOPELESS_DRAWS = 64


def generate(context: Context, stage: streams.Generate, mark: Mark) -> Iterator[Block]:
    def weigh(piece: Piece) -> float:
        return max(piece.nbytes / BLOCK_BYTES, len(piece.marks) / BLOCK_ROWS)

    pieces = stage.stream.pieces(mark, context.report)
    for ready in Pump(context.pool, pieces, 1, weigh, context.one_by_one).drain(BLOCK_ROWS):
        rows = ready[0].rows
        if len(ready) > 1:
            rows = columns.merge([piece.rows for piece in ready], None, stage.describe())
        marks = [mark for piece in ready for mark in piece.marks]
        yield Block(rows, len(marks), marks.__getitem__)


def said(
    stage: stages.Unary, pairs: Columns, kinds: str, wanted: str
) -> tuple[Columns, np.ndarray]:
    """Parts the elements from the one number that a function gave for each."""
    rows, answers = pairs
    if not (isinstance(answers, np.ndarray) and answers.ndim == 1 and answers.dtype.kind in kinds):
        found = jax.tree.map(lambda column: columns.spec_of(column, 1), answers)
        raise TypeError(f"{stage.parent.describe()} must return one {wanted}. Got {found}.")
    return rows, answers


def filter_(context: Context, stage: streams.Filter, mark: Mark) -> Iterator[Block]:
    watch = Watch(stage, stage.parent.describe(), mark is not None)
    for block in context.blocks(stage.parent, mark):
        rows, keep = said(stage, block.columns, "b", "bool")
        if stage.stops:
            keep = np.logical_and.accumulate(keep)
        if keep.any():
            watch.gave()
            kept = np.flatnonzero(keep)
            rows = jax.tree.map(functools.partial(_picked, kept), rows)
            yield Block(rows, len(kept), functools.partial(_kept_mark, block.marks, kept))
        if stage.stops and not keep.all():
            return
        watch.read(block.size)


def _picked(kept: np.ndarray, column: Column) -> Column:
    if isinstance(column, Ragged):  # Nobody else has these rows, so they need no copy.
        return columns.stack_rows(column.rows[kept].tolist())
    return columns.take(column, kept)


def _kept_mark(marks: Marks, kept: np.ndarray, row: int) -> Mark:
    return marks(int(kept[row]))


def ignore_errors(context: Context, stage: streams.IgnoreErrors, mark: Mark) -> Iterator[Block]:
    errors, rests, in_a_row, worked = 0, 0, 0, mark is not None
    last: Exception | None = None

    def hopeless() -> RuntimeError:
        return RuntimeError(
            f"All {in_a_row} elements {'in a row ' * worked}before ignore_errors failed. "
            f"The last: {last!r}"
        )

    def report(error: Exception) -> None:
        nonlocal errors, rests, in_a_row, last
        if not faults.is_damage(error):
            raise faults.noted(error)
        rest = faults.loses_rest(error)
        errors, rests, in_a_row, last = errors + 1, rests + rest, in_a_row + 1, error
        context.stats.add("ignored_errors", 1)
        context.stats.add("ignored_rests", rest)
        if (rests if rest else errors - rests) <= _MOST_WARNINGS:
            told = " ".join([repr(error), *getattr(error, "__notes__", [])])
            what = _REST if rest else "an element"
            warnings.warn(f"ignore_errors left out {what}: {told}", stacklevel=1)
        if in_a_row >= _HOPELESS_ERRORS and stage.endless:
            raise hopeless() from error

    for block in dataclasses.replace(context, report=report).blocks(stage.parent, mark):
        worked, in_a_row = True, 0
        yield block
    if errors and not worked:
        raise hopeless() from last
    if errors > _MOST_WARNINGS:
        more = f", and {rests} times {_REST}" if rests else ""
        message = f"ignore_errors left out {errors - rests} elements in this pass{more}."
        warnings.warn(message, stacklevel=1)


def unbatch(context: Context, stage: streams.Unbatch, mark: Mark) -> Iterator[Block]:
    """A mark is the place of a batch, and how many of its rows have been given."""
    where, given = mark or (None, 0)
    reader = context.reader(stage.parent, where)
    watch = Watch(stage, stage.describe(), mark is not None)
    while reader.wait():
        ordinal = reader.ordinal
        batches, count, places = reader.some()
        leaves, treedef = jax.tree.flatten(batches)
        sizes = np.array([_first_sizes(leaf) for leaf in leaves])
        bad = np.flatnonzero((sizes != sizes[0]).any(axis=0) | (sizes[0] < 0)).tolist()
        for first, stop in zip([0, *(row + 1 for row in bad)], [*bad, count], strict=True):
            bounds = np.append(0, np.cumsum(sizes[0, first:stop]))
            if bounds[-1] > given:
                watch.gave()
                rows = jax.tree.map(_flattened, columns.part(batches, first, stop))
                marks = functools.partial(_inner_mark, places, first, bounds - given)
                yield Block(columns.part(rows, given, bounds[-1]), int(bounds[-1] - given), marks)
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
        watch.read(count)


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


def repeat(context: Context, stage: stages.Repeat, mark: Mark) -> Iterator[Block]:
    first, inner = mark or (0, None)
    # Random draws may leave one repetition empty and not the next.
    random = any(isinstance(s, stages.Map | stages.Sample) and s.random for s in stage.walk())
    empties = 0
    for number in itertools.count(first) if stage.count is None else range(first, stage.count):
        epoch = stages.repetition_epochs(np.array([context.epoch], np.uint64), np.array([number]))
        empties += 1
        for block in context.at(epoch[0]).blocks(stage.parent, inner):
            empties = 0
            yield block.within(number)
        if stage.count is None and empties >= (_HOPELESS_DRAWS if random else 1):
            raise ValueError(
                f"repeat() would never give an element, since {stage.parent.describe()} gave none "
                f"in repetition {number}.{_why_empty(context.at(epoch[0]), stage.parent)}"
            )
        inner = None


def _why_empty(context: Context, stage: stages.Stage) -> str:
    while isinstance(stage, stages.Unary):
        if isinstance(stage, stages.Batch) and stage.drop:
            reader = context.reader(stage.parent)
            reader.skip_to(stage.size)
            if 0 < reader.ordinal < stage.size:
                return (
                    f" Batches of {stage.size} with drop_remainder=True leave nothing of "
                    f"{reader.ordinal} elements. Use a smaller batch, or repeat before batch."
                )
        stage = stage.parent
    return ""
