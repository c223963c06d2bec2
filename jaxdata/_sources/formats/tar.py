"""Tar files in the WebDataset layout: the files `a.jpg` and `a.cls` are the sample `a`."""

import contextlib
import functools
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Generator, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from jaxdata._adapters.stream import LaneTurn
from jaxdata._sources.formats.index import PAGE, Scan
from jaxdata._sources.formats.record_file import Mark, Needed, RecordFile, Runs, in_runs
from jaxdata._storage import compression, faults, limits, paths

MAKE_AGAIN = "Make the archive again with `tar --dereference --hard-dereference`."
_BLOCK, _LONGEST_HEADER = 512, 1 << 20
_BETWEEN_FILES = 4 * _BLOCK - 1  # Padding, and a header with an extension.
_ZEROS = bytes(_BLOCK)
_FILE, _HARD_LINK, _LINK, _SPARSE = b"0\0007", ord("1"), ord("2"), ord("S")
_WITHOUT_DATA, _EXTENSIONS = b"123456", b"xXgLK"
_PAX = re.compile(rb"(\d+) ([^=]+)=")
_PAX_OF_NOTE = re.compile(rb" (path|size|GNU\.sparse\.\w+)=")
_LINKED = -1  # Stands for the size of a hard link.


class TarSample(NamedTuple):
    key: str
    files: dict[str, bytes | None]
    """By their suffixes. One that is not wanted is empty, and a hard link is None."""


def _members(path: str, file: IO[bytes], start: int) -> Iterator[tuple[str, int, int, int, int]]:
    """The name, type, first header's offset, offset and size of each, in archives laid end to end.

    The file is then at the member's data. `tarfile` takes ten times as long, and would take a cut
    archive for a shorter one.
    """
    offset, extended, has_ended = file.seek(start), dict[bytes, bytes](), False
    while len(header := file.read(_BLOCK)) == _BLOCK:
        offset += _BLOCK
        if has_ended := header == _ZEROS and start == offset - _BLOCK:
            start = offset
            continue
        kind, size = header[156], _size(header)
        if size < 0 or (kind in _EXTENSIONS and size > _LONGEST_HEADER):
            raise _damaged(path, "damaged", start)
        if kind in _EXTENSIONS:
            data = file.read(size)
            if kind == ord("L"):
                extended[b"path"] = data.partition(b"\0")[0]
            elif kind in b"xX" and len(data) == size and _PAX_OF_NOTE.search(data):
                extended |= _pax_records(data, _damaged(path, "damaged", start))
            offset = file.seek(offset + size + -size % _BLOCK)
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            kind = _SPARSE if any(key.startswith(b"GNU.sparse") for key in extended) else kind
            name, size, extended = extended.get(b"path", name), int(extended.get(b"size", size)), {}
        if size > limits.RECORD_BYTES:
            limits.check_record(f"{path}, at offset {start},", size)
        yield name.decode("utf-8", "surrogateescape"), kind, start, offset, size
        start = offset = file.seek(offset + (0 if kind in _WITHOUT_DATA else size + -size % _BLOCK))
    if not has_ended or header.strip(b"\0"):
        raise _damaged(path, "cut short", start)


def _size(header: bytes) -> int:
    """It is negative unless the header is sound."""
    field = header[148:156]
    try:
        # Adler-32 is a quick sum of bytes, plus 1. The checksum's own place counts as spaces.
        total = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(field) & 0xFFFF) + 256
        if (total - int(field.rstrip(b" \0"), 8)) % 65521 == 0:
            return int(header[124:136].rstrip(b" \0"), 8)
    except ValueError:
        pass
    with contextlib.suppress(ValueError, tarfile.TarError):  # It knows the rare forms.
        return tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape").size
    return -1


def _pax_records(data: bytes, damage: ValueError) -> dict[bytes, bytes]:
    found, at = {}, 0
    while at < len(data):
        match = _PAX.match(data, at)
        if not match or data[(at := at + int(match[1])) - 1 : at] != b"\n" or at <= match.end():
            raise damage
        found[match[2]] = data[match.end() : at - 1]
    if not found.get(b"size", b"0").isdigit():
        raise damage
    return found


def _damaged(path: str, what: str, offset: int) -> ValueError:
    return ValueError(f"{path} is {what}, or is no tar file: see the header at offset {offset}.")


def _parts(path: str, file: IO[bytes], offset: int = 0) -> Iterator[tuple[str, str, int, int, int]]:
    """As `_members`, with a key and a suffix, for each file that belongs to a sample."""
    link, is_empty = None, not offset
    for name, kind, start, data, size in _members(path, file, offset):
        folder, _, base = name.rpartition("/")
        stem, _, suffix = base.partition(".")
        if (prefix := _prefix(folder)) is None or not suffix or paths.is_litter(base):
            continue
        if not prefix and base.startswith("__") and base.endswith("__"):
            continue
        if kind in _FILE or kind == _HARD_LINK:
            is_empty = False
            yield prefix + stem, suffix.lower(), start, data, size if kind in _FILE else _LINKED
        elif kind == _SPARSE:
            raise faults.Refused(f"{name} in {path} is a sparse file. Make it without `--sparse`.")
        elif kind == _LINK:  # It holds nothing, and the WebDataset library passes over it too.
            link = name
    if link and is_empty:
        raise faults.Refused(f"{link} in {path} is a link, and there are no files. {MAKE_AGAIN}")


