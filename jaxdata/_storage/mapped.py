"""Notices that the file behind a user's memmap was written again."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxdata._storage import faults
from jaxdata._storage.files import Pinned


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
