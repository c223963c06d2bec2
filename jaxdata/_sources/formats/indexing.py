"""Finds or makes the indexes of many files at once."""

import collections
import contextlib
import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jaxdata._sources.formats import beside, fetching, index_file, sharing
from jaxdata._sources.formats.index_file import Entry
from jaxdata._sources.formats.record_file import IndexedFile
from jaxdata._storage import cache
from jaxdata._threads import machine, pool, progress

T = TypeVar("T")

_REMOTE_THREADS, _LOCAL_THREADS = 32, 8
_bar_lock = threading.Lock()
_bars: list[progress.Bar] = []  # The one bar, once for each call that shows on it.


def index_all(files: Sequence[IndexedFile]) -> None:
    """A note in the cache has all their counts, so that a later start opens no index."""
    indexes = [file.index for file in files]
    if all(index.entry for index in indexes):
        return
    if noted := recall(key := set_key("counts", files)):
        for index, (entry, place) in zip(indexes, json.loads(noted), strict=True):
            index.place, index.entry = place and tuple(place), Entry(*entry)
        return
    beside.use(index for index in indexes if index.entry is None)
    build(files)
    if all(map(_is_worth_noting, files)):
        note(key, json.dumps([(index.entry, index.place) for index in indexes]).encode())


def _is_worth_noting(file: IndexedFile) -> bool:
    """A remote index file has all the counts in one place already."""
    if place := file.index.place:
        return not getattr(place[0], "remote", None)
    return file.index.is_tiny and "damage" not in file.entry.facts


def build(files: Sequence[IndexedFile]) -> None:
    """From the cache, from another process of this run, or else by a scan."""
    if not (files := [file for file in files if file.index.entry is None]):
        return
    (rank, count), theirs = sharing.rank(), []

    def begin(file: IndexedFile) -> None:
        with file.index.lock:
            if file.index.entry is None and not file.index.load():
                if count == 1 or not (name := file.index.name()):
                    file.scan()
                elif not sharing.made_here(name, file.scan):
                    return theirs.append((file, name))
        return advance()

    def finish(pair: tuple[IndexedFile, str]) -> None:
        file, name = pair
        with file.index.lock:
            if file.index.entry is None and not file.index.adopt(sharing.received(name)):
                file.scan()
        advance()

    first = len(files) * rank // count  # Each begins with a share of its own.
    with _shown(len(files)) as advance:
        in_parallel(begin, [*files[first:], *files[:first]], threads_for(files))
        in_parallel(finish, theirs, threads_for(files))


def write_beside(files: Sequence[IndexedFile]) -> list[str]:
    """The names of the index files. The files must have been indexed."""
    owners = {file.index: file for file in files}
    return beside.write(
        owners, lambda index: fetching.alone(owners[index].pages(range(index.entry.pages)))
    )


def set_key(topic: Any, files: Sequence[IndexedFile]) -> str | None:
    """For a note that holds as long as all these files stay the same."""
    names: list[Any] = [file.index.name() for file in files]
    return hashlib.sha256(ascii([topic, names]).encode()).hexdigest() if all(names) else None


def recall(key: str | None) -> bytes | None:
    with contextlib.suppress(OSError):
        if key and (path := cache.get(key)):
            own, _, payload = (index_file.unsealed(path.read_bytes()) or b"").partition(b" ")
            return payload if own == key.encode() else None
    return None


def note(key: str | None, payload: bytes) -> None:
    if key:
        cache.put(key, [index_file.sealed(f"{key} ".encode() + payload)])


def threads_for(files: Sequence[IndexedFile]) -> int:
    return _REMOTE_THREADS if files[0].path.remote else min(machine.cores(), _LOCAL_THREADS)


def in_parallel(fn: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """Raises the error of the first item that fails. No thread keeps Python from exiting."""
    if min(threads, len(items)) < 2:
        return list(map(fn, items))
    waiting, results = collections.deque(enumerate(items)), {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                number, item = waiting.popleft()
                try:
                    results[number] = fn(item)
                except BaseException as error:
                    errors[number] = error

    workers = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(items)))]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                worker.join(0.1)
                pool.raise_if_closed()
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]


@contextlib.contextmanager
def _shown(count: int) -> Iterator[Callable[[], Any]]:
    """The threads of a shuffled read each index a few files, and share one bar."""
    with _bar_lock:
        _bars.append(bar := _bars[0] if _bars else progress.Bar(desc="Indexing", unit=" files"))
        bar.total = (bar.total or 0) + count
    try:
        yield bar.update
    finally:
        with _bar_lock:
            _bars.pop()
            if not _bars:
                bar.close()
