"""Stream stages that read several datasets."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._iterator.streaming import blocks
from jaxdata._iterator.streaming.blocks import (
    BLOCK_ROWS,
    Block,
    Context,
    Inner,
    Mark,
    Marks,
    Reader,
    Where,
)
from jaxdata._iterator.streaming.futility import Watch
from jaxdata._storage import faults
from jaxdata._threads import user_lock
from jaxdata._verbs import hashing, mixture, stages, streams, survey

_WHOLE = 2**62


def zip_(context: Context, stage: stages.Zip, mark: Mark) -> Iterator[Block]:
    """Under `ignore_errors`, an element that fails takes its partners with it."""
    if context.report is not blocks.strict:
        context = dataclasses.replace(context, report=_unpairable, report_hole=context.report)
    places = mark or [None] * len(stage.parts)
    readers = [context.reader(*pair) for pair in zip(stage.parts, places, strict=True)]
    while all(reader.wait() for reader in readers):
        size = min(reader.available for reader in readers)
        rows, _, marks = zip(*(reader.some(size) for reader in readers), strict=True)
        if not any(part is None for part in rows):
            yield Block(stage.treedef.unflatten(rows), size, functools.partial(_each, marks))


def _each(marks: tuple[Marks, ...], row: int) -> Mark:
    return tuple(own(row) for own in marks)


def _unpairable(error: Exception) -> None:
    error.add_note(
        "ignore_errors cannot leave this out from below a zip, whose parts would fall out of step. "
        "Zip first, and map afterwards."
    )
    raise error


def concatenate(context: Context, stage: stages.Concatenate, mark: Mark) -> Iterator[Block]:
    first, inner = mark or (0, None)
    for number in range(first, len(stage.parts)):
        for block in context.blocks(stage.parts[number], inner if number == first else None):
            yield block.within(number)


def _woven(readers: Mapping[int, Reader], owners: np.ndarray, origin: str) -> Block:
    """A row from the reader of each owner in turn, for as long as no reader has to wait.

    A mark is a dict of each reader's place.
    """
    for number in np.unique(owners).tolist():
        turns = np.flatnonzero(owners == number)
        if len(turns) > readers[number].available:
            owners = owners[: turns[readers[number].available]]
    places = {number: reader.places() for number, reader in readers.items()}
    counts = zip(*(array.tolist() for array in np.unique(owners, return_counts=True)), strict=True)
    rows, *others = [readers[number].some(count).columns for number, count in counts]
    if others:
        rows = columns.merge([rows, *others], np.argsort(np.argsort(owners, stable=True)), origin)

    def marks(row: int) -> Mark:
        return {n: place(int((owners[:row] == n).sum())) for n, place in places.items()}

    return Block(rows, len(owners), marks)


def mix(context: Context, stage: mixture.Mixture, mark: Mark) -> Iterator[Block]:
    """Draws each element's part on its own. A part that has run out has the place False."""
    step, places = mark or (0, [None] * len(stage.parts))
    readers = {
        number: context.reader(stage.parts[number], place)
        for number, place in enumerate(places)
        if place is not False and stage.weights[number]
    }

    def marks(first: int, woven: Marks, row: int) -> Mark:
        found = woven(row)
        return first + row, tuple(found.get(number, False) for number in range(len(stage.parts)))

    spent: list[int] = []
    while readers:
        steps = np.arange(step, step + BLOCK_ROWS)
        draws = hashing.fractions(hashing.MIX, stage.random.seed, context.epoch, steps)
        shares = np.cumsum([stage.weights[number] for number in readers])
        owners = np.array(list(readers))[np.searchsorted(shares[:-1], draws * shares[-1], "right")]
        if readers[number := int(owners[0])].wait():
            while spent:
                warnings.warn(mixture.ran_out(spent.pop()), stacklevel=1)
            block = _woven(readers, owners, stage.describe())
            yield block._replace(marks=functools.partial(marks, step, block.marks))
            step += block.size
        elif stage.stops:
            return
        else:
            del readers[number]
            spent.append(number)
            step += 1


def interleave(context: Context, stage: streams.Interleave, mark: Mark) -> Iterator[Block]:
    """Takes turns among the slots, as tf.data does: one that ends is refilled at its next turn."""
    oldest, read, turn, taken, saved = mark or (None, 0, 0, 0, ())
    outer = context.reader(stage.parent, oldest)
    cycle, run = stage.cycle, stage.block or _WHOLE
    readers: dict[int, Reader] = {}
    inners: dict[int, Inner] = {}
    step = user_lock.Step()

    def open_next(slot: int, place: Where | None) -> None:
        origin, ordinal = context.place(stage, outer.where), outer.ordinal
        element = columns.row(outer.some(1).columns, 0)
        try:
            inner = inner_recipe(stage, element, ordinal, step)
        except Exception as error:
            context.report(faults.losing_rest(error))
            if context.on_left_out:
                context.on_left_out(origin)
        else:
            epoch = int(hashing.fold(hashing.INNER, context.epoch, ordinal)[0])
            inners[slot] = Inner(origin, inner)
            if context.on_inner:
                context.on_inner(inners[slot], lambda: inner_recipe(stage, element, ordinal, step))
            within = dataclasses.replace(context, epoch=epoch, inside=inners[slot])
            readers[slot] = within.reader(inner, place)

    def marks(
        woven: Marks, owners: np.ndarray, taken: int, read: int, made: dict[int, Inner], row: int
    ) -> Mark:
        opened = sorted(
            (made[slot].origin.mark.ordinal, slot, place, made[slot])
            for slot, place in woven(row).items()
        )
        return opened[0][3].origin.mark, read, int(owners[row]), (taken + row) % run, opened

    for ordinal, slot, place, *_ in saved:
        outer.skip_to(ordinal)
        if not outer.wait():
            raise blocks.shorter_error(stage.parent.describe())
        open_next(slot, place)
    outer.skip_to(read)

    more, watch = True, Watch(stage, stage.describe(), mark is not None)
    while more or readers:
        if turn not in readers and more and (more := bool(outer.wait())):
            open_next(turn, None)
        elif turn in readers and readers[turn].wait():
            watch.gave()
            owners = _turns(readers, turn, cycle, more)
            rounds = (taken + np.arange(BLOCK_ROWS)) // run
            whole = len(owners) == len(readers) and (len(readers) == cycle or not more)
            owners = owners[rounds % len(owners) if whole else rounds[rounds < len(owners)]]
            block = _woven(readers, owners, stage.describe())
            known = (block.marks, owners[: block.size].copy(), taken, outer.ordinal, dict(inners))
            yield block._replace(marks=functools.partial(marks, *known))
            taken = (taken + block.size) % run
            turn = (int(owners[block.size - 1]) + (not taken)) % cycle
        else:
            inners.pop(turn, None)
            watch.read(int(readers.pop(turn, None) is not None))
            turn, taken = (turn + 1) % cycle, 0


def _turns(readers: Mapping[int, Reader], turn: int, cycle: int, more: bool) -> np.ndarray:
    """The slots from `turn` on, once round or until one that may have to be filled."""
    slots = []
    for slot in (*range(turn, cycle), *range(turn)):
        if slot in readers:
            slots.append(slot)
        elif more:
            break
    return np.array(slots)


def inner_recipe(
    stage: streams.Interleave, element: Tree, ordinal: int, step: user_lock.Step
) -> stages.Stage:
    try:
        with user_lock.Turn(step):
            inner = stage.recipe_of(stage.function((), element))
    except Exception as error:
        error.add_note(f"Raised by {stage.describe()} at position {ordinal}.")
        raise
    return survey.seeded(inner, stage.random.seed)
