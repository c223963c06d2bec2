"""Files of lines. A record is a line in UTF-8, without its end."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from jaxdata._sources.formats import encodings
from jaxdata._storage import compression, limits
from jaxdata._storage.compression import Blocks
from jaxdata._storage.content import Content, Spool

_HEAD_BYTES = 1 << 16


class TextFile:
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


def _split(piece: bytes) -> list[bytes]:
    lines = piece.removesuffix(b"\n").split(b"\n")
    # Joined files have a byte order mark in the middle too.
    return list(map(_bare, lines)) if b"\r" in piece or codecs.BOM_UTF8 in piece else lines


def _bare(line: bytes) -> bytes:
    return line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)


def stream(text: TextFile, keep_blank: bool) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """Some lines at a time, after their numbers, which count from 0."""
    for span, piece in encodings.whole_lines(text.path, text.blocks(), limits.LINE_BYTES):
        if keep_blank:
            yield span, _split(piece)
        elif not piece.isspace():
            filled = list(map(bytes.strip, lines := _split(piece)))
            yield list(compress(span, filled)), list(compress(lines, filled))


class _RecodedContent(Content):
    def __init__(self, text: TextFile, spool: Spool) -> None:
        super().__init__(text.path, "text", spool)
        self._text = text

    def __reduce__(self) -> tuple[type, tuple[TextFile, Spool | None]]:
        return _RecodedContent, (self._text, self._spool)

    def _blocks(self) -> Blocks:
        return self._text.blocks()


class LineIndex:
    """Any line of a file, from an index of 8 bytes for each."""

    damage = None

    def __init__(self, text: TextFile, keep_blank: bool, spool: Spool) -> None:
        self.path, as_is = text.path, text.is_stored_as_is
        self._content = Content(text.path, None, spool) if as_is else _RecodedContent(text, spool)
        bounds, blank, size = [np.zeros(1, np.int64)], list[int](), 0
        for span, piece in encodings.whole_lines(
            self.path, self._content.blocks(), limits.LINE_BYTES
        ):
            feeds = np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n"))
            bounds.append(size + (feeds + 1 if len(feeds) else np.array([len(piece)])))
            size += len(piece)
            if not keep_blank:
                blank += compress(span, (not line.strip() for line in _split(piece)))
        self._bounds = np.concatenate(bounds)
        self._filled = np.delete(np.arange(len(self._bounds) - 1), blank) if blank else None

    def __len__(self) -> int:
        return len(self._bounds) - 1 if self._filled is None else len(self._filled)

    def where(self, index: int) -> str:
        return where(self.path, index if self._filled is None else self._filled[index])

    def read(self, indices: np.ndarray) -> list[bytes]:
        numbers = indices if self._filled is None else self._filled[indices]
        starts, ends = self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist()
        with self._content.open() as read:
            if starts[1:] == ends[:-1]:
                return _split(read(starts[0], ends[-1] - starts[0]))
            return [_bare(read(at, end - at)) for at, end in zip(starts, ends, strict=True)]


def where(path: str, number: int) -> str:
    return f"line {number + 1} of {path}"
