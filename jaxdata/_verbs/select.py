"""`select`."""

import math

import numpy as np

from jaxdata._threads.memo import cached_property
from jaxdata._verbs import hashing
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Reorder


class Select(Reorder):
    indices: np.ndarray

    looks_ahead = False
    rounds = None

    def describe(self) -> str:
        return f"select({len(self.indices):,} indices)"

    def signature(self) -> str:
        return f"select(indices {self._digest})"

    @cached_property
    def _digest(self) -> str:
        return hashing.digest(self.indices.astype("<i8"))

    def count_elements(self) -> int:
        return len(self.indices)

    def locate(self, rows: Rows) -> Rows:
        return rows.moved(self.indices[rows.positions])

    def copies(self) -> str | None:
        twice = len(np.unique(self.indices)) < len(self.indices)
        return "a select that names an index twice" if twice else None

    def reach(self, above: float) -> float:
        return above if (np.diff(self.indices) > 0).all() else math.inf
