"""Addresses of elements, which can be saved, and from which an element can be made again.

An address has a step `[number of the stage, epoch as text, mark]` for each interleave or lane that
the element is inside, and a last one for the element itself.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from jaxdata._elements import columns
from jaxdata._threads import user_lock
from jaxdata._verbs import rereading
from jaxdata._verbs.blocks import BlockReader, Context, Mark, Place, shorter_error
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.stage import Stage

Address = list[list[Any]]
Counted = Callable[[Stage], bool]
"""Which stages have numbers. The others may come and go."""


def address(place: Place, recipe: Stage, counted: Counted) -> Address:
    inside, stage = place.inside, place.stage
    above = address(inside.origin, recipe, counted) if inside else []
    while not counted(stage):
        (stage,) = stage.parents
    number = [*filter(counted, (inside.recipe if inside else recipe).walk())].index(stage)
    return [*above, [number, str(place.epoch), bare(place.mark)]]


def bare(mark: Mark) -> Mark:
    """As JSON gives it back, with None for each inner Dataset, or for what a state says of one."""
    return json.loads(json.dumps(mark, default=lambda _: None), object_hook=lambda _: None)


class Finder:
    """Goes to addresses. What fails on the way was left out before, so it is passed over."""

    def __init__(self, context: Context, recipe: Stage, counted: Counted) -> None:
        self._context = dataclasses.replace(context, report=_pass_over)
        self._recipe, self._counted = recipe, counted
        self._readers: dict[tuple[Stage, str], BlockReader] = {}

    def maker(self, address: Address) -> Callable[[], Stage]:
        """Makes an interleave's Dataset. Rising addresses share one pass over its parent."""
        if not address:
            return lambda: self._recipe
        *above, (number, epoch, where) = address
        stage = self._stage(above, number)
        if stage.lane_count:
            return lambda: stage.lane(where[1])
        reader = self._readers.get((stage, epoch))
        near = rereading.least_gap(stage.parent) if stage.parent.is_stream else 0
        if reader is None or not 0 <= where[1] - reader.ordinal <= near:
            reader = self._context.at(epoch).reader(stage.parent, where)
            self._readers[stage, epoch] = reader
        reader.skip_to(where[1])
        if not reader.wait():
            raise shorter_error(stage.parent.describe())
        element = columns.row(reader.some(1).columns, 0)
        return lambda: stage.inner_recipe(element, where[1], user_lock.Step())

    def must_wait(self, address: Address) -> bool:
        """Whether `maker` would start a user's generator, or a lane that may be another host's."""
        return any(
            step.lane_count or (isinstance(step, Generate) and step.stream.identity() is None)
            for depth, (number, *_) in enumerate(address)
            for step in self._stage(address[:depth], number).walk()
        )

    def succeeds(self, address: Address) -> bool:
        *above, (number, epoch, mark) = address
        stage = self._stage(above, number)
        if stage.nests:
            return self.maker(address)() is not None
        context = dataclasses.replace(self._context.at(epoch), report_hole=_pass_over)
        return next(context.blocks(stage, mark)).columns is not None

    def _stage(self, above: Address, number: int) -> Any:
        return [*filter(self._counted, self.maker(above)().walk())][number]


def _pass_over(error: Exception) -> None:
    pass
