"""Keeps a CSV's cells: in memory if they are few bytes, or else in a temporary file."""

import collections
import concurrent.futures
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._elements import columns
from jaxdata._storage.content import Spool
from jaxdata._threads import machine

HELD_BYTES = 1 << 24
_MOST_THREADS = 8


class Shelf:
    """Holds runs of bytes. `put` gives a ticket, for which the function from `open` gives them."""

    def __init__(self, name: str) -> None:
        self._name, self.spool, self._end = name, Spool(), 0
        self._room = min(HELD_BYTES, machine.host_budget())

    def put(self, parts: Iterable[Any], size: int) -> Any:
        self._room -= size
        if self._room >= 0 or not size:
            held = columns.aligned_empty((size,), np.dtype(np.uint8))
            return np.concatenate(
                [held[:0], *(np.frombuffer(p, np.uint8) for p in parts)], out=held
            )
        start, _ = self.spool.append(self._name, parts)
        self._end = start + size
        return slice(start, self._end)

    def open(self) -> Callable[[Any], Any]:
        view = self.spool.view(0, self._end) if self._end else b""  # Each map holds a descriptor.
        return lambda ticket: view[ticket] if isinstance(ticket, slice) else ticket


def keep(name: str, parsed: Iterable[np.ndarray | pa.ChunkedArray]) -> list[Any]:
    """NumPy's arrays for values and pyarrow's for text, taken one at a time."""
    shelf, stored = Shelf(name), []
    for column in parsed:
        if isinstance(column, np.ndarray):
            stored.append((column.dtype, shelf.put([column.view(np.uint8)], column.nbytes), None))
            continue
        lengths = pc.binary_length(column).fill_null(0).to_numpy()
        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        # A copy of a chunk begins at the start of its buffer.
        chunks = (pa.concat_arrays([chunk]) for chunk in column.chunks if len(chunk))
        text = (
            chunk.buffers()[2][: pc.sum(pc.binary_length(chunk), min_count=0).as_py()]
            for chunk in chunks
        )
        bounds = shelf.put([offsets.view(np.uint8)], offsets.nbytes)
        stored.append((len(column), bounds, shelf.put(text, int(offsets[-1]))))
    get = shelf.open()
    return [
        np.frombuffer(get(first), np.uint8).view(kind)
        if text is None
        else pa.LargeStringArray.from_buffers(
            kind, pa.py_buffer(get(first)), pa.py_buffer(get(text))
        )
        for kind, first, text in stored
    ]


def in_threads(fn: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any]:
    """As `map`, with a few items ahead. pyarrow's work releases the GIL."""
    count = min(machine.cores(), _MOST_THREADS)
    with concurrent.futures.ThreadPoolExecutor(count, "jaxdata-csv") as pool:
        ahead: collections.deque[concurrent.futures.Future] = collections.deque()
        for item in items:
            ahead.append(pool.submit(fn, item))
            if len(ahead) > count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
