"""Runs a user's Python function on rows of columns."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from jaxdata._plan import columns, route, stages, trees
from jaxdata._plan.columns import Columns
from jaxdata._plan.stages import Rows
from jaxdata._plan.trees import Tree


def distinct(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rows that differ from the one before, and which of those each row is.

    Padding repeats a row, and a function with side effects should still see it once.
    """
    new = np.ones(len(rows.positions), bool)
    new[1:] = (np.diff(rows.positions) != 0) | (np.diff(rows.epochs) != 0)
    return np.flatnonzero(new), np.cumsum(new) - 1


def apply(
    stage: stages.Map,
    rows: Rows,
    indices: Iterable[int],
    abandoned: Callable[[], bool],
    inputs: Columns,
) -> list[Tree]:
    """Private copies of the results for some of the rows."""
    leaves, treedef = jax.tree.flatten(inputs)
    bits = stage.key_bits(rows) if stage.random else None
    results = []
    for index in indices:
        if abandoned():
            break
        element = treedef.unflatten([leaf[index] for leaf in leaves])
        rng = [] if bits is None else [np.random.Generator(np.random.PCG64(int(bits[index])))]
        try:
            results.append(_call(stage, rng, element))
        except Exception as error:
            error.add_note(f"Raised by {stage.describe()} at position {rows.positions[index]}.")
            raise
    return results


def _call(stage: stages.Map, rng: list[np.random.Generator], element: Tree) -> Tree:
    function = stage.function
    # The function may change a dict in place.
    before = jax.tree.map(lambda leaf: leaf, element) if stage.follows_padding else None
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
    return treedef.unflatten([columns.to_array(leaf) for leaf in leaves])


def stack(stage: stages.Map, which: np.ndarray, *pieces: list[Tree]) -> Columns:
    results = [result for piece in pieces for result in piece]
    return columns.stack([results[index] for index in which], stage.describe())
