"""Worker processes on this machine. They start afresh, never by a fork, and serve every pass."""

import atexit
import collections
import contextlib
import functools
import itertools
import math
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any

from jaxdata._cache import inputs
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._storage import faults
from jaxdata._threads import machine
from jaxdata._threads.pool import Pool
from jaxdata._verbs import gathering
from jaxdata._verbs.executor import Executor, Threads
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import worker
from jaxdata._workers.packaging import Parcel

# Quicker requests are joined, up to so many bytes, and slower ones are shared among workers.
_LEAST_SECONDS, _PIECE_SECONDS = 0.15, 0.25
_JOINED_BYTES = 1 << 20
# A worker that is still on a task so long after its pass has ended is replaced.
_ABANDONED_SECONDS = 2
_SUSPECTS, _MOST_DEATHS = 8, 3
# There is a worker for each core, so libraries need no threads of their own.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
_NAMES: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class LocalExecutor(Executor):
    """Makes one recipe for one pass. Each thread of `callers` waits for one worker at a time."""

    def __init__(
        self, parcel: Parcel, owner: Hashable, limit: int, callers: Pool, threads: Threads
    ) -> None:
        self._parcel, self._owner, self._limit, self._callers = parcel, owner, limit, callers
        self._pool, self._stats = threads.pool, threads.stats
        self._builds = inputs._watches()  # Each must learn which files the workers read.
        self._surroundings = pickle.dumps((_environment(), sys.path, bool(self._builds)))
        # A new Dataset or build gets fresh copies of the functions, which load their files again.
        names = [_NAMES.setdefault(each, uuid.uuid4().bytes) for each in (owner, *self._builds)]
        self._key = worker.digest(parcel.digest.encode(), self._surroundings, *names)
        self._requests, self._row_seconds = itertools.count(1), 0.0
        _crew.grow(limit)

    def submit(self, stage: Stage, rows: Rows, given: Future, priority: int) -> Future:
        def make(piece: slice, fed: Columns) -> Columns:
            with _crew.borrowed(self._owner, self._limit, self._callers) as process:
                return self._make(process, stage, *_part(rows, fed, piece))

        def join(*made: Columns) -> Columns:
            self._stats.add("worker_requests", 1)
            return made[0] if len(made) == 1 else columns.merge(made, None, stage.describe())

        count = len(rows.positions)
        # Until a row's time is known, the first requests are shared.
        ways = count * self._row_seconds / _PIECE_SECONDS or self._limit / next(self._requests)
        ways = 1 if gathering.is_wanted(stage) else min(math.ceil(ways), self._limit)
        # They go in turn, since the priorities of a stream's steps cannot be compared.
        pieces = [
            self._callers.submit(0, functools.partial(make, piece), [given], may_block=True)
            for piece in _cut(count, ways)
        ]
        return self._pool.submit(priority, join, pieces)

    def _make(self, process: "_Process", stage: Stage, rows: Rows, fed: Columns) -> Columns:
        """If the worker dies, the rows are made again in ever smaller parts."""
        count = len(rows.positions)
        message = self._key, self._surroundings, self._parcel.task(stage, rows, fed)
        for _ in range(_MOST_DEATHS if count == 1 else 1):
            if self._callers.closed or _crew.closed:
                raise CancelledError
            if reply := process.ask(message, self._parcel.payload):
                return self._received(count, *reply)
        if count > 1:
            parts = [_part(rows, fed, piece) for piece in _cut(count, _SUSPECTS)]
            made = [self._make(process, stage, *part) for part in parts]
            return columns.merge(made, None, stage.describe())
        code = process.kill()
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        error = RuntimeError(
            f"{_MOST_DEATHS} workers in a row died ({how}) on position {rows.positions[0]} of "
            f"{stage.describe()}. That element may crash the function, or take all the memory."
        )
        raise faults.no_damage(error)

    def _received(self, count: int, answer: bytes, events: list[Any]) -> Columns:
        for build, event in itertools.product(self._builds, events):
            build.note(*event)
        made, report = pickle.loads(answer)
        report.check()
        self._row_seconds = each = report.seconds["worker_seconds"] / count
        share = max(each / _LEAST_SECONDS, report.nbytes / count / _JOINED_BYTES, 1e-6)
        self.least_rows = int(1 / share)
        for name, seconds in report.seconds.items():
            self._stats.add(name, seconds)
        return worker.unpacked(made)


