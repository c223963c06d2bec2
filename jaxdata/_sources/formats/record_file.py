"""What every format of record files has: a way front to back, and a way by index."""

import abc
import contextlib
import io
import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.stream import LaneTurn
from jaxdata._sources.formats import beside
from jaxdata._sources.formats.fetching import Fetching, Needed, alone
from jaxdata._sources.formats.index import Index, Scan
from jaxdata._sources.formats.index_file import PAGE, Entry
from jaxdata._storage import compression, faults, paths
from jaxdata._storage.compression import Blocks
from jaxdata._storage.content import Content, Reader, Spool
from jaxdata._storage.files import pin
from jaxdata._threads import pool
from jaxdata._threads.memo import Memo

RUN_RECORDS, RUN_BYTES = 1024, 1 << 20
HEAD = 32
_WORDS = PAGE // 8
# One more read of a local file costs about as much as copying this many bytes.
_SKIPPABLE = 4096

Mark = Sequence[int]
"""A record's number in its file, and whatever else lets a stream begin with that record."""


class RecordRun(NamedTuple):
    """Some records of a stream. A damaged one comes alone, as its ValueError."""

    marks: Sequence[Mark]
    records: list[Any]
    nbytes: int


Runs = Generator[RecordRun, None, None]


class IndexedFile(abc.ABC):
    """One file, for any thread. It is open only during a call, and indexed when first it must be.

    Damage is a ValueError that names the file. With `salvage`, the index has what can be read, and
    the fact `damage`.
    """

    kind: str
    """The format, with whatever options change its index."""

    def __init__(
        self, path: str | os.PathLike[str], salvage: bool = False, spool: Spool | None = None
    ) -> None:
        self.path, self._salvage, self._spool = pin(path), salvage, spool
        self.index, self._memo = Index(self.kind, self.path), Memo()

    @abc.abstractmethod
    def _scan(self) -> Scan: ...

    def __len__(self) -> int:
        return self.entry.records

    @property
    def entry(self) -> Entry:
        if self.index.entry is None:
            with self.index.lock:
                if self.index.entry is None and not self.index.load():
                    self.scan()
        assert self.index.entry is not None
        return self.index.entry

    def scan(self) -> bytes:
        """Makes the index, and returns it as `Index.fill` does."""
        name = self.index.name()
        self.index.wait_out_tick()
        try:
            found = self._scan()
        except ValueError as error:
            if not self._salvage or isinstance(error, faults.Refused):
                raise
            found = Scan(0, {"damage": str(error), "whole": True}, b"")
        if self.index.entry and self.index.entry.records != found.records:
            raise faults.Changed(f"{self.path} has changed. Make the Dataset again.")
        return self.index.fill(found, name)

    def pages(self, numbers: Sequence[int]) -> Fetching[list[bytes]]:
        """Of the index, which is looked for or made again if they are lost."""
        index = self.index
        if (found := (yield from index.pages(numbers))) is None:
            with index.lock:
                for remedy in (index.load, lambda: beside.use([index]), self.scan):
                    remedy()
                    if (found := alone(index.pages(numbers))) is not None:
                        break
        assert found is not None
        return found

    def codec_of(self, head: bytes) -> str | None:
        return compression.codec_of(head)

    def codec(self) -> str | None:
        if self.index.entry:
            return self.index.entry.facts.get("codec")
        return self._memo.get("codec", lambda: self.codec_of(compression.head(self.path, HEAD)))

    def _content(self) -> Content:
        """What the index points into."""
        return self._memo.get(
            "content", lambda: Content(self.path, self.codec(), self._spool, self._salvage)
        )


