"""Where a CSV's cells and rows end, and how they are brought to the form that pyarrow parses."""

import itertools
import re
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.formats.encodings import line_ends
from jaxdata._sources.tables.csv_store import in_threads
from jaxdata._storage import limits

_HIDDEN = b"\xff"  # No UTF-8 has this byte, so it can stand for a quoted cell.


class OpenQuote(ValueError):
    """A quote begins a cell, and none ends it."""


class Row(NamedTuple):
    lines: range
    """Counted from 0."""

    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


class Dialect:
    """`gap` separates the file's cells, and the one byte `delimiter` those of tidy blocks."""

    def __init__(self, gap: bytes, quoted: bool = True) -> None:
        self.gap, self.quoted = gap, quoted
        self.delimiter = gap if len(gap) == 1 and gap != b" " else b"\x1f"
        self._parts = {
            b"GAP": rb"[ \t]++" if gap == b" " else re.escape(gap),
            b"HEAD": rb" \t" if gap == b" " else re.escape(gap[:1]),
            b"TAIL": rb" \t" if gap == b" " else re.escape(gap[-1:]),
            b"PAD": b"[ ]" if b"\t" in gap else rb"[ \t]",
            b"OPEN": b'"' if quoted else b"(?!)",
            b"INSIDE": rb'[^"]*+(?:""[^"]*+)*+',
            b"SEP": rb"\x%02x" % self.delimiter[0],
        }
        self._parts[b"BARE"] = self._pattern(rb"(?:[^HEAD\r\n]++|(?!GAP)[^\r\n])*+")

    def _pattern(self, template: bytes) -> bytes:
        return re.sub(b"|".join(self._parts), lambda name: self._parts[name[0]], template)

    def rows(self, data: bytes, line: int = 0) -> Iterator[Row]:
        """Every row of whole lines, with trimmed cells. Slow: it serves the header, and errors."""
        cell = self._pattern(
            rb'PAD*+(?:OPEN(INSIDE)(?:"|\Z)|(BARE))(?:PAD*+([\r\n]++|\Z)|PAD*?GAP)'
        )
        cells, start = [], len(data) - len(data.lstrip(b"\r\n"))
        line += line_ends(data[:start])
        for match in re.compile(cell).finditer(data, start):
            cells.append((match[1] or b"").replace(b'""', b'"') or match[2] or b"")
            if match[3] is not None and start < len(data):
                last = line + line_ends(data[start : match.start(3)])
                yield Row(range(line, last + 1), [text.decode().strip() for text in cells])
                cells, start, line = [], match.end(), last + line_ends(match[3])

    def tidy(self, path: str, blocks: Iterable[tuple[int, bytes]]) -> Generator[tuple[int, bytes]]:
        """Blocks of whole rows, with no spaces around cells and no quote that is left open.

        pyarrow would take such spaces for text, and let such a quote swallow the rows below it.
        """
        cell = rb'PAD*+(?:OPEN(?:INSIDE)"|(?!OPEN)BARE)'
        cells = rb"(?:%bPAD*?GAP)*+" % cell
        whole = re.compile(self._pattern(rb"(?:%b%bPAD*+[\r\n]++)*+" % (cells, cell)))
        unfinished = re.compile(self._pattern(cells + rb"PAD*+OPEN(?:INSIDE)\Z"))
        rest, line, tried = b"", 0, 0
        judged = in_threads(lambda b: (*b, self._is_tidy(b[1])), filter(lambda b: b[1], blocks))
        for first, block, is_tidy in itertools.chain(judged, [(0, b"", False)]):
            line, data, rest = line if rest else first, rest + block, b""
            if block and len(data) < min(2 * tried, limits.CSV_ROW_BYTES):  # Or it is quadratic.
                rest = data
                continue
            if tried or not is_tidy:
                cut = whole.match(data).end() if b'"' in data else len(data)  # type: ignore[union-attr]
                data, rest = self._trimmed(data[:cut]), data[cut:]
            yield line, data
            if tried := len(rest):
                line += line_ends(data)
                if tried > limits.CSV_ROW_BYTES or not unfinished.match(rest):
                    break
        judged.close()
        check_row(path, len(rest))
        if rest:
            raise OpenQuote(
                f'{path}, line {line + 1}: a cell begins with " but does not end with one. Close '
                'it, and write each quote inside it as "". If the line is a title, pass skip_rows.'
            )

    def _is_tidy(self, data: bytes) -> bool:
        """One pass of RE2, which is many times as quick as Python's `re`."""
        if self.gap != self.delimiter:
            return False
        if not any(odd in data for odd in b'" \t' if odd != self.gap[0]):
            return True
        cell = rb'"(?:[^"]|"")*"|[^" \tSEP\r\n]' if self.quoted else rb"[^ \tSEP\r\n]"
        cell += rb"(?:[^SEP\r\n]*[^ \tSEP\r\n])?"
        pattern = self._pattern(rb"\A(?:(?:%b)?[SEP\r\n])*\z" % cell).decode()
        return pc.match_substring_regex(pa.scalar(data, pa.large_binary()), pattern).as_py()

    def _trimmed(self, data: bytes) -> bytes:
        quoted = self._pattern(rb'(?<![^TAIL\r\n])PAD*+(OPEN(?:INSIDE)")')
        parts = re.split(quoted, data) if b'"' in data else [data]
        bare = _HIDDEN.join(parts[::2])
        if len(self.gap) > 1:
            bare = bare.replace(self.gap, self.delimiter)
        after, before = rb"(?<![^SEP\r\n]PAD)PAD*+", rb"(?<!PAD{2})PAD*+(?=[SEP\r\n])"
        bare = re.sub(self._pattern(rb"PAD(?:%b|%b)" % (after, before)), b"", bare)
        if self.gap == b" ":
            bare = re.sub(rb"[ \t]+", self.delimiter, bare)
        parts[::2] = bare.split(_HIDDEN)
        return b"".join(parts)


def check_row(path: str, size: int) -> None:
    if size > limits.CSV_ROW_BYTES:
        raise limits.Refused(
            f"{path} has a row of over {limits.CSV_ROW_BYTES:,} bytes, which is the limit. Is a "
            "quote that begins a cell never closed?"
        )
