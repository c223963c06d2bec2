"""The one lock under which users' host functions run, since few are safe on several threads.

It is released inside `jaxdata.io`'s decoders, and while waiting on an inner Dataset. Threads get
it in the order that they asked. A call that blocks must not hang other steps or pipelines, so one
that has sat idle for a second is passed by. New calls of its own step still wait for it.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

_PATIENCE_SECONDS = 1.0
# How much longer a call that is half done waits for another of its own step.
_OWN_PATIENCE_SECONDS = 2.0
# A step that keeps being passed by waits by design, as a generator that reads a queue does.
_PATIENCE_KEPT, _LEAST_PATIENCE_SECONDS = 0.25, 0.002
# Looks are counted, and not seconds, so that a pause of the whole process is no sign of blocking.
_LOOKS = 10
_BUSY_SHARE = 0.05
# A call that spins is as good as blocked.
_LONGEST_CALL_SECONDS = 60.0
# Handing the lock over costs more than a short call does.
_SLICE_SECONDS = 0.02
# Others are taken to be done once the lock has been free for this share of the time they waited.
_QUIET_SHARE = 0.05

_mutex = threading.Lock()
_holder: "Turn | None" = None
_handed_over = 0.0
_waiting: "collections.deque[tuple[Turn, threading.Lock]]" = collections.deque()
_local = threading.local()


class Step:
    """One function in one pass. `on_release` is called whenever it lets the lock go to decode."""

    def __init__(self, on_release: Callable[[], None] = lambda: None) -> None:
        self.on_release = on_release
        self.alone = threading.Lock()
        self.calls = 0
        self.owed_seconds = 0.0
        self.patience, self.own_patience = _PATIENCE_SECONDS, _OWN_PATIENCE_SECONDS

    def give_way(self) -> None:
        """After a long turn, others get as long, and not one short turn for each slow call."""
        owed, self.owed_seconds = self.owed_seconds, 0.0
        if owed > 2 * _SLICE_SECONDS:
            end, quiet = time.monotonic() + owed, _QUIET_SHARE * owed
            while (now := time.monotonic()) < end and (_holder or now < _handed_over + quiet):
                time.sleep(quiet / 4)

    def rejoin(self) -> bool:
        """Takes `alone` for a call that is half done, unless one other call keeps it too long.

        That one may be waiting for a lock of the user's, which this one took before it decoded.
        """
        seen = None
        while seen != self.calls:
            seen = self.calls
            if self.alone.acquire(timeout=self.own_patience):
                return True
        self.calls += 1  # The others that wait start their count again.
        self.own_patience = _shortened(self.own_patience)
        return False


def _shortened(patience: float) -> float:
    return max(patience * _PATIENCE_KEPT, _LEAST_PATIENCE_SECONDS)


class Turn:
    """Holds the lock for some calls of a step. With no step, or within a turn, it does nothing."""

    def __init__(self, step: Step | None) -> None:
        self._step = None if getattr(_local, "turn", None) else step
        self._held = self._alone = False
        self._call = self._since = 0.0
        self.released_seconds = 0.0

    def __enter__(self) -> Self:
        if self._step:
            # A system that has no clock for each thread makes every long call look idle.
            clock_of = getattr(time, "pthread_getcpuclockid", lambda _: None)
            self._clock = clock_of(threading.get_ident())
            self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._give()

    def next_call(self) -> None:
        """Comes between calls, and lets others in if this turn has been long."""
        if self._step:
            self._call = time.monotonic()
            self._step.calls += 1
            due = _waiting and self._call > self._since + _SLICE_SECONDS
            if due or _holder is not self or not self._alone:
                self._give()
                self._take()

    def _take(self, half_done: bool = False) -> None:
        global _holder
        assert self._step is not None
        self._alone = self._step.rejoin() if half_done else self._step.alone.acquire()
        self._step.calls += 1
        self._held, _local.turn = True, self
        try:
            self._step.give_way()
            with _mutex:
                self._call = self._since = time.monotonic()
                if _holder is None:
                    _holder = self
                    return
                gate = threading.Lock()
                gate.acquire()
                _waiting.append((self, gate))
            _wait(gate)
        except BaseException:
            self._give()
            raise

    def _give(self) -> None:
        if self._step and self._held:
            with _mutex:
                if _holder is self:
                    self._step.owed_seconds = time.monotonic() - self._since if _waiting else 0.0
                    _hand_over()
                for entry in [entry for entry in _waiting if entry[0] is self]:  # After Ctrl-C.
                    _waiting.remove(entry)
            self._held, _local.turn = False, None
            if self._alone:
                self._step.alone.release()

    def _cpu_seconds(self) -> float:
        with contextlib.suppress(OSError):  # After a fork, the thread is gone.
            return 0.0 if self._clock is None else time.clock_gettime(self._clock)
        return 0.0


def _hand_over() -> None:
    global _holder, _handed_over
    _holder, _handed_over = None, time.monotonic()
    if _waiting:
        _holder, gate = _waiting.popleft()
        _holder._call = _holder._since = _handed_over
        gate.release()


def _wait(gate: threading.Lock) -> None:
    """Returns once the gate opens, and meanwhile passes by any holder that blocks."""
    watched, looks, cpu, interval = None, 0, 0.0, 0.0
    while not gate.acquire(timeout=interval):
        with _mutex:
            holder = _holder
            if holder is None or holder._step is None or not gate.locked():
                continue
            step, looks = holder._step, looks + 1
            busy = holder._cpu_seconds() - cpu > _BUSY_SHARE * step.patience
            if watched != (holder, holder._call) or (
                busy and time.monotonic() < holder._call + _LONGEST_CALL_SECONDS
            ):
                watched, looks, cpu = (holder, holder._call), 0, holder._cpu_seconds()
            elif looks >= _LOOKS:
                step.patience = _shortened(step.patience)
                _hand_over()
            interval = step.patience / _LOOKS


def is_held() -> bool:
    """Whether this thread is within a user's function."""
    return getattr(_local, "turn", None) is not None


@contextlib.contextmanager
def released(widen: bool = True) -> Iterator[None]:
    """Lets other functions run during the body, if this thread is within one.

    With `widen`, the function's step may also start further calls on more threads.
    """
    turn: Turn | None = getattr(_local, "turn", None)
    if turn is None or turn._step is None:
        yield
        return
    turn._give()
    start = time.perf_counter()
    try:
        if widen:
            turn._step.on_release()
        yield
    finally:
        turn.released_seconds += time.perf_counter() - start
        turn._take(half_done=True)
