"""Stream stages that read several datasets."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from jaxdata._plan import columns, hashing, mixture, stages, streams, survey
from jaxdata._plan.trees import Tree
from jaxdata._runtime.streaming.blocks import Block, Context, Mark, Reader, Where, shorter_error

_DRAWN_AT_ONCE = 256


def zip_(context: Context, stage: stages.Zip, mark: Mark) -> Iterator[Block]:
    places = mark or [None] * len(stage.parts)
    readers = [context.reader(*pair) for pair in zip(stage.parts, places, strict=True)]
    while all(reader.wait() for reader in readers):
        size, mark = min(r.available for r in readers), tuple(r.where for r in readers)
        yield Block(stage.treedef.unflatten([r.some(size)[0] for r in readers]), size, mark)


def concatenate(context: Context, stage: stages.Concatenate, mark: Mark) -> Iterator[Block]:
    first, inner = mark or (0, None)
    for number in range(first, len(stage.parts)):
        for block in context.blocks(stage.parts[number], inner if number == first else None):
            yield block._replace(mark=(number, block.mark))


def mix(context: Context, stage: mixture.Mixture, mark: Mark) -> Iterator[Block]:
    """Draws each element's part on its own. A part that has run out has the place False."""
    start, places = mark or (0, [None] * len(stage.parts))
    readers = {
        number: context.reader(stage.parts[number], place)
        for number, place in enumerate(places)
        if place is not False and stage.weights[number]
    }
    spent: list[int] = []
    for step, draw in enumerate(_draws(stage.random.seed, context.epoch, start), start):
        if not readers:
            return
        target = draw * sum(stage.weights[number] for number in readers)
        shares = zip(readers, itertools.accumulate(stage.weights[n] for n in readers), strict=True)
        number = next((number for number, share in shares if target < share), max(readers))
        if readers[number].wait():
            while spent:
                warnings.warn(mixture.ran_out(spent.pop()), stacklevel=1)
            places = tuple(n in readers and readers[n].where for n in range(len(places)))
            yield Block(*readers[number].some(1), (step, places))
        elif stage.stops:
            return
        else:
            del readers[number]
            spent.append(number)


def _draws(seed: int, epoch: int, start: int) -> Iterator[float]:
    for first in itertools.count(start, _DRAWN_AT_ONCE):
        steps = np.arange(first, first + _DRAWN_AT_ONCE)
        yield from hashing.fractions(hashing.MIX, seed, epoch, steps).tolist()


@dataclasses.dataclass
class _Open:
    """An inner dataset, and the place of the element that it was made from."""

    origin: Where
    reader: Reader


def interleave(context: Context, stage: streams.Interleave, mark: Mark) -> Iterator[Block]:
    """Takes turns among the slots, as tf.data does: one that ends is refilled at its next turn."""
    oldest, read, turn, taken, saved = mark or (None, 0, 0, 0, [None] * stage.cycle)
    outer = context.reader(stage.parent, oldest)
    slots: list[_Open | None] = [None] * stage.cycle

    def open_next(place: Where | None) -> _Open | None:
        origin = outer.where
        element = columns.row(outer.some(1)[0], 0)
        try:
            inner = _recipe(stage, element, origin.ordinal)
        except Exception as error:
            context.report(error)
            return None
        epoch = hashing.fold(hashing.INNER, context.epoch, origin.ordinal)[0]
        return _Open(origin, context.at(epoch).reader(inner, place))

    for (ordinal, place), index in sorted((slot, i) for i, slot in enumerate(saved) if slot):
        outer.skip_to(ordinal)
        if not outer.wait():
            raise shorter_error(stage.parent.describe())
        slots[index] = open_next(place)
    outer.skip_to(read)

    more = True
    while more or any(slots):
        slot = slots[turn]
        if slot is None and more and (more := bool(outer.wait())):
            slots[turn] = open_next(None)
            continue
        if slot is not None and slot.reader.wait():
            first = min((s.origin for s in slots if s), key=lambda where: where.ordinal)
            saved = tuple(s and (s.origin.ordinal, s.reader.where) for s in slots)
            rows, size = slot.reader.some(stage.block and stage.block - taken)
            yield Block(rows, size, (first, outer.ordinal, turn, taken, saved))
            taken += size
            if taken != stage.block:
                continue
        else:
            slots[turn] = None
        turn, taken = (turn + 1) % stage.cycle, 0


def _recipe(stage: streams.Interleave, element: Tree, ordinal: int) -> stages.Stage:
    try:
        inner = stage.recipe_of(stage.function((), element))
    except Exception as error:
        error.add_note(f"Raised by {stage.describe()} at position {ordinal}.")
        raise
    return survey.seeded(inner, stage.random.seed)
