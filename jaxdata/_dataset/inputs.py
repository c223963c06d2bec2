"""The recipes that a stage's elements come from, behind caches and inner datasets too."""

import contextlib
import weakref
from collections.abc import Iterator

from jaxdata._dataset import generators
from jaxdata._plan import columns, stages, streams
from jaxdata._plan.function import Function
from jaxdata._plan.stages import Stage
from jaxdata._runtime.streaming import running

_FIRST_INNER: "weakref.WeakKeyDictionary[Function, tuple[Stage, ...]]" = weakref.WeakKeyDictionary()


def inputs(stage: Stage) -> tuple[Stage, ...]:
    """The first inner dataset of `flat_map` or `interleave` is made, and stands for all."""
    if isinstance(stage, stages.Read) and stage.origin is not None:
        return (stage.origin,)
    if not isinstance(stage, streams.Interleave):
        return stage.parents
    if stage.function not in _FIRST_INNER:
        _FIRST_INNER[stage.function] = _first_inner(stage)
    return (stage.parent, *_FIRST_INNER[stage.function])


def upstream(stage: Stage) -> Iterator[Stage]:
    """The stage, and then everything that it is made from."""
    yield stage
    for above in inputs(stage):
        yield from upstream(above)


def _first_inner(stage: streams.Interleave) -> tuple[Stage, ...]:
    # A user's generator may block, or be good for one pass only.
    fed = (step.stream for step in stage.walk() if isinstance(step, streams.Generate))
    if any(isinstance(stream, generators.Generator) for stream in fed):
        return ()
    first = stages.Slice(stage.parent, "take", stop=1)
    # Iteration reports an error, when it gets there.
    with contextlib.suppress(Exception), running.blocks(first) as blocks:
        element = columns.row(next(blocks).columns, 0)
        return (stage.recipe_of(stage.function((), element)),)
    return ()
