"""The bytes of remote files: from the lasting folder, or else fetched and kept there.

Blocks of a fixed size would make each host fetch its neighbours' records too. So an entry in the
folder is a sparse copy of one segment of a file, and after it a table of the pieces that it holds:
their start, stop and checksum. Writers need no lock, as they only append rows and write the same
bytes to the same places. The checksum covers the file's version, so whatever happened to an entry,
it gives the right bytes or none.
"""

import bisect
import collections
import contextlib
import functools
import hashlib
import itertools
import operator
import os
import sys
import threading
import zlib
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future

import numpy as np

from jaxdata._storage import cache, remote, urls

AHEAD_BYTES = 1 << 28
"""How far all the open streams of a process read ahead together."""

_FIRST_BYTES, _REQUEST_BYTES = 1 << 16, 1 << 22
_LEAST_AHEAD, _MOST_AHEAD = 1 << 17, 1 << 25
_WASTE = 0.05  # The share of bytes that may be fetched only to save requests.
_HEAD_BYTES, _HEADS = 1 << 16, 512
_SEGMENT, _PIECE = 1 << 23, 1 << 15
_ROW = np.dtype([("start", "<u4"), ("stop", "<u4"), ("check", "<u4")])
_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)

Span = tuple[int, int]
Pieces = list[tuple[int, bytes]]
"""Some bytes of a file, each after its offset, in rising order."""

# Readers look at the start of a file several times, and the lasting folder may be full.
_heads: collections.OrderedDict[str, bytes] = collections.OrderedDict()
_heads_lock = threading.Lock()
_streams: set[remote.Download] = set()
_start = operator.itemgetter(0)


class File:
    """One version of a remote file. If its store was not asked about it, nothing is kept."""

    def __init__(self, url: urls.Url) -> None:
        found = url.found or urls.Found(False)
        self.url, self.end = url, sys.maxsize if found.size is None else found.size
        # A web server's tag may be a mere size and time, and is for one asker's answer alone.
        place = url.access.asker() if urls.is_web(url) else url.access.place()
        version = str(url), place, found.size, found.marks, found.nonce, bool(url.found)
        self.key = hashlib.sha256(ascii(version).encode()).hexdigest()
        self.lasts = found.size is not None and not url.startswith("memory://")

    def kept(self, spans: Sequence[Span]) -> Pieces:
        """What is at hand within or around the rising `spans`."""
        pieces = [(0, head := _heads.get(self.key, b""))]
        if self.lasts and spans[-1][1] > len(head):
            for base, inner in _by_segment(spans).items():
                with contextlib.suppress(OSError):
                    pieces += self._read(base, inner)
        outer, end = [], 0
        for start, data in sorted(pieces, key=_start):
            if start + len(data) > end:
                outer.append((start, data))
                end = start + len(data)
        return outer

    def write(self, start: int, data: bytes) -> None:
        for base, [(low, high)] in _by_segment([(start, start + len(data))]).items():
            with contextlib.suppress(OSError):
                self._write(base, low, data[base + low - start : base + high - start])

    def _entry(self, base: int) -> tuple[str, int]:
        """A segment's path, which is empty if it can have none, and where its table begins."""
        path = cache.entry(f"{self.key} {base}", cache.FETCHED)
        return path or "", min(_SEGMENT, self.end - base) + 1

    def _checksum(self, offset: int, data: bytes) -> int:
        import google_crc32c  # Slow to import.

        return google_crc32c.extend(zlib.crc32(f"{self.key} {offset}".encode()), data)

    def _read(self, base: int, spans: list[Span]) -> Pieces:
        (path, table_start), (starts, stops), pieces = self._entry(base), np.array(spans).T, []
        with open(path, "rb", buffering=0) as file:
            file.seek(table_start)
            table = file.readall()
            rows = np.frombuffer(table, _ROW, len(table) // _ROW.itemsize)
            # A piece is wanted if the first span that ends after its start begins before its stop.
            firsts = np.append(starts, _SEGMENT)[stops.searchsorted(rows["start"], "right")]
            is_sound = (rows["stop"] - rows["start"] - 1 < _PIECE).all()
            for start, stop, check in set(rows[firsts < rows["stop"]].tolist()) if is_sound else ():
                file.seek(start)
                pieces.append((base + start, file.read(stop - start)))
                is_sound = is_sound and self._checksum(*pieces[-1]) == check
        if not is_sound:
            os.remove(path)
            return []
        os.utime(path)
        return pieces

    def _write(self, base: int, start: int, data: bytes) -> None:
        path, table_start = self._entry(base)
        pieces = ((start + at, data[at : at + _PIECE]) for at in range(0, len(data), _PIECE))
        rows = [(at, at + len(piece), self._checksum(base + at, piece)) for at, piece in pieces]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, _WRITE | os.O_CREAT, 0o600), "wb") as file:
            file.seek(start)
            file.write(data)
            file.seek(table_start - 1)
            file.write(b"\n")  # Rows are appended after it.
        with open(os.open(path, _WRITE | os.O_APPEND), "ab") as file:
            if torn := (file.tell() - table_start) % _ROW.itemsize:  # As a full disk leaves a row.
                file.truncate(file.tell() - torn)
            file.write(np.array(rows, _ROW).tobytes())


