"""`repeat`. Each repetition has an epoch of its own, and so its own order and keys."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxdata._verbs import checks, hashing
from jaxdata._verbs.blocks import Block, Context, Mark
from jaxdata._verbs.route import Rows
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Reorder, Rounds, Stage

_HOPELESS_DRAWS = 64


def repeat(stage: Stage, count: int | None) -> Stage:
    if stage.endless:
        return Slice(stage, "take", stop=0) if count == 0 else stage
    repeated = Repeat(stage, count)
    if not repeated.has_files:
        _ = repeated.length  # It refuses what cannot be repeated.
    return repeated


class Repeat(Reorder):
    """Its parent has an end."""

    count: int | None

    keeps_all = True
    needs_values = False

    def describe(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    def signature(self) -> str:
        return f"repeat({self.count})"

    @property
    def _period(self) -> int:
        return self.parent.length or 0

    def count_elements(self) -> int | None:
        if self.count is None and not self._period:
            empty = next(step for step in self.parent.walk() if step.length == 0)
            raise self._empty_error(f"the dataset is empty from {empty.describe()} on")
        if self.count and self.count * self._period > checks.MOST_ELEMENTS:
            raise ValueError(
                f"{self.describe()} makes over 2**62 elements. Use repeat() for no end."
            )
        return None if self.count is None else self.count * self._period

    def _empty_error(self, why: str, context: Context | None = None) -> ValueError:
        for step in self.walk():
            if not (step.batch_size and getattr(step, "drop", False)):
                continue
            count = step.parents[0].length
            if count is None and context:
                count = context.reader(step.parents[0]).take(step.batch_size).size
            if count and count < step.batch_size:
                why += (
                    f". Batches of {step.batch_size} with drop_remainder=True leave nothing of "
                    f"{count} elements. Use a smaller batch, or repeat before batch"
                )
        return ValueError(f"repeat() would never give an element, since {why}.")

    def never_ends(self) -> bool:
        return self.count is None

    @property
    def rounds(self) -> Rounds:
        inner = self.parent.rounds
        if inner and inner == Rounds(inner.period) and self._period % inner.period == 0:
            return inner
        return Rounds(max(self._period, 1))

    def locate(self, rows: Rows) -> Rows:
        repetitions = rows.positions // self._period
        epochs = np.broadcast_to(hashing.repetition_epochs(rows.epochs, repetitions), rows.shape)
        return Rows(rows.positions - repetitions * self._period, epochs, rows.live)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        first, inner = mark or (0, None)
        # Random draws may leave one repetition empty and not the next.
        random = any(step.redraws and not step.keeps_all for step in self.walk())
        # The only record that is kept may go to other lanes for a long time.
        hopeless = max(_HOPELESS_DRAWS, _HOPELESS_DRAWS // 2 * self.turn.of) if random else 1
        empties = 0
        for number in itertools.count(first) if self.count is None else range(first, self.count):
            (epoch,) = hashing.fold(hashing.REPEAT, context.epoch, number)
            empties += 1
            for block in context.at(epoch).blocks(self.parent, inner, lazy=True):
                empties = 0
                yield block.within(number)
            if self.count is None and empties >= hopeless:
                why = f"{self.parent.describe()} gave none in repetition {number}"
                raise self._empty_error(why, context.at(epoch))
            inner = None

    def copies(self) -> str | None:
        return None if self.count in (0, 1) else "repeat"

    def reach(self, above: float) -> float:
        return above if self.count == 1 else math.inf
