"""Worker threads that run tasks once their inputs are ready, earliest element first.

`concurrent.futures` has no priorities, and its threads keep a process from exiting while a
source blocks. No task here waits for another, so no number of threads can deadlock.
"""

import atexit
import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxdata._threads.memo import Memo

# Those that change a result. The checks, such as `numpy_rank_promotion`, only raise errors.
_ARITHMETIC: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.softmax_custom_jvp,
)
NAME = "jaxdata"
_PATIENCE_SECONDS = 1.0
# At exit the wait is renewed this often, while threads use so much of a core in each.
_MOST_PATIENCE, _WORKING_SECONDS = 10, 0.02
# Unlike a WeakSet, it can be listed in one step, while other threads add to it.
_POOLS: "weakref.WeakKeyDictionary[Pool, None]" = weakref.WeakKeyDictionary()
# Threads that still free their locals, which may be a decoder's, when their pool is gone.
_ENDING: collections.deque[threading.Thread] = collections.deque(maxlen=1024)
T = TypeVar("T")
_POLL_SECONDS = 0.05
_LANES_POLL_SECONDS = 0.25  # Their many threads would otherwise keep waking the interpreter.
_MOST_SPAWNED_FOR_LANES = 64
_ROOMY_LANES, _MOST_SHRINKING = 32, 32
_local = threading.local()


