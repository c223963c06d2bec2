"""The container under ArrayRecord: a run of chunks, each a header and a group of records.

Every 64 KiB, a block header interrupts whatever lies there. An *offset* counts those, and a
*position* does not.

The `array_record` package opens only local files, and holds a descriptor and the whole index of
each. So chunks are fetched like any other bytes, and laid into a small file of their own, which
the package checks and decodes.
"""

import errno
import re
import struct
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._sources.formats.highway import digest

BLOCK = 1 << 16
FIRST = 64
"""The offset of the first chunk after the signature."""
HEADER = struct.Struct("<8xQ8xBIxxxQ")
"""A chunk's stored size, type, count of records and decoded size."""

_BLOCK_HEADER = 24
_USABLE = BLOCK - _BLOCK_HEADER
_MAGIC = 0x71930E704FDAE05E


def chunk_at(offset: int, data: bytes) -> bytes:
    """The bytes that were read from `offset` on, without block headers."""
    first = -offset % BLOCK
    if len(data) <= first:
        return data
    view, blocks = memoryview(data), range(first, len(data), BLOCK)
    return b"".join([view[:first], *(view[at + _BLOCK_HEADER : at + BLOCK] for at in blocks)])


def has_sound_header(chunk: bytes) -> bool:
    return digest(chunk[8 : HEADER.size]) == chunk[:8]


def varints(data: bytes) -> np.ndarray:
    """All the numbers of protobuf messages that hold nothing else, with their tags."""
    codes = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(np.append(True, codes < 128))
    shifts = np.arange(len(codes)) - np.repeat(starts[:-1], np.diff(starts))
    return np.add.reduceat((codes & 127).astype(np.int64) << 7 * shifts, starts[:-1])


def decoded_sizes(file: memoryview, offsets: np.ndarray) -> np.ndarray:
    """What the headers of the chunks at those offsets say."""
    inner, starts = np.arange(HEADER.size - 8, HEADER.size), offsets[:, None]
    places = starts + inner + _BLOCK_HEADER * (inner >= -starts % BLOCK)
    return np.frombuffer(file, np.uint8)[places].view("<u8")


def reader(path: str) -> Any:
    """The package's. Its failures are RuntimeErrors."""
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise ImportError("ArrayRecord needs its package: pip install array-record.") from error
    options = "readahead_buffer_size:0,max_parallelism:0"
    found = ArrayRecordReader(path, options, file_reader_buffer_size=1 << 15)
    if not found.ok():
        found.close()  # Raises with the cause.
    return found


def decode(
    chunks: Sequence[bytes], counts: Sequence[int], which: Sequence[int], rows: Sequence[int]
) -> list[bytes]:
    """For each i, record `rows[i]` of `chunks[which[i]]`. Damage is a ValueError."""
    group, parts, offset = max(counts), [bytes(FIRST)], FIRST
    # The package takes the size of every group from the first, and reads only what it is asked.
    about = b"\x08\x01\x10" + _varint(len(chunks)) + b"\x18" + _varint(len(chunks) * group)
    footer = [b"\n" + _varint(len(about)) + about]
    for chunk, count in zip(chunks, counts, strict=True):
        footer.append(b"\x08" + _varint(offset))
        offset = _lay(parts, offset, chunk, count)
    footer[1] += b"\x18" + _varint(group)
    last = -(-_lay(parts, offset, _chunk_of(footer), len(footer)) // BLOCK) * BLOCK
    postscript = _chunk_of([b"\x08" + _varint(offset) + b"\x10" + _varint(_MAGIC)])
    with tempfile.TemporaryFile() as file:
        file.writelines(parts)
        file.seek(last)
        _lay(parts := [], last, postscript, 1)
        file.writelines(parts)
        file.truncate(last + BLOCK)
        try:
            numbers = [at * group + row for at, row in zip(which, rows, strict=True)]
            return reader(f"/dev/fd/{file.fileno()}").read(numbers)
        except RuntimeError as error:
            if re.search(r"\b(p?read|open|fstat|lseek)\(\) failed", str(error)):
                raise OSError(errno.EIO, f"Cannot read a temporary file: {error}") from None
            raise ValueError(re.split(r"[;(]", str(error))[0].strip(". ")) from None


def _lay(parts: list[bytes], offset: int, chunk: bytes, count: int) -> int:
    """Adds the chunk as it is stored at `offset`, and returns where it ends."""
    room = -offset % BLOCK
    if count <= len(chunk) <= room:
        parts.append(chunk)
        return offset + len(chunk)
    # A chunk is padded to at least one byte for each record.
    start = _position(offset)
    stop = max(start + len(chunk), _position(offset + count))
    chunk, end = chunk.ljust(stop - start, b"\0"), stop + _BLOCK_HEADER * -(-stop // _USABLE)
    parts.append(chunk[:room])
    for at, block in enumerate(range(offset + room, end, BLOCK)):
        header = struct.pack("<QQ", block - offset, end - block)
        parts += digest(header) + header, chunk[room + at * _USABLE : room + (at + 1) * _USABLE]
    return end


def _chunk_of(records: list[bytes]) -> bytes:
    """Not compressed. Each record is shorter than 128 bytes."""
    data = b"".join([b"\0", _varint(len(records)), bytes(map(len, records)), *records])
    kind, size = len(records) << 8 | ord("r"), sum(map(len, records))
    header = struct.pack("<Q8sQQ", len(data), digest(data), kind, size)
    return digest(header) + header + data


def _varint(number: int) -> bytes:
    found = []
    while number > 127:
        found.append(number & 127 | 128)
        number >>= 7
    return bytes([*found, number])


def _position(offset: int) -> int:
    return offset // BLOCK * _USABLE + max(offset % BLOCK - _BLOCK_HEADER, 0)
