"""TFRecord files.

A record is an 8-byte length, the length's checksum, the payload, and the payload's checksum.
"""

import array
import contextlib
import re
from collections.abc import Generator
from typing import Any

import numpy as np

from jaxdata._adapters.stream import EVERY_RECORD, LaneTurn
from jaxdata._sources.formats.fetching import Fetching, alone
from jaxdata._sources.formats.index import Scan
from jaxdata._sources.formats.record_file import Mark, RecordFile, Runs, forward, in_runs
from jaxdata._sources.formats.signatures import begins_tfrecord, masked_crc, refuse_others
from jaxdata._storage import compression, faults, limits
from jaxdata._storage.content import Reader

_HEADER = 12
_FOOTER = 4
_BLOCK = 1 << 15
# The zero upper half of a length, before a checksum that is not zero.
_LIKELY_HEADER = re.compile(rb"\0(?=\0\0\0(?!\0\0\0\0))")
_WRONG = "the record there fails its checksum"
_NO_LENGTH = "the record length there fails its checksum"
_CUT = "the file ends inside the record there"


def frame(payload: bytes) -> bytes:
    """One record, as it is stored."""
    length = len(payload).to_bytes(8, "little")
    return b"".join([length, masked_crc(length), payload, masked_crc(payload)])


class TFRecordFile(RecordFile):
    """Its index has the offset of each record, and then the end. A mark is a number and an offset.

    With `salvage`, a stretch that cannot be divided into records counts as one, and only reading
    that one is an error.
    """

    kind = "tfrecord"

    def codec_of(self, head: bytes) -> str | None:
        refuse_others(self.path, head, self.kind)
        if begins_tfrecord(head):
            return None
        # zlib's levels 2 to 5 begin as text may, so only here is that taken for compression.
        return "zlib" if head.startswith(b"x^") else compression.codec_of(head)

    def where(self, mark: Mark, record: Any) -> str:
        return f"record {mark[0]} of {self.path}, at {self._content().where(mark[1])}"

    def locate(self, index: int) -> str:
        return self.where([index, int(alone(self._numbers(np.array([index])))[0])], None)

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        number, offset = mark or (0, 0)
        return in_runs(self._records(number, offset, turn))

    def stream_near(self, offset: int) -> Runs | None:
        if not self._content().is_in_place:
            return None
        with self._content().open(scan=True) as read:
            found = _next_header(
                read, offset, stop := min(offset + 64 * _BLOCK, self._content().size())
            )
        return self.stream((0, found), EVERY_RECORD) if found < stop else None

    def _records(self, number: int, offset: int, turn: LaneTurn) -> Generator[Any, None, None]:
        strides: dict[bytes, int] = {}
        first, of = turn
        with contextlib.closing(self._blocks(offset)) as blocks:
            read = forward(blocks, offset)
            while header := read(offset, _HEADER):
                if not (stride := strides.get(header)):
                    if not begins_tfrecord(header):
                        raise self._damaged(offset, _NO_LENGTH if len(header) == _HEADER else _CUT)
                    strides = strides if len(strides) < 1 << 14 else {}
                    stride = strides[header] = self._stride(header, offset, 1 << 64)
                own = number % of == first
                payload = read(offset + _HEADER, stride - _HEADER - _FOOTER) if own else b""
                if len(footer := read(offset + stride - _FOOTER, _FOOTER)) < _FOOTER:
                    raise self._damaged(offset, _CUT)
                if own:
                    sound = masked_crc(payload) == footer
                    yield (number, offset), payload if sound else self._damaged(offset), stride
                number, offset = number + 1, offset + stride

    def fetch(self, indices: np.ndarray) -> Fetching[list[bytes]]:
        broken = self.entry.facts.get("broken", {})
        starts, stops = yield from self._bounds(indices)
        for offset in broken.keys() & starts if broken else ():
            raise faults.losing_rest(self._damaged(offset, broken[offset]))
        frames = yield from self._ranges(starts, stops)
        payloads = [data[_HEADER:-_FOOTER] for data in frames]
        for offset, data, payload in zip(starts, frames, payloads, strict=True):
            if masked_crc(payload) != data[-_FOOTER:]:
                raise self._damaged(offset)
        return payloads

    def _scan(self) -> Scan:
        content, codec = self._content(), self.codec()
        # This spares unpacking all of a file that is something else.
        inner = compression.head(self.path, 16, codec) if codec and not self._salvage else b""
        if inner and not begins_tfrecord(inner):
            raise ValueError(
                f"{self.path} is no TFRecord file, or is damaged at {content.where(0)}."
            )
        offsets, broken, size = array.array("q", [0]), dict[int, str](), content.size()
        strides: dict[bytes, int] = {}  # Lengths recur, and a look-up is cheaper than a checksum.
        block, base, offset, stride = b"", 0, 0, 0
        with self._scanning() as read:
            while offset < size:
                if not 0 <= offset - base <= len(block) - _HEADER:
                    block, base = read(offset, _HEADER, stride), offset
                header = block[offset - base : offset - base + _HEADER]
                if not (stride := strides.get(header, 0)) and begins_tfrecord(header):
                    stride = strides[header] = self._stride(header, offset, size)
                if stride and offset + stride <= size:
                    offset += stride
                else:
                    cause = _NO_LENGTH if not stride and len(header) == _HEADER else _CUT
                    before = offsets[-2] if offset and offsets[-2] not in broken else None
                    if before is not None and not _is_sound(read, before, offset):
                        # The record before may have lost bytes, so that the next begins inside it.
                        offsets.pop()
                        offset, cause = before, _WRONG
                    if not self._salvage:
                        raise self._damaged(offset, cause)
                    broken[offset] = cause
                    offset = _next_header(read, offset + 1, size)
                offsets.append(offset)
        facts: dict[str, Any] = {"codec": codec, "size": size} if codec else {}
        facts |= {"damage": content.damage, "broken": broken} if broken or content.damage else {}
        return Scan(len(offsets) - 1, facts, np.asarray(offsets, "<i8").tobytes())

    def _stride(self, header: bytes, offset: int, size: int) -> int:
        length = int.from_bytes(header[:8], "little")
        if limits.RECORD_BYTES < length < size:
            limits.check_record(f"{self.path}, at {self._content().where(offset)},", length)
        return _HEADER + length + _FOOTER

    def _damaged(self, offset: int, cause: str = _WRONG) -> ValueError:
        return ValueError(f"{self.path} is damaged at {self._content().where(offset)}: {cause}.")


def _is_sound(read: Reader, start: int, stop: int) -> bool:
    record = read(start, stop - start)
    return masked_crc(record[_HEADER:-_FOOTER]) == record[-_FOOTER:]


def _next_header(read: Reader, offset: int, size: int) -> int:
    """Where the first sound header from `offset` on begins, or else the end of the file."""
    for base in range(offset, size, _BLOCK):
        block = read(base, _BLOCK + _HEADER)
        for match in _LIKELY_HEADER.finditer(block, 4):
            start = match.start() - 4
            if begins_tfrecord(block[start : start + _HEADER]):
                return base + start
    return size
