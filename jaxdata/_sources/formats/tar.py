"""Tar files in the WebDataset layout: the files `a.jpg` and `a.cls` are the sample `a`.

`tarfile` parses each header. Its own loop takes a cut or damaged archive for a shorter one.
"""

import collections
import contextlib
import io
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._storage import compression, limits, paths
from jaxdata._storage.content import Content, Reader, Spool

_BLOCK = tarfile.BLOCKSIZE
_ZEROS = bytes(_BLOCK)
_LONGEST_EXTENSION = 1 << 20
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.GNUTYPE_LONGNAME)
_OTHER_HEADERS = (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK, tarfile.DIRTYPE)
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|size|GNU\.sparse\.\w+)=(.*)")


class Sample(NamedTuple):
    key: str
    files: dict[str, bytes]


class _Member(NamedTuple):
    key: str
    suffix: str
    offset: int
    size: int


def _members(path: str, read: Reader) -> Iterator[_Member]:
    """The files that belong to samples. No offset that it reads from is lower than the last."""
    offset, ended = 0, False
    extended: dict[bytes, bytes] = {}
    while len(block := read(offset, _BLOCK)) == _BLOCK:
        start = offset + _BLOCK
        if ended := block == _ZEROS:  # Another archive may have been appended.
            offset = start
            continue
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            size = 0 if header.isdir() else int(extended.get(b"size", header.size))
            if size < 0 or (header.type in _EXTENSIONS and size > _LONGEST_EXTENSION):
                raise ValueError(f"a size of {size}")
        except (tarfile.HeaderError, ValueError) as error:
            what = f"is damaged at offset {offset}" if offset else "is no tar file, or is damaged"
            raise ValueError(f"{path} {what}: its header has {error}.") from None
        limits.check_record(f"{path}, at offset {offset},", size)
        offset = start + size + -size % _BLOCK
        if header.type == tarfile.GNUTYPE_LONGNAME:
            extended[b"path"] = read(start, size).rstrip(b"\0")
        elif header.type in _EXTENSIONS:
            extended |= dict(_PAX_FIELD.findall(read(start, size)))
        elif header.isdir():
            extended = {}
        elif header.type not in _OTHER_HEADERS:
            name = extended.pop(b"path", b"").decode("utf-8", "surrogateescape") or header.name
            if parts := _key_and_suffix(name):
                if not header.isreg() or header.issparse() or set(extended) - {b"size"}:
                    raise limits.Refused(
                        f"{name} in {path} is a link, a sparse file or a device. Make the archive "
                        "again with `tar --dereference --hard-dereference`."
                    )
                yield _Member(*parts, start, size)
            extended = {}
    if not ended or block.strip(b"\0"):
        raise ValueError(
            f"{path} is cut short, or is no tar file: it ends before offset {offset + _BLOCK}."
        )


def _key_and_suffix(name: str) -> tuple[str, str] | None:
    *folders, base = [part for part in name.split("/") if part not in ("", ".")] or [""]
    stem, _, suffix = base.partition(".")
    if not suffix or any(paths.is_litter(part) for part in (*folders, base) if part != ".."):
        return None
    if re.fullmatch("__.*__", [*folders, base][0]):  # WebDataset's place for metadata.
        return None
    return "/".join([*folders, stem]), suffix.lower()


class _Forward:
    """A `Reader` over blocks, for offsets that never go back."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._start = blocks, b"", 0

    def __call__(self, offset: int, size: int) -> bytes:
        out = io.BytesIO()
        while True:
            inner = max(offset - self._start, 0)
            out.write(memoryview(self._block)[inner : inner + size - out.tell()])
            if out.tell() == size or not (block := next(self._blocks, b"")):
                return out.getvalue()
            self._start, self._block = self._start + len(self._block), block


def stream(path: str, codec: str | None, wanted: Callable[[str], bool]) -> Iterator[Sample]:
    """Samples, whose files must be neighbours."""
    with contextlib.closing(compression.blocks(path, codec)) as blocks:
        read, sample = _Forward(blocks), None
        for key, suffix, offset, size in _members(path, read):
            if sample is None or key != sample.key or suffix in sample.files:
                if sample is not None:
                    yield sample
                sample = Sample(key, {})
            sample.files[suffix] = read(offset, size) if wanted(suffix) else b""
    if sample is not None:
        yield sample


class TarFile:
    """Any sample of a tar, whose files may lie anywhere in it.

    What precedes damage can be read, and `damage` says why there is no more.
    """

    def __init__(self, path: str, wanted: Callable[[str], bool], spool: Spool) -> None:
        self.path, self._wanted = path, wanted
        self.damage: str | None = None
        self._content = Content(path, None, spool)
        keys: list[bytes] = []
        latest: dict[str, tuple[int, set[str]]] = {}
        codes: dict[str, int] = collections.defaultdict(lambda: len(codes))
        table = []
        with self._content.open() as read:
            try:
                for key, suffix, offset, size in _members(path, read):
                    if key not in latest or suffix in latest[key][1]:
                        latest[key] = len(keys), set()
                        keys.append(key.encode("utf-8", "surrogateescape"))
                    latest[key][1].add(suffix)
                    table.append((latest[key][0], codes[suffix], offset, size))
            except limits.Refused:
                raise
            except ValueError as error:
                self.damage = str(error)
                if table:  # The last sample may be cut, or lack files.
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

    def read(self, indices: np.ndarray) -> list[Sample]:
        samples = []
        with self._content.open() as read:
            for index in indices.tolist():
                files = {}
                own = self._members[self._bounds[index] : self._bounds[index + 1]]
                for code, offset, size in own.tolist():
                    suffix = self._suffixes[code]
                    files[suffix] = read(offset, size) if self._wanted(suffix) else b""
                samples.append(Sample(self._key(index), files))
        return samples


def where(path: str, key: str) -> str:
    return f"sample {key!r} of {path}"
