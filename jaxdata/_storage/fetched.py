"""Keeps the very bytes that were fetched of a remote file, in the lasting folder.

Blocks of a fixed size would make each host fetch its neighbours' records too. So an entry is a
sparse copy of one segment of a file, and after it a table of the pieces that it holds: their start,
stop and checksum. Writers need no lock, as they only append rows and write the same bytes to the
same places. The checksum covers the file's version, so whatever happened to an entry, it gives the
right bytes or none.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._storage import cache

SEGMENT = 1 << 23
_PIECE = 1 << 15
_ROW = np.dtype([("start", "<u4"), ("stop", "<u4"), ("check", "<u4")])
_BINARY = getattr(os, "O_BINARY", 0)

Span = tuple[int, int]


def get(key: str, size: int, spans: Sequence[Span]) -> list[tuple[int, bytes]]:
    """The start and the bytes of what is kept within or around the rising `spans`, in order."""
    found: list[tuple[int, bytes]] = []
    for base, inner in _by_segment(spans):
        if path := cache.entry(f"{key} {base}", cache.FETCHED):
            with contextlib.suppress(OSError):
                try:
                    found += _read(path, key, base, min(SEGMENT, size - base), inner)
                    os.utime(path)
                except ValueError:
                    os.remove(path)
    return found


def put(key: str, size: int, pieces: Sequence[tuple[int, bytes]], since: float) -> None:
    """`since` is as in `cache.reserve`."""
    if not pieces or not cache.entry(key):
        return
    if not cache.reserve(sum(len(data) + len(data) // 2048 + 4096 for _, data in pieces), since):
        return
    for start, data in pieces:
        for base, [(low, high)] in _by_segment([(start, start + len(data))]):
            if path := cache.entry(f"{key} {base}", cache.FETCHED):
                with contextlib.suppress(OSError):
                    part = data[base + low - start : base + high - start]
                    _write(path, key, base, min(SEGMENT, size - base), low, part)


def _by_segment(spans: Sequence[Span]) -> Iterator[tuple[int, list[Span]]]:
    segments: dict[int, list[Span]] = {}
    for start, stop in spans:
        for base in range(start - start % SEGMENT, stop, SEGMENT):
            segments.setdefault(base, []).append((max(start - base, 0), min(stop - base, SEGMENT)))
    return iter(segments.items())


def _checksum(key: str, offset: int, data: bytes) -> int:
    import google_crc32c  # Slow to import.

    return google_crc32c.extend(zlib.crc32(f"{key} {offset}".encode()), data)


def _read(path: str, key: str, base: int, end: int, spans: list[Span]) -> list[tuple[int, bytes]]:
    with open(path, "rb", buffering=0) as file:
        file.seek(end + 1)
        table = file.readall()
        rows = np.frombuffer(table, _ROW, len(table) // _ROW.itemsize)
        if (rows["stop"] - rows["start"] - 1 >= _PIECE).any():
            raise ValueError
        starts, stops = np.array(spans).T
        # A piece is wanted if the first span that ends after its start begins before its stop.
        wanted = (
            np.append(starts, SEGMENT)[stops.searchsorted(rows["start"], "right")] < rows["stop"]
        )
        found = []
        for start, stop, check in sorted(set(rows[wanted].tolist())):
            file.seek(start)
            data = file.read(stop - start)
            if _checksum(key, base + start, data) != check:
                raise ValueError
            found.append((base + start, data))
        return found


def _write(path: str, key: str, base: int, end: int, start: int, data: bytes) -> None:
    pieces = ((start + at, data[at : at + _PIECE]) for at in range(0, len(data), _PIECE))
    rows = [(at, at + len(piece), _checksum(key, base + at, piece)) for at, piece in pieces]
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | _BINARY, 0o600), "wb") as file:
        file.seek(start)
        file.write(data)
        file.seek(end)
        file.write(b"\n")  # Rows are appended after it.
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | _BINARY), "ab") as file:
        if torn := (file.tell() - end - 1) % _ROW.itemsize:  # As a full disk leaves a row.
            file.truncate(file.tell() - torn)
        file.write(np.array(rows, _ROW).tobytes())
