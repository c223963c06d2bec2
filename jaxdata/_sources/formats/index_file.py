"""The stored form of indexes: a header, and then pages that are each checked as they are read.

docs/indexes.md describes the format. Whatever fails a check counts as absent.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_MAGIC = b"jaxdata index 1\n"
_SEAL = struct.Struct("<16sQI")
PAGE = 4096
STORED_PAGE = PAGE + 4


class Entry(NamedTuple):
    """What is known of one file of records without a look at its pages."""

    records: int
    facts: dict[str, Any]
    """JSON, which the file's format gives a meaning."""
    pages: int


def sealed(payload: bytes) -> bytes:
    packed = zlib.compress(payload, 1)
    return _SEAL.pack(_MAGIC, len(packed), zlib.crc32(packed)) + packed


def sealed_size(head: bytes) -> int:
    """Of the sealed bytes that begin with `head`. It is 0 for anything else."""
    whole = len(head) >= _SEAL.size and head.startswith(_MAGIC)
    return _SEAL.size + _SEAL.unpack_from(head)[1] if whole else 0


def unsealed(data: bytes) -> bytes | None:
    packed = data[_SEAL.size : sealed_size(data)]
    sound = packed and zlib.crc32(packed) == _SEAL.unpack_from(data)[2]
    return zlib.decompress(packed) if sound else None


def header(entries: Mapping[str, Entry]) -> bytes:
    """The pages of each entry follow it, in the same order."""
    return sealed(json.dumps(entries, separators=(",", ":")).encode())


def entries(data: bytes) -> dict[str, tuple[Entry, int]]:
    """Those of the file that begins with `data`, by key, each with the offset of its first page."""
    found, start = {}, sealed_size(data)
    for key, fields in json.loads(unsealed(data) or "{}").items():
        found[key] = (entry := Entry(*fields)), start
        start += entry.pages * STORED_PAGE
    return found


def paged(body: bytes) -> list[bytes]:
    return [body[start : start + PAGE].ljust(PAGE, b"\0") for start in range(0, len(body), PAGE)]


def stored(key: str, pages: Iterable[bytes]) -> bytes:
    return b"".join(page + _checksum(key, number, page) for number, page in enumerate(pages))


def checked_page(key: str, number: int, data: bytes) -> bytes | None:
    page = data[:PAGE]
    return page if data[PAGE:] == _checksum(key, number, page) else None


def _checksum(key: str, number: int, page: bytes) -> bytes:
    """It also fails for a sound page that is another's, as after the file was written again."""
    own = f"{key} {number}".encode(errors="surrogateescape")
    return zlib.crc32(page, zlib.crc32(own)).to_bytes(4, "little")
