"""Many short runs of bytes from many files, with no file left open."""

import ctypes
import mmap
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._storage import files
from jaxdata._storage.files import Pinned

_MOST_MAPPED = 30_000  # Linux gives a process 65,530 mappings.
_MAP_FIXED = 0x10
# To look at a file costs more than to read a run of it. This many seconds for each other file pass
# before one is looked at again, which keeps that to a twentieth of the time.
_TRUSTED_SECONDS = 1e-4


class FileRuns:
    """Remote files are read by ranges. Local ones are mapped side by side, each at its first read.

    So one gather serves them all, and no descriptor stays open, as it would with Python's `mmap`.
    """

    def __init__(self, names: Sequence[Pinned]) -> None:
        self._names, self._memory = names, None
        if os.name == "posix" and len(names) <= _MOST_MAPPED and not any(n.remote for n in names):
            pages = np.array([files.size_of(name) // mmap.PAGESIZE + 1 for name in names])
            self._starts = (np.cumsum(pages) - pages) * mmap.PAGESIZE
            room = mmap.mmap(-1, int(pages.sum()) * mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ)
            self._memory, self._checked = np.frombuffer(room, np.uint8), np.zeros(len(names))

    def __reduce__(self) -> tuple[Any, ...]:
        return FileRuns, (self._names,)

    def read(self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Runs of bytes in the files of these numbers, joined."""
        if self._memory is None:
            spans = zip(numbers.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True)
            found = files.read_ranges([(self._names[number], *span) for number, *span in spans])
            return np.frombuffer(bytearray().join(found), np.uint8)
        self._check(numbers)  # To touch a page past a file's end would kill the process.
        starts, view = starts + self._starts[numbers], self._memory.data
        if len(sizes) and (sizes == sizes[0]).all():
            size = int(sizes[0])
            joined = np.ndarray((len(view) - size, size), np.uint8, view, 0, (1, 1))[starts].ravel()
        else:
            runs = [
                view[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            ]
            joined = np.frombuffer(bytearray().join(runs), np.uint8)
        self._check(numbers)
        return joined

    def _check(self, numbers: np.ndarray) -> None:
        now, last = time.monotonic(), self._checked[numbers]
        due = numbers[(last <= now - _TRUSTED_SECONDS * (len(self._names) - 1)) | (last == 0)]
        for number in set(due.tolist()):
            if not self._checked[number]:
                self._map(number)
            self._names[number].check()
            self._checked[number] = now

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
