"""Tar files in the WebDataset layout: the files `a.jpg` and `a.cls` are the sample `a`."""

import collections
import contextlib
import functools
import io
import re
import tarfile
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._storage import compression, faults, limits, paths
from jaxdata._storage.content import Content, Reader, Spool

_LONGEST_HEADER = 1 << 20


class TarSample(NamedTuple):
    key: str
    files: dict[str, bytes]
    """By their suffixes. One that is not wanted is empty."""


class _Cursor:
    """A `Reader` as a file for `tarfile`, which does not tell why it stops. The last read does."""

    def __init__(self, read: Reader) -> None:
        self._read, self._offset = read, 0
        self.last, self.at_end = b"", False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError
        self.last = self._read(self._offset, size)
        self._offset, self.at_end = self._offset + len(self.last), len(self.last) < size
        return self.last

    def seek(self, offset: int) -> None:
        self._offset = offset

    def tell(self) -> int:
        return self._offset


def _members(path: str, read: Reader) -> Iterator[tarfile.TarInfo]:
    """Of archives laid end to end. `tarfile` alone would take a cut one for a shorter one."""
    cursor: Any = _Cursor(read)
    while True:
        start = offset = cursor.tell()
        with contextlib.suppress(tarfile.TarError, RecursionError):
            archive: Any = tarfile.TarFile(fileobj=cursor, encoding="utf-8")
            while (member := archive.next()) and member.size >= 0:
                limits.check_record(f"{path}, at offset {offset},", member.size)
                yield member
                archive.members.clear()  # It would keep them all.
                offset = archive.offset
            if not member and not cursor.last.strip(b"\0"):
                if not cursor.at_end:  # A block of zeros ends an archive.
                    continue
                if offset == start:
                    return
        what = "cut short" if cursor.at_end else "damaged"
        raise ValueError(f"{path} is {what}, or is no tar file: see the header at offset {offset}.")


def _sample_files(path: str, read: Reader) -> Iterator[tuple[str, str, int, int]]:
    """The key, suffix, offset and size of each file that belongs to a sample."""
    for member in _members(path, read):
        *folders, base = [part for part in member.name.split("/") if part not in ("", ".")] or [""]
        stem, _, suffix = base.partition(".")
        litter = any(paths.is_litter(part) for part in (*folders, base) if part != "..")
        metadata = re.fullmatch("__.*__", [*folders, base][0])  # WebDataset's place for it.
        if member.isdir() or not suffix or litter or metadata:
            continue
        if not member.isreg() or member.issparse():
            raise faults.Refused(
                f"{member.name} in {path} is a link, a sparse file or a device. Make the archive "
                "again with `tar --dereference --hard-dereference`."
            )
        yield "/".join([*folders, stem]), suffix.lower(), member.offset_data, member.size


class _Forward:
    """A `Reader` over blocks, for offsets that never go back before the last byte read."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._start = blocks, b"", 0

    def __call__(self, offset: int, size: int) -> bytes:
        if (inner := offset - self._start) + size <= len(self._block):
            return self._block[inner : inner + size]
        out = io.BytesIO()
        while True:
            inner = max(offset - self._start, 0)
            out.write(memoryview(self._block)[inner : inner + size - out.tell()])
            if out.tell() == size or not (block := next(self._blocks, b"")):
                return out.getvalue()
            self._start, self._block = self._start + len(self._block), block


def regular_files(path: str, codec: str | None) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Of any tar, each file's name and size, and what reads it until the next is asked for."""
    with contextlib.closing(compression.blocks(path, codec)) as blocks:
        read = _Forward(blocks)
        for file in filter(tarfile.TarInfo.isreg, _members(path, read)):
            yield file.name, file.size, functools.partial(read, file.offset_data, file.size)


def stream(path: str, codec: str | None, wanted: Collection[str] | None) -> Iterator[TarSample]:
    """Samples, whose files must be neighbours. `wanted` has suffixes, and None means all."""
    with contextlib.closing(compression.blocks(path, codec)) as blocks:
        read, sample = _Forward(blocks), None
        for key, suffix, offset, size in _sample_files(path, read):
            if sample is None or key != sample.key or suffix in sample.files:
                if sample is not None:
                    yield sample
                sample = TarSample(key, {})
            sample.files[suffix] = read(offset, size) if wanted is None or suffix in wanted else b""
    if sample is not None:
        yield sample


class TarIndex:
    """Any sample of a tar, whose files may lie anywhere in it.

    What precedes damage can be read, and `damage` says why there is no more.
    """

    def __init__(self, path: str, wanted: Collection[str] | None, spool: Spool) -> None:
        self.path, self.wanted = path, wanted
        self.damage: str | None = None
        self._content = Content(path, None, spool)
        keys: list[bytes] = []
        latest: dict[str, tuple[int, set[str]]] = {}
        codes: dict[str, int] = collections.defaultdict(lambda: len(codes))
        table = []
        with self._content.open() as read:
            try:
                for key, suffix, offset, size in _sample_files(path, read):
                    if key not in latest or suffix in latest[key][1]:
                        latest[key] = len(keys), set()
                        keys.append(key.encode("utf-8", "surrogateescape"))
                    latest[key][1].add(suffix)
                    table.append((latest[key][0], codes[suffix], offset, size))
            except faults.Refused:
                raise
            except ValueError as error:
                self.damage = str(error)
                # The last sample may be cut, or lack files.
                table = [row for row in table if row[0] != table[-1][0]]
        members = np.array(sorted(table), np.int64).reshape(-1, 4)
        samples, starts = np.unique(members[:, 0], return_index=True)
        self._keys, self._suffixes = np.array(keys, "S")[samples], list(codes)
        self._members, self._bounds = members[:, 1:].copy(), np.append(starts, len(members))

    def __len__(self) -> int:
        return len(self._keys)

    def _key(self, index: int) -> str:
        return self._keys[index].decode("utf-8", "surrogateescape")

    def where(self, index: int) -> str:
        return where(self.path, self._key(index))

    def read(self, indices: np.ndarray) -> list[TarSample]:
        samples, wanted = [], self._suffixes if self.wanted is None else self.wanted
        with self._content.open() as read:
            for index in indices.tolist():
                files = {}
                own = self._members[self._bounds[index] : self._bounds[index + 1]]
                for code, offset, size in own.tolist():
                    suffix = self._suffixes[code]
                    files[suffix] = read(offset, size) if suffix in wanted else b""
                samples.append(TarSample(self._key(index), files))
        return samples


def where(path: str, key: str) -> str:
    return f"sample {key!r} of {path}"
