"""The bytes of remote files: from the lasting folder, or else fetched and kept there."""

import bisect
import collections
import contextlib
import functools
import hashlib
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from jaxdata._storage import fetched, remote
from jaxdata._storage.fetched import Span
from jaxdata._storage.urls import Url, is_web

AHEAD_BYTES = 1 << 28
"""How far all the open streams of a process read ahead together."""

_FIRST_BYTES = 1 << 16
_REQUEST_BYTES = 1 << 22
_LEAST_AHEAD, _MOST_AHEAD = 1 << 17, 1 << 25
_WASTE = 0.05  # The share of bytes that may be fetched only to save requests.
_HEAD_BYTES, _HEADS_BYTES, _HEADS = 1 << 20, 1 << 25, 512

Pieces = list[tuple[int, bytes]]

# Readers look at the start of a file several times, and the lasting folder may be full.
_heads: collections.OrderedDict[str, bytes] = collections.OrderedDict()
_heads_lock = threading.Lock()
_streams: "weakref.WeakSet[Cursor]" = weakref.WeakSet()


class File:
    """One version of a remote file."""

    def __init__(self, url: Url) -> None:
        assert url.found is not None
        self.url, self.size = url, url.found.size
        # A web server's tag may be a mere size and time, and is for one asker's answer alone.
        place = url.access.asker() if is_web(url) else url.access.place()
        version = str(url), place, self.size, url.found.marks, url.found.nonce
        self.key = hashlib.sha256(ascii(version).encode()).hexdigest()
        self._lasts = self.size is not None and not url.startswith("memory://")

    def kept(self, spans: Sequence[Span]) -> Pieces:
        head = [(0, data)] if spans[0][0] < len(data := _heads.get(self.key, b"")) else []
        if not self._lasts or (head and spans[-1][1] <= len(data)):
            return head
        return sorted(head + fetched.get(self.key, self.size or 0, spans))

    def keep(self, pieces: Pieces) -> None:
        if self._lasts:
            fetched.put(self.key, self.size or 0, pieces, self.url.access.made)

    def keep_head(self, start: int, data: bytes) -> None:
        with _heads_lock:
            if start == len(head := _heads.get(self.key, b"")) <= _HEAD_BYTES - len(data):
                _heads[self.key] = head + data
                while len(_heads) > _HEADS or sum(map(len, _heads.values())) > _HEADS_BYTES:
                    _heads.popitem(last=False)


def read(requests: Sequence[tuple[File, int, int]]) -> list[bytes]:
    """The bytes from each start to its stop, or to the end of the file."""
    wanted: dict[str, tuple[File, list[Span]]] = {}
    for file, start, stop in requests:
        if start < (stop := min(stop, sys.maxsize if file.size is None else file.size)):
            wanted.setdefault(file.key, (file, []))[1].append((start, stop))
    pieces, missing, downloads = {}, {}, {}
    for key, (file, spans) in wanted.items():
        pieces[key] = file.kept(spans := _merged(spans))
        if gaps := _gaps(spans, pieces[key]):
            missing[key] = _as_requests(gaps) if file.size is not None else gaps
            downloads[key] = remote.Download(file.url)
    calls = [functools.partial(downloads[k].read, *span) for k in missing for span in missing[k]]
    try:
        answers = iter(remote.each(calls))
    finally:
        for download in downloads.values():
            download.close()
    for key, spans in missing.items():
        wanted[key][0].keep(new := [(start, next(answers)) for start, _ in spans])
        pieces[key] = sorted(pieces[key] + new)
    pieces = {key: _disjoint(own) for key, own in pieces.items()}
    return [_cut(pieces.get(file.key, []), start, stop) for file, start, stop in requests]


def whole(urls: Sequence[Url]) -> list[bytes]:
    """Files of which nothing is known, in one request each."""

    async def get(download: remote.Download) -> bytes:
        with contextlib.closing(download):
            return await download.read(0, sys.maxsize)

    return remote.each([functools.partial(get, remote.Download(url)) for url in urls])


def probe(url: Url) -> None:
    """Learns whether the server sends parts of the file."""
    if url.found and url.found.size:
        with contextlib.closing(remote.Download(url)) as download:
            remote.each([lambda: download.read(0, 1)])


