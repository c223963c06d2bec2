"""Files of lines. A record is a line in UTF-8, without its end."""

import codecs
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._sources.formats import compression, limits
from jaxdata._sources.formats.compression import Blocks
from jaxdata._sources.formats.content import Content, Spool

_HEAD_BYTES = 1 << 16
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NEWLINE = ord("\n")


class Text:
    """A file as UTF-8 in which a line feed ends each line, whatever it is stored as."""

    def __init__(self, path: str, codec: str | None, encoding: str | None) -> None:
        self.path, self.codec = path, codec
        head = compression.head(path, 4, codec)
        marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
        self._encoding = marked or codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
        head = self._head()
        if not (marked or encoding) and b"\0" in head[:16]:
            raise limits.Refused(
                f"{path} begins with zero bytes, so it is not UTF-8 text. If it is text, pass its "
                "encoding, such as encoding='utf-16-le'."
            )
        self._returns_only = b"\r" in head[:-1] and b"\n" not in head

    @property
    def is_stored_as_is(self) -> bool:
        return self._encoding == "utf-8" and not self._returns_only

    def _head(self) -> bytes:
        try:
            head = compression.head(self.path, _HEAD_BYTES, self.codec)
        except ValueError:  # Damage is reported when the reader gets there.
            return b""
        return head if self._encoding == "utf-8" else head.decode(self._encoding, "ignore").encode()

    def blocks(self) -> Blocks:
        blocks = compression.blocks(self.path, self.codec)
        if self._encoding != "utf-8":
            blocks = self._recoded(blocks)
        return _with_line_feeds(blocks) if self._returns_only else blocks

    def _recoded(self, blocks: Blocks) -> Blocks:
        decoder, done = codecs.getincrementaldecoder(self._encoding)(), 0
        with contextlib.closing(blocks):
            for block in itertools.chain(blocks, [b""]):
                done += len(block)
                try:
                    yield decoder.decode(block, final=not block).encode()
                except UnicodeError as error:
                    begun = done - len(getattr(error, "object", block))
                    offset = begun + getattr(error, "start", 0)
                    raise limits.Refused(
                        f"{self.path} is not {self._encoding} text at offset {offset}: "
                        f"{getattr(error, 'reason', error)}. Pass the right encoding."
                    ) from None

    def whole_lines(self, blocks: Blocks) -> Iterator[tuple[int, bytes]]:
        """Pieces that end where a line does, each after the number of lines before it."""
        begun: list[bytes] = []
        count = length = 0
        with contextlib.closing(blocks):
            for block in blocks:
                end = block.rfind(b"\n") + 1
                length += block.find(b"\n") if end else len(block)
                if length > limits.LINE_BYTES:
                    raise limits.Refused(
                        f"Line {count + 1} of {self.path} is over {limits.LINE_BYTES:,} bytes "
                        "long, which is the limit. Break it into shorter lines."
                    )
                if end:
                    yield count, b"".join([*begun, block[:end]])
                    begun, count, length = [], count + block.count(b"\n"), len(block) - end
                begun.append(block[end:])
        if (last := b"".join(begun)) and (count or last != codecs.BOM_UTF8):
            yield count, last


def _with_line_feeds(blocks: Blocks) -> Blocks:
    after_return = False
    for block in filter(None, blocks):
        rest = block.removeprefix(b"\n") if after_return else block
        after_return = block.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _split(piece: bytes) -> list[bytes]:
    lines = piece.removesuffix(b"\n").split(b"\n")
    # Joined files have a byte order mark in the middle too.
    return list(map(_bare, lines)) if b"\r" in piece or codecs.BOM_UTF8 in piece else lines


def _bare(line: bytes) -> bytes:
    return line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)


def stream(text: Text, keep_blank: bool) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """Some lines at a time, after their numbers, which count from 0."""
    for first, piece in text.whole_lines(text.blocks()):
        lines = _split(piece)
        numbers: Sequence[int] = range(first, first + len(lines))
        if not keep_blank:
            numbers = [number for number in numbers if lines[number - first].strip()]
            lines = [lines[number - first] for number in numbers]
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
        self.path = text.path
        self._content = Content(text.path, None, spool)
        if not text.is_stored_as_is:
            self._content = _Recoded(text, spool)
        bounds, blank, size = [np.zeros(1, np.int64)], [], 0
        for first, piece in text.whole_lines(self._content.blocks()):
            feeds = np.flatnonzero(np.frombuffer(piece, np.uint8) == _NEWLINE)
            bounds.append(size + (feeds + 1 if len(feeds) else np.array([len(piece)])))
            size += len(piece)
            if not keep_blank:
                blank += [n for n, line in enumerate(_split(piece), first) if not line.strip()]
        self._bounds, self._stamp = np.concatenate(bounds), self._content.stamp()
        self._kept = np.delete(np.arange(len(self._bounds) - 1), blank) if blank else None

    def __len__(self) -> int:
        return len(self._bounds) - 1 if self._kept is None else len(self._kept)

    def where(self, index: int) -> str:
        return where(self.path, index if self._kept is None else self._kept[index])

    def read(self, indices: np.ndarray) -> list[bytes]:
        self._content.check_unchanged(self._stamp)
        numbers = indices if self._kept is None else self._kept[indices]
        starts, ends = self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist()
        with self._content.open() as read:
            if starts[1:] == ends[:-1]:
                return _split(read(starts[0], ends[-1] - starts[0]))
            return [
                _bare(read(start, end - start)) for start, end in zip(starts, ends, strict=True)
            ]


def where(path: str, number: int) -> str:
    return f"line {number + 1} of {path}"
