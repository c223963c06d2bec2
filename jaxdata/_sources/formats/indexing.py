"""Finds or makes the indexes of many files at once, and keeps notes on sets of files.

The processes of a JAX run share out the work through the key-value store of its coordination
service, which is no collective. So any thread may do it, and no process waits for one that never
makes the Dataset: only work that was begun is waited for.
"""

import contextlib
import functools
import hashlib
import io
import pathlib
import pickle
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed

from jaxdata._sources.formats import index
from jaxdata._sources.formats.index import Entry, IndexedFile
from jaxdata._storage import cache, paths, remote, writing
from jaxdata._threads import machine, pool, progress

T = TypeVar("T")

_REMOTE_THREADS, _LOCAL_THREADS = 32, 8
_PATIENCE_SECONDS = 600.0  # How long another process may take over one file.
_LEARNERS = ("jaxdata._elements.arrow.", "jaxdata._sources.formats.example")
_PLAIN_TYPES = {"bool", "int", "float", "str", "list", "dict", "set", "Counter"}
_bar_lock = threading.Lock()
_bars: list[progress.Bar] = []  # The one bar, once for each call that shows on it.


def index_all(files: Sequence[IndexedFile]) -> None:
    """A note in the cache has all their counts, so that a later start opens no index."""
    if all(file.known for file in files):
        return
    if noted := recall(key := set_key("counts", files)):
        for file, (entry, place) in zip(files, noted, strict=True):
            file.place, file.known = place, Entry(*entry)
        return
    index.look_beside(file for file in files if not file.known)
    build(files)
    # A remote index file has all the counts in one place already.
    near = (not paths.is_url(file.place[0]) if file.place else file.is_tiny for file in files)
    if all(near) and not any("damage" in file.entry.facts for file in files):
        places = (file.place and (str(file.place[0]), file.place[1]) for file in files)
        remember(key, [((*file.entry,), place) for file, place in zip(files, places, strict=True)])


def build(files: Sequence[IndexedFile]) -> None:
    """From the cache, from another process of this run, or else by a scan."""
    if not (files := [file for file in files if not file.known]):
        return
    # Unlike JAX's own count of processes, this starts no backend.
    run, theirs = distributed.global_state, list[IndexedFile]()
    count = (run.num_processes or 1) if run.client else 1

    def find(file: IndexedFile, waits: bool = False) -> None:
        with file.lock:
            if not (file.known or file.load()):
                if count == 1 or not (key := file.cache_key()):
                    file.scan()
                elif not (waits or _made_here(file, key)):
                    theirs.append(file)
                    return
                elif waits:
                    _receive(file, key)
        advance()

    first = len(files) * run.process_id // count % len(files)  # Each begins with its own share.
    with _shown(len(files)) as advance:
        in_parallel(find, [*files[first:], *files[:first]], threads_for(files))
        in_parallel(functools.partial(find, waits=True), theirs, threads_for(files))


def _made_here(file: IndexedFile, key: str) -> bool:
    """Makes the index and hands it to the others, unless one of them has begun to."""
    service: Any = distributed.global_state.client
    if service.key_value_increment(_shared(key, "begun"), 1) > 1:
        return False
    data = b""
    try:
        data = file.scan()
    finally:  # After a failure, each meets the error for itself.
        service.key_value_set_bytes(_shared(key, "made"), zlib.compress(data, 1))
    _taken(key)
    return True


def _receive(file: IndexedFile, key: str) -> None:
    """The file is scanned after all if the other process failed, or made the index long ago."""
    service: Any = distributed.global_state.client
    deadline, data = time.monotonic() + _PATIENCE_SECONDS, None
    while data is None and time.monotonic() < deadline:
        try:
            data = zlib.decompress(service.blocking_key_value_get_bytes(_shared(key, "made"), 1000))
            _taken(key)
        except jax.errors.JaxRuntimeError as error:
            data = None if "DEADLINE_EXCEEDED" in str(error) else b""
            pool.raise_if_closed()
    if data:
        file.adopt(data, key)
    else:
        file.scan()


def _taken(key: str) -> None:
    """The last process to take an index frees the service's memory."""
    run: Any = distributed.global_state
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if run.client.key_value_increment(_shared(key, "taken"), 1) == run.num_processes:
            nothing = zlib.compress(b"")
            run.client.key_value_set_bytes(_shared(key, "made"), nothing, allow_overwrite=True)


def _shared(key: str, what: str) -> str:
    return f"jaxdata/{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}/{what}"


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


def write_beside(files: Sequence[IndexedFile]) -> list[str]:
    """The names of the index files that it writes. What they had for other files stays."""
    written = []
    for name, head, own in index.beside(f for f in files if "damage" not in f.entry.facts):
        new = {file.key: file for file in own}
        replaced = {tuple(key.split("/")[:2]) for key in new}  # A format and a base name.
        old = {k: e for k, e in index.entries(head).items() if (*k.split("/")[:2],) not in replaced}
        entries = {key: entry for key, (entry, _) in old.items()}
        for key, file in new.items():
            proof = {} if file.path.remote else {"copy": index.proof(file.path)}
            entries[key] = file.entry._replace(facts=file.entry.facts | proof)
        with tempfile.TemporaryDirectory() as folder:
            with open(whole := pathlib.Path(folder, "index"), "wb") as out:
                out.write(index.header(entries))
                for entry, start in old.values():
                    size = entry.pages * index.STORED_PAGE
                    out.write(index.read_stored(name, [(start, start + size)])[0].ljust(size))
                for key, file in new.items():
                    out.write(index.paged(key, file.pages(range(file.entry.pages))))
            writing.put(paths.like(name, str(name)), whole)
        written.append(name)
    return written


def set_key(topic: Any, files: Sequence[IndexedFile]) -> str | None:
    """For a note that holds as long as all these files stay the same."""
    keys = [file.cache_key() for file in files]
    return hashlib.sha256(ascii([topic, keys]).encode()).hexdigest() if all(keys) else None


def remember(key: str | None, value: Any) -> None:
    """Keeps a note of plain data, dtypes, and objects that learn fields."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            return str(each) if isinstance(each, np.dtype) else None

    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        if key:
            Pickler(data := io.BytesIO()).dump({key: value})
            cache.put(key, [index.sealed(data.getvalue())])


def recall(key: str | None) -> Any:
    """What was remembered, or None. Nothing in it can run code."""

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(np.dtype)

        def find_class(self, module: str, name: str) -> Any:
            if module in ("builtins", "collections") or module.startswith(_LEARNERS):
                found = super().find_class(module, name)
                is_own = isinstance(found, type) and found.__module__.startswith(_LEARNERS)
                if is_own or name in _PLAIN_TYPES:
                    return found
            raise pickle.UnpicklingError

    with contextlib.suppress(Exception):
        if key and (path := cache.get(key)):
            return Unpickler(io.BytesIO(index.unsealed(path.read_bytes()))).load()[key]
    return None


def threads_for(files: Sequence[IndexedFile]) -> int:
    return _REMOTE_THREADS if files[0].path.remote else min(machine.cores(), _LOCAL_THREADS)


def in_parallel(fn: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """Raises the error of the first item that fails. No thread keeps Python from exiting."""
    if min(threads, len(items)) < 2:
        return list(map(fn, items))
    with contextlib.closing(pool.Pool(threads, pool.Settings.current())) as workers:
        calls = (functools.partial(fn, item) for item in items)
        return remote.results([workers.submit(0, call, may_block=True) for call in calls])
