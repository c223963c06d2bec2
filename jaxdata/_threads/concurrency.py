"""How many threads work on one source or host map, and how far ahead. It changes no element."""

import math
import time
import weakref
from collections.abc import Iterable
from typing import Any

from jaxdata._threads import machine

# A record that takes less than this gains nothing from threads, which would only pass the GIL on.
_SECONDS_PER_THREAD = 50e-6
# Large records are copied without the GIL, however quickly.
_BYTES_PER_THREAD = 1 << 14
_LEAST_WAITING_THREADS = 32
# A piece has a cost of its own, so it gets this much work, unless that would take long.
_PIECE_CPU_SECONDS, _LONGEST_PIECE_SECONDS = 0.002, 0.05
_FIRST_PIECE_RECORDS = 8
_SMOOTHING = 0.25
_WAITING_SHARE = 1 / 3
# Shares of all cores. Below the first, threads beyond the cores come; above the second, they go.
_IDLE_LOAD, _FULL_LOAD = 0.4, 0.75
_DECAY = 0.9
_MOST_BYTES_AHEAD = 1 << 29
# That is for up to this many cores. A larger host needs more in flight, and has the memory.
_CORES_PER_BUDGET = 32
_WIDTHS: "weakref.WeakKeyDictionary[Any, Width]" = weakref.WeakKeyDictionary()


Clocks = tuple[float, float, float]


def clocks() -> Clocks:
    return time.perf_counter(), time.thread_time(), time.process_time()


def most_threads() -> int:
    """Enough for slow storage, and one more than the cores, to fill in for one that waits."""
    return max(_LEAST_WAITING_THREADS, machine.cores() + 1)


class Width:
    """From `least` to `most` threads: one for every 50 microseconds that a record takes.

    Records that are decoded or wait for storage so get many. Those that only queue for the GIL
    take less long with each thread that goes, and end up with one. There are more threads than
    cores only while records wait and cores are idle, since decoding on them costs a quarter more.

    Attributes:
        overlaps: False for a function that has never let the users' lock go. It gets one thread,
            and so its calls come in order.
        seconds, record_bytes: What a record takes, once that is known.
    """

    def __init__(self, least: int, most: int, overlaps: bool = True) -> None:
        self.least, self.most, self.overlaps = least, most, overlaps
        self.record_bytes = 0
        self._cores = machine.cores()
        self._ceiling = self._cores + 1.0
        self.seconds: float | None = None
        self._quickest = math.inf
        self._grain, self._waits = 1, 0

    def __call__(self) -> int:
        if not self.overlaps:
            return 1
        wanted = max(self._for_time(), self.record_bytes / _BYTES_PER_THREAD)
        return max(math.ceil(min(wanted, self._ceiling, self.most)), self.least)

    def _for_time(self) -> float:
        return math.inf if self.seconds is None else self.seconds / _SECONDS_PER_THREAD

    def pieces(self, records: int) -> int:
        """Two requests at least are in flight, so half the threads for each keep all at work."""
        if self.least == self.most:
            return min(self.most, records)
        if self.seconds is None:  # Short pieces soon show what a record takes.
            return min(max(self.most, records // _FIRST_PIECE_RECORDS), records)
        if self._for_time() < self.record_bytes / _BYTES_PER_THREAD:
            return 1  # Joining the pieces would take about as long as reading them.
        return min(math.ceil(self() / 2), math.ceil(records / self._grain))

    def requests(self, records: int) -> int:
        """How many requests of this size have a piece for every thread."""
        grain = 1 if self.least == self.most else min(self._grain, records)
        return math.ceil(self() * grain / records)

    def saw(self, start: Clocks, records: int, seconds: float | None = None) -> None:
        """Learns from a piece that this thread began at `start`, and has just finished.

        `seconds` is the part in which other threads could have worked too, if that is not all.
        """
        wall, own, everyone = (b - a for a, b in zip(start, clocks(), strict=True))
        seconds = wall if seconds is None else seconds
        each = seconds / max(records, 1)
        before = each if self.seconds is None else self.seconds
        self.seconds = before + _SMOOTHING * (each - before)
        self._size_pieces(each, own / max(records, 1))
        self._move_ceiling(own < _WAITING_SHARE * seconds, everyone / max(wall, 1e-9) / self._cores)

    def _move_ceiling(self, waited: bool, load: float) -> None:
        """A pause of the process, or a moment's queue for the GIL, makes the pieces in flight
        look as if they waited for storage. So more than those have to, one after another."""
        self._waits = self._waits + 1 if waited and load < _IDLE_LOAD else 0
        if self._waits > self():
            self._ceiling = self.most
        elif load > _FULL_LOAD or not waited:
            self._ceiling = max(self._ceiling * _DECAY, self._cores + 1)

    def _size_pieces(self, seconds: float, cpu: float) -> None:
        """From what one record took, in all and on a core.

        A queue for the GIL looks like a wait, and tiny pieces would keep it long. So a wait counts
        only as far as every record has had it, and the other threads' work does not explain it.
        """
        self._quickest = min(self._quickest, seconds)
        wait = min(self._quickest, seconds - self() * cpu)
        share = max(cpu / _PIECE_CPU_SECONDS, wait / _LONGEST_PIECE_SECONDS, 1e-6)
        self._grain = max(int(1 / share), 1)


def width_of(owner: Any, least: int, most: int, overlaps: bool = True) -> Width:
    """What one pass has learnt serves the next."""
    width = _WIDTHS.get(owner)
    if width is None or (width.least, width.most) != (least, most):
        width = _WIDTHS[owner] = Width(least, most, overlaps)
    return width


def widest(widths: Iterable[Width]) -> int:
    return max((width() for width in widths), default=1)


def requests(widths: Iterable[Width], records: int) -> int:
    """How many requests in flight keep all their threads at work, while one is being taken."""
    return max((width.requests(records) for width in widths), default=1) + 1


def within_bytes(depth: int, nbytes: int) -> int:
    """`depth`, or less if so many chunks of `nbytes` are too large."""
    if depth * nbytes <= _MOST_BYTES_AHEAD:
        return depth
    budget = _MOST_BYTES_AHEAD * math.ceil(machine.cores() / _CORES_PER_BUDGET)
    return min(depth, max(budget // max(nbytes, 1), 2))
