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

BLOCK = 1 << 16
FIRST = 64
"""The offset of the first chunk after the signature."""
HEADER = struct.Struct("<8xQ8xBIxxxQ")
"""A chunk's stored size, type, count of records and decoded size."""

_BLOCK_HEADER = 24
_USABLE = BLOCK - _BLOCK_HEADER
_MAGIC = 0x71930E704FDAE05E

_M32, _M64 = 2**32 - 1, 2**64 - 1
_KEY = struct.unpack("<4Q", b"Riegeli/records\n" * 2)
_MUL0 = (0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3)
_MUL1 = (0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377)
_LANES = struct.Struct("<4Q")
_ZIPPER = (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)
_ZIPPED = bytes(half + at for half in (0, 16) for at in _ZIPPER).translate


def chunk_at(offset: int, data: bytes) -> bytes:
    """The bytes that were read from `offset` on, without block headers."""
    first = -offset % BLOCK
    if len(data) <= first:
        return data
    view, blocks = memoryview(data), range(first, len(data), BLOCK)
    return b"".join([view[:first], *(view[at + _BLOCK_HEADER : at + BLOCK] for at in blocks)])


def has_sound_header(chunk: bytes) -> bool:
    return _hash(chunk[8 : HEADER.size]) == chunk[:8]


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
        parts += _hash(header) + header, chunk[room + at * _USABLE : room + (at + 1) * _USABLE]
    return end


def _chunk_of(records: list[bytes]) -> bytes:
    """Not compressed. Each record is shorter than 128 bytes."""
    data = b"".join([b"\0", _varint(len(records)), bytes(map(len, records)), *records])
    kind, size = len(records) << 8 | ord("r"), sum(map(len, records))
    header = struct.pack("<Q8sQQ", len(data), _hash(data), kind, size)
    return _hash(header) + header + data


def _varint(number: int) -> bytes:
    found = []
    while number > 127:
        found.append(number & 127 | 128)
        number >>= 7
    return bytes([*found, number])


def _position(offset: int) -> int:
    return offset // BLOCK * _USABLE + max(offset % BLOCK - _BLOCK_HEADER, 0)


def _swapped(lane: int) -> int:
    return (lane >> 32 | lane << 32) & _M64


def _hash(data: bytes) -> bytes:
    """The 64-bit HighwayHash, with Riegeli's key. It is slow, and meant for headers."""
    mul0, mul1 = list(_MUL0), list(_MUL1)
    v0 = [mul ^ key for mul, key in zip(mul0, _KEY, strict=True)]
    v1 = [mul ^ _swapped(key) for mul, key in zip(mul1, _KEY, strict=True)]

    def update(*lanes: int) -> None:
        for i, lane in enumerate(lanes):
            v1[i] = high = (v1[i] + mul0[i] + lane) & _M64
            mul0[i] ^= (high & _M32) * (v0[i] >> 32)
            v0[i] = low = (v0[i] + mul1[i]) & _M64
            mul1[i] ^= (low & _M32) * (high >> 32)
        for to, other in ((v0, v1), (v1, v0)):
            a, b, c, d = _LANES.unpack(_ZIPPED(_LANES.pack(*other) * 8))
            to[:] = (to[0] + a) & _M64, (to[1] + b) & _M64, (to[2] + c) & _M64, (to[3] + d) & _M64

    left = len(data) % 32
    for lanes in _LANES.iter_unpack(data[: len(data) - left]):
        update(*lanes)
    if left:
        v0[:] = ((lane + (left << 32) + left) & _M64 for lane in v0)
        halves = struct.unpack("<8I", _LANES.pack(*v1))
        turned = ((half << left | half >> 32 - left) & _M32 for half in halves)
        v1[:] = _LANES.unpack(struct.pack("<8I", *turned))
        words, odd = data[-left:][: left & ~3], data[-left:][left & ~3 :]
        three = odd and bytes([odd[0], odd[len(odd) >> 1], odd[-1]])
        packet = words.ljust(28, b"\0") + data[-4:] if left & 16 else words.ljust(16, b"\0") + three
        update(*_LANES.unpack(packet.ljust(32, b"\0")))
    for _ in range(4):
        update(*map(_swapped, v0[2:] + v0[:2]))
    return ((v0[0] + v1[0] + mul0[0] + mul1[0]) & _M64).to_bytes(8, "little")
