"""Uncompressed TFRecord files.

A record is an 8-byte length, the length's checksum, the payload, and the payload's checksum.
"""

import array
import io
import os
import threading
from typing import Any

import google_crc32c
import numpy as np

_HEADER = 12
_FOOTER = 4
_BLOCK = 1 << 18
# One more read costs about as much as copying this many bytes that nobody asked for.
_SKIPPABLE = 4096


def _mask(crc: Any) -> Any:
    """How the format stores a CRC-32C. Takes an int or an int64 array."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return _mask(google_crc32c.value(data)).to_bytes(4, "little")


def frame(payload: bytes) -> bytes:
    """One record, as it is stored."""
    length = len(payload).to_bytes(8, "little")
    return b"".join([length, _checksum(length), payload, _checksum(payload)])


class TFRecordFile:
    """Random access to one file, from any thread. It is open only during a call."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._offsets: np.ndarray | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __len__(self) -> int:
        return len(self._index()) - 1

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The payloads at `indices`, checked against their checksums. Fastest in rising order."""
        offsets = self._index()
        starts, stops = offsets[indices] + _HEADER, offsets[indices + 1]
        gaps = starts[1:] - stops[:-1]
        cuts = (np.flatnonzero((gaps < 0) | (gaps > _SKIPPABLE)) + 1).tolist()
        begin, end = starts.tolist(), stops.tolist()
        payloads, footers = [], []
        with open(self.path, "rb", buffering=0) as file:
            for first, last in zip([0, *cuts], [*cuts, len(begin)], strict=True):
                base = begin[first]
                block = self._read_exactly(file, base, end[last - 1] - base)
                for row in range(first, last):
                    footer = end[row] - base - _FOOTER
                    payloads.append(block[begin[row] - base : footer])
                    footers.append(block[footer : footer + _FOOTER])
        computed = _mask(np.fromiter(map(google_crc32c.value, payloads), np.int64, len(payloads)))
        wrong = np.flatnonzero(computed != np.frombuffer(b"".join(footers), "<u4"))
        if wrong.size:
            raise self._damaged(begin[wrong[0]] - _HEADER, "the record there fails its checksum")
        return payloads

    def _index(self) -> np.ndarray:
        """Where each record starts, and then the size of the file."""
        with self._lock:
            if self._offsets is None:
                with open(self.path, "rb", buffering=0) as file:
                    self._offsets = self._scan(file)
            return self._offsets

    def _scan(self, file: io.FileIO) -> np.ndarray:
        size = os.fstat(file.fileno()).st_size
        offsets = array.array("q", [0])
        strides: dict[bytes, int] = {}  # Lengths recur, and a look-up is cheaper than a checksum.
        block, base, offset, stride = b"", 0, 0, 0
        while offset < size:
            if offset + _HEADER > size:
                raise self._damaged(offset, "the file ends inside the record there")
            if offset + _HEADER > base + len(block):
                wanted = _HEADER if stride > _SKIPPABLE else min(_BLOCK, size - offset)
                block, base = self._read_exactly(file, offset, wanted), offset
            header = block[offset - base : offset - base + _HEADER]
            if header not in strides:
                if _checksum(header[:8]) != header[8:]:
                    raise self._damaged(offset, "the record length there fails its checksum")
                strides[header] = _HEADER + int.from_bytes(header[:8], "little") + _FOOTER
            stride = strides[header]
            if offset + stride > size:
                raise self._damaged(offset, "the file ends inside the record there")
            offset += stride
            offsets.append(offset)
        return np.array(offsets, np.int64)

    def _read_exactly(self, file: io.FileIO, offset: int, size: int) -> bytes:
        file.seek(offset)
        data = file.read(size)
        while len(data) < size:
            more = file.read(size - len(data))
            if not more:
                raise self._damaged(offset + len(data), "the file ends there, inside a record")
            data += more
        return data

    def _damaged(self, offset: int, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged at offset {offset}: {cause}.")
