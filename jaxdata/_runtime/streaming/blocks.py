"""Blocks of rows, and what every stage needs to read them."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Generic, NamedTuple, TypeVar

from jaxdata._plan import columns
from jaxdata._plan.columns import Columns
from jaxdata._plan.stages import Stage
from jaxdata._runtime.stats import Stats
from jaxdata._runtime.threads import Pool

T = TypeVar("T")
Mark = Any
BLOCK_ROWS = 1024
BLOCK_BYTES = 1 << 22
_POLL_SECONDS = 0.05


class Block(NamedTuple):
    columns: Columns
    size: int
    """At least one."""
    mark: Mark


class Where(NamedTuple):
    """A place in a stream: `offset` rows after a mark, and `ordinal` rows after the start."""

    mark: Mark = None
    offset: int = 0
    ordinal: int = 0


def _raise(error: Exception) -> None:
    raise error


@dataclasses.dataclass(frozen=True)
class Context:
    """What the stages of one pass share."""

    pool: Pool
    stats: Stats
    epoch: int
    run: Callable[["Context", Stage, Mark], Iterator[Block]]
    report: Callable[[Exception], None] = _raise
    """Takes an error that concerns one element. If it returns, that element is left out."""

    def blocks(self, stage: Stage, mark: Mark) -> Iterator[Block]:
        return self.run(self, stage, mark)

    def reader(self, stage: Stage, where: Any = None) -> "Reader":
        return Reader(functools.partial(self.blocks, stage), Where(*where or ()), stage.describe())

    def at(self, epoch: Any) -> "Context":
        return dataclasses.replace(self, epoch=int(epoch))


class Reader:
    """Reads any number of rows from blocks, and always knows where it is."""

    def __init__(self, open_: Callable[[Mark], Iterator[Block]], where: Where, name: str) -> None:
        self._open, self._name = open_, name
        self._mark, self._offset, self.ordinal = where
        self._blocks: Iterator[Block] | None = None
        self._block = Block(None, 0, None)
        self._used = 0

    @property
    def where(self) -> Where:
        return Where(self._mark, self._offset, self.ordinal)

    @property
    def available(self) -> int:
        """How many rows can be had without waiting."""
        return self._block.size - self._used

    def wait(self) -> int:
        """Waits for a row, and says how many are available. 0 is the end."""
        owed = 0
        if self._blocks is None:
            self._blocks, owed = self._open(self._mark), self._offset
        while not self.available:
            block = next(self._blocks, None)
            if block is None:
                if owed:
                    raise shorter_error(self._name)
                return 0
            self._block, self._used = block, min(owed, block.size)
            self._mark, self._offset = block.mark, self._used
            owed -= self._used
        return self.available

    def some(self, most: int | None = None) -> tuple[Columns, int]:
        """At least one row unless the stream has ended, and no more than are ready."""
        count = min(self.wait(), most or self.available)
        rows = columns.part(self._block.columns, self._used, self._used + count)
        self._advance(count)
        return rows, count

    def take(self, wanted: int) -> tuple[Columns, int]:
        """`wanted` rows, or as many as are left."""
        parts, total = [], 0
        while total < wanted and self.wait():
            rows, count = self.some(wanted - total)
            parts.append(rows)
            total += count
        if len(parts) > 1:
            return columns.merge(parts, None, self._name), total
        return next(iter(parts), None), total

    def skip_to(self, ordinal: int) -> None:
        while self.ordinal < ordinal and self.wait():
            self._advance(min(self.available, ordinal - self.ordinal))

    def _advance(self, count: int) -> None:
        self._used += count
        self._offset += count
        self.ordinal += count


def shorter_error(name: str) -> ValueError:
    return ValueError(
        f"{name} ends before the place to resume from. A stream must give the same elements "
        "each time it is read."
    )


class Pump(Generic[T]):
    """Runs an iterator on a thread of its own, so that what is ready never waits for it.

    It stays at most `room` ahead, as measured by `weigh`. Errors come in their place.
    """

    def __init__(
        self, pool: Pool, items: Iterator[T], room: float, weigh: Callable[[T], float] = lambda _: 1
    ) -> None:
        self._pool, self.room = pool, room
        self._queue: collections.deque[tuple[T, float]] = collections.deque()
        self._weight = 0.0
        self._change = threading.Condition()
        self._ended = self._closed = False
        self._error: BaseException | None = None
        pool.spawn(lambda: self._work(items, weigh))

    def items(self) -> list[T]:
        return [item for item, _ in tuple(self._queue)]

    def _work(self, items: Iterator[T], weigh: Callable[[T], float]) -> None:
        try:
            for item in items:
                weight = weigh(item)
                with self._change:
                    self._queue.append((item, weight))
                    self._weight += weight
                    self._change.notify_all()
                    self._wait(lambda: self._weight < self.room or not self._queue)
        except BaseException as error:
            self._error = error
        try:
            getattr(items, "close", lambda: None)()
        finally:
            with self._change:
                self._ended = True
                self._change.notify_all()

    def _wait(self, ready: Callable[[], Any]) -> None:
        while not (self._closed or self._pool.closed):
            if ready():
                return
            self._change.wait(_POLL_SECONDS)
        raise CancelledError

    def get(self, most: int = 1) -> list[T]:
        """Waits for one item, and takes up to `most`. An empty list is the end."""
        with self._change:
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
