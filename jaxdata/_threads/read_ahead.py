"""Runs an iterator ahead of its reader."""

import collections
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

from jaxdata._threads.pool import Pool

T = TypeVar("T")
_POLL_SECONDS = 0.05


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
            self._change.wait(_POLL_SECONDS)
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
