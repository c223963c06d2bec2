"""Files of lines. A record is a line in UTF-8, without its end."""

import codecs
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._sources.formats import compression, encodings, limits
from jaxdata._sources.formats.compression import Blocks
from jaxdata._sources.formats.content import Content, Spool

_HEAD_BYTES = 1 << 16


class Text:
    """A file as UTF-8 in which a line feed ends each line, whatever it is stored as."""

    def __init__(self, path: str, codec: str | None, encoding: str | None) -> None:
        self.path, self._codec = path, codec
        head = _head(path, codec)
        self._encoding = encodings.of_lines(path, head, encoding)
        start = head.decode(self._encoding, "ignore")
        self._returns_only = "\r" in start[:-1] and "\n" not in start
        self.is_stored_as_is = self._encoding == "utf-8" and not self._returns_only

    def blocks(self) -> Blocks:
        blocks = compression.blocks(self.path, self._codec)
        if self.is_stored_as_is:
            return blocks
        return encodings.recoded(self.path, blocks, self._encoding, self._returns_only)


def _head(path: str, codec: str | None) -> bytes:
    try:
        return compression.head(path, _HEAD_BYTES, codec)
    except ValueError:  # Damage further on is reported when the reader gets there.
        return compression.head(path, 4, codec)


def _whole_lines(path: str, blocks: Blocks) -> Iterator[tuple[int, bytes]]:
    """Pieces that end where a line does, each after the number of lines before it."""
    begun, count = bytearray(), 0
    with contextlib.closing(blocks):
        for block in blocks:
            end = block.rfind(b"\n") + 1
            if len(begun) + (block.find(b"\n") if end else len(block)) > limits.LINE_BYTES:
                raise limits.Refused(
                    f"Line {count + 1} of {path} is over {limits.LINE_BYTES:,} bytes long, which "
                    "is the limit. Break it into shorter lines."
                )
            if end:
                yield count, b"".join([begun, block[:end]])
                begun, count = bytearray(), count + block.count(b"\n")
            begun += block[end:]
    if begun and (count or begun != codecs.BOM_UTF8):
        yield count, bytes(begun)


def _split(piece: bytes) -> list[bytes]:
    lines = piece.removesuffix(b"\n").split(b"\n")
    # Joined files have a byte order mark in the middle too.
    return list(map(_bare, lines)) if b"\r" in piece or codecs.BOM_UTF8 in piece else lines


def _bare(line: bytes) -> bytes:
    return line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)


def stream(text: Text, keep_blank: bool) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """Some lines at a time, after their numbers, which count from 0."""
    for first, piece in _whole_lines(text.path, text.blocks()):
        lines = _split(piece) if keep_blank or not piece.isspace() else []
        numbers: Sequence[int] = range(first, first + len(lines))
        if not keep_blank:
            numbers = list(itertools.compress(numbers, map(bytes.strip, lines)))
            lines = list(filter(bytes.strip, lines))
        yield numbers, lines


class _Recoded(Content):
    def __init__(self, text: Text, spool: Spool) -> None:
        super().__init__(text.path, "text", spool)
        self._text = text

    def __reduce__(self) -> tuple[type, tuple[Text, Spool | None]]:
        return _Recoded, (self._text, self._spool)

    def _blocks(self) -> Blocks:
        return self._text.blocks()


class LineFile:
    """Any line of a file, from an index of 8 bytes for each."""

    damage = None

    def __init__(self, text: Text, keep_blank: bool, spool: Spool) -> None:
        self.path, as_is = text.path, text.is_stored_as_is
        self._content = Content(text.path, None, spool) if as_is else _Recoded(text, spool)
        bounds, blank, size = [np.zeros(1, np.int64)], [], 0
        for first, piece in _whole_lines(text.path, self._content.blocks()):
            feeds = np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n"))
            bounds.append(size + (feeds + 1 if len(feeds) else np.array([len(piece)])))
            size += len(piece)
            if not keep_blank:
                blank += [n for n, line in enumerate(_split(piece), first) if not line.strip()]
        self._bounds = np.concatenate(bounds)
        self._kept = np.delete(np.arange(len(self._bounds) - 1), blank) if blank else None

    def __len__(self) -> int:
        return len(self._bounds) - 1 if self._kept is None else len(self._kept)

    def where(self, index: int) -> str:
        return where(self.path, index if self._kept is None else self._kept[index])

    def read(self, indices: np.ndarray) -> list[bytes]:
        numbers = indices if self._kept is None else self._kept[indices]
        starts, ends = self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist()
        with self._content.open() as read:
            if starts[1:] == ends[:-1]:
                return _split(read(starts[0], ends[-1] - starts[0]))
            return [_bare(read(at, end - at)) for at, end in zip(starts, ends, strict=True)]


def where(path: str, number: int) -> str:
    return f"line {number + 1} of {path}"