class Cursor:
    """Reads on from an offset. It is as far ahead as thrice what it has given, within bounds.

    A `glance` at the start of a file reads nothing ahead.
    """

    def __init__(self, file: File, start: int, glance: bool) -> None:
        self._glance = glance
        self._file, self._asked, self._given = file, start, 0
        self._end = sys.maxsize if file.size is None else file.size
        self._download: remote.Download | None = None
        self._ahead: collections.deque[tuple[Span, Pieces, dict[int, Future[bytes]]]]
        self._ahead = collections.deque()
        self._first = _REQUEST_BYTES if file.url.access.reads_through else 0
        self.at = start
        _streams.add(self)

    def next(self, wanted: int) -> bytes:
        """The next bytes, and none at the end."""
        most = min(max(AHEAD_BYTES // max(len(_streams), 1), _LEAST_AHEAD), _MOST_AHEAD)
        window = max(min(max(3 * self._given, self._first), most), _FIRST_BYTES)
        step = min(max(window // 4, min(window, 4 * _FIRST_BYTES)), _REQUEST_BYTES)
        if self._glance:
            window = step = min(max(wanted, _FIRST_BYTES), _REQUEST_BYTES)
        while self._asked < self._end and self._asked + step <= self.at + window:
            if not self._ask(min(self._asked + step, self._end)):
                break  # What is kept takes no time to get.
        if not self._ahead:
            return b""
        (start, stop), kept, futures = self._ahead[0]
        self._file.keep(new := list(zip(futures, remote.results([*futures.values()]), strict=True)))
        self._ahead.popleft()
        data = _cut(_disjoint(sorted(kept + new)), start, stop)
        if self._glance or not start:
            self._file.keep_head(start, data)
        self.at, self._given = start + len(data), self._given + len(data)
        if self.at < stop:
            self.close()
        return data

    def reaches(self, offset: int) -> bool:
        """Whether to read on is a better way there than to start anew."""
        found = self._file.url.found
        return self.at <= offset and (offset <= self._asked or not (found and found.ranged))

    def close(self) -> None:
        if self in _streams and not self._glance:
            self._file.url.access.reads_through = self.at == self._file.size
        self._end = self.at
        _streams.discard(self)
        while self._ahead:
            for future in self._ahead.pop()[2].values():
                future.cancel()
        if self._download:
            self._download.close()

    def _ask(self, stop: int) -> bool:
        """Whether it took a request."""
        span, futures = (self._asked, stop), {}
        kept = self._file.kept([span])
        for gap in _as_requests(_gaps([span], kept), waste=1):
            self._download = self._download or remote.Download(self._file.url)
            futures[gap[0]] = remote.start(self._download.read(*gap))
        self._ahead.append((span, kept, futures))
        self._asked = stop
        return bool(futures)


def _merged(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] <= gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def _gaps(spans: Sequence[Span], pieces: Pieces) -> list[Span]:
    """What the pieces lack of the spans."""
    held = _merged((start, start + len(data)) for start, data in pieces)
    stops, gaps = [stop for _, stop in held], []
    for at, stop in spans:
        number = bisect.bisect_right(stops, at)
        while at < stop:
            low, high = held[number] if number < len(held) else (stop, stop)
            if at < low:
                gaps.append((at, min(low, stop)))
            at, number = high, number + 1
    return gaps


def _as_requests(spans: Sequence[Span], waste: float = _WASTE) -> list[Span]:
    """Joins spans across the narrowest gaps that `waste` allows, and divides long ones."""
    spare, widest = waste * sum(stop - start for start, stop in spans), 0
    gaps = collections.Counter(b[0] - a[1] for a, b in itertools.pairwise(spans))
    for gap, count in sorted(gaps.items()):
        if (spare := spare - gap * count) >= 0:
            widest = gap
    return [part for span in _merged(spans, widest) for part in _divided(*span)]


def _divided(start: int, stop: int) -> Iterator[Span]:
    return ((at, min(at + _REQUEST_BYTES, stop)) for at in range(start, stop, _REQUEST_BYTES))


def _disjoint(pieces: Pieces) -> Pieces:
    kept, end = [], 0
    for start, data in pieces:
        if start + len(data) > end:
            kept.append((max(start, end), data[max(end - start, 0) :]))
            end = start + len(data)
    return kept


def _cut(pieces: Pieces, start: int, stop: int) -> bytes:
    parts = []
    number = max(bisect.bisect_right(pieces, start, key=lambda piece: piece[0]) - 1, 0)
    while number < len(pieces) and (at := pieces[number][0]) < stop:
        parts.append(pieces[number][1][max(start - at, 0) : stop - at])
        number += 1
    return b"".join(parts)
