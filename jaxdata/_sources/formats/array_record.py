"""ArrayRecord files: groups of records, then a footer that lists them, then a postscript."""

import contextlib
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.damage import find_bad
from jaxdata._adapters.stream import LaneTurn
from jaxdata._sources.formats import riegeli, signatures
from jaxdata._sources.formats.index import Scan
from jaxdata._sources.formats.record_file import (
    RUN_RECORDS,
    Mark,
    Needed,
    RecordFile,
    RecordRun,
    Runs,
    longer,
)
from jaxdata._storage import compression, faults, limits
from jaxdata._storage.content import read_spans

_FOOTER_TAGS = [8, 16, 24]  # A group's offset, decoded size and count of records.
# A few local files of many small records stay open in the package, which is ten times as quick.
_MOST_OPEN, _OPEN_BYTES, _LEAST_RECORDS, _SMALL_BYTES = 8, 1 << 28, 1024, 1 << 13
_open: weakref.WeakSet["ArrayRecordFile"] = weakref.WeakSet()


class _Fetched(NamedTuple):
    path: str
    number: int
    chunk: bytes
    size: int
    """How many records the chunk has."""
    row: int


class ArrayRecordFile(RecordFile):
    """Its index has the offset of each group, and then the end. The fact `group` is their size."""

    kind = "array_record"

    def codec(self) -> None:
        return None

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        """A mark is a number alone, since the footer is an index."""
        start, total, group = mark[0] if mark else 0, len(self), self.entry.facts["group"]
        mean, most = max(self._content().size() // max(total, 1), 1), 1 << 14
        while start < total:
            count = min(max(most // mean, 1), RUN_RECORDS) * turn.of
            stop = min(-(-(start + count) // group) * group, total)
            own = np.arange(start, stop)[turn.among(start)]
            for row, outcome in find_bad(self.read, own) if len(own) else ():
                if isinstance(outcome, Exception) and type(outcome) is not ValueError:
                    raise outcome
                records = [outcome] if isinstance(outcome, Exception) else outcome
                for at in range(0, len(records), RUN_RECORDS):
                    some = records[at : at + RUN_RECORDS]
                    marks = list(zip(own[row + at :][: len(some)].tolist()))
                    yield RecordRun(marks, some, mean * len(some))
            start, most = stop, longer(4 * most)

    def _scan(self) -> Scan:
        try:
            offsets, sizes, counts, end = self._footer()
        except (ValueError, IndexError) as error:
            if isinstance(error, faults.Refused):
                raise
            head = compression.head(self.path, signatures.HEAD)
            signatures.refuse_others(self.path, head, self.kind)
            if codec := compression.codec_of(head):
                raise ValueError(
                    f"{self.path} is compressed as a whole, with {codec}. Decompress it first."
                ) from None
            raise ValueError(f"{self.path} is damaged, or cut short: {error}.") from None
        bounds = np.append(offsets, end)
        for at in np.flatnonzero(sizes > _least_limit()).tolist():
            stored = bounds[at + 1] - bounds[at]
            _check_size(self.path, int(bounds[at]), int(stored), int(sizes[at]), int(counts[at]))
        group = int(counts[0]) if len(counts) else 1
        return Scan(int(counts.sum()), {"group": group}, bounds.astype("<i8").tobytes())

    def _footer(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        def records(start: int, stop: int) -> list[bytes]:
            [data] = read_spans([(content, start, stop)]) if 0 <= start < stop else [b""]
            if not riegeli.has_sound_header(chunk := riegeli.chunk_at(start, data)):
                raise ValueError(f"its footer is not at offset {max(start, 0)}")
            count = riegeli.HEADER.unpack_from(chunk)[2]
            return riegeli.decode(
                [self._chunk(start, data, count)], [count], [0] * count, range(count)
            )

        content, last = self._content(), self._content().size() - riegeli.BLOCK
        end = int(riegeli.varints(records(last, last + 256)[0])[1])
        table = riegeli.varints(b"".join(records(end, last)[1:])).reshape(-1, 6)
        offsets, sizes, counts = table[:, 1::2].T
        uneven = (counts[:-1] != counts[:1]).any() or (counts > counts[:1]).any()
        if (table[:, ::2] != _FOOTER_TAGS).any() or uneven:
            raise ValueError("its footer is of an unknown form")
        return offsets, sizes, counts, end

    def _chunk(self, offset: int, data: bytes, count: int) -> bytes:
        """Without its padding. The package would allocate any size that a header gives."""
        chunk = riegeli.chunk_at(offset, data)
        stored, _, _, decoded = riegeli.HEADER.unpack_from(chunk.ljust(riegeli.HEADER.size))
        if decoded > _least_limit() and riegeli.has_sound_header(chunk):
            _check_size(self.path, offset, stored, decoded, count)
        return chunk[: riegeli.HEADER.size + stored]

    def _opened(self) -> tuple[Any, threading.Lock] | None:
        size, total = self._content().size(), len(self)
        is_apt = total >= _LEAST_RECORDS and size <= min(_OPEN_BYTES, _SMALL_BYTES * total)
        if self.path.remote or not is_apt or len(_open) >= _MOST_OPEN:
            return None
        offsets = self._numbers(np.arange(-(-total // self.entry.facts["group"])))
        with contextlib.suppress(RuntimeError, IndexError):
            if riegeli.decoded_sizes(self._content().view(), offsets).max() <= _least_limit():
                _open.add(self)
                return riegeli.reader(str(self.path)), threading.Lock()
        return None

    def fetch(self, indices: np.ndarray) -> Needed:
        size, total, numbers = self.entry.facts["group"], len(self), indices.tolist()
        if opened := self._memo.get("opened", self._opened):
            # After any failure, the other way tells the cause and the place.
            with contextlib.suppress(RuntimeError), opened[1], self.path.checked():
                if opened[0].ok():
                    records = opened[0].read(numbers)
                    return Needed([], lambda _: records)

        def coded(found: list[bytes]) -> list[_Fetched]:
            chunks = {}
            for group, start, data in zip(groups, starts, found, strict=True):
                count = min(size, total - group * size)
                chunks[group] = self._chunk(start, data, count), count
            return [_Fetched(self.path, n, *chunks[n // size], n % size) for n in numbers]

        groups = sorted({number // size for number in numbers})
        starts, stops = self._bounds(np.array(groups))
        return self._ranges(starts, stops, coded)

    @staticmethod
    def unpack(fetched: list[Any]) -> list[bytes]:
        records, coded = [], [each for each in fetched if type(each) is _Fetched]
        for row, outcome in find_bad(_decoded, coded) if coded else ():
            if isinstance(outcome, Exception):
                path, number, *_ = coded[row]
                raise ValueError(f"{path} is damaged at record {number}: {outcome}.")
            records += outcome
        records.reverse()
        return [records.pop() if type(each) is _Fetched else each for each in fetched]


def _decoded(fetched: list[_Fetched]) -> list[bytes]:
    groups = {id(each.chunk): each for each in fetched}
    places = {key: place for place, key in enumerate(groups)}
    _, _, chunks, counts, _ = zip(*groups.values(), strict=True)
    which = [places[id(each.chunk)] for each in fetched]
    return riegeli.decode(chunks, counts, which, [each.row for each in fetched])


def _least_limit() -> int:
    return min(limits.RECORD_BYTES, limits.FREE_EXPANSION_BYTES, limits.ROW_GROUP_BYTES)


def _check_size(name: str, offset: int, stored: int, decoded: int, count: int) -> None:
    where = f"{name}, at offset {offset},"
    limits.check_record(where, decoded // max(count, 1))
    most = max(limits.FREE_EXPANSION_BYTES, limits.EXPANSION * stored)
    if decoded > min(limits.ROW_GROUP_BYTES, most):
        raise limits.Refused(
            f"{where} has a group of records that would grow from {stored:,} to {decoded:,} "
            "bytes, which is past the limit. Write the file with a smaller group_size."
        )
