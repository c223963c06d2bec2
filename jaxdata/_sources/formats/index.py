"""The index of one file of records: its count at hand, and its pages read as they are needed."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxdata._sources.formats import index_file
from jaxdata._sources.formats.fetching import Fetching, Needed
from jaxdata._sources.formats.index_file import PAGE, STORED_PAGE, Entry
from jaxdata._storage import cache, paths
from jaxdata._storage.content import Spool
from jaxdata._storage.files import Pinned

HELD_PAGES = 1 << 15
"""How many pages a process keeps in memory. Others are read again each time."""

TINY_BYTES = 1 << 15
"""A local file of up to this size is scanned sooner than its index is stored."""

_TICK_NS = 10**7  # The longest step of a kernel's clock for files.
_held = [0]
_spool = Spool()  # For what is neither held nor safe in the cache.


class Scan(NamedTuple):
    """What a pass over a file finds. With the fact `damage` it is never stored."""

    records: int
    facts: dict[str, Any]
    body: bytes


class Index:
    """It is empty until it is filled, under its `lock`.

    Attributes:
        key: Names the format, and the file's base name and version.
        place: The index file that has its pages, and where they begin.
    """

    def __init__(self, kind: str, path: Pinned) -> None:
        _, size, mark = path.stamp
        self._mark = mark[0] if path.remote and mark else mark
        self.path, self.key = path, f"{kind}/{paths.base(path)}/{size}/{self._mark}"
        self.is_tiny = not path.remote and size <= TINY_BYTES
        self.entry: Entry | None = None
        self.place: tuple[str, int] | None = None
        self._spilled: tuple[int, int] | None = None
        self.lock, self._pages = threading.RLock(), dict[int, bytes]()

    def __getstate__(self) -> dict[str, Any]:
        pages = {number: page.rstrip(b"\0") for number, page in self._pages.copy().items()}
        return vars(self) | {"lock": None, "_pages": pages, "_spilled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock(), _pages={})
        self._hold({number: page.ljust(PAGE, b"\0") for number, page in state["_pages"].items()})

    def name(self) -> str | None:
        """Its key in the cache, or None if nothing would show that the file was written again."""
        if not self.path.remote:
            return f"index 1 {self.key} {os.stat(self.path).st_ctime_ns} {self.path}"
        lasts = self._mark and self.path.url.found and not self.path.url.found.nonce
        return f"index 1 {self.key} {self.path.remote.key}" if lasts else None

    def wait_out_tick(self) -> None:
        """Call it before a file is read: a write within the tick would not change its times."""
        if not self.path.remote:
            changed = os.stat(self.path).st_ctime_ns
            tick = _TICK_NS if changed % _TICK_NS else 2 * 10**9
            time.sleep(min(max(changed + tick - time.time_ns(), 0), tick) / 1e9)

    def load(self) -> bool:
        """Whether the cache has it."""
        if not self.is_tiny and (name := self.name()) and (path := cache.get(name)):
            with contextlib.suppress(OSError, KeyError), open(path, "rb") as file:
                head = file.read(PAGE)
                self.use(str(path), *index_file.entries(head)[self.key])
                return True
        return False

    def use(self, name: str, entry: Entry, start: int, head: bytes = b"") -> None:
        """`head` is what has been read of the index file. Its sound pages are held."""
        starts = range(start, min(start + entry.pages * STORED_PAGE, len(head)), STORED_PAGE)
        for number, at in enumerate(starts if _held[0] < HELD_PAGES else ()):
            if page := index_file.checked_page(self.key, number, head[at : at + STORED_PAGE]):
                self._hold({number: page})
        self.place, self.entry = (name, start), entry

    def fill(self, scan: Scan, name: str | None) -> bytes:
        """Returns its index file, which is empty for a damaged file.

        Args:
            scan: What was found.
            name: As it was before the scan.
        """
        pages, data = index_file.paged(scan.body), b""
        entry = Entry(scan.records, scan.facts, len(pages))
        if "damage" not in scan.facts:
            data = index_file.header({self.key: entry}) + index_file.stored(self.key, pages)
        path = cache.put(name, [data]) if name and data and not self.is_tiny else None
        if _held[0] + len(pages) <= HELD_PAGES:
            self._hold(dict(enumerate(pages)))
        elif not path or self.entry:  # A cache that is too small would lose it again.
            self._spilled = _spool.append(f"the index of {self.path}", pages)
        self.place = (str(path), index_file.sealed_size(data)) if path else None
        self.entry = entry
        return data

    def adopt(self, data: bytes) -> bool:
        """Whether `data` is its index file, as another process made it."""
        if found := index_file.entries(data).get(self.key):
            body = b"".join(data[at : at + PAGE] for at in range(found[1], len(data), STORED_PAGE))
            self.fill(Scan(found[0].records, found[0].facts, body), self.name())
        return found is not None

    def pages(self, numbers: Sequence[int]) -> Fetching[list[bytes] | None]:
        """None if one is gone or damaged."""
        if self._spilled:
            view = _spool.view(*self._spilled)
            return [bytes(view[number * PAGE : (number + 1) * PAGE]) for number in numbers]
        held, found = self._pages, dict[int, Any]()
        if absent := [number for number in numbers if number not in held]:
            if self.place is None:
                return None
            name, start = self.place
            starts = [start + number * STORED_PAGE for number in absent]
            stored = yield Needed(name, starts, [at + STORED_PAGE for at in starts])
            for number, data in zip(absent, stored, strict=True):
                found[number] = index_file.checked_page(self.key, number, data)
            if not all(found.values()):
                return None
            if _held[0] < HELD_PAGES:
                self._hold(found)
        return [found.get(number) or held[number] for number in numbers]

    def _hold(self, pages: dict[int, bytes]) -> None:
        if pages and not self._pages:
            weakref.finalize(self, _release, self._pages)
        _held[0] += sum(number not in self._pages for number in pages)
        self._pages.update(pages)


def _release(pages: dict[int, bytes]) -> None:
    _held[0] -= len(pages)
    pages.clear()