def read(requests: Sequence[tuple[File, int, int]]) -> list[bytes]:
    """The bytes from each start to its stop, or to the end of the file."""
    wanted = [(file, start, min(stop, file.end)) for file, start, stop in requests]
    kept = {file: file.kept(spans) for file, spans in _by_file(wanted).items()}
    begun = [_cut(kept.get(file, []), start, stop) for file, start, stop in wanted]
    rest = [(f, at + len(data), stop) for (f, at, stop), data in zip(wanted, begun, strict=True)]
    new = fetch(_by_file(rest))
    return [
        data + _cut(new.get(f, []), *span) for (f, *span), data in zip(rest, begun, strict=True)
    ]


def fetch(wanted: dict[File, list[Span]]) -> dict[File, Pieces]:
    """Asks the stores for all the rising spans at once, and keeps what they send."""
    asked = {file: _as_requests(spans, file.end) for file, spans in wanted.items()}
    downloads = {file: remote.Download(file.url) for file in asked}
    calls = [functools.partial(downloads[f].read, *span) for f in asked for span in asked[f]]
    try:
        answers = iter(remote.each(calls))
    finally:
        for download in downloads.values():
            download.close()
    new = {file: [(start, next(answers)) for start, _ in spans] for file, spans in asked.items()}
    _keep([(file, *piece) for file, pieces in new.items() for piece in pieces])
    return new


def blocks(file: File, at: int, glance: bool) -> Generator[bytes, None, None]:
    """The bytes from `at` on. It is as far ahead as thrice what it has given, within bounds.

    A `glance` at the start of a file reads nothing ahead.
    """
    access, start, asked, download = file.url.access, at, at, remote.Download(file.url)
    least = _REQUEST_BYTES if access.reads_through else _FIRST_BYTES
    ahead: collections.deque[tuple[bytes, Future[bytes] | None, int]] = collections.deque()
    _streams.add(download)
    try:
        while at < file.end:
            most = min(max(AHEAD_BYTES // len(_streams), _LEAST_AHEAD), _MOST_AHEAD)
            window = _FIRST_BYTES if glance else min(max(3 * (at - start), least), most)
            step = min(max(window // 4, min(window, 4 * _FIRST_BYTES)), _REQUEST_BYTES)
            while asked < file.end and asked + step <= at + window:
                stop = min(asked + step, file.end)
                data = _cut(file.kept([(asked, stop)]), asked, stop)
                gap, asked = asked + len(data), stop
                ahead.append(
                    (data, remote.start(download.read(gap, stop)) if gap < stop else None, stop)
                )
                if gap == stop:
                    break  # What is kept takes no time to get.
            data, future, stop = ahead.popleft()
            if future:
                [new] = remote.results([future])
                _keep([(file, at + len(data), new)])
                data += new
            if not at:
                _keep_head(file.key, data[:_HEAD_BYTES])
            at += len(data)
            if data:
                yield data
            if at < stop:
                return
    finally:
        _streams.discard(download)
        access.reads_through = access.reads_through if glance else at == file.end
        for future in filter(None, (future for _, future, _ in ahead)):
            future.cancel()
        download.close()


def _keep(pieces: list[tuple[File, int, bytes]]) -> None:
    if (pieces := [piece for piece in pieces if piece[0].lasts]) and cache.entry(""):
        size = sum(len(data) + len(data) // 2048 + 4096 for _, _, data in pieces)
        if cache.reserve(size, min(file.url.access.made for file, _, _ in pieces)):
            for file, start, data in pieces:
                file.write(start, data)


def _keep_head(key: str, data: bytes) -> None:
    with _heads_lock:
        _heads[key] = data
        if len(_heads) > _HEADS:
            _heads.popitem(last=False)


def _by_file(requests: Iterable[tuple[File, int, int]]) -> dict[File, list[Span]]:
    files = collections.defaultdict(list)
    for file, start, stop in requests:
        if start < stop:
            files[file].append((start, stop))
    return {file: _merged(spans) for file, spans in files.items()}


def _by_segment(spans: Sequence[Span]) -> dict[int, list[Span]]:
    segments = collections.defaultdict(list)
    for start, stop in spans:
        for base in range(start - start % _SEGMENT, stop, _SEGMENT):
            segments[base].append((max(start - base, 0), min(stop - base, _SEGMENT)))
    return segments


def _merged(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] <= gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def _as_requests(spans: list[Span], end: int) -> list[Span]:
    """Joins spans across the narrowest gaps that may be wasted, and divides long ones."""
    spare, widest = _WASTE * sum(stop - start for start, stop in spans), 0
    gaps = collections.Counter(b[0] - a[1] for a, b in itertools.pairwise(spans))
    for gap, count in sorted(gaps.items()):
        if (spare := spare - gap * count) >= 0:
            widest = gap
    step = end if end == sys.maxsize else _REQUEST_BYTES  # A file of unknown size comes in one.
    joined = _merged(spans, widest)
    return [(at, min(at + step, stop)) for start, stop in joined for at in range(start, stop, step)]


def _cut(pieces: Pieces, start: int, stop: int) -> bytes:
    """What the pieces have from `start` on, up to `stop` or their first gap."""
    parts, number = [], max(bisect.bisect_right(pieces, start, key=_start) - 1, 0)
    while number < len(pieces) and (at := pieces[number][0]) <= start < stop:
        parts.append(pieces[number][1][start - at : stop - at])
        start, number = start + len(parts[-1]), number + 1
    return b"".join(parts)
