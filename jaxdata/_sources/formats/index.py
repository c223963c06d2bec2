"""A file with an index: its count is at hand, and its pages are read as they are needed.

An index file is a sealed header, and then pages that are each checked as they are read. The manual
describes the format. Whatever fails a check counts as absent.
"""

import abc
import collections
import contextlib
import hashlib
import json
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdata._storage import cache, compression, faults, files, paths
from jaxdata._storage.content import Content, Spool
from jaxdata._threads.memo import Memo

BESIDE = ".jaxdata-index"
"""The index file that `jaxdata prepare` leaves in a folder. No glob gives a hidden file."""

HELD_PAGES = 1 << 15
"""How many pages a process keeps in memory. Others are read again each time."""

TINY_BYTES = 1 << 15
"""A local file of up to this size is scanned sooner than its index is stored."""

PAGE, STORED_PAGE = 4096, 4100
_MAGIC, _SEAL = b"jaxdata index 1\n", struct.Struct("<16sQI")
_HEAD_BYTES = 1 << 15
_WHOLE_BYTES = 1 << 24  # Up to this, one trip to a store costs less than one for each page.
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14
_TICK_NS = 10**7  # The longest step of a kernel's clock for files.
_spool = Spool()  # For what is neither held nor safe in the cache.


class Scan(NamedTuple):
    """What a pass over a file finds. With the fact `damage` it is never stored."""

    records: int
    facts: dict[str, Any]
    body: bytes


class Entry(NamedTuple):
    """What is known of a file without a look at its pages."""

    records: int
    facts: dict[str, Any]
    """JSON, which the file's format gives a meaning."""
    pages: int


class _Held(dict[int, bytes]):
    """The pages of one index that are in memory, without their padding."""

    total = 0
    spilled: tuple[int, int] | None = None
    """Where they all are in this process's spool."""

    def __setitem__(self, number: int, page: bytes) -> None:
        _Held.total += number not in self
        super().__setitem__(number, page)

    def __del__(self) -> None:
        type(self).total -= len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (), None, None, iter(self.copy().items())


