"""Stream stages that read one parent straight through."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdata._plan import columns, stages, streams, trees
from jaxdata._plan.columns import Columns, Ragged
from jaxdata._runtime.streaming.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Context, Mark, Pump

_MOST_WARNINGS = 5
_HOPELESS_ERRORS = 1000


def generate(context: Context, stage: streams.Generate, mark: Mark) -> Iterator[Block]:
    def weigh(record: tuple[Mark, Any]) -> float:
        return max(columns.nbytes(record[1]) / BLOCK_BYTES, 1 / BLOCK_ROWS)

    records = stage.stream.records(mark, context.report)
    for ready in Pump(context.pool, records, 1, weigh).drain(BLOCK_ROWS):
        rows = columns.stack([record for _, record in ready], stage.describe())
        yield Block(rows, len(ready), ready[0][0])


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
    patience = _futile_after(stage.parent)
    for block in context.blocks(stage.parent, mark):
        rows, keep = said(stage, block.columns, "b", "bool")
        if stage.stops:
            keep = np.logical_and.accumulate(keep)
        if keep.any():
            patience = float("inf")
            kept = np.flatnonzero(keep)
            yield Block(columns.take_all(rows, kept), len(kept), block.mark)
        if stage.stops and not keep.all():
            return
        patience -= block.size
        if patience < 0:
            raise ValueError(f"{stage.parent.describe()} keeps nothing of an endless repeat.")


def _futile_after(stage: stages.Stage) -> float:
    """After how many rows an endless stage has shown every element that it will ever give."""
    alike = stages.Read | stages.Shuffle | stages.Repeat | stages.Field | stages.Prefetch
    if stage.is_stream or stage.length is not None or stage.rounds is None:
        return float("inf")
    if all(
        isinstance(s, alike) or (isinstance(s, stages.Map) and not s.random) for s in stage.walk()
    ):
        return 2 * stage.rounds.period
    return float("inf")


def ignore_errors(context: Context, stage: streams.IgnoreErrors, mark: Mark) -> Iterator[Block]:
    errors, worked = 0, mark is not None
    last: Exception | None = None

    def hopeless() -> RuntimeError:
        return RuntimeError(
            f"All {errors} elements before ignore_errors failed. The last: {last!r}"
        )

    def report(error: Exception) -> None:
        nonlocal errors, last
        if isinstance(error, MemoryError):
            raise error
        errors, last = errors + 1, error
        context.stats.add("ignored_errors", 1)
        if errors <= _MOST_WARNINGS:
            told = " ".join([repr(error), *getattr(error, "__notes__", [])])
            warnings.warn(f"ignore_errors left out an element: {told}", stacklevel=1)
        if errors >= _HOPELESS_ERRORS and not worked and stage.endless:
            raise hopeless() from error

    for block in dataclasses.replace(context, report=report).blocks(stage.parent, mark):
        worked = True
        yield block
    if errors and not worked:
        raise hopeless() from last
    if errors > _MOST_WARNINGS:
        warnings.warn(f"ignore_errors left out {errors} elements in this pass.", stacklevel=1)


def unbatch(context: Context, stage: streams.Unbatch, mark: Mark) -> Iterator[Block]:
    reader = context.reader(stage.parent, mark)
    while reader.wait():
        where = reader.where
        rows, _ = reader.some(1)
        leaves, treedef = jax.tree.flatten(rows)
        batch = [leaf[0] if isinstance(leaf, Ragged) else leaf[0, ...] for leaf in leaves]
        if len({array.shape[:1] for array in batch}) > 1 or not batch[0].ndim:
            fields = zip(trees.field_names(treedef), batch, strict=True)
            shapes = ", ".join(f"{name} has shape {array.shape}" for name, array in fields)
            context.report(ValueError(f"unbatch needs one first axis in all fields, but {shapes}."))
        elif len(batch[0]):
            yield Block(treedef.unflatten(batch), len(batch[0]), where)


def repeat(context: Context, stage: stages.Repeat, mark: Mark) -> Iterator[Block]:
    first, inner = mark or (0, None)
    for number in itertools.count(first) if stage.count is None else range(first, stage.count):
        epoch = stages.repetition_epochs(np.array([context.epoch], np.uint64), np.array([number]))
        empty = inner is None
        for block in context.at(epoch[0]).blocks(stage.parent, inner):
            empty = False
            yield block._replace(mark=(number, block.mark))
        if empty and stage.count is None:
            raise ValueError(
                f"repeat() would never give an element, since {stage.parent.describe()} gave none "
                f"in repetition {number}."
            )
        inner = None