class Settings(NamedTuple):
    """Taken on the consumer's thread, and applied on every thread that works for it."""

    arithmetic: tuple[Any, ...]
    device: Any = None

    @classmethod
    def current(cls) -> "Settings":
        return cls(tuple(option.value for option in _ARITHMETIC), jax.default_device.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A transfer guard is for the user's accidents, and a loader's transfers are meant."""
        with contextlib.ExitStack() as stack:
            for option, value in zip(_ARITHMETIC, self.arithmetic, strict=True):
                stack.enter_context(option(value))
            with jax.default_device(self.device), jax.transfer_guard("allow"):
                yield


class Limiter:
    """Lets at most `width()` tasks run at once, and starts them in order."""

    def __init__(self, width: Callable[[], int]) -> None:
        self._width = width
        self._waiting: collections.deque[Future] = collections.deque()
        self._running = 0
        self._lock = threading.RLock()  # Reentrant: the garbage collector may cancel a task.

    def enter(self, future: Future) -> Sequence[Future]:
        """What the task of `future` has to wait for. It holds no result, so it keeps none alive."""
        with self._lock:
            free = not self._waiting and self._running < self._width()
            turns: list[Future] = [] if free else [Future()]
            self._running += free
            self._waiting.extend(turns)
        future.add_done_callback(lambda _: self.admit(left=1))
        if turns:
            self.admit()  # The width may have grown.
        return turns

    def admit(self, left: int = 0) -> None:
        """Starts the tasks that there is room for, once `left` have left."""
        admitted = []
        with self._lock:
            self._running -= left
            while self._waiting and self._running < self._width():
                self._running += 1
                admitted.append(self._waiting.popleft())
        for turn in admitted:
            turn.set_result(None)


def result(future: Future) -> Any:
    """Waits in short spells, since a Ctrl-C that comes just before a wait is seen only after it."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_LANES_POLL_SECONDS)
    return future.result()


def done(value: Any) -> Future:
    future: Future = Future()
    future.set_result(value)
    return future


@dataclasses.dataclass
class _Task:
    priority: int
    fn: Callable[..., Any]
    needs: Sequence[Future]
    after: Sequence[Future]
    may_block: bool
    future: Future


class Pool:
    """Up to `size` daemon threads, started on demand. With a size of 0, `submit` runs the task."""

    def __init__(self, size: int, settings: Settings) -> None:
        self.closed = False
        self._size, self.is_inline = size, not size
        self._settings = settings
        self._heap: list[tuple[int, int, _Task]] = []
        self._order = itertools.count()
        self._lock = threading.RLock()  # Reentrant: the garbage collector may call `close`.
        # Take the lock itself: Ctrl-C within a Condition's `__enter__` would leave it held.
        self._wake = threading.Condition(self._lock)
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._may_block: set[threading.Thread] = set()
        self._finishing: set[int] = set()
        self._unfinished: set[Future] = set()
        self._spawned: set[threading.Thread] = set()
        self.lanes = 0
        """How many lanes work on it side by side. They share its threads and memory."""
        self.shared = Memo()
        """What those lanes have in common, such as the limit on the calls of a function."""
        _POOLS[self] = None

    @property
    def may_spawn(self) -> bool:
        """Whether one more stream may read ahead on a thread of its own."""
        return not self.lanes or len(self._spawned) < _MOST_SPAWNED_FOR_LANES

    def submit(
        self,
        priority: int,
        fn: Callable[..., Any],
        needs: Sequence[Future] = (),
        *,
        limiter: Limiter | None = None,
        until: Future | None = None,
        may_block: bool = False,
    ) -> Future:
        """Calls `fn` with the results of `needs`, or passes on the first of their errors.

        The task takes a place of `limiter` until it is done, or else `until` is. `may_block` marks
        users' code and I/O, which may never return.
        """
        future = self.future()
        after = limiter.enter(until or future) if limiter else ()
        self._advance(_Task(priority, fn, needs, after, may_block, future))
        return future

    def future(self) -> Future:
        """One that `close` cancels."""
        future: Future = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if self.closed:
            future.cancel()
        return future

    def spawn(self, fn: Callable[[], None]) -> None:
        """Runs code that may block on a thread of its own, which may wait for tasks."""

        def work() -> None:
            _local.pool = self
            try:
                with self._settings.applied():
                    fn()
            finally:
                _ENDING.append(threading.current_thread())
                self._spawned.discard(threading.current_thread())

        thread = threading.Thread(target=work, name=NAME, daemon=True)
        self._spawned.add(thread)
        thread.start()

    def _advance(self, task: _Task) -> None:
        if self.closed:
            return
        for awaited in (*task.after, *task.needs):
            if not awaited.done():
                awaited.add_done_callback(functools.partial(self._resume, [task]))
                return
            if awaited.cancelled() or awaited.exception() is not None:
                break
        if not self._size:
            _settle(task, *_outcome(task))
            return
        with self._lock:
            heapq.heappush(self._heap, (task.priority, next(self._order), task))
            if (thread_id := threading.get_ident()) in self._finishing:
                # This thread is about to look for a task, and waking another costs more than one.
                self._finishing.discard(thread_id)
                return
            self._wake.notify()
            if len(self._heap) > self._idle and len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name=NAME, daemon=True)
                thread.start()
                self._threads.append(thread)

    def _resume(self, once: list[_Task], _: Future) -> None:
        """A future keeps its callbacks. Holding the task there would tie batches into a cycle."""
        self._advance(once.pop())

    def _work(self) -> None:
        thread, thread_id = threading.current_thread(), threading.get_ident()
        _local.pool = self
        with self._settings.applied():
            while task := self._next_task():
                if task.may_block:
                    self._may_block.add(thread)
                outcome = _outcome(task)
                self._may_block.discard(thread)
                self._finishing.add(thread_id)
                _settle(task, *outcome)
                self._finishing.discard(thread_id)
                del task, outcome  # An idle thread must not hold on to a batch.
        _ENDING.append(thread)

    def _next_task(self) -> _Task | None:
        with self._lock:
            self._idle += 1
            while not (self._heap or self.closed):
                self._wake.wait()
            self._idle -= 1
            if self.closed:
                self._heap = []
                return None
            return heapq.heappop(self._heap)[-1]

    def close(self) -> None:
        """Cancels every task's future, and drops those that have not begun. It does not wait."""
        self.closed = True
        for future in tuple(self._unfinished):
            future.cancel()
        with self._lock:
            self._wake.notify_all()

    def join(self, deadline: float) -> None:
        """Waits for the threads, but for those that may block only until the deadline.

        A thread that returns from XLA while Python shuts down aborts the process.
        """
        for thread in (*self._threads, *self._spawned):
            while thread.is_alive() and thread is not threading.current_thread():
                if thread in self._may_block | self._spawned and time.monotonic() > deadline:
                    break
                thread.join(0.02)


def _outcome(task: _Task) -> tuple[Any, BaseException | None]:
    for need in task.needs:
        # Raising it again here would only lengthen its traceback.
        if not need.cancelled() and (failure := need.exception()) is not None:
            return None, failure
    try:
        return task.fn(*[need.result() for need in task.needs]), None
    except BaseException as error:
        return None, error


def _settle(task: _Task, result: Any, error: BaseException | None) -> None:
    with contextlib.suppress(InvalidStateError):  # The future was cancelled meanwhile.
        if error is None:
            task.future.set_result(result)
        else:
            task.future.set_exception(error)


