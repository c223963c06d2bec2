"""Many short runs of bytes from many files, with no file left open."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._storage import files
from jaxdata._storage.files import Pinned

_MOST_MAPPED = 30_000  # Linux gives a process 65,530 mappings.
# To look at a file costs more than to read a run of it. This many seconds for each file of the set
# pass before one is looked at again, which keeps that to a twentieth of the time.
_TRUSTED_SECONDS = 1e-4


class FileRuns:
    """Local files are mapped when they are first read. Others are read by ranges."""

    def __init__(self, names: Sequence[Pinned]) -> None:
        self._names = names
        self._maps = len(names) <= _MOST_MAPPED and not any(name.remote for name in names)
        self._views: list[Any] = [None] * len(names)
        self._checked = np.full(len(names), -np.inf)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileRuns, (self._names,)

    def read(self, numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> bytearray:
        """The bytes from each start to its stop, in the files of these numbers, joined."""
        spans = zip(numbers.tolist(), starts.tolist(), stops.tolist(), strict=True)
        if not self._maps:
            return bytearray().join(files.read_ranges([(self._names[n], *at) for n, *at in spans]))
        self._check(numbers)  # To touch a page past the end would kill the process.
        views = self._views
        joined = bytearray().join([views[n][start:stop] for n, start, stop in spans])
        self._check(numbers)
        return joined

    def _check(self, numbers: np.ndarray) -> None:
        now = time.monotonic()
        due = self._checked[numbers] <= now - _TRUSTED_SECONDS * (len(self._names) - 1)
        for number in np.unique(numbers[due]).tolist():
            if self._views[number] is None:
                self._views[number] = _mapped(self._names[number])
            self._names[number].check()
            self._checked[number] = now


def _mapped(name: Pinned) -> memoryview:
    """Unlike Python's own mappings, Arrow's outlive their file descriptor."""
    import pyarrow

    with pyarrow.memory_map(str(name)) as file, name.checked(file.fileno()):
        return memoryview(file.read_buffer())
