"""`sample`: draws with replacement."""

from typing import Any

import numpy as np

from jaxdata._threads.memo import cached_property
from jaxdata._verbs import checks, hashing
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Randomness, Reorder, Stage


def sample(stage: Stage, weights: Any, seed: Any) -> Stage:
    weights = checks.weights(weights, checks.finite(stage, "sample"), "element")
    if weights.min() < 1 and any(step.redraws and not step.in_order for step in stage.walk()):
        raise ValueError(
            "After an order that changes in every epoch, the weights would miss their elements. "
            "Sample first: ds.sample(weights) needs no shuffle."
        )
    shares = np.cumsum(weights)
    return Sample(stage, shares / shares[-1], checks.randomness(seed))


class Sample(Reorder):
    shares: np.ndarray
    """The running sum of the weights, which ends at 1."""
    random: Randomness

    rounds = None

    def describe(self) -> str:
        return f"sample({len(self.shares):,} weights, {self.random})"

    def signature(self) -> str:
        return f"sample(weights {self._digest})"

    @cached_property
    def _digest(self) -> str:
        return hashing.digest(self.shares.astype("<f8"))

    def count_elements(self) -> int | None:
        return self.parent.length

    def locate(self, rows: Rows) -> Rows:
        epochs = hashing.collapse(rows.epochs)
        draws = hashing.fractions(hashing.SAMPLE, self.random.seed, epochs, rows.positions)
        return rows.moved(np.searchsorted(self.shares, draws, side="right"))
