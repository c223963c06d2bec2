"""How many threads work on one source or host map at once. It never changes an element."""

import math
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from jaxdata._plan import stages, survey
from jaxdata._plan.source import Source
from jaxdata._plan.stages import Stage
from jaxdata._runtime import machine

# A record that takes less than this gains nothing from threads, which would only pass the GIL on.
_SECONDS_PER_THREAD = 50e-6
_LEAST_WAITING_THREADS = 32
_SMOOTHING = 0.25
_WIDTHS: "weakref.WeakKeyDictionary[Any, Width]" = weakref.WeakKeyDictionary()


def most_threads() -> int:
    """Enough for slow storage, and one more than the cores, to fill in for one that waits."""
    return max(_LEAST_WAITING_THREADS, machine.cores() + 1)


class Width:
    """From `least` to `most` threads: one for every 50 microseconds that a record takes.

    Records that wait for storage or are decoded so get many. Those that only queue for the GIL
    take less long with each thread that goes, and end up with one.
    """

    def __init__(self, least: int, most: int) -> None:
        self.least, self.most = least, most
        self._seconds: float | None = None

    def __call__(self) -> int:
        if self._seconds is None:
            return self.most
        return min(max(math.ceil(self._seconds / _SECONDS_PER_THREAD), self.least), self.most)

    def saw(self, seconds: float, records: int) -> None:
        """`seconds` is the time in which other threads could have worked too."""
        each = seconds / max(records, 1)
        before = each if self._seconds is None else self._seconds
        self._seconds = before + _SMOOTHING * (each - before)

    def pieces(self, records: int) -> int:
        """Two requests at least are in flight, so half the threads for each keep all at work."""
        return min(math.ceil(self() / 2) if self.least < self.most else self.most, records)


def of_source(source: Source) -> Width:
    most = 1 if source.instant else source.max_readers or most_threads()
    return _kept(source, 1, most)


def of_map(stage: stages.Map) -> Width:
    if stage.threads:
        return _kept(stage.function, stage.threads, stage.threads)
    return _kept(stage.function, machine.cores() + 1, most_threads())


def _kept(owner: Any, least: int, most: int) -> Width:
    """What one pass has learnt serves the next."""
    width = _WIDTHS.setdefault(owner, Width(least, most))
    width.least, width.most = least, most
    return width


def widest(widths: Iterable[Width]) -> int:
    return max((width() for width in widths), default=1)


def of_recipe(stage: Stage, held: Collection[Source] = ()) -> list[Width]:
    sources = [s for s in survey.sources(stage) if not (s.instant or s in held)]
    return [*map(of_source, sources), *map(of_map, survey.maps(stage, host=True))]
