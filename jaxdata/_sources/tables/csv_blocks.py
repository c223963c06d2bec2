"""A CSV file as blocks of whole rows, in a form that pyarrow parses rightly."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxdata._sources.formats import limits
from jaxdata._sources.tables import csv_layout, csv_rows, csv_text
from jaxdata._sources.tables.csv_options import Options

EDGE_LINES = 200
"""The first and the last block hold at least this many, since headers and footers are in them."""

_STAND_IN = b"\x1f"  # For a delimiter that is more than one byte.
_EXCEL_HINT = re.compile(rb'(?i)"?sep=([ -~\t])"?[,; ]*(?=\n)')
_SPANNING_QUOTE = re.compile(rb'"(?<![^\t\n]")[^"\n]*+(?:""[^"\n]*+)*+\n')


class Block(NamedTuple):
    data: bytes
    line: int
    """Where it begins, counted from 1."""

    last: bool


class Blocks:
    """`delimiter` is the one byte that separates cells in them. `quoted` says if quotes count."""

    def __init__(self, path: str, options: Options) -> None:
        self._path = path
        self._lines = csv_text.Lines(path, options.encoding, options.skip_rows)
        head = _head(iter(self._lines))
        hint = _EXCEL_HINT.match(head)
        self._start = hint.end() if hint else 0
        given = options.delimiter.encode() if options.delimiter else hint[1] if hint else None
        self._gap = given or csv_layout.delimiter(head)
        self.delimiter = _STAND_IN if self._gap == b" " or len(self._gap) > 1 else self._gap
        self.quoted = True
        # Many tab-separated files give quotes no meaning. One that quotes all must close them.
        if self._gap == b"\t" and not head[self._start :].lstrip().startswith(b'"'):
            self.quoted = self._quotes_count()

    def __iter__(self) -> Iterator[Block]:
        line = 1
        for data, last in self._cut():
            data = self._respace(data) if self.delimiter == _STAND_IN else data
            if self.quoted:
                data = csv_rows.tighten_quotes(self._path, data, self.delimiter, line)
            yield Block(data, line, last)
            line += data.count(b"\n")

    def _cut(self) -> Iterator[tuple[bytes, bool]]:
        lines = iter(self._lines)
        data = _head(lines)[self._start :]
        while _is_long(more := _head(lines)):
            cut = csv_rows.whole_rows(data, self._gap, self.quoted, len(data))
            if len(data) - cut > limits.CSV_ROW_BYTES:
                raise csv_rows.OpenQuote(
                    f"{csv_text.long_row(self._path)} Is a quote that begins a cell never closed?"
                )
            if data[:cut].strip(b"\n"):
                yield data[:cut], False
                data = data[cut:]
            data += more
        yield data + more, True

    def _respace(self, data: bytes) -> bytes:
        if self._gap == b" ":
            data = re.sub(rb"(?m)^[ \t]+|[ \t]+$", b"", data)
        gap = rb"[ \t]+" if self._gap == b" " else re.escape(self._gap)
        if b'"' not in data:
            return re.sub(gap, _STAND_IN, data)
        cell = rb'(?:(?<![^\n%b])"[^"]*(?:""[^"]*)*")' % re.escape(self._gap[-1:] + b"\t")
        return re.sub(rb"(%b)|%b" % (cell, gap), lambda match: match[1] or _STAND_IN, data)

    def _quotes_count(self) -> bool:
        """Not if one is left open, or seems to span lines though each line has all its tabs."""
        if any(map(_SPANNING_QUOTE.search, self._lines)):
            lines = itertools.chain.from_iterable(map(io.BytesIO, self._lines))
            tabs = {line.count(b"\t") for line in lines if line != b"\n"}
            if len(tabs) == 1 and tabs != {0}:
                return False
        try:
            for _ in self:
                pass
        except csv_rows.OpenQuote:
            return False
        return True


def _is_long(data: bytes) -> bool:
    filled = re.finditer(rb"[^\n]+", data)
    return len(data) > limits.CSV_ROW_BYTES or any(itertools.islice(filled, EDGE_LINES, None))


def _head(lines: Iterator[bytes]) -> bytes:
    """The next blocks of lines, joined. They are few lines only at the end."""
    data = b""
    while not _is_long(data) and (block := next(lines, b"")):
        data += block
    return data
