"""The recipes that a stage's elements come from, behind caches and inner datasets too."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from jaxdata._elements import columns
from jaxdata._iterator import streams
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.read import Read
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage

_FIRST_INNER: "weakref.WeakKeyDictionary[Function, tuple[Stage, ...]]" = weakref.WeakKeyDictionary()


def inputs(stage: Stage) -> tuple[Stage, ...]:
    """The first inner dataset of `flat_map` or `interleave` is made, and stands for all."""
    if isinstance(stage, Read) and stage.origin is not None:
        nested = (step for step in stage.origin.walk() if isinstance(step, Interleave))
        if any(map(is_generated, nested)):
            len(stage.source)  # Building the cache notes the first inner dataset.
        return (stage.origin,)
    if not isinstance(stage, Interleave):
        return stage.parents
    if stage.function not in _FIRST_INNER and not is_generated(stage):
        _FIRST_INNER[stage.function] = _first_inner(stage)
    return (stage.parent, *_FIRST_INNER.get(stage.function, ()))


def upstream(stage: Stage) -> Iterator[Stage]:
    """The stage, and then everything that it is made from."""
    yield stage
    for above in inputs(stage):
        yield from upstream(above)


def is_generated(stage: Stage) -> bool:
    """A user's generator may block, or be good for one pass only, so it is never read ahead."""
    return any(isinstance(s, Generate) and s.stream.identity() is None for s in stage.walk())


def noted(function: Function, recipe_of: Callable[[Any], Stage], result: Any) -> Stage:
    inner = recipe_of(result)
    _FIRST_INNER.setdefault(function, (inner,))
    return inner


def _first_inner(stage: Interleave) -> tuple[Stage, ...]:
    first = Slice(stage.parent, "take", stop=1)
    # Iteration reports an error, when it gets there.
    with contextlib.suppress(Exception), streams.blocks(first) as blocks:
        element = columns.row(next(blocks).columns, 0)
        return (stage.recipe_of(stage.function((), element)),)
    return ()
