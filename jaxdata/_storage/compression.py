"""Reads a file from start to end, decompressing it if need be."""

import bz2
import collections
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from jaxdata._storage import faults, files, limits, paths
from jaxdata._storage.files import Blocks as Blocks
from jaxdata._threads import pool

SUFFIX = r"(?:\.(?:gz|gzip|bz2|xz|zip|zlib|zst|zstd))?"
"""A pattern for the end of a name that may be compressed."""

_BLOCK = 1 << 20
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK\x03\x04",
    "zstd": rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18",  # pzstd begins with a frame that is skipped.
    "zlib": rb"\x78[\x01\x9c\xda]",
}
# bz2.open and lzma.open, which fsspec uses, take damage after the first stream for the end.
# pyarrow has no xz, and takes the zeros that may pad a stream for damage.
_DECOMPRESSORS: dict[str, Any] = {
    "zlib": zlib.decompressobj,
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
# A decompressor that meets damage withholds what it made of the piece before that.
_PIECE = 1 << 13
_ZSTD_AHEAD = 1 << 18  # A block of zstd, and what pyarrow asks for at once.
_SUSPECT_BYTES = 1 << 24
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def codec_of(head: bytes) -> str | None:
    """The compression of a file that begins with these bytes."""
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def head(name: str, size: int, codec: str | None = None) -> bytes:
    """Up to `size` bytes from the start."""
    found = b""
    with contextlib.closing(blocks(name, codec, size, glance=True)) as stream:
        while len(found) < size and (block := next(stream, b"")):
            found += block
    return found[:size]


def read(name: str) -> bytes:
    """The whole file, decompressed if it looks compressed."""
    return b"".join(blocks(name, codec_of(head(name, 16))))


def is_named(name: str) -> bool:
    """Whether a name ends as that of a compressed file does."""
    return bool(re.search(rf"(\.tgz|(?=\.){SUFFIX})$", paths.base(name), re.IGNORECASE))


def blocks(
    name: str, codec: str | None, size: int = _BLOCK, *, start: int = 0, glance: bool = False
) -> Blocks:
    """The content from `start` on. Damage is a ValueError, after all that precedes it."""
    name, size = files.pin(name), min(size, _BLOCK // pool.crowd())
    if codec is None:
        return files.blocks(name, start, size, glance)
    return skipping(_checked(name, codec, size, glance, tried=False), start)


def open_unpacked(name: str, codec: str | None) -> contextlib.AbstractContextManager[IO[bytes]]:
    """The content as a stream."""
    return files.open_stream(name, unpacked=blocks(name, codec) if codec else None)


def skipping(stream: Blocks, size: int) -> Blocks:
    with contextlib.closing(stream):
        for block in stream:
            if size < len(block):
                yield block[size:]
            size = max(size - len(block), 0)


def _checked(name: str, codec: str, size: int, glance: bool, tried: bool) -> Blocks:
    done, blank, stored = 0, 0, files.size_of(name)
    with files.open_stream(name, glance) as file:
        try:
            for block in _unpack(name, file, codec, size):
                limits.check_expansion(name, stored, done + len(block))
                limits.check_blank(name, blank := blank + len(block) if block.isspace() else 0)
                grown = done > max(_SUSPECT_BYTES, limits.EXPANSION * file.tell())
                if not tried and (tried := grown or _is_repetitive(block)):
                    # A run with nothing kept refuses a file that is past the limit quickly.
                    # Damage is reported when the reader gets there.
                    with faults.salvaging():
                        collections.deque(_checked(name, codec, _BLOCK, False, tried), maxlen=0)
                yield block
                done += len(block)
        except (*ZIP_ERRORS, OSError) as error:
            if isinstance(error, faults.ABSENT) or not faults.is_damage(error):
                raise
            cause = "the file is cut short" if isinstance(error, EOFError) else error
            raise ValueError(
                f"{name} is damaged at offset {done} of its {codec} content: {cause}."
            ) from None


def _is_repetitive(block: bytes) -> bool:
    """Such a block may hold a million lines, which would keep the limit minutes away."""
    parts = block[: 1 << 14], block  # The first settles it for nearly all real data.
    return len(block) >= 1 << 18 and all(100 * len(zlib.compress(p, 1)) < len(p) for p in parts)


def _unpack(name: str, file: IO[bytes], codec: str, size: int) -> Iterator[bytes]:
    if codec in _DECOMPRESSORS:
        yield from _streams(file, codec, size)
    elif codec in ("gzip", "zip"):
        with gzip.open(file) if codec == "gzip" else _only_member(name, file) as stream:
            yield from iter(lambda: stream.read1(size), b"")
    else:
        import pyarrow  # Slow to import.

        ahead = _ReadAhead(file)
        with pyarrow.CompressedInputStream(ahead, codec) as stream:
            ahead.fill(size + _ZSTD_AHEAD)
            while block := stream.read(size):
                yield block
                ahead.fill(size + _ZSTD_AHEAD)


class _ReadAhead(io.RawIOBase):
    """Lets the wait for a store be outside pyarrow, where Python's exit would abort the process."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._data = file, bytearray()

    def readable(self) -> bool:
        return True

    def fill(self, size: int) -> None:
        self._data += self._file.read(max(size - len(self._data), 0))

    def read(self, size: int = -1) -> bytes:
        self.fill(size)
        data = bytes(self._data[:size])
        del self._data[:size]
        return data


def _streams(file: IO[bytes], codec: str, size: int) -> Iterator[bytes]:
    """The content of streams laid end to end, as parallel compressors write them."""
    data = file.read(_PIECE)
    while data:
        stream = _DECOMPRESSORS[codec]()
        while not stream.eof:
            block = stream.decompress(data, size)
            data = getattr(stream, "unconsumed_tail", b"")
            if block:
                yield block
            elif not (stream.eof or (data := data or file.read(_PIECE))):
                raise EOFError
        data = stream.unused_data.lstrip(b"\0")
        while not data and (more := file.read(_PIECE)):  # Zeros may pad a stream.
            data = more.lstrip(b"\0")


def open_zip(name: str, file: IO[bytes]) -> tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]:
    """An archive and its files, without litter."""
    whole = None if files.is_ranged(files.pin(name)) else io.BytesIO(files.read_bytes(name))
    archive = zipfile.ZipFile(whole or file)
    members = (member for member in archive.infolist() if not member.is_dir())
    return archive, [x for x in members if not paths.is_litter(x.filename.rpartition("/")[2])]


def _only_member(name: str, file: IO[bytes]) -> Any:
    archive, members = open_zip(name, file)
    inside = [member.filename for member in members]
    if "[Content_Types].xml" in inside or "mimetype" in inside:
        raise ValueError(f"{name} is a spreadsheet or a document. Save it as CSV.")
    if len(members) != 1:
        raise ValueError(
            f"{name} holds {len(members)} files ({', '.join(inside[:8])}). "
            f"Name one, as in 'zip://{inside[0] if inside else 'data'}::{name}'."
        )
    limits.check_expansion(name, members[0].compress_size, members[0].file_size)
    return archive.open(members[0])
