"""What stages count of their elements for `stats()`, such as what each part of a mixture gave."""

import collections
import math
import threading
from collections.abc import Hashable

import numpy as np

from jaxdata._threads.stats import Stats
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage, Unary

_ROWS_AT_ONCE = 1 << 16


def of(stage: Stage, start: int, stop: int, epoch: int) -> collections.Counter[Hashable]:
    """The counts for some indexed elements, and for all that they are made from."""
    found = collections.Counter[Hashable]()

    def visit(step: Stage, rows: Rows) -> None:
        rows = rows.pick(rows.live)
        if len(rows.positions):
            found.update(step.tally(rows))
        if len(rows.positions) and any(parent.tallies for parent in step.parents):
            for parent, own in step.above(rows):
                visit(parent, own)

    if stage.tallies:
        size = max(_ROWS_AT_ONCE // math.prod(s.batch_size or 1 for s in stage.walk()), 1)
        for first in range(start, stop, size):
            visit(stage, Rows.at(np.arange(first, min(first + size, stop)), epoch))
    return found


class Tallies:
    """Those of one iterator, from where it started or was restored.

    They are worked out from the positions that were delivered, when they are asked for. What lies
    behind another stream is counted in `Stats` as it is taken, which may be sooner.
    """

    def __init__(self, stats: Stats, position: int) -> None:
        self._stats, self._position = stats, position
        self._counts = collections.Counter[Hashable]()
        self._lock = threading.Lock()
        stats.reset_tallies()

    def report(self, stage: Stage, epoch: int, position: int) -> dict[str, int]:
        if not stage.tallies:
            return {}
        with self._lock:
            self._advance(stage, epoch, position)
            counts = self._stats.tallies() | dict(self._counts)
        return {name: counts.get(key, 0) for key, name in _names(stage).items()}

    def _advance(self, stage: Stage, epoch: int, position: int) -> None:
        start, self._position, base = self._position, position, stage
        if stage.is_stream:
            while isinstance(base, Unary) and base.in_order:
                start, position = (n and base.span(0, n - 1)[1] + 1 for n in (start, position))
                base = base.parent
            self._counts.update(base.tally_stream(self._stats, start, position, epoch))
        else:
            self._counts.update(of(stage, start, position, epoch))


def _names(stage: Stage) -> dict[Hashable, str]:
    """The last mixture of a recipe is `mixture`, and the others are numbered from its start."""
    keys = dict.fromkeys(key for step in stage.walk() for key in step.counters)
    owners = list(dict.fromkeys(key[0] for key in keys if isinstance(key, tuple)))
    prefixes = {owner: f"mixture_{number}" for number, owner in enumerate(owners[:-1], 1)}
    return {
        key: f"{prefixes.get(key[0], 'mixture')}_{key[1]}" if isinstance(key, tuple) else str(key)
        for key in keys
    }
