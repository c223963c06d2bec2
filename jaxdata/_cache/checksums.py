"""The bytes of a saved set's files. Each block's CRC-32C is verified before it is first used."""

import contextlib
import errno
import itertools
from typing import Any

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxdata._cache import inputs
from jaxdata._cache.folder import Folder, Json
from jaxdata._elements import buffers, sequences
from jaxdata._storage.files import pin_known, read_at, read_ranges
from jaxdata._threads.memo import cached_property

_BLOCK_BITS = 14
BLOCK_BYTES = 1 << _BLOCK_BITS
WIDE_BYTES = 1 << 14
"""Rows are copied one by one if they are this wide."""
DAMAGED = ".damaged"
"""A reader leaves a file with this suffix beside one that fails, so that it is built again."""
_MOST_MAPS = 1 << 14


class ChecksumError(OSError):
    """Damage to a saved set. As an error of the disk, `ignore_errors` passes it on."""


def sums_of(data: np.ndarray) -> bytes:
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return np.fromiter(map(google_crc32c.value, blocks), "<u4").tobytes()


class CheckedFiles:
    """Many files as one range of addresses, in which file `i` begins at `bases[i]`.

    Local files are mapped at once, and so stay readable if the set is replaced. Of others, the
    blocks that are needed are fetched at each read.
    """

    def __init__(self, folder: Folder, entries: list[Json], may_map: bool = True) -> None:
        self._folder, self._entries, self._may_map = folder, entries, may_map
        self.sizes = np.array([entry["bytes"] for entry in entries])
        # An address is a file's number, followed by so many bits for the place in it.
        self._bits = (int(self.sizes.max()) + BLOCK_BYTES).bit_length()
        self.bases = np.arange(len(entries)) << self._bits
        self._has_sums = "summed" in entries[0]  # Version 1 has none.
        self._sums: dict[int, np.ndarray] = {}
        can_map = not self._has_sums or (may_map and len(entries) <= _MOST_MAPS)
        self.maps = [self._map(file) for file in range(len(entries)) if folder.is_local and can_map]
        self._verified = np.zeros(self._has_sums * len(self.maps) << self._bits - _BLOCK_BITS, bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedFiles, (self._folder, self._entries, self._may_map)

    @cached_property
    def unmapped(self) -> "CheckedFiles":
        return CheckedFiles(self._folder, self._entries, may_map=False)

    def runs(self, starts: np.ndarray, sizes: Any) -> list[np.ndarray]:
        """Views of bytes."""
        arrays, owners, offsets = self._located(starts, sizes)
        places = zip(owners.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        return [arrays[owner][start:stop] for owner, start, stop in places]

    def rows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """A copy of `width` bytes at each address, end to end."""
        if not (total := len(starts) * width):
            return np.empty(0, np.uint8)
        if width >= WIDE_BYTES:
            return np.concatenate(self.runs(starts, width), out=buffers.empty((total,), np.uint8))
        table, places = self.table(starts, width, width)
        return table[places].view(np.uint8)

    def table(self, starts: np.ndarray, sizes: Any, width: int) -> tuple[np.ndarray, np.ndarray]:
        """An array whose item i is the `width` bytes from i on, and where some runs lie in it.

        It spans all the files, so that one gather serves them. Only those runs may be touched.
        """
        arrays, owners, offsets = self._located(starts, sizes)
        memory, firsts, lengths = self._spanned if self.maps else _joined(arrays)
        if np.count_nonzero(offsets + sizes > lengths.take(owners)):
            raise ChecksumError(errno.EIO, f"{self._folder} is damaged. Delete it.")
        table = np.ndarray(len(memory) - width + 1, f"V{width}", memory, strides=1)
        return table, firsts.take(owners) + offsets

    def has_verified(self, starts: np.ndarray, sizes: np.ndarray) -> bool:
        return not self._has_sums or bool(self._verified.take(_blocks(starts, sizes)).all())

    @cached_property
    def _spanned(self) -> tuple[np.ndarray, ...]:
        """The memory from the first map to the last, and the start and size of each in it.

        It keeps only the first alive, so it must not outlive this object.
        """
        starts = np.array([each.ctypes.data for each in self.maps])
        first, starts = self.maps[starts.argmin()], starts - starts.min()
        memory = as_strided(first, [(starts + self.sizes).max()], [1], writeable=False)
        return memory, starts, self.sizes

    def _located(self, starts: np.ndarray, sizes: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Verified arrays, and for each run its array and its start there."""
        if not self.maps:
            firsts, arrays = self._load(_blocks(starts, sizes))
            owners = firsts.searchsorted(starts, "right")  # An empty run may lie before them all.
            return [np.empty(0, np.uint8), *arrays], owners, starts - np.append(0, firsts)[owners]
        if self._has_sums:
            known = self._verified.take(blocks := _blocks(starts, sizes))
            if np.count_nonzero(known) < len(known):
                self._load(blocks[~known])
                self._verified[blocks] = True
        return self.maps, starts >> self._bits, starts & (1 << self._bits) - 1

    def _load(self, blocks: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Verifies some blocks. Gives the address and the bytes of each run of neighbours."""
        blocks = np.unique(blocks)
        cuts = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
        firsts, sizes = blocks[cuts] * BLOCK_BYTES, np.diff(cuts, append=len(blocks)) * BLOCK_BYTES
        places = np.stack([*np.divmod(firsts, 1 << self._bits), sizes], 1).tolist()
        spans = [(f, at, min(at + size, self._entries[f]["summed"])) for f, at, size in places]
        self._load_sums(sorted({file for file, _, _ in spans} - self._sums.keys()))
        arrays = self._read(spans)
        for (file, start, _), data in zip(spans, arrays, strict=True):
            for at in range(0, len(data), BLOCK_BYTES):
                stored = self._sums[file].item((start + at) >> _BLOCK_BITS)
                if google_crc32c.value(data[at : at + BLOCK_BYTES]) != stored:
                    raise self._damage(file, "fails a checksum")
        return firsts, arrays

    def _load_sums(self, files: list[int]) -> None:
        """Damage to them needs no check of its own: the blocks then fail."""
        starts = ((file, self._entries[file]["summed"]) for file in files)
        spans = [(file, at, at + -(-at // BLOCK_BYTES) * 4) for file, at in starts]
        for file, data in zip(files, self._read(spans) if spans else (), strict=True):
            self._sums[file] = data.view("<u4")

    def _read(self, spans: list[tuple[int, int, int]]) -> list[np.ndarray]:
        """The bytes of each (file, start, stop), unchecked."""
        if self.maps:
            return [self.maps[file][start:stop] for file, start, stop in spans]
        names = {f: self._folder.at(self._entries[f]["name"]) for f in {span[0] for span in spans}}
        fetched: list[bytes] = []
        try:
            with inputs.unwatched():  # A set's fingerprint stands for its files.
                if not self._folder.is_local:
                    pins = {f: pin_known(names[f], self._entries[f]["bytes"], "-") for f in names}
                    fetched = read_ranges([(pins[f], start, stop) for f, start, stop in spans])
                for file, own in itertools.groupby(spans[len(fetched) :], lambda span: span[0]):
                    with open(names[file], "rb", buffering=0) as opened:
                        fetched += (read_at(opened, start, stop - start) for _, start, stop in own)
        except FileNotFoundError as error:
            raise ChecksumError(
                errno.EIO,
                f"A file of {self._folder} is gone, so the set was replaced or is damaged. Load it "
                "again, or save it again.",
            ) from error
        for (file, start, stop), data in zip(spans, fetched, strict=True):
            if len(data) != stop - start:
                raise self._damage(file, "has the wrong size")
        return [np.frombuffer(data, np.uint8) for data in fetched]

    def _map(self, file: int) -> np.ndarray:
        import pyarrow as pa  # Python's own maps would each keep a file open.

        path = self._folder.at(self._entries[file]["name"])
        with contextlib.suppress(FileNotFoundError), pa.memory_map(path) as opened:
            if opened.size() == self.sizes[file]:
                return np.frombuffer(opened.read_buffer(), np.uint8)
        raise self._damage(file, "is missing or has the wrong size", note=False)

    def _damage(self, file: int, what: str, note: bool = True) -> ChecksumError:
        name = self._entries[file]["name"]
        with contextlib.suppress(OSError):  # It may be read-only.
            if note:
                self._folder.write(name + DAMAGED, b"")
        return ChecksumError(
            errno.EIO,
            f"{self._folder} is damaged: {name} {what}. The next run of the save or cache that "
            "made it builds that file again.",
        )


def _joined(arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """A copy of some arrays end to end, and the start and size of each in it."""
    sizes = np.array(list(map(len, arrays)))
    return np.concatenate(arrays), sizes.cumsum() - sizes, sizes


def _blocks(starts: np.ndarray, sizes: Any) -> np.ndarray:
    """Those that some runs touch."""
    first, last = starts >> _BLOCK_BITS, starts + (sizes - 1) >> _BLOCK_BITS
    if isinstance(sizes, int) and 0 < sizes <= BLOCK_BYTES:
        return np.concatenate([first, last])
    return sequences.ranges(first, (last - first + 1) * (sizes > 0))
