"""Goes through many records, a few megabytes at a time."""

import concurrent.futures
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from jaxdata._threads import progress

T = TypeVar("T")

_CHUNK_BYTES = 1 << 21
_CHUNK_RECORDS = 4096
_CHUNKS_AHEAD = 256


def chunks(length: int, nbytes: int = 0, most: int = _CHUNK_RECORDS) -> Iterator[np.ndarray]:
    """The indices of `length` records that take `nbytes` in all, at most `most` at a time."""
    step = min(max(_CHUNK_BYTES * length // max(nbytes, 1), 1), most)
    for start in range(0, length, step):
        yield np.arange(start, min(start + step, length))


def map_chunks(
    fn: Callable[[np.ndarray], T], parts: Iterator[np.ndarray], total: int, label: str, threads: int
) -> Iterator[T]:
    """`fn` of each part in order, under a progress bar. One thread means the caller's own."""
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        with progress.Bar(total=total, desc=label, unit=" records") as bar:
            while some := list(itertools.islice(parts, _CHUNKS_AHEAD)):
                results = pool.map(fn, some) if threads > 1 else map(fn, some)
                for part, result in zip(some, results, strict=True):
                    bar.update(len(part))
                    yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