@functools.lru_cache(256)
def _prefix(folder: str) -> str | None:
    """What the keys in a folder begin with. None for litter, and WebDataset's own `__meta__`."""
    parts = [part for part in folder.split("/") if part not in ("", ".")]
    litter = any(paths.is_litter(part) for part in parts if part != "..")
    return None if litter or re.match("__[^/]*__/", own := "/".join([*parts, ""])) else own


def regular_files(path: str, codec: str | None) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Of any tar, each file's name and size, and what reads it until the next is asked for."""
    with compression.open_unpacked(path, codec) as file:
        for name, kind, _, _, size in _members(path, file, 0):
            if kind in _FILE:
                yield name, size, functools.partial(file.read, size)


class TarFile(RecordFile):
    """In a stream a sample's files must be neighbours, and a mark is a number and an offset.

    By index they may lie anywhere. It has where each sample's description begins in it, then the
    end, and then those: the key, and each file's suffix, offset and size, joined by zero bytes.
    """

    kind = "tar"
    wanted: Collection[str] | None = None
    """The suffixes to read. None means all."""

    def where(self, mark: Mark, record: Any) -> str:
        return f"sample {record.key!r} of {self.path}"

    def locate(self, index: int) -> str:
        return self.where([index], TarSample(self._described(np.array([index]))[0][0], {}))

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        return in_runs(self._samples(mark or (0, 0), turn))

    def _samples(self, begin: Mark, turn: LaneTurn) -> Generator[Any, None, None]:
        (number, offset), (first, of) = begin, turn
        wanted, sample, own, nbytes = self.wanted, TarSample("", {}), False, 0
        mark, files = (number - 1, 0), None
        with compression.open_unpacked(self.path, self.codec()) as file:
            for key, suffix, start, _, size in _parts(self.path, file, offset):
                if files is None or key != sample.key or suffix in files:
                    if own:
                        yield mark, sample, nbytes
                    mark, sample, nbytes = (mark[0] + 1, start), TarSample(key, files := {}), 0
                    own = mark[0] % of == first
                if own and (wanted is None or suffix in wanted):
                    files[suffix] = None if size == _LINKED else file.read(size)
                    nbytes += size + _BLOCK
                else:
                    files[suffix] = b""
        if own:
            yield mark, sample, nbytes

    def _scan(self) -> Scan:
        samples, latest, own = list[list[str]](), dict[str, list[str]](), None
        facts: dict[str, Any] = {"codec": self.codec()} if self.codec() else {}
        with self._content().open() as file, faults.salvaging(self._salvage) as met:
            for key, suffix, _, offset, size in _parts(self.path, file):
                if (own := latest.get(key)) is None or suffix in own[1::3]:
                    samples.append(own := [key])
                    latest[key] = own
                own += suffix, str(offset), str(size)
        if met:
            facts["damage"] = str(met[0])
            samples = [each for each in samples if each is not own]  # It may lack files.
        texts = ["\0".join(each).encode("utf-8", "surrogateescape") for each in samples]
        bounds = np.cumsum([8 * (len(texts) + 1), *map(len, texts)], dtype="<i8")
        return Scan(len(texts), facts, b"".join([bounds.tobytes(), *texts]))

    def _described(self, indices: np.ndarray) -> list[list[str]]:
        spans = list(zip(*self._bounds(indices), strict=True))
        numbers = sorted({n for a, b in spans for n in range(a // PAGE, -(-b // PAGE))})
        data = self.pages(numbers)
        shifts = {number: (number - place) * PAGE for place, number in enumerate(numbers)}
        texts = (data[a - shifts[a // PAGE] : b - shifts[a // PAGE]] for a, b in spans)
        return [text.decode("utf-8", "surrogateescape").split("\0") for text in texts]

    def fetch(self, indices: np.ndarray) -> Needed:
        samples, places, starts, stops = [], [], [], []
        for key, *fields in self._described(indices):
            files: dict[str, bytes | None] = dict.fromkeys(fields[::3], b"")
            samples.append(TarSample(key, files))
            for suffix, offset, size in zip(files, fields[1::3], fields[2::3], strict=True):
                if int(size) == _LINKED:
                    files[suffix] = None
                elif self.wanted is None or suffix in self.wanted:
                    places.append((files, suffix))
                    starts.append(start := int(offset))
                    stops.append(start + int(size))

        def filled(found: list[bytes]) -> list[TarSample]:
            for (files, suffix), data in zip(places, found, strict=True):
                files[suffix] = data
            return samples

        return self._ranges(starts, stops, filled, _BETWEEN_FILES)
