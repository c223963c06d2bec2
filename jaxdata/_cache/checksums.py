"""Files with a CRC-32C for each block, which is verified when the block is first read.

The checksums of `name` are in `name.sums`, as little-endian uint32.
"""

import errno
import os
import pathlib
from collections.abc import Callable
from typing import Any

import google_crc32c
import numpy as np

BLOCK_BYTES = 1 << 16
_SUM = np.dtype("<u4")


class ChecksumError(OSError):
    """A block fails its checksum. As an error of the disk, `ignore_errors` passes it on."""


def _sums_of(path: pathlib.Path) -> pathlib.Path:
    return path.with_name(f"{path.name}.sums")


def save(path: pathlib.Path, data: bytes) -> None:
    """Writes a small file, through to the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class SummingFile:
    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._file = path, path.open("wb")
        self._sums: list[int] = []
        self._size = 0

    def write(self, data: np.ndarray) -> None:
        """Takes contiguous uint8."""
        self._file.write(data.data)
        while len(data):
            used = self._size % BLOCK_BYTES
            piece, data = data[: BLOCK_BYTES - used], data[BLOCK_BYTES - used :]
            self._sums.append(google_crc32c.extend(self._sums.pop() if used else 0, piece))
            self._size += len(piece)

    def finish(self) -> int:
        """Flushes to the disk, and returns the size."""
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
        save(_sums_of(self._path), np.array(self._sums, _SUM).tobytes())
        return self._size

    def close(self) -> None:
        self._file.raw.close()  # After an error, nothing is flushed.


class CheckedFile:
    """A memory map. Raises OSError or ValueError if a file is missing or has the wrong size."""

    def __init__(
        self, path: pathlib.Path, size: int, has_sums: bool, on_damage: Callable[[], None]
    ) -> None:
        self._path, self._on_damage = path, on_damage
        self.bytes = _mapped(path, size)
        blocks = -(-size // BLOCK_BYTES) if has_sums else 0
        self._sums = _mapped(_sums_of(path), blocks * 4).view(_SUM) if has_sums else np.empty(0)
        self._verified = np.zeros(blocks, bool)
        self._is_sound = not blocks

    def verify(self, starts: Any, sizes: Any, unit: int = 1) -> None:
        """Of some runs of items, each of `unit` bytes."""
        if self._is_sound:
            return
        starts = np.asarray(starts, np.int64).ravel()
        first, stop = starts * unit // BLOCK_BYTES, -(-(starts + sizes) * unit // BLOCK_BYTES)
        counts = stop - first
        if (counts != 1).any():
            first = np.repeat(stop - counts.cumsum(), counts) + np.arange(counts.sum())
        for block in np.unique(first[~self._verified[first]]).tolist():
            data = self.bytes[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
            if google_crc32c.value(data) != self._sums[block]:
                self._on_damage()
                raise ChecksumError(
                    errno.EIO,
                    f"The cache {self._path.parent} is damaged: block {block} of "
                    f"{self._path.name} fails its checksum. The next run builds it again, if it "
                    "may write there.",
                )
            self._verified[block] = True
        self._is_sound = bool(self._verified[self._verified.argmin()])


def _mapped(path: pathlib.Path, size: int) -> np.ndarray:
    if (found := path.stat().st_size) != size:
        raise ValueError(f"{path.name} has {found} bytes in place of {size}")
    return np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
