"""Looks for boxes and keypoints in pixels ahead of a run, to tell which step they would fail in."""

import contextlib

from jaxdata._device import coordinates
from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._iterator import specs, streams
from jaxdata._verbs import recipes
from jaxdata._verbs.map import DeviceMap, Map
from jaxdata._verbs.stage import Stage

_EXAMPLES = 4


def check(stage: Map) -> None:
    maps = [stage]
    while isinstance(maps[0].parent, DeviceMap):
        maps.insert(0, maps[0].parent)
    for example in _first(maps[0].parent):
        coordinates.check_example([(m.function, m.random is not None) for m in maps], example)


def has_cache(stage: Stage) -> bool:
    return any(step.made_from != step.parents for step in stage.walk())


def _first(stage: Stage) -> list[Tree]:
    """A few elements, if they have coordinates, and no cache or worker must start for them."""
    with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
        if not (has_cache(stage) or recipes.remotes(stage)) and coordinates.fields(specs.of(stage)):
            with streams.blocks(recipes.head(stage, _EXAMPLES)) as blocks:
                return [columns.row(b.columns, i) for b in blocks for i in range(b.size)]
    return []
