"""Files of lines. A record is a line in UTF-8, without its end."""

import codecs
import contextlib
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from jaxdata._adapters.stream import EVERY_RECORD, LaneTurn
from jaxdata._sources.formats import encodings
from jaxdata._sources.formats.index import Scan
from jaxdata._sources.formats.record_file import (
    RUN_RECORDS,
    Mark,
    Needed,
    RecordFile,
    RecordRun,
    Runs,
    longer,
)
from jaxdata._storage import compression, faults, limits
from jaxdata._storage.compression import Blocks
from jaxdata._storage.content import Content, Spool, read_spans

_HEAD_BYTES = 1 << 16
# A line that begins with any other byte is not blank.
_MAY_BE_BLANK = np.isin(np.arange(256), list(b" \t\n\r\v\f" + codecs.BOM_UTF8[:1]))


class LineFile(RecordFile):
    """Its content is UTF-8 in which a line feed ends each line, whatever it is stored as.

    The index has the offset of each record, then the end, and then, for each blank line that is no
    record, how many records precede it. A mark is a line's number, offset and number as a record.
    """

    def __init__(
        self, path: str, salvage: bool, spool: Spool, encoding: str | None, keep_blank: bool
    ) -> None:
        self.kind = f"{'lines' if keep_blank else 'filled lines'} in {encoding or 'unicode'}"
        self._encoding, self._keep_blank = encoding, keep_blank
        super().__init__(path, salvage, spool)

    def where(self, mark: Mark, record: Any) -> str:
        return f"line {mark[0] + 1} of {self.path}"

    def locate(self, index: int) -> str:
        blank = len(self) + 1 + np.arange(self.entry.facts.get("blank", 0))
        before = self._numbers(blank).searchsorted(index, "right") if len(blank) else 0
        return self.where([index + int(before)], None)

    def stream(self, mark: Mark | None, turn: LaneTurn) -> Runs:
        line, offset, number = mark or (0, 0, 0)
        with contextlib.closing(_joined(self._blocks(offset))) as blocks:
            for piece, bounds, kept in self._pieces(blocks, line):
                own, lines = kept[turn.among(number)], _split(piece)
                numbers = range(number, number + len(kept))[turn.among(number)]
                for start in range(0, len(own), RUN_RECORDS):
                    rows = own[some := slice(start, start + RUN_RECORDS)]
                    whole = len(own) == len(lines)
                    records = lines[some] if whole else [lines[row] for row in rows.tolist()]
                    places = (line + rows).tolist(), (offset + bounds[rows]).tolist(), numbers[some]
                    marks = list(zip(*places, strict=True))
                    yield RecordRun(marks, records, sum(map(len, records)))
                line, offset = line + len(bounds) - 1, offset + len(piece)
                number += len(kept)

    def stream_near(self, offset: int) -> Runs | None:
        found = read_spans([(self._content(), offset, offset + _HEAD_BYTES)])[0].find(b"\n")
        return None if found < 0 else self.stream((0, offset + found + 1, 0), EVERY_RECORD)

    def _pieces(self, blocks: Blocks, line: int) -> Iterator[tuple[bytes, np.ndarray, np.ndarray]]:
        """Whole lines, with their bounds in the piece, and which of them are records."""
        for _, piece in encodings.whole_lines(self.path, blocks, limits.LINE_BYTES, first=line):
            codes = np.frombuffer(piece, np.uint8)
            feeds = np.flatnonzero(codes == ord("\n"))
            bounds = np.append(0, feeds + 1 if len(feeds) else len(piece))
            kept = np.arange(len(bounds) - 1)
            if not self._keep_blank and _MAY_BE_BLANK[codes[bounds[:-1]]].any():
                filled = () if piece.isspace() else map(bytes.strip, _split(piece))
                kept = np.fromiter(compress(range(len(kept)), filled), np.int64)
            yield piece, bounds, kept

    def _scan(self) -> Scan:
        starts, blank, size, count = [], [], 0, 0
        with contextlib.closing(self._blocks(0)) as blocks:
            for piece, bounds, kept in self._pieces(blocks, 0):
                starts.append(size + bounds[kept])
                if len(kept) < len(bounds) - 1:
                    others = np.delete(np.arange(len(bounds) - 1), kept)
                    blank.append(count + np.searchsorted(kept, others))
                size, count = size + len(piece), count + len(kept)
        facts = {"codec": self.codec(), "recode": self._recoding(), "blank": sum(map(len, blank))}
        body = np.concatenate([*starts, [size], *blank], dtype="<i8").tobytes()
        return Scan(count, {name: fact for name, fact in facts.items() if fact}, body)

    def fetch(self, indices: np.ndarray) -> Needed:
        has_blank, (starts, stops) = "blank" in self.entry.facts, self._bounds(indices)
        is_run = not has_blank and starts[1:] == stops[:-1]

        def checked(found: list[bytes]) -> list[bytes]:
            """Lines have no checksum, and its index knows a copy of a file only by a sample."""
            if is_run:
                lines, ends = _split(found[0]), indices[-1:]
                fits = len(lines) == len(starts)
            else:
                lines, ends = [_bare(data.partition(b"\n")[0]) for data in found], indices
                fits = has_blank or b"".join(found).count(b"\n") <= len(found)
            ended = found[: ends.searchsorted(len(self) - 1)]
            if not (fits and all(data[-1:] == b"\n" for data in ended)):
                raise faults.Changed(
                    f"{self.path} differs from its index. To mend that, `touch` it."
                )
            return lines

        return self._ranges(*((starts[:1], stops[-1:]) if is_run else (starts, stops)), checked)

    def _recoding(self) -> Any:
        """The encoding, and whether lone returns end the lines. None if it is stored as it is."""

        def find() -> Any:
            try:
                head = compression.head(self.path, _HEAD_BYTES, self.codec())
            except ValueError:  # Damage further on is reported when the reader gets there.
                head = compression.head(self.path, 4, self.codec())
            encoding = encodings.of_lines(self.path, head, self._encoding)
            start = head.decode(encoding, "ignore")
            returns = "\r" in start[:-1] and "\n" not in start
            return (encoding, returns) if returns or encoding != "utf-8" else None

        return self.known.facts.get("recode") if self.known else self._memo.get("recode", find)

    def _blocks(self, offset: int) -> Blocks:
        if self._recoding():
            return compression.skipping(self._content().unpack(), offset)
        return compression.blocks(self.path, self.codec(), start=offset)

    def _content(self) -> Content:
        if not (recoding := self._recoding()):
            return super()._content()
        return self._memo.get(
            "text", lambda: _Recoded(self.path, self.codec(), self._spool, recoding)
        )


