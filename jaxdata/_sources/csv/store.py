"""Keeps a CSV's cells: in memory if they are few bytes, or else in a temporary file."""

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._elements import buffers
from jaxdata._storage.content import Spool
from jaxdata._threads import machine

MEMORY_BYTES = 1 << 24
_MOST_THREADS = 8


class BufferStore:
    def __init__(self, name: str) -> None:
        self._name, self.spool, self._end = name, Spool(), 0
        self._room = min(MEMORY_BYTES, machine.host_budget())

    def put(self, parts: Iterable[Any], size: int) -> Callable[[], pa.Buffer]:
        """Joins `parts`, of `size` bytes in all. Call the result only after the last `put`."""
        self._room -= size
        if self._room >= 0 or not size:
            held = buffers.empty((size,), np.dtype(np.uint8))
            np.concatenate([held[:0], *(np.frombuffer(p, np.uint8) for p in parts)], out=held)
            return lambda: pa.py_buffer(held)
        start, _ = self.spool.append(self._name, parts)
        self._end = start + size
        return lambda: self._mapped.slice(start, size)

    def put_column(self, column: np.ndarray | pa.ChunkedArray) -> Callable[[], Any]:
        """As `put`, for NumPy's array of values or pyarrow's of text, which becomes one piece."""
        if isinstance(column, np.ndarray):
            dtype, values = column.dtype, self.put([column.view(np.uint8)], column.nbytes)
            return lambda: np.frombuffer(values(), np.uint8).view(dtype)
        lengths = pc.binary_length(column).fill_null(0).to_numpy()
        count, offsets = len(column), np.append(0, np.cumsum(lengths, dtype=np.int64))
        # A copy of a chunk begins at the start of its buffer.
        chunks = (pa.concat_arrays([chunk]) for chunk in column.chunks if len(chunk))
        parts = (c.buffers()[2][: pc.sum(pc.binary_length(c), min_count=0).as_py()] for c in chunks)
        bounds = self.put([offsets.view(np.uint8)], offsets.nbytes)
        text = self.put(parts, int(offsets[-1]))
        return lambda: pa.LargeStringArray.from_buffers(count, bounds(), text())

    @functools.cached_property
    def _mapped(self) -> pa.Buffer:
        """One map for all, since each holds a descriptor."""
        return pa.py_buffer(self.spool.view(0, self._end))


def in_threads(fn: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any]:
    """As `map`, with a few items ahead. pyarrow's work releases the GIL."""
    rest = iter(items)
    if len(first := list(itertools.islice(rest, 2))) < 2:  # Not worth a thread.
        yield from map(fn, first)
        return
    count = min(machine.cores(), _MOST_THREADS)
    with concurrent.futures.ThreadPoolExecutor(count, "jaxdata-csv") as pool:
        ahead: collections.deque[concurrent.futures.Future] = collections.deque()
        for item in itertools.chain(first, rest):
            ahead.append(pool.submit(fn, item))
            if len(ahead) > count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
