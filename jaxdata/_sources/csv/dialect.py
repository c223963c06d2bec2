"""From a CSV file's bytes to blocks of whole rows in UTF-8, in the form that pyarrow parses."""

import codecs
import collections
import concurrent.futures
import contextlib
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.formats import encodings, signatures
from jaxdata._sources.formats.encodings import line_ends
from jaxdata._storage import compression, limits
from jaxdata._storage.content import Content, Spool
from jaxdata._threads import machine

_MOST_THREADS = 8
_HIDDEN = b"\xff"  # No UTF-8 has this byte, so it can stand for a quoted cell.


class CsvText:
    """Each iteration reads the file anew, and gives blocks after the number of lines before them.

    The first `above` lines and the `listed` ones are emptied, so that none is renumbered.
    """

    def __init__(
        self, path: str, encoding: str | None, skip: int | tuple[int, ...] | None, spool: Spool
    ) -> None:
        self._path = path
        self._content = Content(
            path, compression.codec_of(compression.head(path, 16)), spool
        ).copied()
        with self._content.open() as file:
            signatures.refuse_others(path, file.read(signatures.HEAD), "csv")
        with contextlib.closing(self._content.blocks()) as blocks:
            self._encoding = encoding or (
                any(map(encodings.is_telling, blocks)) and encodings.of_table(path, self._content)
            )
        listed = skip if isinstance(skip, tuple) else ()
        self.above = skip if isinstance(skip, int) else 0
        count = self.count() if min(listed, default=0) < 0 else 0
        self.listed = {line + count if line < 0 else line for line in listed}

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        for span, block in self._decoded():
            if not block.endswith((b"\n", b"\r")):  # DOS ended its files with this character.
                block = block.removesuffix(b"\x1a") + b"\n"
            if not block.isascii():  # Byte order marks also stand where files were joined.
                block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
            if (first := span.start) < self.above or any(line in span for line in self.listed):
                block = b"".join(
                    b"\r\n" if at < self.above or at in self.listed else line
                    for at, line in enumerate(block.splitlines(keepends=True), first)
                )
            if b"\0" in block and (at := block.find(bytes(4))) >= 0:
                raise ValueError(
                    f"{self._path}, line {first + line_ends(block[:at]) + 1}: the text has a run "
                    "of zero bytes, as a crash or a broken download leaves. Replace the file."
                )
            yield first, block

    def count(self) -> int:
        """The number of lines, without the empty ones at the end."""
        texts = ((span.start, block.rstrip(b"\r\n\x1a")) for span, block in self._decoded())
        return max((first + line_ends(text) + 1 for first, text in texts if text), default=0)

    def _decoded(self) -> Iterator[tuple[range, bytes]]:
        blocks = self._content.blocks()
        if self._encoding:
            blocks = encodings.recoded(self._path, blocks, self._encoding)
        return encodings.whole_lines(self._path, blocks, limits.CSV_ROW_BYTES, returns=True)


class OpenQuoteError(ValueError):
    """A quote begins a cell, and none ends it."""


class CsvRow(NamedTuple):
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

    def rows(self, data: bytes, line: int = 0) -> Iterator[CsvRow]:
        """Every row of whole lines, with trimmed cells. Slow: it serves the header, and errors."""
        cell = self._pattern(
            rb'PAD*+(?:OPEN(INSIDE)(?:"|\Z)|(BARE))(?:PAD*+([\r\n]++|\Z)|PAD*?GAP)'
        )
        cells, start = [], len(data) - len(data.lstrip(b"\r\n"))
        line += line_ends(data[:start])
        for match in re.compile(cell).finditer(data, start):
            cells.append((match[1] or b"").replace(b'""', b'"') or match[2] or b"")
            if match[3] is not None and start < len(data):
                text = data[start : match.start(3)]
                stop = line + (len(text.splitlines()) or 1)
                yield CsvRow(range(line, stop), [text.decode().strip() for text in cells])
                cells, start, line = [], match.end(), stop - 1 + len(match[3].splitlines())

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
        if len(rest) > limits.CSV_ROW_BYTES:
            raise limits.Refused(
                f"{path} has a row of over {limits.CSV_ROW_BYTES:,} bytes, which is the limit. Is "
                "a quote that begins a cell never closed?"
            )
        if rest:
            raise OpenQuoteError(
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


def in_threads(fn: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any]:
    """As `map`, with a few items ahead. pyarrow's work releases the GIL."""
    rest = iter(items)
    if len(first := list(itertools.islice(rest, 2))) < 2:  # Not worth a thread.
        yield from map(fn, first)
        return
    count = min(machine.cores(), _MOST_THREADS)
    with concurrent.futures.ThreadPoolExecutor(count, "jaxdata-csv") as pool:
        ahead: collections.deque[concurrent.futures.Future] = collections.deque()
        for item in itertools.chain(first, rest):
            ahead.append(pool.submit(fn, item))
            if len(ahead) > count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
