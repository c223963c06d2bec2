"""`repeat_each`. The copies have positions of their own, and so keys of their own in later maps."""

from collections.abc import Iterator

import numpy as np

from jaxdata._elements import columns
from jaxdata._verbs import checks
from jaxdata._verbs.blocks import Block, Context, Mark, divided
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
            bounds = range(0, size * self.count, self.count)
            for start in range(given, bounds.stop, size):
                copies = np.arange(start, min(start + size, bounds.stop))
                own = divided(marks, bounds, copies)
                yield Block(columns.take_all(rows, copies // self.count), len(copies), own)
            given = 0

    def uses(self, count: int) -> list[float]:
        return [-(-count // self.count)]

    def copies(self) -> str | None:
        return "repeat_each" if self.count > 1 else None
