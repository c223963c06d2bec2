"""Looks for boxes and keypoints in pixels ahead of a run, so that a step can be blamed."""

import contextlib

from jaxdata._device import coordinates
from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._iterator import specs, streams
from jaxdata._verbs import recipes
from jaxdata._verbs.map import Map
from jaxdata._verbs.read import Read
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage

_EXAMPLES = 4


def check(stage: Map) -> None:
    maps, above = [stage], stage.parent
    while isinstance(above, Map) and not above.on_host:
        maps, above = [above, *maps], above.parent
    for example in _first(above):
        coordinates.check_example([(m.function, m.random is not None) for m in maps], example)


def _first(stage: Stage) -> list[Tree]:
    """A few elements, if they have coordinates, and no cache or worker must start for them."""
    found: list[Tree] = []
    cached = any(isinstance(step, Read) and step.origin for step in stage.walk())
    with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
        if not (cached or recipes.remotes(stage)) and coordinates.fields(specs.of(stage, False)):
            with streams.blocks(Slice(stage, "take", stop=_EXAMPLES)) as blocks:
                found += [columns.row(b.columns, i) for b in blocks for i in range(b.size)]
    return found