class _Recoded(Content):
    def __init__(self, path: str, codec: str | None, spool: Spool | None, recoding: Any) -> None:
        super().__init__(path, "text", spool)
        self._stored_as, self._recoding = codec, recoding

    def unpack(self) -> Blocks:
        blocks = compression.blocks(self.path, self._stored_as)
        return encodings.recoded(self.path, blocks, *self._recoding)


def _joined(blocks: Blocks) -> Blocks:
    """A decompressor gives small pieces, which are slow to parse. The first come soon."""
    parts, size, most = list[bytes](), 0, 1 << 14
    with contextlib.closing(blocks):
        try:
            for block in blocks:
                parts.append(block)
                if (size := size + len(block)) >= most:
                    yield b"".join(parts)
                    parts, size, most = [], 0, longer(most)
        except ValueError:
            yield b"".join(parts)
            raise
    yield b"".join(parts)


def _split(piece: bytes) -> list[bytes]:
    lines = piece.split(b"\n")
    if not lines[-1]:
        lines.pop()
    # Joined files have a byte order mark in the middle too.
    odd = b"\r" in piece or (b"\xef" in piece and codecs.BOM_UTF8 in piece)
    return list(map(_bare, lines)) if odd else lines


def _bare(line: bytes) -> bytes:
    return line.rstrip(b"\r").removeprefix(codecs.BOM_UTF8)
