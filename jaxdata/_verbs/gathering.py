"""Joins small requests, for work that is quicker on many rows at once."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._threads.pool import Pool
from jaxdata._verbs.route import Rows

T = TypeVar("T")
ROWS = 1024
Make = Callable[[Rows, Future], Future]
"""From some rows, and the columns that they are made from, to their own columns."""


def is_wanted(stage: Any) -> bool:
    """Whether the same request to a `Stage` reaches a step that `gathers`."""
    above = stage.fetched_from if stage.in_order or not stage.is_stream else ()
    return getattr(stage, "gathers", False) or any(map(is_wanted, above))


def records(stage: Any) -> int:
    """How many records go into one element."""
    above = stage.fetched_from if stage.in_order or not stage.is_stream else ()
    return (stage.batch_size or 1) * max(map(records, above), default=1)


def first_rows(stage: Any) -> int:
    """How many elements to ask for at first. A thousand requests for one would take long."""
    return 1 << (ROWS // records(stage) or 1).bit_length() - 1 if is_wanted(stage) else 1


class Asked(NamedTuple):
    rows: Rows
    given: Future
    priority: int
    make: Make
    answer: Future


class Gathering:
    """The requests of one pass that wait for others. They do so only within `started`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: dict[Hashable, list[Asked]] = collections.defaultdict(list)
        self._rows: collections.Counter[Hashable] = collections.Counter()
        self._open, self._ahead = False, 0
        self.steady = False
        """Whether requests neither grow by themselves nor wait for a stream."""

    def ask(self, owner: Hashable, asked: Asked, ahead: int, each: int) -> Future:
        if self._open:
            self._waiting[owner].append(asked)
            self._rows[owner] += len(asked.rows.positions) * each
            self._ahead = max(self._ahead, ahead)
        else:
            _alone(asked)
        return asked.answer

    def started(self, items: Iterator[T], steady: bool = False) -> Iterator[T]:
        """Taking an item makes its requests. It is passed on once they are under way."""
        held: collections.deque[T] = collections.deque()
        groups: collections.deque[int] = collections.deque()
        self._open, self.steady, passed, size = True, steady, 0, 0
        try:
            # No name here may keep a batch alive.
            for _ in map(held.append, items):
                size += 1
                if size >= ROWS or max(self._rows.values(), default=ROWS) >= ROWS:
                    self._release()
                    groups.append(size)
                    size = 0
                    # The first rows go on at once, and the lead then grows.
                    if len(groups) > min((passed + 1) // 2, self._ahead):
                        yield from (held.popleft() for _ in range(groups.popleft()))
                    passed += 1
        except Exception:
            yield from self._rest(held)  # An error comes in its place.
            raise
        yield from self._rest(held)

    def _rest(self, held: collections.deque[T]) -> Iterator[T]:
        self._open = False
        self._release()
        while held:
            yield held.popleft()

    def _release(self) -> None:
        while self._waiting:
            _, asked = self._waiting.popitem()
            if len(asked) == 1:
                _alone(asked[0])
            else:
                self._together(asked)
        self._rows.clear()

    def _together(self, asked: list[Asked]) -> None:
        rows = Rows(*map(np.concatenate, zip(*(each.rows for each in asked), strict=True)))
        first, bounds = asked[0], np.cumsum([len(each.rows.positions) for each in asked])

        def join(*parts: Columns) -> Columns:
            return columns.merge(parts, None, "a batched map's input")

        def part(made: Columns) -> list[Columns]:
            pieces = np.split(np.arange(bounds[-1]), bounds[:-1])
            return [columns.take_all(made, piece) for piece in pieces]

        given = self._pool.submit(first.priority, join, [each.given for each in asked])
        parted = self._pool.submit(first.priority, part, [first.make(rows, given)])
        parted.add_done_callback(functools.partial(_share, asked))


def _share(asked: list[Asked], parted: Future) -> None:
    """After an error each request is made alone, so that only those at fault fail."""
    while asked and not parted.cancelled():
        if parted.exception() is None:
            with contextlib.suppress(InvalidStateError):
                asked.pop(0).answer.set_result(parted.result().pop(0))
        else:
            _alone(asked.pop(0))


def _alone(asked: Asked) -> None:
    asked.make(asked.rows, asked.given).add_done_callback(functools.partial(_copy, [asked.answer]))


def _copy(once: list[Future], made: Future) -> None:
    answer = once.pop()
    with contextlib.suppress(InvalidStateError):  # The pass has ended.
        if made.cancelled():
            answer.cancel()
        elif (error := made.exception()) is not None:
            answer.set_exception(error)
        else:
            answer.set_result(made.result())
