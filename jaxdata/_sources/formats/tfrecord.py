"""TFRecord files.

A record is an 8-byte length, the length's checksum, the payload, and the payload's checksum.
"""

import array
import re
from collections.abc import Generator
from typing import IO, Any

import numpy as np

from jaxdata._adapters.stream import EVERY_RECORD, LaneTurn
from jaxdata._sources.formats.index import Scan
from jaxdata._sources.formats.record_file import SKIPPABLE, Mark, Needed, RecordFile, Runs, in_runs
from jaxdata._sources.formats.signatures import begins_tfrecord, masked_crc, refuse_others
from jaxdata._storage import compression, faults, limits
from jaxdata._storage.files import read_at

_HEADER, _FOOTER = 12, 4
_BLOCK, _SCANNED = 1 << 15, 1 << 18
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

    def _codec_of(self, head: bytes) -> str | None:
        refuse_others(self.path, head, self.kind)
        if begins_tfrecord(head):
            return None
        # zlib's levels 2 to 5 begin as text may, so only here is that taken for compression.
        return "zlib" if head.startswith(b"x^") else compression.codec_of(head)

    def where(self, mark: Mark, record: Any) -> str:
        return f"record {mark[0]} of {self.path}, at {self._content().where(mark[1])}"

    def locate(self, index: int) -> str:
        return self.where([index, int(self._numbers(np.array([index]))[0])], None)

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        return in_runs(self._records(mark or (0, 0), turn))

    def stream_near(self, offset: int) -> Runs | None:
        with self._content().open() as file:
            stop = min(offset + 64 * _BLOCK, self._content().size())
            found = _next_header(file, offset, stop)
        return self.stream((0, found), EVERY_RECORD) if found < stop else None

    def _records(self, mark: Mark, turn: LaneTurn) -> Generator[Any, None, None]:
        (number, offset), (first, of) = mark, turn
        strides: dict[bytes, int] = {}
        with compression.open_unpacked(self.path, self.codec()) as file:
            file.seek(offset)
            while header := file.read(_HEADER):
                stride = strides.get(header) or self._stride(header, offset, 1 << 64, strides)
                if not stride:
                    raise self._damaged(offset, _NO_LENGTH if len(header) == _HEADER else _CUT)
                payload = file.read(stride - _HEADER - _FOOTER)
                if len(footer := file.read(_FOOTER)) < _FOOTER:
                    raise self._damaged(offset, _CUT)
                if number % of == first:
                    is_sound = masked_crc(payload) == footer
                    yield (number, offset), payload if is_sound else self._damaged(offset), stride
                number, offset = number + 1, offset + stride

    def fetch(self, indices: np.ndarray) -> Needed:
        def checked(frames: list[bytes]) -> list[bytes]:
            payloads = [data[_HEADER:-_FOOTER] for data in frames]
            for offset, data, payload in zip(starts, frames, payloads, strict=True):
                if masked_crc(payload) != data[-_FOOTER:]:
                    raise self._damaged(offset)
            return payloads

        broken, (starts, stops) = self.entry.facts.get("broken", {}), self._bounds(indices)
        for offset in map(str, starts if broken else ()):
            if offset in broken:
                raise faults.losing_rest(self._damaged(int(offset), broken[offset]))
        return self._ranges(starts, stops, checked)

    def _scan(self) -> Scan:
        content, codec = self._content(), self.codec()
        # This spares unpacking all of a file that is something else.
        inner = compression.head(self.path, 16, codec) if codec and not self._salvage else b""
        if inner and not begins_tfrecord(inner):
            raise ValueError(
                f"{self.path} is no TFRecord file, or is damaged at {content.where(0)}."
            )
        offsets, offset, size = array.array("q", [0]), 0, content.size()
        broken, strides = dict[int, str](), dict[bytes, int]()
        block, base, stride = b"", 0, 0
        with content.open() as buffered:
            file = buffered.raw  # type: ignore[attr-defined]  # A buffer would round headers up.
            while offset < size:
                if (at := offset - base) + _HEADER > len(block) or at < 0:
                    wanted = _SCANNED if 0 < stride <= SKIPPABLE else _HEADER
                    block, base, at = read_at(file, offset, wanted), offset, 0
                header = block[at : at + _HEADER]
                stride = strides.get(header) or self._stride(header, offset, size, strides)
                if stride and offset + stride <= size:
                    offsets.append(offset := offset + stride)
                    continue
                cause = _NO_LENGTH if not stride and len(header) == _HEADER else _CUT
                if offset and (before := offsets[-2]) not in broken:
                    # That record may have lost bytes, so that the next begins inside it.
                    stored = read_at(file, before, offset - before)
                    if stored != frame(stored[_HEADER:-_FOOTER]):
                        offsets.pop()
                        offset, cause = before, _WRONG
                if not self._salvage:
                    raise self._damaged(offset, cause)
                broken[offset] = cause
                offsets.append(offset := _next_header(file, offset + 1, size))
        facts: dict[str, Any] = {"codec": codec, "size": size} if codec else {}
        facts |= {"damage": content.damage, "broken": broken} if broken or content.damage else {}
        return Scan(len(offsets) - 1, facts, np.asarray(offsets, "<i8").tobytes())

    def _stride(self, header: bytes, offset: int, size: int, known: dict[bytes, int]) -> int:
        """0 for a damaged header. Lengths recur, and to look one up is cheaper than a checksum."""
        if not begins_tfrecord(header):
            return 0
        if limits.RECORD_BYTES < (length := int.from_bytes(header[:8], "little")) < size:
            limits.check_record(f"{self.path}, at {self._content().where(offset)},", length)
        if len(known) > 1 << 14:
            known.clear()
        return known.setdefault(header, _HEADER + length + _FOOTER)

    def _damaged(self, offset: int, cause: str = _WRONG) -> ValueError:
        return ValueError(f"{self.path} is damaged at {self._content().where(offset)}: {cause}.")


def _next_header(file: IO[bytes], offset: int, size: int) -> int:
    """Where the first sound header from `offset` on begins, or else the end of the file."""
    for base in range(offset, size, _BLOCK):
        block = read_at(file, base, _BLOCK + _HEADER)
        for match in _LIKELY_HEADER.finditer(block, 4):
            start = match.start() - 4
            if begins_tfrecord(block[start : start + _HEADER]):
                return base + start
    return size
