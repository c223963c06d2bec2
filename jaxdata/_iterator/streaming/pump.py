"""Runs an iterator ahead of its reader."""

import collections
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

from jaxdata._threads.pool import Pool

T = TypeVar("T")
_POLL_SECONDS = 0.05


class Pump(Generic[T]):
    """Runs an iterator on a thread of its own, so that what is ready never waits for it.

    It stays at most `room` ahead, as measured by `weigh`, and not ahead at all while `held()`.
    Errors come in their place.
    """

    def __init__(
        self,
        pool: Pool,
        items: Iterator[T],
        room: float,
        weigh: Callable[[T], float] = lambda _: 1,
        held: Callable[[], bool] = bool,
    ) -> None:
        self._pool, self.room, self._held = pool, room, held
        self._queue: collections.deque[tuple[T, float]] = collections.deque()
        self._weight = 0.0
        self._lock = threading.RLock()  # Taken directly, as in `Pool`, to be safe from Ctrl-C.
        self._change = threading.Condition(self._lock)
        self._ended = self._closed = self._asked = False
        self._error: BaseException | None = None
        pool.spawn(lambda: self._work(items, weigh))

    def items(self) -> list[T]:
        return [item for item, _ in tuple(self._queue)]

    def _work(self, items: Iterator[T], weigh: Callable[[T], float]) -> None:
        try:
            for item in items:
                weight = weigh(item)
                with self._lock:
                    self._queue.append((item, weight))
                    self._weight, self._asked = self._weight + weight, False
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

    def _may_go_on(self) -> bool:
        return self._asked if self._held() else self._weight < self.room or not self._queue

    def _wait(self, ready: Callable[[], Any]) -> None:
        while not (self._closed or self._pool.closed):
            if ready():
                return
            self._change.wait(_POLL_SECONDS)
        raise CancelledError

    def get(self, most: int = 1) -> list[T]:
        """Waits for one item, and takes up to `most`. An empty list is the end."""
        with self._lock:
            if not self._queue and self._held():
                self._asked = True
                self._change.notify_all()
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
