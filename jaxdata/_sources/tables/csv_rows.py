"""Where a CSV's rows and cells end, given its delimiter."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class OpenQuote(ValueError):
    """A quote begins a cell, and none ends it."""


class Row(NamedTuple):
    line: int
    """Where it begins, counted from 1."""

    stop: int
    """The offset after it."""

    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def rows(data: bytes, delimiter: bytes, quoted: bool = True, line: int = 1) -> Iterator[Row]:
    """Every row, empty ones too, with trimmed cells. Slow: it serves a file's ends, and errors."""
    end = rb"(%b|\n|\Z)" % re.escape(delimiter)
    inside = rb'(?: *"([^"]*(?:""[^"]*)*)" *' if quoted else rb"(?:(?!)()"
    cell = re.compile(rb"%b|([^%b\n]*))%b" % (inside, re.escape(delimiter), end))
    start = 0
    while start < len(data):
        cells, stop = [], start
        while match := cell.match(data, stop):
            text = match[2] if match[1] is None else match[1].replace(b'""', b'"')
            cells.append(text.decode(errors="replace").strip())
            stop = match.end()
            if match[3] != delimiter:
                break
        yield Row(line, stop, cells)
        line, start = line + data.count(b"\n", start, stop), stop


def whole_rows(data: bytes, delimiter: bytes, quoted: bool, stop: int) -> int:
    """The offset after the last row that ends by `stop`."""
    if not quoted or b'"' not in data:
        return data.rfind(b"\n", 0, stop) + 1
    d = re.escape(b" \t" if delimiter == b" " else delimiter[-1:])
    cell = rb'(?: *+"[^"]*+(?:""[^"]*+)*+"|(?! *"))[^%b\n]*+' % d
    match = re.compile(rb"(?:%b(?:[%b]%b)*+\n)*+" % (cell, d, cell)).match(data, 0, stop)
    return match.end() if match else 0


def tighten_quotes(name: str, data: bytes, delimiter: bytes, first: int) -> bytes:
    """Drops spaces around quoted cells, and refuses a quote that does not close its cell.

    pyarrow would let such a quote swallow the rows that follow.
    """
    d = b"\\x%02x" % delimiter[0]
    cell = rb'(?:"(?:[^"]|"")*"| *(?:[^" %b\n][^%b\n]*)?)' % (d, d)
    sound = rb"\A%b(?:[%b\n]%b)*\z" % (cell, d, cell)
    if b'"' not in data or pc.match_substring_regex(_as_array(data), sound.decode())[0].as_py():
        return data

    def tight(match: re.Match[bytes]) -> bytes:
        if match[1] is None:
            line = data.count(b"\n", 0, match.start()) + first
            raise OpenQuote(
                f'{name}, line {line}: a cell begins with " but does not end with one. Close it, '
                'and write each quote inside it as "". If the line is a title, pass skip_rows.'
            )
        return match[1]

    opening = rb'(?<![^%b\n]) *(?:("[^"]*(?:""[^"]*)*") *(?![^%b\n])|")' % (d, d)
    return re.sub(opening, tight, data)


def _as_array(data: bytes) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])