def _cut(count: int, ways: int) -> list[slice]:
    ways = min(ways, count)
    return [slice(count * i // ways, count * (i + 1) // ways) for i in range(ways)]


def _part(rows: Rows, fed: Columns, piece: slice) -> tuple[Rows, Columns]:
    return rows.pick(piece), columns.part(fed, piece.start, piece.stop)


def _environment() -> dict[str, str]:
    return _ONE_THREAD | dict(os.environ) | worker.NO_ACCELERATORS


class _Process:
    """One worker. It is started again if it has died, or has left for lack of work."""

    def __init__(self) -> None:
        self.child: Any = None
        self.serves: Pool | None = None

    def start(self) -> None:
        if self.child is None or self.child.poll() is not None:
            started: Future = Future()
            threading.Thread(target=self._keep, args=[started], name="worker", daemon=True).start()
            self.child = started.result()

    def _keep(self, started: Future) -> None:
        """Linux kills the worker when the thread that started it ends."""
        # It finds this copy of jaxdata, even after the program has left the folder that holds it.
        path = [*filter(None, map(str, sys.path)), str(pathlib.Path(__file__).parents[2])]
        try:
            child = subprocess.Popen(
                [sys.executable, "-m", "jaxdata._workers.process_main"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_environment() | {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"},
                start_new_session=True,  # Ctrl-C is for the trainer, which may go on.
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(child)
        with contextlib.suppress(OSError), child:  # Its pipes are closed, though one is broken.
            while child.poll() is None:
                ended = (pool := self.serves) and pool.closed
                time.sleep(_ABANDONED_SECONDS)
                if ended and self.serves is pool:
                    child.kill()

    def ask(self, message: Any, payload: bytes) -> Any:
        """The reply, or None if it dies. It is sent the recipe's `payload` if it lacks that."""
        self.start()
        try:
            return self._exchange(message) or self._exchange(payload)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.kill()
            return None

    def _exchange(self, message: Any) -> Any:
        pickle.dump(message, self.child.stdin, pickle.HIGHEST_PROTOCOL)
        self.child.stdin.flush()
        return pickle.load(self.child.stdout)

    def kill(self) -> int:
        if child := self.child:
            child.kill()
        return child.wait() if child else 0


class _Crew:
    """This process's workers. No more are busy than there are cores, or an owner asks for."""

    def __init__(self) -> None:
        self.closed = False
        self.processes: list[_Process] = []
        self._busy: collections.Counter[Hashable] = collections.Counter()
        self._lock = threading.RLock()  # Ctrl-C within a Condition's `__enter__` would keep it.
        self._freed = threading.Condition(self._lock)

    def grow(self, count: int) -> None:
        """Workers start side by side, and not each when it is first needed."""
        with self._lock:
            self.processes += [_Process() for _ in range(count - len(self.processes))]
            for process in self.processes[:count]:
                if not (process.serves or self.closed):
                    process.start()

    @contextlib.contextmanager
    def borrowed(self, owner: Hashable, limit: int, pool: Pool) -> Iterator[_Process]:
        """An owner with none always gets one, so that a function that blocks stops no other."""
        most = max(limit, machine.cores())
        with self._lock:
            while (own := self._busy[owner]) and (own >= limit or self._busy.total() >= most):
                self._freed.wait()
            self._busy[owner] += 1
            if self._busy.total() > len(self.processes):
                self.processes.append(_Process())
            process = next(process for process in self.processes if not process.serves)
            process.serves = pool
        try:
            yield process
        finally:
            with self._lock:
                process.serves = None
                self._busy -= collections.Counter([owner])
                self._freed.notify_all()

    def close(self) -> None:
        self.closed = True
        for process in self.processes:
            process.kill()


_crew = _Crew()
atexit.register(_crew.close)
if hasattr(os, "register_at_fork"):  # A program's own fork has none of our threads.
    os.register_at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]
