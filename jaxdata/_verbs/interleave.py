"""`interleave` and `flat_map`: a Dataset for each element, read in turns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._storage import faults
from jaxdata._threads import user_lock
from jaxdata._verbs import blocks, hashing, recipes, rereading
from jaxdata._verbs.blocks import Block, BlockReader, Context, Inner, Mark, Marks, Where
from jaxdata._verbs.function import Function
from jaxdata._verbs.rereading import Rereader, Stretch
from jaxdata._verbs.stage import Randomness, Sequential, Specs, Stage, Unary

_WHOLE = 2**62


class Interleave(Sequential, Unary):
    """A `block` of None is `flat_map`."""

    function: Function
    cycle: int
    block: int | None
    random: Randomness
    """Stands in for the seeds that the inner datasets lack, so that a state can record it."""
    filters: tuple[Callable[[Stage], Stage], ...] = dataclasses.field(default=(), compare=False)
    """Each inner recipe passes through these, which may check it or give another."""

    nests = distinct = transforms = mixes_dtypes = True
    redraws = False

    def describe(self) -> str:
        if self.block is None:
            return f"flat_map({self.function.name})"
        return f"interleave({self.function.name}, {self.cycle}, {self.block})"

    def signature(self) -> str:
        return f"interleave({self.cycle}, {self.block})"

    def spec(self, specs: Specs) -> Tree:
        return specs.probe(self)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """Takes turns among the slots. As in tf.data, one that ends is refilled at its turn."""
        oldest, read, turn, taken, saved = mark or (None, 0, 0, 0, ())
        outer, least = Rereader(context, self.parent, oldest), rereading.least_gap(self.parent)
        cycle, run = self.cycle, self.block or _WHOLE
        readers: dict[int, BlockReader] = {}
        inners: dict[int, Inner] = {}
        step = user_lock.Step()

        def open_next(slot: int, place: Where | None) -> None:
            origin, ordinal = context.place(self, outer.where), outer.ordinal
            element = columns.row(outer.some(1).columns, 0)
            make = functools.partial(self.inner_recipe, element, ordinal, step)
            try:
                inner = make()
            except Exception as error:
                context.report(faults.losing_rest(error))
                if context.on_left_out:
                    context.on_left_out(origin)
            else:
                epoch = int(hashing.fold(hashing.INNER, context.epoch, ordinal)[0])
                inners[slot] = Inner(origin, inner)
                if context.on_inner:
                    context.on_inner(inners[slot], make)
                within = dataclasses.replace(context, epoch=epoch, inside=inners[slot])
                readers[slot] = within.reader(inner, place)

        def marks(woven: Marks, owners: np.ndarray) -> Marks:
            """They are asked for later, so what they need is copied now."""
            first, reached, made = taken, outer.places(), dict(inners)

            def mark(row: int) -> Mark:
                now, places = reached(0), woven(row).items()
                opened = sorted((made[n].origin.mark.ordinal, n, at, made[n]) for n, at in places)
                held = [Stretch(inner.origin.mark, ordinal + 1) for ordinal, *_, inner in opened]
                oldest = rereading.place([*held, Stretch(now, now.ordinal)], least)
                return oldest, now.ordinal, int(owners[row]), (first + row) % run, opened

            return mark

        for ordinal, slot, place, *_ in saved:
            outer.skip_to(ordinal)
            if not outer.wait():
                raise blocks.shorter_error(self.parent.describe())
            open_next(slot, place)
        outer.skip_to(read)

        more = True
        guard = blocks.EmptyRepeatGuard(self.parent, self.describe(), mark is not None)
        while more or readers:
            if turn not in readers and more and (more := bool(outer.wait())):
                open_next(turn, None)
            elif turn in readers and readers[turn].wait():
                guard.gave()
                owners = _turns(readers, turn, cycle, more)
                rounds = (taken + np.arange(blocks.BLOCK_ROWS)) // run
                whole = len(owners) == len(readers) and (len(readers) == cycle or not more)
                owners = owners[rounds % len(owners) if whole else rounds[rounds < len(owners)]]
                block = blocks.weave(readers, owners, self.describe())
                yield block._replace(marks=marks(block.marks, owners[: block.size].copy()))
                taken = (taken + block.size) % run
                turn = (int(owners[block.size - 1]) + (not taken)) % cycle
            else:
                inners.pop(turn, None)
                guard.read(int(readers.pop(turn, None) is not None))
                turn, taken = (turn + 1) % cycle, 0

    def inner_recipe(self, element: Tree, ordinal: int, step: user_lock.Step) -> Stage:
        try:
            with user_lock.Turn(step):
                inner = self.recipe_of(self.function((), element))
        except Exception as error:
            error.add_note(f"Raised by {self.describe()} at position {ordinal}.")
            raise
        return recipes.seeded(inner, self.random.seed)

    def recipe_of(self, result: Any) -> Stage:
        if not isinstance(inner := getattr(result, "_stage", None), Stage):
            raise TypeError(
                f"{self.function.name} must return a Dataset, such as "
                f"Dataset.from_tensor_slices(items). Got {type(result).__name__}."
            )
        for each in self.filters:
            inner = each(inner)
        return inner

    @property
    def looks_ahead(self) -> bool:
        return self.cycle > 1

    def guesses(self, specs: Specs) -> bool:
        return True

    def replay(self) -> str:
        return "opens its inner datasets again"


def _turns(readers: Mapping[int, BlockReader], turn: int, cycle: int, more: bool) -> np.ndarray:
    """The slots from `turn` on, once round or until one that may have to be filled."""
    slots = []
    for slot in (*range(turn, cycle), *range(turn)):
        if slot in readers:
            slots.append(slot)
        elif more:
            break
    return np.array(slots)
