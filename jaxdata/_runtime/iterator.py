"""The iterator: it owns the position, and through its feed the threads and transfers."""

import concurrent.futures
import threading
import weakref
from typing import Any, Self

from jaxdata._plan import survey
from jaxdata._plan.stages import Stage
from jaxdata._plan.trees import Tree
from jaxdata._runtime import specs, threads
from jaxdata._runtime.feed import Feed
from jaxdata._runtime.placement import Target
from jaxdata._runtime.stats import Stats


class Iterator:
    """One pass over a Dataset. Work starts at the first `next()`.

    After an error, `next()` tries the same element again, so nothing is skipped unseen.

    Attributes:
        host_fields: The text that `prefetch_to_device` kept out of the last element.
    """

    def __init__(self, stage: Stage, epoch: int, start: int, *, numpy: bool) -> None:
        self.host_fields: Tree = {}
        self._stage, self._epoch, self._position = stage, epoch, start
        self._target = Target.of(stage, numpy)
        self._stats = Stats()
        self._delivered = 0
        self._feed: Feed | None = None
        self._closed = False
        self._turn = threading.RLock()
        _check_shardings(stage, epoch, start, self._target)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._turn:
            if self._closed:
                raise _closed_error()
            length = self._stage.length
            if length is not None and self._position >= length:
                raise StopIteration
            feed = self._feed
            if feed is None or not feed.ready:
                feed = self._refill()
            element, self.host_fields = feed.ready.popleft()
            self._position += 1
            self._delivered += 1
            if self._position == length:
                self._stop()
            return element

    def _refill(self, one_by_one: bool = False) -> Feed:
        feed = self._feed or self._start(one_by_one)
        try:
            if self._closed:
                raise _closed_error()
            feed.refill()
            return feed
        except BaseException as error:
            self._stop()
            if self._closed and isinstance(error, concurrent.futures.CancelledError):
                raise _closed_error() from None
            if feed.pace.chunk == 1 or self._closed or not isinstance(error, Exception):
                raise
        # The elements of the chunk that come before the bad one are still due.
        return self._refill(one_by_one=True)

    def _start(self, one_by_one: bool) -> Feed:
        feed = Feed(self._stage, self._epoch, self._position, self._target, self._stats, one_by_one)
        self._finalizer = weakref.finalize(self, feed.pool.close)
        self._feed = feed
        return feed

    def _stop(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            self._finalizer.detach()
            feed.close()

    def close(self) -> None:
        """Stops the threads and frees what was prefetched. Dropping the iterator does the same."""
        self._closed = True
        feed = self._feed
        self._stop()
        if feed is not None:
            threads.shut_down([feed.pool])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, float]:
        """Counts and times so far.

        `wait_seconds` is how long the consumer waited. The other times are summed over threads.
        """
        return {"delivered": self._delivered, **self._stats.totals()}


def _closed_error() -> ValueError:
    return ValueError("This iterator is closed. Call iter() on the Dataset for a new one.")


def _check_shardings(stage: Stage, epoch: int, start: int, target: Target) -> None:
    """Finds a batch that the devices cannot divide now, and not at the end of the epoch."""
    counts = {sharding.num_devices for sharding in target.shardings if sharding is not None}
    sizes = {size for batch in survey.batches(stage) for size in (batch.size, batch.short)}
    # Finding shapes may run host maps, so it is left out where arithmetic shows that all is well.
    if stage.length != 0 and any(size % count for size in sizes for count in counts):
        for element in specs.variants(stage, epoch, start):
            target.resolve(element)
