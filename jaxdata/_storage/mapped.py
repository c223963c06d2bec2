"""Files that are mapped into memory, where a rewrite must be noticed before a page is touched."""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxdata._storage import faults, files
from jaxdata._storage.files import Pinned

_MOST_MAPPED = 30_000  # Linux gives a process 65,530 mappings.
_MAP_FIXED = 0x10
_IN_MODIFY, _IN_OPEN = 0x2, 0x20  # Writing through a mapping shows only by the opening.
# To look at a file costs ten times as much as to read a run of it, so more than a few are watched.
_FEW_FILES = 8
# Another machine's writes are not reported. To find those takes a twentieth of the time, if this
# many seconds for each file pass before one is looked at again.
_TRUSTED_SECONDS = 1e-4


class MappedFiles:
    """The files behind those of some arrays that are memmaps, or views of one.

    A file that is mapped for writing may still be filled, so it is pinned at the first `check`.
    """

    def __init__(self, arrays: Iterable[Any]) -> None:
        maps = [found for found in map(_memmap_under, arrays) if found is not None]
        self.writable = any(found.mode != "r" for found in maps)
        self._files: dict[str, tuple[int, int]] = {}  # Its inode, and where the mapping ends.
        self._pinned: dict[str, Pinned] = {}
        for found in maps:
            with contextlib.suppress(FileNotFoundError):
                name = os.fspath(found.filename)
                self._files[name] = os.stat(name).st_ino, found.offset + found.nbytes
        if not self.writable:
            self.check()

    def __bool__(self) -> bool:
        return bool(self._files)

    def check(self) -> None:
        """Call it after a read, and before too: to touch a page past the end kills the process."""
        for name, (inode, end) in self._files.items():
            try:
                status = os.stat(name)
            except FileNotFoundError:
                continue
            if status.st_ino != inode:  # A mapping keeps a file that was replaced or deleted.
                continue
            if name not in self._pinned:
                self._pinned.setdefault(name, Pinned(name))  # The first thread's version holds.
            if status.st_size < end:
                raise faults.Changed(f"{name} has changed, and is shorter than its memmap.")
            self._pinned[name].check(may_grow=True)


def _memmap_under(array: Any) -> Any:
    """The memmap that was opened, of which `array` may be a view."""
    found = None
    # NumPy's sliding windows put an object of their own between a view and its base.
    while type(array).__module__.startswith("numpy"):
        if isinstance(array, np.memmap) and array.filename:
            found = array
        array = getattr(array, "base", None)
    return found


class _Folders:
    """Linux's inotify, for the folders of some files."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._process = os.getpid()
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def watch(self, name: str) -> bool:
        """Whether writes to the file will be reported. The system has its limits."""
        folder = os.fsencode(os.path.dirname(os.path.realpath(name)))
        added = self._libc.inotify_add_watch(self._descriptor, folder, _IN_MODIFY | _IN_OPEN)
        return added >= 0 and os.stat(name).st_nlink == 1

    def stirred(self) -> bool:
        """Whether a file may have been written since the last call."""
        if self._descriptor < 0 or os.getpid() != self._process:  # A fork would take our events.
            return True
        with contextlib.suppress(BlockingIOError):
            return bool(os.read(self._descriptor, 1 << 16))
        return False


class FileRuns:
    """Many short runs of bytes from many files. Remote files are read by ranges.

    Local ones are mapped side by side, each at its first read. So one gather serves them all, and
    no descriptor stays open, as it would with Python's `mmap`.
    """

    def __init__(self, names: Sequence[Pinned]) -> None:
        self._names, self._memory = names, None
        if os.name == "posix" and len(names) <= _MOST_MAPPED and not any(n.remote for n in names):
            pages = np.array([files.size_of(name) // mmap.PAGESIZE + 1 for name in names])
            self._starts = (np.cumsum(pages) - pages) * mmap.PAGESIZE
            room = mmap.mmap(-1, int(pages.sum()) * mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ)
            self._memory, self._lock = np.frombuffer(room, np.uint8), threading.Lock()
            many = sys.platform == "linux" and len(names) > _FEW_FILES
            self._folders = _Folders() if many else None
            self._trust: dict[int, float] = {}
            """For how long a look at each mapped file counts."""
            self._due = np.zeros(len(names))

    def __reduce__(self) -> tuple[Any, ...]:
        return FileRuns, (self._names,)

    def read(self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Runs of bytes in the files of these numbers, joined."""
        if self._memory is None:
            asked = zip(numbers.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True)
            found = files.read_ranges([(self._names[number], *span) for number, *span in asked])
            return np.frombuffer(bytearray().join(found), np.uint8)
        self._check(numbers)  # To touch a page past a file's end would kill the process.
        # NumPy copies without the GIL, so other threads go on while a page comes from the disk.
        starts, view = starts + self._starts[numbers], self._memory
        if len(sizes) and (sizes == sizes[0]).all():
            size = int(sizes[0])
            joined = np.ndarray((len(view) - size, size), np.uint8, view, 0, (1, 1))[starts].ravel()
        else:
            spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            joined = np.concatenate([view[:0], *(view[start:stop] for start, stop in spans)])
        self._check(numbers)
        return joined

    def _check(self, numbers: np.ndarray) -> None:
        with self._lock:
            if self._folders and self._folders.stirred():
                self._due[:] = 0
            now = time.monotonic()
            for number in set(numbers[self._due[numbers] <= now].tolist()):
                if number not in self._trust:
                    self._map(number)
                self._names[number].check()
                self._due[number] = now + self._trust[number]

    def _map(self, number: int) -> None:
        assert self._memory is not None
        name, libc = self._names[number], ctypes.CDLL(None, use_errno=True)
        address = ctypes.c_void_p(self._memory.ctypes.data + int(self._starts[number]))
        size, flags = ctypes.c_size_t(files.size_of(name)), mmap.MAP_SHARED | _MAP_FIXED
        libc.mmap.restype = ctypes.c_void_p
        with open(name, "rb", buffering=0) as file, name.checked(file.fileno()):
            at = libc.mmap(address, size, mmap.PROT_READ, flags, file.fileno(), ctypes.c_int64(0))
            if at != address.value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(name))
        watched = bool(self._folders and self._folders.watch(name))
        self._trust[number] = _TRUSTED_SECONDS * len(self._names) * watched
