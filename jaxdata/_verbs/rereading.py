"""How a stage that holds rows finds them again at a restore, however long ago it read them.

Its place in its parent is a `Where`, followed by the long gaps in which it holds no row. A gap is
the ordinal at which it begins, and the `Where` at which it ends.
"""

import collections
import functools
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from jaxdata._verbs.blocks import BLOCK_ROWS, Block, BlockReader, Context, Mark, Where
from jaxdata._verbs.generate import is_generated
from jaxdata._verbs.stage import Stage

_QUICK_SECONDS = 0.5


class Stretch(NamedTuple):
    """The rows from a place up to the ordinal `stop`."""

    start: Where
    stop: int


def least_gap(stage: Stage) -> float:
    """About how many rows take as long to read as the stage takes to start again elsewhere."""
    if is_generated(stage):
        return math.inf  # A generator would go back to its start, and some can run only once.
    return BLOCK_ROWS + sum(getattr(step, "rereads", 0) for step in stage.walk())


def place(stretches: Iterable[Stretch], least: float) -> Mark:
    """From where a `Rereader` gives every row of the stretches, and all rows after them."""
    (first, reached), *others = sorted(stretches, key=lambda stretch: stretch.start.ordinal)
    gaps = []
    for start, stop in others:
        if start.ordinal - reached > least:
            gaps.append((reached, start))
        reached = max(reached, stop)
    return (*first, *gaps)


class Rereader(BlockReader):
    """Reads from a `place`, and passes over its gaps."""

    def __init__(self, context: Context, stage: Stage, place: Mark) -> None:
        mark, ordinal, *gaps = place or Where()
        open_ = functools.partial(context.blocks, stage)
        super().__init__(open_, Where(mark, ordinal), stage.describe())
        self._gaps = collections.deque((start, Where(*end)) for start, end in gaps)
        self._replays = bool(gaps) and any(step.replay() for step in stage.walk())
        self._patience = 0.0

    @property
    def available(self) -> int:
        ready = super().available
        return min(ready, self._gaps[0][0] - self.ordinal) if self._gaps else ready

    def wait(self) -> int:
        if self._blocks is not None or not self._replays:
            return super().wait()
        start, available = time.monotonic(), super().wait()
        seconds = time.monotonic() - start
        self._patience = seconds if seconds > _QUICK_SECONDS else 0.0
        return available

    def _advance(self, count: int) -> None:
        """Starting again deep in a compressed file can cost more than the gap. So it first reads on
        for as long as the last slow start took, which keeps within a few times the better way."""
        super()._advance(count)
        if not self._gaps or self.ordinal < self._gaps[0][0]:
            return
        _, end = self._gaps.popleft()
        deadline = time.monotonic() + self._patience
        while self.ordinal < end.ordinal and time.monotonic() < deadline and self.wait():
            super()._advance(min(self.available, end.ordinal - self.ordinal))
        if self.ordinal < end.ordinal:
            self._blocks, self._block, self._used = None, Block(None, 0, int), 0
            self.ordinal, self._last = end.ordinal, lambda: end.mark
