"""Notes the files and folders that are read while a cache is built, through Python's audit events.

The thread that builds is watched, and all that start meanwhile: those of the pass, and any that a
function starts. Threads that were there before may read what they like.
"""

import contextlib
import hashlib
import importlib.util
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax

import jaxdata
from jaxdata._adapters.arrays import stamp
from jaxdata._cache import packages
from jaxdata._storage import cache as lasting
from jaxdata._storage import paths

_HASHED_FILES = 256
_HASHED_BYTES = 1 << 26
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_PATH_LIKE = re.compile(r"[^\n\0]{1,1024}\.\w{1,8}")
_CACHE_NAME = re.compile(r"cache-[0-9a-f]{12}\b")
# What libraries read to learn about the machine, or to log in, says nothing of the elements.
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/var/run/", "/run/secrets/")
_LOGINS = (".aws", ".azure", ".config", ".netrc", ".ssh")
_EVENTS = {"open", "sqlite3.connect", "os.listdir", "os.scandir", "os.rename"}

_OPEN: "dict[object, tuple[Watch, set[threading.Thread]]]" = {}
"""The builds in progress, each with the threads that are older than it."""
_LOCAL = threading.local()
is_hooked = False


class Inputs(NamedTuple):
    """What a build read. Its records hold these fields."""

    files: dict[str, str | None]
    """The size and time of each, or None for one that was missing."""
    contents: dict[str, str]
    """Digests of the first files, so that one that is saved again unchanged does not count."""
    modules: dict[str, tuple[str, str]]
    """The path and digest of each of the user's modules, by its path below `sys.path`."""
    folders: dict[str, tuple[list[str], str]]
    """The suffixes that count, and a digest of the names that have them."""

    @staticmethod
    def joined(many: Iterable[Iterable[dict[str, Any]]]) -> "Inputs":
        found = Inputs({}, {}, {}, {})
        for other in many:
            for own, more in zip(found, other, strict=True):
                own.update(more)  # type: ignore[attr-defined]
        return found

    def gone(self) -> list[str]:
        """At the end of a build, these were temporary files of another program."""
        files = [name for name, was in self.files.items() if was and not stamp(name)]
        return files + [name for name in self.folders if not os.path.exists(name)]

    def change(self, cache: str, gone: Container[str]) -> str | None:
        """The first that is no longer as it was. `cache` is left out of listings."""
        for name, (path, digest) in self.modules.items():
            found = filter(os.path.isfile, (os.path.join(root, name) for root in sys.path))
            if packages.content(next(found, path)) != digest:
                return name
        for name, (suffixes, digest) in self.folders.items():
            counts = name not in gone or os.path.exists(name)
            if counts and _listing_digest(name, _names(name), suffixes, cache) != digest:
                return name
        for name, was in self.files.items():
            content, now = self.contents.get(name), stamp(name)
            differs = now != was and (now or name not in gone)
            if differs and not (content and content == packages.content(name)):
                return name
        return None


class Watch:
    """What one build has read so far."""

    def __init__(self) -> None:
        self._files: dict[str, str | None] = {}
        self._modules: set[str] = set()
        self._folders: dict[str, list[str]] = {}
        self._written: set[str] = set()
        self._adopted: dict[int, Inputs] = {}
        self._suffixes: dict[str, set[str]] = {}
        self._told: set[Any] = set()
        self._files_told = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        key = object()
        _OPEN[key] = self, set(threading.enumerate())
        try:
            with _working_for([self]):
                yield
        finally:
            del _OPEN[key]

    def note(self, name: str, event: str = "open", flags: int = 0, caller: str = "") -> None:
        """`caller` is the module that raised the event."""
        if event == "os.rename" or flags & _CREATING:
            self._written.add(os.path.abspath(name))
        elif event in ("os.listdir", "os.scandir"):
            if not (caller.startswith("importlib") or name in self._folders):
                with unwatched():
                    self._folders[name] = _names(name)
        elif caller.startswith("importlib._"):
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name)
            self._modules.add(os.path.abspath(name))
        elif caller != "tokenize" and name not in self._files:  # That is for a traceback.
            self._files[name] = stamp(name)

    def news(self, known: Container[str], cache: str) -> Inputs:
        """Since the last call, without the files that are `known` to the fingerprint, and what
        the build made itself."""
        adopted = [each for key, each in tuple(self._adopted.items()) if self._is_new(key)]
        found, room = Inputs.joined(adopted), 0 if self._files_told else _HASHED_BYTES
        files = tuple(itertools.islice(self._files.items(), self._files_told, None))
        self._files_told += len(files)
        counts = _can_be_input()
        read = {
            name: was
            for name, was in files
            if counts(whole := os.path.abspath(name)) and whole not in self._written
        }
        for name, was in read.items():
            # One that is gone was a temporary file of another program.
            if name not in known and ((now := stamp(name)) or not was):
                found.files[name] = was
                size = int(now.partition(" ")[0]) if now and now == was else room
                if size < room and len(found.contents) < _HASHED_FILES:
                    found.contents[name], room = packages.content(name), room - size
        for name in filter(
            counts, filter(os.path.isfile, filter(self._is_new, tuple(self._modules)))
        ):
            found.modules[packages.import_name(name)] = name, packages.content(name)
        _add_suffixes(self._suffixes, read if self._folders else ())
        for name, listed in tuple(self._folders.items()):
            wanted = sorted(self._suffixes.get(os.path.abspath(name), ()))
            is_input = self._is_new((name, *wanted)) and counts(os.path.abspath(name) + os.sep)
            if is_input and (os.path.isdir(name) or not listed):  # Otherwise it was temporary.
                found.folders[name] = wanted, _listing_digest(name, listed, wanted, cache)
        return found

    def _is_new(self, key: Any) -> bool:
        was_told = key in self._told
        self._told.add(key)
        return not was_told


