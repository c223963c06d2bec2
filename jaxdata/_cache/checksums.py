"""Files with a CRC-32C for each block, which is verified when the block is first read.

The checksums of `name` are in `name.sums`, as little-endian uint32.
"""

import copy
import errno
import math
import os
import pathlib
from collections.abc import Callable
from typing import Any

import google_crc32c
import numpy as np

from jaxdata._elements import columns

BLOCK_BYTES = 1 << 16
_SUM = np.dtype("<u4")


class ChecksumError(OSError):
    """A block fails its checksum. As an error of the disk, `ignore_errors` passes it on."""


def write(path: pathlib.Path, data: Any, *, sync: bool = True) -> None:
    """Appends to a file. With `sync`, all of it has then reached the disk."""
    with path.open("ab") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())


class SummingFile:
    """It is open only while it is written to, since a table may have thousands of fields."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._size = path, 0
        self._sums: list[int] = []

    def write(self, data: np.ndarray) -> None:
        """Takes contiguous uint8."""
        write(self._path, data.data, sync=False)
        while len(data):
            used = self._size % BLOCK_BYTES
            piece, data = data[: BLOCK_BYTES - used], data[BLOCK_BYTES - used :]
            self._sums.append(google_crc32c.extend(self._sums.pop() if used else 0, piece))
            self._size += len(piece)

    def finish(self) -> int:
        """Flushes to the disk, and returns the size."""
        write(self._path, b"")
        write(pathlib.Path(f"{self._path}.sums"), np.array(self._sums, _SUM).tobytes())
        return self._size


class CheckedArray:
    """A memory map that gives out only what it has verified. It starts as one axis of bytes.

    Raises OSError or ValueError if a file is missing or has the wrong size.
    """

    def __init__(
        self, path: pathlib.Path, size: int, has_sums: bool, on_damage: Callable[[], None]
    ) -> None:
        self._path, self._on_damage = path, on_damage
        self._sums = np.fromfile(f"{path}.sums", _SUM) if has_sums else np.empty(0, _SUM)
        if path.stat().st_size != size or len(self._sums) != -(-size // BLOCK_BYTES) * has_sums:
            raise ValueError(f"{path.name} or its checksums have the wrong size")
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
        self._array, self._verified = self._bytes, np.zeros(len(self._sums), bool)
        self._is_sound = not len(self._sums)
        self.dtype, self.shape = self._array.dtype, self._array.shape

    def view(self, dtype: Any, *shape: int) -> "CheckedArray":
        """What one view has verified, all have."""
        other = copy.copy(self)
        other._array = self._bytes.view(dtype).reshape(shape or -1)
        other.dtype, other.shape = other._array.dtype, other._array.shape
        return other

    def __getitem__(self, indices: np.ndarray) -> Any:
        self._verify(indices, 1)
        return columns.take(self._array, indices)

    def lazily(self, indices: np.ndarray) -> columns.LazyGather:
        self._verify(indices, 1)
        return columns.LazyGather(self._array, indices, None)

    def runs(self, starts: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        self._verify(starts, sizes)
        pairs = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return [self._array[start:stop] for start, stop in pairs]

    def whole(self) -> np.ndarray:
        self._verify(0, len(self._array))
        return self._array

    def _verify(self, starts: Any, sizes: Any) -> None:
        if self._is_sound:
            return
        unit = self._array.itemsize * math.prod(self._array.shape[1:])
        starts = np.asarray(starts, np.int64).ravel()
        first, stop = starts * unit // BLOCK_BYTES, -(-(starts + sizes) * unit // BLOCK_BYTES)
        counts = stop - first
        if (counts != 1).any():
            first = np.repeat(stop - counts.cumsum(), counts) + np.arange(counts.sum())
        for block in np.unique(first[~self._verified[first]]).tolist():
            data = self._bytes[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
            if google_crc32c.value(data) != self._sums[block]:
                self._on_damage()
                raise ChecksumError(
                    errno.EIO,
                    f"The cache {self._path.parent} is damaged: block {block} of "
                    f"{self._path.name} fails its checksum. The next run builds it again, if it "
                    "may write there.",
                )
            self._verified[block] = True
        self._is_sound = bool(self._verified.all())
