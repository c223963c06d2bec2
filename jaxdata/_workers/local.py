"""Worker processes on this machine. They start afresh, never by a fork, and serve every pass."""

import atexit
import collections
import contextlib
import functools
import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import uuid
import weakref
from collections.abc import Hashable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, NamedTuple

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._storage import faults
from jaxdata._threads import machine, pool
from jaxdata._verbs import gathering
from jaxdata._verbs.executor import Remote, Threads
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import watching, worker
from jaxdata._workers.packaging import Parcel

# Quicker requests are joined, up to so many bytes, and slower ones are shared among workers.
_LEAST_SECONDS, _PIECE_SECONDS = 0.04, 0.1
_JOINED_BYTES = 1 << 20
_IDLE_SECONDS = 300
# A worker that is still on a task so long after its pass has ended is replaced.
_ABANDONED_SECONDS = 2
_SUSPECTS = 8
_MOST_DEATHS = 3
# There is a worker for each core, so libraries need no threads of their own.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
_NAMES: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class LocalExecutor(Remote):
    """Makes one recipe for one pass, on at most `limit` workers for each `owner`."""

    def __init__(self, parcel: Parcel, owner: Hashable, limit: int, threads: Threads) -> None:
        self.parcel, self.owner, self.limit = parcel, owner, limit
        self._pool, self._stats = threads.pool, threads.stats
        self.builds = watching.builds()
        self.surroundings = pickle.dumps((_environment(), sys.path, bool(self.builds)))
        # A new Dataset or build gets fresh copies of the functions, which load their files again.
        names = [_NAMES.setdefault(each, uuid.uuid4().bytes) for each in (owner, *self.builds)]
        self.key = worker.digest(parcel.digest.encode(), self.surroundings, *names)
        self._requests, self._row_seconds = itertools.count(1), 0.0
        _crew.grow(limit)

    def submit(
        self, stage: Stage, rows: Rows, priority: int, given: Future | None = None
    ) -> Future:
        given = given or pool.done(None)
        pieces = _cut(len(rows.positions), 1 if gathering.is_wanted(stage) else self._ways(rows))
        answers = [self._pool.future() for _ in pieces]

        def enqueue(ready: Future) -> None:
            if not ready.cancelled() and ready.exception() is None:
                for piece, answer in zip(pieces, answers, strict=True):
                    _crew.add(_Order(self, stage, rows, ready.result(), answer).part(piece))

        def join(_: Columns, *made: Columns) -> Columns:
            self._stats.add("worker_requests", 1)
            return made[0] if len(made) == 1 else columns.merge(made, None, stage.describe())

        given.add_done_callback(enqueue)
        return self._pool.submit(priority, join, [given, *answers])

    def _ways(self, rows: Rows) -> int:
        if not self._row_seconds:  # Until a row's time is known, the first requests are shared.
            return math.ceil(self.limit / next(self._requests))
        return min(math.ceil(len(rows.positions) * self._row_seconds / _PIECE_SECONDS), self.limit)

    def saw(self, report: worker.TaskReport, rows: int) -> None:
        self._row_seconds = report.seconds["worker_seconds"] / rows
        share = max(self._row_seconds / _LEAST_SECONDS, report.nbytes / rows / _JOINED_BYTES, 1e-6)
        self.least_rows = int(1 / share)
        for name, seconds in report.seconds.items():
            self._stats.add(name, seconds)


class _Order(NamedTuple):
    executor: LocalExecutor
    stage: Stage
    rows: Rows
    given: Columns
    answer: Future

    def part(self, piece: slice) -> "_Order":
        given = columns.part(self.given, piece.start, piece.stop)
        return self._replace(rows=self.rows.pick(piece), given=given)


