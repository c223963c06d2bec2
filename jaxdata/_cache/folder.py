"""The folder of a saved set, on a disk or in a store, and the claims by which hosts share work."""

import contextlib
import json
import os
import random
import threading
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import filelock

from jaxdata._storage import files, paths, remote, writing

Json = dict[str, Any]
MARKER = "made-by-jaxdata"
_BEAT_SECONDS = 2.0
_SILENT_BEATS = 5
_DELETED_AT_ONCE = 16


def sealed(fields: Json) -> bytes:
    return json.dumps(fields | {"check": _check(fields)}).encode()


def unsealed(data: bytes | None) -> Json | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):
        fields = json.loads(data or b"")
        return fields if fields.pop("check") == _check(fields) else None
    return None


def _check(fields: Json) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


class Folder:
    """Names are relative to it, with `/` between their steps."""

    def __init__(self, path: Any, storage_options: paths.Options = None) -> None:
        if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
            raise TypeError(f"Expected the path or URL of a folder. Got {path!r}.")
        (path,) = paths.items(path, storage_options)
        self.is_local = not paths.is_url(path) or path.startswith("file://")
        local = os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
        self.path: str = local if self.is_local else paths.like(path, path.rstrip("/"))
        self._beats: dict[str, tuple[bytes | None, float]] = {}

    def __str__(self) -> str:
        return str(self.path)

    def at(self, name: str) -> str:
        return paths.join(self.path, name)

    def entries(self) -> list[str]:
        """Those at its top, but for hidden ones."""
        with contextlib.suppress(FileNotFoundError):
            return [paths.base(name) for name, _ in paths.children(self.path)]
        return []

    def sizes(self, under: str) -> dict[str, int]:
        """Of all the files in a subfolder, some of which others may be deleting."""

        def find(system: Any, path: str) -> dict[str, int]:
            system.invalidate_cache()
            listed = system.find(path, detail=True).items()
            return {under + name[len(path) :]: info["size"] for name, info in listed}

        found: dict[str, int] = {}
        if not self.is_local:
            with contextlib.suppress(FileNotFoundError):
                found = remote.call(self.at(under), find)
            return found
        for folder, _, names in os.walk(self.at(under)):
            inner = os.path.relpath(folder, self.path).replace(os.sep, "/")
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    found[f"{inner}/{name}"] = os.path.getsize(os.path.join(folder, name))
        return found

    def read(self, names: Sequence[str]) -> list[Any]:
        """None for each that is not there."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return files.read_all(list(map(self.at, names)))
        return [None] if len(names) == 1 else [self.read([name])[0] for name in names]

    def write(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another has swept the unfinished file away.
            return writing.put(self.at(name), data)
        writing.put(self.at(name), data)

    def delete(self, names: Iterable[str]) -> None:
        doomed = list(map(self.at, names))
        with ThreadPoolExecutor(_DELETED_AT_ONCE) as pool:
            list(pool.map(writing.delete, doomed))
        for folder in {os.path.dirname(path) for path in doomed if self.is_local}:
            with contextlib.suppress(OSError):  # It is not empty.
                os.rmdir(folder)

    def adopt(self) -> None:
        """Marks a new or empty folder as ours, and refuses any other that is not."""
        if os.path.isfile(self.path):
            raise NotADirectoryError(f"Expected a folder, and {self} is a file.")
        if MARKER not in (names := self.entries()):
            if names:
                raise FileExistsError(
                    f"{self} holds files that jaxdata did not make, such as {names[0]}. "
                    "Pass a new or empty folder, or move them away."
                )
            self.write(MARKER, b"")

    @contextlib.contextmanager
    def claim(self, under: str) -> Iterator[bool]:
        """Whether this process alone now works on a subfolder. It never waits.

        A claim only saves work: if two hold one, each writes files of other names.
        """
        if not self.is_local:
            yield from self._lease(under)
            return
        lock = filelock.FileLock(self.at(f"{under}/lock"))
        with contextlib.suppress(filelock.Timeout, FileNotFoundError):  # It was just swept.
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _lease(self, under: str) -> Iterator[bool]:
        """A store has no locks. Each writes a file, steps back if it then sees another's, and
        otherwise keeps rewriting it. One that has stopped changing is a dead process's."""
        own, done = f"{under}/{uuid.uuid4().hex}.claim", threading.Event()

        def is_free() -> bool:
            names = [n for n in self.sizes(under) if n.endswith(".claim") and n != own]
            return not any([*map(self._is_alive, names, self.read(names))])

        def beat() -> None:
            while not done.wait(_BEAT_SECONDS):
                with contextlib.suppress(OSError):
                    self.write(own, uuid.uuid4().bytes)

        while is_free():
            self.write(own, b"")
            if is_free():
                break
            self.delete([own])
            time.sleep(random.uniform(0, _BEAT_SECONDS / 4))
        else:
            yield False
            return
        heart = threading.Thread(target=beat, name="jaxdata claim", daemon=True)
        heart.start()
        try:
            yield True
        finally:
            done.set()
            heart.join()
            self.delete([own])

    def _is_alive(self, name: str, beat: bytes | None) -> bool:
        """By this host's clock alone."""
        if name not in self._beats or self._beats[name][0] != beat:
            self._beats[name] = beat, time.monotonic()
        silence = time.monotonic() - self._beats[name][1]
        return beat is not None and silence < _SILENT_BEATS * _BEAT_SECONDS