def shut_down(pools: Sequence[Pool]) -> None:
    for pool in pools:
        pool.close()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for pool in pools:
        pool.join(deadline)


@atexit.register
def _shut_down_all() -> None:
    """On a busy machine a decoder may need longer, and Python would abort if it ended first."""
    for _ in range(_MOST_PATIENCE):
        start, used = time.monotonic(), time.process_time() - time.thread_time()
        shut_down([pool for ref in _POOLS.keyrefs() if (pool := ref())])
        others = time.process_time() - time.thread_time() - used
        if time.monotonic() - start < _PATIENCE_SECONDS or others < _WORKING_SECONDS:
            break
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in tuple(_ENDING):
        thread.join(max(deadline - time.monotonic(), 0))


def crowd() -> int:
    """By how much a stream on this thread shrinks its buffers, since each lane has its own."""
    lanes = _local.pool.lanes if hasattr(_local, "pool") else 0
    return min(max(lanes // _ROOMY_LANES, 1), _MOST_SHRINKING)


def raise_if_closed() -> None:
    """Lets a long wait end once the pool that this thread works for is closed."""
    if hasattr(_local, "pool") and _local.pool.closed:
        raise CancelledError


class ReadAhead(Generic[T]):
    """Stays at most `room` ahead, as measured by `weigh`, and not ahead at all while `paused()`.

    An iterator that `may_block` runs on a thread of its own, so that what is ready never waits for
    it. Any other runs within `get` and `fill`. Errors come in their place.
    """

    def __init__(
        self,
        pool: Pool,
        items: Iterator[T],
        room: float,
        *,
        may_block: bool = True,
        weigh: Callable[[T], float] = lambda _: 1,
        paused: Callable[[], bool] = bool,
    ) -> None:
        self.room, self._pool, self._weigh, self._paused = room, pool, weigh, paused
        self._inline = None if may_block else items
        self._queue: collections.deque[tuple[T, float]] = collections.deque()
        self._weight = 0.0
        self._lock = threading.RLock()  # Taken directly, as in `Pool`, to be safe from Ctrl-C.
        self._change = threading.Condition(self._lock)
        self._ended = self._closed = self._asked = False
        self._error: BaseException | None = None
        if may_block:
            pool.spawn(lambda: self._work(items))

    def items(self) -> list[T]:
        return [item for item, _ in tuple(self._queue)]

    def peek(self) -> T | None:
        """The next item, if it is there. Only the reader may ask."""
        return self._queue[0][0] if self._queue else None

    def fill(self) -> None:
        """Uses all the room that there is now."""
        while self._inline is not None and not self._ended and self._may_go_on():
            try:
                self._put(next(self._inline))
            except StopIteration:
                self._ended = True
            except Exception as error:
                self._ended, self._error = True, error

    def _work(self, items: Iterator[T]) -> None:
        try:
            for item in items:
                with self._lock:
                    self._put(item)
                    self._change.notify_all()
                    self._wait(self._may_go_on)
        except BaseException as error:
            self._error = error
        try:
            getattr(items, "close", lambda: None)()
        finally:
            with self._lock:
                self._ended = True
                self._change.notify_all()

    def _put(self, item: T) -> None:
        weight = self._weigh(item)
        self._queue.append((item, weight))
        self._weight, self._asked = self._weight + weight, False

    def _may_go_on(self) -> bool:
        return self._asked if self._paused() else self._weight < self.room or not self._queue

    def _wait(self, ready: Callable[[], Any]) -> None:
        while not (self._closed or self._pool.closed):
            if ready():
                return
            self._change.wait(_LANES_POLL_SECONDS if self._pool.lanes else _POLL_SECONDS)
        raise CancelledError

    def get(self, most: int = 1) -> list[T]:
        """Waits for one item, and takes up to `most`. An empty list is the end."""
        with self._lock:
            if not self._queue:
                self._asked = True
                self._change.notify_all()
                self.fill()
                self._wait(lambda: self._queue or self._ended)
            if not self._queue and self._error:
                raise self._error
            taken = [self._queue.popleft() for _ in range(min(most, len(self._queue)))]
            self._weight -= sum(weight for _, weight in taken)
            self._change.notify_all()
        return [item for item, _ in taken]

    def drain(self, most: int = 1) -> Iterator[list[T]]:
        try:
            while items := self.get(most):
                yield items
        finally:
            self._closed = True