class RecordFile(IndexedFile):
    """Its records can be read front to back, or by its index."""

    @abc.abstractmethod
    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        """The records of `turn` from `mark` on. A ValueError ends it, after all that is sound."""

    @abc.abstractmethod
    def fetch(self, indices: np.ndarray) -> Fetching[list[Any]]:
        """What `unpack` needs for the records at rising `indices`."""

    @staticmethod
    def unpack(fetched: list[Any]) -> list[Any]:
        """It takes what was fetched of any number of files."""
        return fetched

    def stream_near(self, offset: int) -> Runs | None:
        """A stream from some record after `offset`, with wrong marks, if one can be found."""
        return None

    def where(self, mark: Mark, record: Any) -> str:
        return f"record {mark[0]} of {self.path}"

    def locate(self, index: int) -> str:
        return self.where([index], None)

    def read(self, indices: np.ndarray) -> list[Any]:
        return self.unpack(alone(self.fetch(indices)))

    def _numbers(self, places: np.ndarray) -> Fetching[np.ndarray]:
        """The int64 at each of some places in the index."""
        own = places // _WORDS
        numbers = sorted(set(own.tolist()))
        words = np.frombuffer(b"".join((yield from self.pages(numbers))), "<i8")
        if len(numbers) == 1:
            return words[places % _WORDS]
        return words[places + (np.searchsorted(numbers, own) - own) * _WORDS]

    def _bounds(self, indices: np.ndarray) -> Fetching[tuple[list[int], list[int]]]:
        """The numbers at those places in the index, and at the next ones."""
        both = (yield from self._numbers(np.concatenate([indices, indices + 1]))).tolist()
        return both[: len(indices)], both[len(indices) :]

    def _ranges(self, starts: list[int], stops: list[int], gap: int = 0) -> Fetching[list[bytes]]:
        """Of the content. Neighbours are read as one: in a store, if at most `gap` apart."""
        most, firsts = gap if self.path.remote else _SKIPPABLE, [0] * bool(starts)
        firsts += [i for i in range(1, len(starts)) if not 0 <= starts[i] - stops[i - 1] <= most]
        if len(firsts) == len(starts):
            return (yield Needed(self._content(), starts, stops))
        runs = list(itertools.pairwise([*firsts, len(starts)]))
        bases = [starts[first] for first in firsts]
        found = yield Needed(self._content(), bases, [stops[last - 1] for _, last in runs])
        return [
            data[starts[i] - base : stops[i] - base]
            for run, base, data in zip(runs, bases, found, strict=True)
            for i in range(*run)
        ]

    def _blocks(self, offset: int) -> Blocks:
        """The content from `offset` on."""
        if codec := self.codec():
            return skipping(compression.blocks(self.path, codec), offset)
        return compression.blocks(self.path, None, start=offset)

    @contextlib.contextmanager
    def _scanning(self) -> Iterator[Callable[..., bytes]]:
        """Reads at an offset at least a size, and more if the jump there was short."""
        with self._content().open(scan=True) as read:
            yield lambda at, size, jump=1 << 62: read(at, max(size, (jump <= _SKIPPABLE) << 18))


def is_named_compressed(name: str) -> bool:
    return bool(re.search(rf"(\.tgz|(?=\.){compression.SUFFIX})$", paths.base(name), re.I))


def skipping(blocks: Blocks, size: int) -> Blocks:
    with contextlib.closing(blocks):
        for block in blocks:
            if size < len(block):
                yield block[size:]
            size = max(size - len(block), 0)


def longer(nbytes: int) -> int:
    """The size of a stream's next run. Runs stay short where many lanes share the memory."""
    return min(2 * nbytes, RUN_BYTES // pool.crowd())


def joined(blocks: Blocks) -> Blocks:
    """A decompressor gives small pieces, which are slow to parse. The first come soon."""
    parts, size, most = list[bytes](), 0, 1 << 14
    with contextlib.closing(blocks):
        try:
            for block in blocks:
                parts.append(block)
                if (size := size + len(block)) >= most:
                    yield b"".join(parts)
                    parts, size, most = [], 0, longer(most)
        except ValueError:
            yield b"".join(parts)
            raise
    yield b"".join(parts)


def in_runs(records: Generator[tuple[Mark, Any, int], None, None]) -> Runs:
    """Gathers marks, records and their sizes. The first runs are short, so that they come soon."""
    marks, found, nbytes, most = list[Mark](), list[Any](), 0, 1 << 12
    with contextlib.closing(records):
        try:
            for mark, record, size in records:
                if isinstance(record, ValueError):
                    yield from (RecordRun(marks, found, nbytes), RecordRun([mark], [record], size))
                    marks, found, nbytes = [], [], 0
                    continue
                marks.append(mark)
                found.append(record)
                if (nbytes := nbytes + size) >= most or len(found) == RUN_RECORDS:
                    yield RecordRun(marks, found, nbytes)
                    marks, found, nbytes, most = [], [], 0, longer(most)
        except ValueError:
            yield RecordRun(marks, found, nbytes)
            raise
    yield RecordRun(marks, found, nbytes)


def forward(blocks: Iterator[bytes], start: int = 0) -> Reader:
    """Reads blocks that begin at `start`. Offsets may not go back before the last byte read."""
    block = b""

    def read(offset: int, size: int) -> bytes:
        nonlocal block, start
        if (inner := offset - start) + size <= len(block):
            return block[inner : inner + size]
        out = io.BytesIO()
        while True:
            inner = max(offset - start, 0)
            out.write(memoryview(block)[inner : inner + size - out.tell()])
            if out.tell() == size or not (more := next(blocks, b"")):
                return out.getvalue()
            start, block = start + len(block), more

    return read
