"""TFRecord files.

A record is an 8-byte length, the length's checksum, the payload, and the payload's checksum.
"""

import array
import os
import re
import threading
from typing import Any

import google_crc32c
import numpy as np

from jaxdata._storage import faults, limits
from jaxdata._storage.content import Content, Reader
from jaxdata._storage.files import pin

_HEADER = 12
_FOOTER = 4
_BLOCK = 1 << 18
# One more read costs about as much as copying this many bytes that nobody asked for.
_SKIPPABLE = 4096
# The zero upper half of a length, before a checksum that is not zero.
_LIKELY_HEADER = re.compile(rb"\0(?=\0\0\0(?!\0\0\0\0))")
_WRONG = "the record there fails its checksum"
_CUT = "the file ends inside the record there"


def _mask(crc: Any) -> Any:
    """How the format stores a CRC-32C. Takes an int or an int64 array."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return _mask(google_crc32c.value(data)).to_bytes(4, "little")


def frame(payload: bytes) -> bytes:
    """One record, as it is stored."""
    length = len(payload).to_bytes(8, "little")
    return b"".join([length, _checksum(length), payload, _checksum(payload)])


def begins_record(data: bytes) -> bool:
    return _checksum(data[:8]) == data[8:_HEADER]


class TFRecordFile:
    """Random access to one file, from any thread. It is open only during a call.

    With `salvage`, a stretch that cannot be divided into records counts as one, and only reading
    that one is an error.
    """

    def __init__(self, file: str | os.PathLike[str] | Content, salvage: bool = False) -> None:
        self._content = file if isinstance(file, Content) else Content(pin(file))
        self.path = self._content.path
        self._salvage = salvage
        self._offsets: np.ndarray | None = None
        self._broken: dict[int, str] = {}  # From the offset of such a stretch to the cause.
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __len__(self) -> int:
        return len(self._index()) - 1

    def locate(self, index: int) -> str:
        return f"record {index} of {self.path}, at {self._content.where(int(self._index()[index]))}"

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The payloads at `indices`, checked against their checksums. Fastest in rising order."""
        offsets = self._index()
        if self._broken:
            for offset in self._broken.keys() & offsets[indices].tolist():
                raise faults.losing_rest(self._damaged(offset, self._broken[offset]))
        starts, stops = offsets[indices] + _HEADER, offsets[indices + 1]
        gaps = starts[1:] - stops[:-1]
        cuts = (np.flatnonzero((gaps < 0) | (gaps > _SKIPPABLE)) + 1).tolist()
        begin, end = starts.tolist(), stops.tolist()
        payloads, footers = [], []
        with self._content.open() as read:
            for first, last in zip([0, *cuts], [*cuts, len(begin)], strict=True):
                base = begin[first]
                block = read(base, end[last - 1] - base)
                if base + len(block) < end[last - 1]:
                    raise self._damaged(base + len(block), "the file ends there, inside a record")
                for row in range(first, last):
                    footer = end[row] - base - _FOOTER
                    payloads.append(block[begin[row] - base : footer])
                    footers.append(block[footer : footer + _FOOTER])
        computed = _mask(np.fromiter(map(google_crc32c.value, payloads), np.int64, len(payloads)))
        wrong = np.flatnonzero(computed != np.frombuffer(b"".join(footers), "<u4"))
        if wrong.size:
            raise self._damaged(begin[wrong[0]] - _HEADER, _WRONG)
        return payloads

    def _index(self) -> np.ndarray:
        """Where each record starts, and then the size of the file."""
        with self._lock:
            if self._offsets is None:
                with self._content.open() as read:
                    offsets = self._scan(read, self._content.size())
                self._offsets = offsets
            return self._offsets

    def _scan(self, read: Reader, size: int) -> np.ndarray:
        offsets = array.array("q", [0])
        strides: dict[bytes, int] = {}  # Lengths recur, and a look-up is cheaper than a checksum.
        block, base, offset, stride = b"", 0, 0, 0
        while offset < size:
            if not base <= offset <= base + len(block) - _HEADER:
                block, base = read(offset, _HEADER if stride > _SKIPPABLE else _BLOCK), offset
            header = block[offset - base : offset - base + _HEADER]
            stride = strides.get(header, 0)
            if not stride and begins_record(header):
                length = int.from_bytes(header[:8], "little")
                if length < size:
                    limits.check_record(f"{self.path}, at {self._content.where(offset)},", length)
                stride = strides[header] = _HEADER + length + _FOOTER
            if stride and offset + stride <= size:
                offset += stride
            else:
                whole = not stride and len(header) == _HEADER
                cause = "the record length there fails its checksum" if whole else _CUT
                before = offsets[-2] if offset and offsets[-2] not in self._broken else None
                if before is not None and not _is_sound(read, before, offset):
                    # The record before may have lost bytes, so that the next begins inside it.
                    offsets.pop()
                    offset, cause = before, _WRONG
                if not self._salvage:
                    raise self._damaged(offset, cause)
                self._broken[offset] = cause
                offset = _next_header(read, offset + 1, size)
            offsets.append(offset)
        return np.array(offsets, np.int64)

    def _damaged(self, offset: int, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged at {self._content.where(offset)}: {cause}.")


def _is_sound(read: Reader, start: int, stop: int) -> bool:
    record = read(start, stop - start)
    return _checksum(record[_HEADER:-_FOOTER]) == record[-_FOOTER:]


def _next_header(read: Reader, offset: int, size: int) -> int:
    """Where the first sound header from `offset` on begins, or else the end of the file."""
    for base in range(offset, size, _BLOCK):
        block = read(base, _BLOCK + _HEADER)
        for match in _LIKELY_HEADER.finditer(block, 4):
            start = match.start() - 4
            if begins_record(block[start : start + _HEADER]):
                return base + start
    return size