def unwatched() -> contextlib.AbstractContextManager[None]:
    return _working_for([])


@contextlib.contextmanager
def _working_for(watches: list[Watch]) -> Iterator[None]:
    before, _LOCAL.watches = getattr(_LOCAL, "watches", None), watches
    try:
        yield
    finally:
        _LOCAL.watches = before


def _watches() -> list[Watch]:
    """A thread of unknown origin may work for any build that is older than it."""
    own, thread = getattr(_LOCAL, "watches", None), threading.current_thread()
    builds = _OPEN.copy().values()
    return [w for w, older in builds if (thread not in older if own is None else w in own)]


def adopt(inputs: Inputs, known: Callable[[], Iterable[str]]) -> None:
    """A cache that is built from another depends on all that the other has read."""
    for watch in _watches():
        if id(inputs) not in watch._adopted:
            watch._adopted[id(inputs)] = inputs
            for name in known():
                watch.note(name)


def note_paths(element: Any) -> None:
    """Libraries that are written in C open files with no event, but often get the path whole."""
    for leaf in jax.tree.leaves(element):
        if isinstance(leaf, str) and _PATH_LIKE.fullmatch(leaf) and os.path.isfile(leaf):
            for watch in _watches():
                watch.note(leaf)


def install_hook() -> None:
    """A hook can never be removed, and slows `id()`, so only a cache on disk asks for it."""
    global is_hooked
    if not is_hooked:
        sys.addaudithook(_hook)
        is_hooked = True


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if _OPEN and event in _EVENTS:
        subject, frame = arguments[event == "os.rename"], sys._getframe().f_back
        caller = frame.f_globals.get("__name__", "") if frame else ""
        flags = arguments[2] if event == "open" else 0
        if isinstance(subject, str | bytes | os.PathLike | None):
            for watch in _watches():
                watch.note(os.fsdecode(subject or os.curdir), event, flags, caller)


def _can_be_input() -> Callable[[str], bool]:
    """Makes a test of an absolute path."""
    own = [os.path.dirname(jaxdata.__file__), jax.config.values["jax_compilation_cache_dir"]]
    own.append(lasting.folder())
    folders = (os.path.join(os.path.abspath(folder), "") for folder in own if folder)
    ignored = (*_SYSTEM, *(os.path.expanduser(f"~/{name}") for name in _LOGINS), *folders)

    def counts(name: str) -> bool:
        folder = os.path.dirname(name)
        if name.startswith(ignored) or folder.endswith("__pycache__"):
            return False
        return packages.is_users_file(name if name.endswith(".py") else folder + os.sep)

    return counts


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _suffix(name: str) -> str:
    """Without digits, since `part.002` is of one kind with `part.001`."""
    return re.sub(r"\d", "", os.path.splitext(name)[1].lower()).rstrip(".")


def _add_suffixes(suffixes: dict[str, set[str]], files: Iterable[str]) -> None:
    """By folder, those of the entries that the build read, or read something within."""
    for name in map(os.path.abspath, files):
        while (folder := os.path.dirname(name)) != name:
            known, suffix = suffixes.setdefault(folder, set()), _suffix(name)
            if suffix in known:
                break
            known.add(suffix)
            name = folder


def _listing_digest(folder: str, names: Iterable[str], suffixes: list[str], cache: str) -> str:
    """Entries of other kinds than those that were read, such as logs, may come and go."""
    ours = cache and os.path.relpath(cache, folder).partition(os.sep)[0]
    others = (n for n in names if not (n == ours or paths.is_litter(n) or _CACHE_NAME.match(n)))
    wanted = sorted(name for name in others if not suffixes or _suffix(name) in suffixes)
    return hashlib.sha256(ascii(wanted).encode()).hexdigest()[:24]