class IndexedFile(abc.ABC):
    """One file, for any thread. It is open only during a call, and indexed when first it must be.

    Damage is a ValueError that names the file. With `salvage`, the index has what can be read, and
    the fact `damage`.

    Attributes:
        key: Names the format, and the file's base name and version.
        known: Its entry, once that has been found or made.
        place: The index file that has its pages, and where they begin.
    """

    kind: str
    """The format, with whatever options change its index."""

    def __init__(
        self, path: str | os.PathLike[str], salvage: bool = False, spool: Spool | None = None
    ) -> None:
        self.path, self._salvage, self._spool = files.pin(path), salvage, spool
        _, size, mark = self.path.stamp
        version = mark[0] if self.path.remote and mark else mark
        self.key = f"{self.kind}/{paths.base(self.path)}/{size}/{version}"
        self.is_tiny = not self.path.remote and size <= TINY_BYTES
        self.known: Entry | None = None
        self.place: tuple[str, int] | None = None
        self._held, self._memo = _Held(), Memo()

    @abc.abstractmethod
    def _scan(self) -> Scan: ...

    def __len__(self) -> int:
        return self.entry.records

    @property
    def lock(self) -> Any:
        return self._memo.get("lock", threading.RLock)

    @property
    def entry(self) -> Entry:
        if self.known is None:
            with self.lock:
                if self.known is None and not self.load():
                    self.scan()
        assert self.known is not None
        return self.known

    def codec(self) -> str | None:
        if self.known:
            return self.known.facts.get("codec")
        return self._memo.get("codec", lambda: self._codec_of(compression.head(self.path, 32)))

    def _codec_of(self, head: bytes) -> str | None:
        return compression.codec_of(head)

    def _content(self) -> Content:
        """What the index points into."""
        return self._memo.get(
            "content", lambda: Content(self.path, self.codec(), self._spool, self._salvage)
        )

    def cache_key(self) -> str | None:
        """None if nothing would show that the file was written again."""
        if not self.path.remote:
            return f"index 1 {self.key} {os.stat(self.path).st_ctime_ns} {self.path}"
        lasts = (found := self.path.url.found) and found.marks and not found.nonce
        return f"index 1 {self.key} {self.path.remote.key}" if lasts else None

    def wait_out_tick(self) -> None:
        """Call it before a file is read: a write within the tick would not change its times."""
        if not self.path.remote:
            changed = os.stat(self.path).st_ctime_ns
            tick = _TICK_NS if changed % _TICK_NS else 2 * 10**9
            time.sleep(min(max(changed + tick - time.time_ns(), 0), tick) / 1e9)

    def load(self) -> bool:
        """Whether the cache has its index."""
        if not self.is_tiny and (key := self.cache_key()) and (path := cache.get(key)):
            with contextlib.suppress(OSError, KeyError), open(path, "rb") as file:
                self.use(str(path), *entries(file.read(PAGE))[self.key])
                return True
        return False

    def scan(self) -> bytes:
        """Makes its index file. That is returned, unless it tells of damage."""
        cache_key = self.cache_key()
        self.wait_out_tick()
        with faults.salvaging(self._salvage) as met:
            records, facts, body = self._scan()
        if met:
            records, facts, body = 0, {"damage": str(met[0]), "whole": True}, b""
        if self.known and self.known.records != records:
            raise faults.Changed(f"{self.path} has changed. Make the Dataset again.")
        entry = Entry(records, facts, -(-len(body) // PAGE))
        data = header({self.key: entry}) + paged(self.key, body)
        self.adopt(data, None if "damage" in facts else cache_key)
        return b"" if "damage" in facts else data

    def adopt(self, data: bytes, cache_key: str | None) -> None:
        """Takes a whole index file, as it or another process made it."""
        path = cache.put(cache_key, [data]) if cache_key and not self.is_tiny else None
        (entry, start), was_lost = entries(data)[self.key], self.known is not None
        self.use(str(path or ""), entry, start, data)
        if len(self._held) < entry.pages and (was_lost or not path):
            # A cache that is too small would lose it again.
            self._held.spilled = _spool.append(f"the index of {self.path}", [data[start:]])

    def use(self, name: str, entry: Entry, start: int, head: bytes = b"") -> None:
        """`head` is what has been read of the index file. Its sound pages are held."""
        starts = range(start, min(start + entry.pages * STORED_PAGE, len(head)), STORED_PAGE)
        for number, at in enumerate(starts[: max(HELD_PAGES - _Held.total, 0)]):
            self._checked(number, head[at : at + STORED_PAGE])
        self.place, self.known = (name, start) if name else None, entry

    def waits_for_pages(self) -> bool:
        is_far = self.place and paths.is_url(self.place[0])
        return bool(is_far and len(self._held) < self.entry.pages)

    def pages(self, numbers: Sequence[int]) -> bytes:
        """Those of the index, joined. It is looked for or made again if they are lost."""
        if (found := self._pages(numbers)) is None:
            with self.lock:
                for remedy in (self.load, lambda: look_beside([self]), self.scan):
                    remedy()
                    if (found := self._pages(numbers)) is not None:
                        break
        assert found is not None
        return found

    def _pages(self, numbers: Sequence[int]) -> bytes | None:
        found: dict[int, Any] = {number: self._held.get(number) for number in numbers}
        if absent := [number for number, page in found.items() if page is None]:
            name, first = self.place or ("", 0)
            spans = [(number * STORED_PAGE, (number + 1) * STORED_PAGE) for number in absent]
            if self._held.spilled:
                view = _spool.view(*self._held.spilled)
                stored = [bytes(view[start:stop]) for start, stop in spans]
            else:
                stored = read_stored(name, [(first + start, first + stop) for start, stop in spans])
            found.update(zip(absent, map(self._checked, absent, stored), strict=True))
            if None in found.values():
                return None
        return b"".join([page.ljust(PAGE, b"\0") for page in found.values()])

    def _checked(self, number: int, stored: bytes) -> bytes | None:
        """The page, which is held if there is room."""
        if stored[PAGE:] != _checksum(self.key, number, page := stored[:PAGE]):
            return None
        if _Held.total < HELD_PAGES:
            self._held[number] = page.rstrip(b"\0")
        return page


def sealed(payload: bytes) -> bytes:
    packed = zlib.compress(payload, 1)
    return _SEAL.pack(_MAGIC, len(packed), zlib.crc32(packed)) + packed


def _sealed_size(head: bytes) -> int:
    is_sealed = len(head) >= _SEAL.size and head.startswith(_MAGIC)
    return _SEAL.size + _SEAL.unpack_from(head)[1] if is_sealed else 0


def unsealed(data: bytes) -> bytes:
    """What `data` begins with, or nothing if that is not sealed and sound."""
    packed = data[_SEAL.size : _sealed_size(data)]
    is_sound = packed and zlib.crc32(packed) == _SEAL.unpack_from(data)[2]
    return zlib.decompress(packed) if is_sound else b""


def header(found: Mapping[str, Entry]) -> bytes:
    """The pages of each entry follow it, in the same order."""
    return sealed(json.dumps(found, separators=(",", ":")).encode())


def entries(data: bytes) -> dict[str, tuple[Entry, int]]:
    """Those of the file that begins with `data`, by key, each with the offset of its first page."""
    found, start, text = {}, _sealed_size(data), unsealed(data)
    is_header = text.startswith(b"{")  # Notes are sealed too.
    for key, fields in (json.loads(text) if is_header else {}).items():
        found[key] = (entry := Entry(*fields)), start
        start += entry.pages * STORED_PAGE
    return found


def paged(key: str, body: bytes) -> bytes:
    pages = (body[at : at + PAGE].ljust(PAGE, b"\0") for at in range(0, len(body), PAGE))
    return b"".join(page + _checksum(key, number, page) for number, page in enumerate(pages))


def _checksum(key: str, number: int, page: bytes) -> bytes:
    """It also fails for a sound page that is another's, as after the file was written again."""
    own = f"{key} {number}".encode(errors="surrogateescape")
    return zlib.crc32(page, zlib.crc32(own)).to_bytes(4, "little")


def read_stored(name: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    """An index file may go or change at any time, and then gives nothing."""
    with contextlib.suppress(*faults.ABSENT, PermissionError, faults.Changed):
        name = files.pin(name)
        return files.read_ranges([(name, *span) for span in spans])
    return [b""] * len(spans)


def beside(indexed: Iterable[IndexedFile]) -> Iterable[tuple[str, bytes, list[IndexedFile]]]:
    """For each folder: the name of its index file, at least the header of that, and its files."""
    folders = collections.defaultdict(list)
    for file in indexed:
        if not file.path.remote:
            folders[os.path.dirname(file.path)].append(file)
        elif file.cache_key() and "::" not in file.path:
            folders[file.path.partition("?")[0].rpartition("/")[0]].append(file)
    for folder, own in folders.items():
        name, head = paths.join(paths.like(own[0].path, folder), BESIDE), b""
        with contextlib.suppress(*faults.ABSENT, PermissionError):
            size = (name := files.pin(name)).size or 0
            is_whole = name.remote and size <= _WHOLE_BYTES
            [head] = read_stored(name, [(0, size if is_whole else _HEAD_BYTES)])
            if len(head) < _sealed_size(head) <= size:
                head += read_stored(name, [(len(head), _sealed_size(head))])[0]
        yield name, head, own


def look_beside(indexed: Iterable[IndexedFile]) -> None:
    """Gives each file the entry in its folder's index file, if there is one for its version."""
    for name, head, own in beside(indexed):
        found = entries(head)
        for file in own:
            if file.key in found and _is_same(file.path, found[file.key][0].facts):
                file.use(name, *found[file.key], head)


def _is_same(path: files.Pinned, facts: dict[str, Any]) -> bool:
    """A local file with the same size and time may be a copy, or may have been written in place."""
    if path.remote:
        return True
    (inode, changed, sampled), now = facts["copy"], os.stat(path)
    return changed == now.st_ctime_ns or (inode != now.st_ino and sampled == proof(path)[2])


def proof(path: files.Pinned) -> tuple[int, int, str]:
    """The fact `copy`. A CRC would not do for its sample, since gzip files end in their own."""
    status, last = os.stat(path), max(files.size_of(path) - _SAMPLE_BYTES, 0)
    starts = sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)})
    sample = b"".join(files.read_ranges([(path, at, at + _SAMPLE_BYTES) for at in starts]))
    return status.st_ino, status.st_ctime_ns, hashlib.sha256(sample).hexdigest()[:16]
