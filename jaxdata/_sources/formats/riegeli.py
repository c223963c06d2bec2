"""Checks the sizes that an ArrayRecord file declares, since its library allocates any of them.

The file is a run of chunks, each a header and a group of records. Every 64 KiB, a block header
interrupts whatever lies there. Positions here leave the block headers out.
"""

import os
import struct
from typing import IO

from jaxdata._storage import limits

_BLOCK, _BLOCK_HEADER = 1 << 16, 24
_USABLE = _BLOCK - _BLOCK_HEADER
_HEADER = struct.Struct("<8xQ8xQQ")  # The stored size, the type and count, and the decoded size.


def check_sizes(name: str, path: str) -> None:
    """Raises `limits.Refused` for a group that is too large. Damage is left to the library."""
    with open(path, "rb") as file:
        position, end = 0, _position(os.fstat(file.fileno()).st_size)
        while position + _HEADER.size <= end:
            stored, tagged, decoded = _HEADER.unpack(_read(file, position, _HEADER.size))
            data, count = position + _HEADER.size, tagged >> 8
            offset = position + _BLOCK_HEADER * -(-position // _USABLE)
            if data + stored > end:
                return
            try:
                _check(name, offset, stored, decoded, count)
            except limits.Refused:
                if tagged & 0xFF == ord("t") or _decoded_size(file, data, stored) == decoded:
                    raise
            # A chunk is padded to at least one byte for each record.
            position = max(data + stored, _position(offset + count))


def _check(name: str, offset: int, stored: int, decoded: int, count: int) -> None:
    if decoded > min(limits.RECORD_BYTES, limits.FREE_EXPANSION_BYTES, limits.ROW_GROUP_BYTES):
        where = f"{name}, at offset {offset},"
        limits.check_record(where, decoded // max(count, 1))
        if decoded > min(
            limits.ROW_GROUP_BYTES, max(limits.FREE_EXPANSION_BYTES, limits.EXPANSION * stored)
        ):
            raise limits.Refused(
                f"{where} has a group of records that would grow from {stored:,} to {decoded:,} "
                "bytes, which is past the limit. Write the file with a smaller group_size."
            )


def _decoded_size(file: IO[bytes], data: int, stored: int) -> int:
    """The size as the data itself gives it. If the header differs, one of them is damaged."""
    head = _read(file, data, 11)
    sizes, used = _varint(head[1:])
    values = 1 + used + sizes
    if values > stored or not head[0]:
        return stored - values
    return _varint(_read(file, data + values, 10))[0]


def _varint(data: bytes) -> tuple[int, int]:
    used = next((at + 1 for at, byte in enumerate(data) if byte < 128), len(data))
    return sum((byte & 127) << 7 * at for at, byte in enumerate(data[:used])), used


def _position(offset: int) -> int:
    return offset // _BLOCK * _USABLE + max(offset % _BLOCK - _BLOCK_HEADER, 0)


def _read(file: IO[bytes], position: int, size: int) -> bytes:
    block, inside = divmod(position, _USABLE)
    file.seek(block * _BLOCK + _BLOCK_HEADER + inside)
    if inside + size <= _USABLE:
        return file.read(size)
    data, cut = file.read(size + _BLOCK_HEADER), _USABLE - inside
    return data[:cut] + data[cut + _BLOCK_HEADER :]
