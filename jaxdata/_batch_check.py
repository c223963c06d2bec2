"""Lets an op of one image know that the map which calls it was given a batch.

Shapes alone cannot tell: (16, 16, 16) is sixteen grey images, or one with sixteen bands.
"""

import contextvars
import math
from typing import Any, NamedTuple

Shape = tuple[Any, ...]


class Given(NamedTuple):
    shapes: frozenset[Shape] = frozenset()
    """Of the arrays whose first axis is as long as a batch."""
    untouched: bool = False
    """Whether they come straight from `batch`. A map between may have made one image of it."""


GIVEN = contextvars.ContextVar("the batch of a map", default=Given())  # noqa: B039


def is_batch(shape: Shape) -> bool:
    """Whether an array is the whole of a batch, and not a row of it as `vmap` would give."""
    shapes, untouched = GIVEN.get()
    if not shapes or any(shape == given[1:] for given in shapes):
        return False
    if untouched and shape in shapes:
        return True
    sizes = {(given[0], math.prod(given)) for given in shapes if None not in given}
    return len(shape) == 3 and shape[2] not in (1, 3) and (shape[0], math.prod(shape)) in sizes