def _cut(count: int, ways: int) -> list[slice]:
    ways = min(ways, count)
    return [slice(count * i // ways, count * (i + 1) // ways) for i in range(ways)]


def _environment() -> dict[str, str]:
    return _ONE_THREAD | dict(os.environ) | worker.NO_ACCELERATORS


class _Hand:
    """One worker, and the thread that serves it. Linux kills the process if that thread ends."""

    def __init__(self) -> None:
        self.orders: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self._process: Any = None
        self._answer: Future | None = None
        threading.Thread(target=self._serve, name="worker", daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # The first order reports it.
            self._start()
        while True:
            try:
                self._fill(self.orders.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if _crew.dismiss(self):
                    self._stop()
                    return

    def _fill(self, order: _Order) -> None:
        self._answer = order.answer
        order.answer.add_done_callback(self._watch)
        try:
            settle = functools.partial(order.answer.set_result, self._make(order))
        except BaseException as error:
            settle = functools.partial(order.answer.set_exception, error)
        self._answer = None
        _crew.release(self, order.executor.owner)
        with contextlib.suppress(InvalidStateError):  # The pass has ended.
            settle()

    def _make(self, order: _Order, deaths: int = 0) -> Columns:
        """If the worker dies, the rows are made again in ever smaller parts."""
        count, executor = len(order.rows.positions), order.executor
        if order.answer.cancelled() or _crew.closed:
            raise CancelledError
        task = executor.parcel.task(order.stage, order.rows, order.given)
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            if (reply := self._exchange((executor.key, executor.surroundings, task))) is None:
                reply = self._exchange(executor.parcel.payload)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = self._stop()
        else:
            (made, report), events = pickle.loads(reply[0]), reply[1]
            for build, event in itertools.product(executor.builds, events):
                build.note(*event)
            report.check()
            executor.saw(report, count)
            return worker.unpacked(made)
        if count > 1:
            parts = [self._make(order.part(piece)) for piece in _cut(count, _SUSPECTS)]
            return columns.merge(parts, None, order.stage.describe())
        if deaths + 1 < _MOST_DEATHS:
            return self._make(order, deaths + 1)
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        error = RuntimeError(
            f"{_MOST_DEATHS} workers in a row died ({how}) on position {order.rows.positions[0]} "
            f"of {order.stage.describe()}. That element may crash the function, or take all the "
            "memory."
        )
        raise faults.no_damage(error)

    def _exchange(self, message: Any) -> Any:
        pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "jaxdata._workers.process_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environment() | {"PYTHONPATH": _search_path(), "PYTHONSAFEPATH": "1"},
            start_new_session=True,  # Ctrl-C is for the trainer, which may go on.
        )

    def _stop(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with contextlib.suppress(OSError), process:  # Its pipes are closed, though one is broken.
            process.kill()
        return process.wait()

    def _watch(self, answer: Future) -> None:
        if answer.cancelled() and not _crew.closed:
            timer = threading.Timer(_ABANDONED_SECONDS, self.kill, [answer])
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is shutting down.
                timer.start()

    def kill(self, busy_with: Future | None = None) -> None:
        if (process := self._process) and busy_with in (None, self._answer):
            process.kill()
            process.wait()


def _search_path() -> str:
    """It finds this copy of jaxdata, even after the program has left the folder that holds it."""
    home = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    return os.pathsep.join([*filter(None, map(str, sys.path)), home])


class _Crew:
    """This process's workers. No more are busy than there are cores, or an owner asks for."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.RLock()  # Reentrant: the garbage collector may end a pass.
        self._hands: list[_Hand] = []
        self._idle: list[_Hand] = []
        self._waiting: dict[Hashable, collections.deque[_Order]] = {}
        self._busy: collections.Counter[Hashable] = collections.Counter()

    def grow(self, count: int) -> None:
        """Workers start side by side, and not each when it is first needed."""
        with self._lock:
            while len(self._hands) < count and not self.closed:
                self._hands.append(_Hand())
                self._idle.insert(0, self._hands[-1])

    def add(self, order: _Order) -> None:
        with self._lock:
            self._waiting.setdefault(order.executor.owner, collections.deque()).append(order)
            self._dispatch()

    def release(self, hand: _Hand, owner: Hashable) -> None:
        with self._lock:
            self._busy -= collections.Counter([owner])
            self._idle.append(hand)
            self._dispatch()

    def _dispatch(self) -> None:
        """Owners take turns: one that is served goes to the back."""
        for owner in list(self._waiting):
            orders = self._waiting[owner]
            while orders and (orders[0].answer.cancelled() or self._has_room(orders[0].executor)):
                order = orders.popleft()
                if not order.answer.cancelled():
                    self._busy[owner] += 1
                    self.grow(self._busy.total())
                    self._idle.pop().orders.put(order)
                    self._waiting[owner] = self._waiting.pop(owner)
            if not orders:
                del self._waiting[owner]

    def _has_room(self, executor: LocalExecutor) -> bool:
        """An owner with none always gets one, so that a function that blocks stops no other."""
        own, most = self._busy[executor.owner], max(executor.limit, machine.cores())
        return not self.closed and (not own or (own < executor.limit and self._busy.total() < most))

    def dismiss(self, hand: _Hand) -> bool:
        with self._lock:
            if idle := hand in self._idle:
                self._idle.remove(hand)
                self._hands.remove(hand)
            return idle

    def close(self) -> None:
        self.closed = True
        for hand in tuple(self._hands):
            hand.kill()


_crew = _Crew()
atexit.register(_crew.close)
if hasattr(os, "register_at_fork"):  # A program's own fork has none of our threads.
    os.register_at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]
