"""Who makes rows on the host, and what a stage works with while they do."""

import abc
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._threads.pool import Limiter, Pool
from jaxdata._threads.stats import Stats
from jaxdata._verbs import gathering
from jaxdata._verbs.gathering import Asked, Gathering, Make
from jaxdata._verbs.route import Rows

T = TypeVar("T")
# Large rows are gathered in smaller numbers.
_GATHERED_BYTES = 1 << 26


class Executor(abc.ABC):
    """Makes elements in other processes, for one pass, as `Threads` does in this one."""

    least_rows = 1
    """A request for fewer costs too much beside the work in it."""

    @abc.abstractmethod
    def submit(self, stage: Any, rows: Rows, given: Future, priority: int) -> Future:
        """`given` has the columns of the stage's root if this process supplies them, or None."""


class Threads(abc.ABC):
    """Makes elements in this process, for one pass. Only one thread submits to it.

    Its tasks hold no reference to an iterator, so one that is dropped stops.
    """

    def __init__(self, pool: Pool, stats: Stats) -> None:
        self.pool, self.stats = pool, stats
        self.gathering = Gathering(pool)
        self._kept: dict[Hashable, Any] = {}
        self.largest: dict[Hashable, int] = {}
        """The bytes of each step's largest result so far."""

    @abc.abstractmethod
    def submit(self, stage: Any, rows: Rows, priority: int, lazy: bool = False) -> Future:
        """The columns of a `Stage` at `rows`, which have one axis. Low priorities go first.

        With `lazy`, the rows of a source in memory may come as a `LazyGather`.
        """

    @property
    def request_bytes(self) -> int:
        """What one request takes on this host."""
        return sum(tuple(self.largest.values()))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave when this pass first asked for `key`."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


class Request(NamedTuple):
    """A request to one stage. Its `rows` have one axis, which `finish` folds into `shape`."""

    threads: Threads
    rows: Rows
    shape: tuple[int, ...]
    priority: int
    lazy: bool = False
    """Whether a column of the answer may be a `LazyGather`."""

    def ask(self, stage: Any, rows: Rows, lazy: bool = False) -> Future:
        """The columns of another stage."""
        return self.threads.submit(stage, rows, self.priority, lazy)

    def gathered(
        self, owner: Hashable, make: Make, given: Future, ahead: int, each: int = 1
    ) -> Future:
        """What `make` gives for these rows, perhaps in one call with the owner's next requests.

        `ahead` calls in flight keep the owner busy, and a row stands for `each` records.
        """
        row_bytes = self.threads.largest.get(owner, 0) // len(self.rows.positions)
        each = max(each, row_bytes * gathering.ROWS // _GATHERED_BYTES)
        asked = Asked(self.rows, given, self.priority, make, self.threads.pool.future())
        return self.threads.gathering.ask(owner, asked, ahead, each)

    def limiter(self, owner: Hashable, width: Callable[[], int]) -> Limiter:
        """The limit that the pass's tasks for `owner` share."""
        return self.threads.once((Limiter, owner), lambda: Limiter(width))

    def timed(self, name: str, fn: Callable[..., T]) -> Callable[..., T]:
        return functools.partial(self.threads.stats.timed, name, fn)

    def piece(
        self, fn: Callable[..., Any], needs: Sequence[Future], limiter: Limiter | None
    ) -> Future:
        """Runs users' code or I/O, which may block, on the results of `needs`."""
        return self.threads.pool.submit(self.priority, fn, needs, limiter=limiter, may_block=True)

    def finish(
        self,
        fn: Callable[..., Columns],
        needs: Sequence[Future] = (),
        owner: Hashable = None,
        **options: Any,
    ) -> Future:
        """The answer, which `fn` makes of the results of `needs`. `options` are the pool's.

        With an `owner`, its size counts towards the limit on reading ahead.
        """
        shape, largest = self.shape, self.threads.largest

        def answer(*given: Any) -> Columns:
            made = fn(*given)
            if owner is not None:
                largest[owner] = max(largest.get(owner, 0), columns.nbytes(made))
            if len(shape) == 1:
                return made
            return jax.tree.map(lambda column: columns.fold(column, shape), made)

        return self.threads.pool.submit(self.priority, answer, needs, **options)

    def merge(self, parts: Iterable[tuple[Any, np.ndarray, Rows]], origin: str) -> Future:
        """The answer, from parts: each a stage, a mask of the rows that it gives, and its rows."""
        total = len(self.rows.positions)
        order = np.empty(total, np.int64)
        futures, offset = [], 0
        for part, mask, rows in parts:
            count = len(rows.positions)
            order[mask] = np.arange(offset, offset + count)
            if part.compiles:
                # One size of request means one compile, however the rows fall among the parts.
                rows = rows.pick(np.minimum(np.arange(total), count - 1))
            offset += len(rows.positions)
            futures.append(self.ask(part, rows))
        return self.finish(lambda *made: columns.merge(made, order, origin), futures)
