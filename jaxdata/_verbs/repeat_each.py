"""`repeat_each`. The copies have positions of their own, and so keys of their own in later maps."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxdata._elements import columns
from jaxdata._verbs import checks
from jaxdata._verbs.blocks import Block, Context, Mark, Marks
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Reorder, Rounds


class RepeatEach(Reorder):
    count: int

    keeps_all = True
    looks_ahead = False

    def describe(self) -> str:
        return f"repeat_each({self.count})"

    def signature(self) -> str:
        return self.describe()

    def count_elements(self) -> int | None:
        if (self.parent.length or 0) * self.count > checks.MOST_ELEMENTS:
            raise ValueError(f"{self.describe()} makes over 2**62 elements.")
        return self.parent.length and self.parent.length * self.count

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parent.rounds
        return inner and Rounds(inner.period * self.count, inner.offset * self.count, inner.step)

    def locate(self, rows: Rows) -> Rows:
        return rows.moved(rows.positions // self.count)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """A mark is that of an element, and how many of its copies have been given."""
        inner, given = mark or (None, 0)
        for rows, size, marks in context.blocks(self.parent, inner):
            for start in range(given, size * self.count, size):
                copies = np.arange(start, min(start + size, size * self.count))
                own = functools.partial(_mark, marks, start, self.count)
                yield Block(columns.take_all(rows, copies // self.count), len(copies), own)
            given = 0

    def uses(self, count: int) -> list[float]:
        return [-(-count // self.count)]

    def reach(self, above: float) -> float:
        return math.inf


def _mark(marks: Marks, start: int, count: int, row: int) -> Mark:
    element, given = divmod(start + row, count)
    return marks(element), given
