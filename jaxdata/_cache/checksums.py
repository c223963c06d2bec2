"""The bytes of a saved set's files. Each block's CRC-32C is verified before it is first used."""

import contextlib
import errno
import itertools
import json
import zlib
from typing import Any

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxdata._cache import inputs
from jaxdata._cache.folder import Folder
from jaxdata._elements import buffers
from jaxdata._storage.files import pin_known, read_at, read_ranges
from jaxdata._threads.memo import cached_property

Json = dict[str, Any]
BLOCK_BYTES = 1 << 14
DAMAGED = ".damaged"
"""A reader leaves a file with this suffix beside one that fails, so that it is built again."""
_SUM = np.dtype("<u4")
_MOST_MAPS = 1 << 14
WIDE_BYTES = 1 << 14
"""Rows are copied one by one if they are this wide."""


class ChecksumError(OSError):
    """Damage to a saved set. As an error of the disk, `ignore_errors` passes it on."""


def sums_of(data: np.ndarray) -> np.ndarray:
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return np.fromiter(map(google_crc32c.value, blocks), _SUM)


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


class CheckedFiles:
    """Many files as one range of addresses, in which file `i` begins at `bases[i]`.

    Local files are mapped at once, and so stay readable if the set is replaced. Of others, the
    blocks that are needed are fetched at each read.
    """

    def __init__(self, folder: Folder, entries: list[Json], may_map: bool = True) -> None:
        self._folder, self._entries, self._may_map = folder, entries, may_map
        rooms = [entry["bytes"] // BLOCK_BYTES + 1 for entry in entries]
        self.bases = np.cumsum([0, *rooms]) * BLOCK_BYTES
        # Version 1 has no checksums.
        self._is_sound = not all("sums" in entry for entry in entries)
        self._verified = np.zeros(sum(rooms), bool)
        self._sums: dict[int, np.ndarray] = {}
        can_map = folder.is_local and (self._is_sound or (may_map and len(entries) <= _MOST_MAPS))
        self.maps = [self._map(file) for file in range(len(entries)) if can_map]

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedFiles, (self._folder, self._entries, self._may_map)

    @cached_property
    def unmapped(self) -> "CheckedFiles":
        return CheckedFiles(self._folder, self._entries, may_map=False)

    def _map(self, file: int) -> np.ndarray:
        import pyarrow as pa  # Python's own maps would each keep a file open.

        try:
            with pa.memory_map(self._folder.at(self._entries[file]["name"])) as opened:
                data = np.frombuffer(opened.read_buffer(), np.uint8)
        except FileNotFoundError:
            raise self._damage(file, "is missing", note=False) from None
        if len(data) != self._entries[file]["bytes"]:
            raise self._damage(file, "has the wrong size", note=False)
        return data

    def runs(self, starts: np.ndarray, sizes: Any) -> list[np.ndarray]:
        """Views of bytes."""
        return _slices(*self._located(starts, sizes), sizes)

    def rows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """A copy of `width` bytes at each address."""
        if not (len(starts) and width):
            return np.empty((len(starts), width), np.uint8)
        arrays, owners, offsets = self._located(starts, width)
        if width >= WIDE_BYTES:
            out = buffers.empty((len(starts), width), np.uint8)
            np.concatenate(_slices(arrays, owners, offsets, width), out=out.reshape(-1))
            return out
        joined = self._joined if self.maps else _Joined(arrays)
        # Version 1 has no checksums to vouch for an offset. A negative one is huge without a sign.
        if ((offsets + (width - 1)).view(np.uint64) >= joined.sizes[owners]).any():
            raise ChecksumError(errno.EIO, f"{self._folder} is damaged. Delete it.")
        found = joined.table(width)[joined.starts[owners] + offsets]
        found = found.view(np.uint8).reshape(-1, width)
        return found if found.nbytes < WIDE_BYTES else buffers.copy(found)

    @cached_property
    def _joined(self) -> "_Joined":
        return _Joined(self.maps)

    def _verify(self, starts: np.ndarray, sizes: Any) -> None:
        if self._is_sound or self._verified[blocks := _blocks(starts, sizes)].all():
            return
        blocks = np.unique(blocks[~self._verified[blocks]])
        files = self.bases.searchsorted(blocks * BLOCK_BYTES, "right") - 1
        for file, at in zip(
            files.tolist(), (blocks * BLOCK_BYTES - self.bases[files]).tolist(), strict=True
        ):
            if file not in self._sums:
                self._keep_sums(file, self.maps[file][slice(*self._sums_span(file))])
            stop = min(at + BLOCK_BYTES, self._entries[file]["summed"])
            self._check(file, at // BLOCK_BYTES, self.maps[file][at:stop])
        self._verified[blocks] = True

    def _located(self, starts: np.ndarray, sizes: Any) -> tuple[Any, Any, Any]:
        """Verified arrays, and for each run its array and its start there."""
        if self.maps:
            self._verify(starts, sizes)
            owners = self.bases.searchsorted(starts, "right") - 1
            return self.maps, owners, starts - self.bases[owners]
        spans = self._spans(np.unique(_blocks(starts, sizes)))
        if unknown := sorted({file for file, _, _ in spans} - self._sums.keys()):
            spans = [(file, *self._sums_span(file)) for file in unknown] + spans
        arrays = self._fetch(spans)
        for file in unknown:
            self._keep_sums(file, arrays.pop(0))
        for (file, start, _), data in zip(spans := spans[len(unknown) :], arrays, strict=True):
            for at in range(0, len(data), BLOCK_BYTES):
                self._check(file, (start + at) // BLOCK_BYTES, data[at : at + BLOCK_BYTES])
        firsts = np.array([-1, *(self.bases[file] + start for file, start, _ in spans)])
        owners = firsts.searchsorted(starts, "right") - 1
        return [np.empty(0, np.uint8), *arrays], owners, starts - firsts[owners]

    def _spans(self, blocks: np.ndarray) -> list[tuple[int, int, int]]:
        """The file, start and stop of each run of neighbours among some rising blocks."""
        starts = blocks * BLOCK_BYTES
        files = self.bases.searchsorted(starts, "right") - 1
        cuts = np.flatnonzero(np.diff(blocks + files, prepend=-2) != 1)
        sizes = np.diff(cuts, append=len(blocks)) * BLOCK_BYTES
        found = np.stack([files[cuts], starts[cuts] - self.bases[files[cuts]], sizes], 1).tolist()
        return [(f, at, min(at + size, self._entries[f]["summed"])) for f, at, size in found]

    def _fetch(self, spans: list[tuple[int, int, int]]) -> list[np.ndarray]:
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

    def _sums_span(self, file: int) -> tuple[int, int]:
        summed = self._entries[file]["summed"]
        return summed, summed + -(-summed // BLOCK_BYTES) * _SUM.itemsize

    def _keep_sums(self, file: int, data: np.ndarray) -> None:
        if zlib.crc32(data.data) != self._entries[file]["sums"]:
            raise self._damage(file, "has other checksums than were written")
        self._sums[file] = data.view(_SUM)

    def _check(self, file: int, block: int, data: np.ndarray) -> None:
        if google_crc32c.value(data) != self._sums[file].item(block):
            raise self._damage(file, "fails a checksum")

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


class _Joined:
    """The memory from the first of some arrays to the last, so that one gather spans them all.

    What lies between them must never be touched.
    """

    def __init__(self, arrays: list[np.ndarray]) -> None:
        addresses = np.array([array.ctypes.data for array in arrays])
        self.sizes = np.array(list(map(len, arrays)), np.uint64)
        self.starts, self._first = addresses - addresses.min(), arrays[addresses.argmin()]
        self._length = int((self.starts + self.sizes.view(np.int64)).max())
        self._tables: dict[int, np.ndarray] = {}

    def table(self, width: int) -> np.ndarray:
        """Item `i` is the `width` bytes from `i` on."""
        if width not in self._tables:
            wide = as_strided(self._first, (self._length, width), (1, 1), writeable=False)
            self._tables[width] = wide.view(f"V{width}")[:, 0]
        return self._tables[width]


def _blocks(starts: np.ndarray, sizes: Any) -> np.ndarray:
    """Those that some runs touch."""
    first = starts // BLOCK_BYTES
    if isinstance(sizes, int) and 0 < sizes <= BLOCK_BYTES:
        return np.concatenate([first, (starts + (sizes - 1)) // BLOCK_BYTES])
    counts = ((starts + sizes - 1) // BLOCK_BYTES - first + 1) * (sizes > 0)
    if (counts == 1).all():
        return first
    return np.repeat(first + counts - counts.cumsum(), counts) + np.arange(counts.sum())


def _slices(arrays: list[np.ndarray], owners: Any, offsets: Any, sizes: Any) -> list[np.ndarray]:
    places = zip(owners.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
    return [arrays[owner][start:stop] for owner, start, stop in places]
