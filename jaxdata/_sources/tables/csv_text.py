"""From a file's bytes to UTF-8 with plain line ends, and from that to rows of cells."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.formats import compression, signatures

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What other scripts and code pages turn into when read as Windows-1252: runs of accented letters,
# a capital or a symbol inside a word, and letters that Western text has next to none of.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\x00-\x7f]{5}|[a-zß-ÿ][À-ÖØ-ÞŠŒŽŸ]|[ƒ\u02c6\u02dc†‡‰¤¦¨¬¯¶\xb8\x81\x8d\x8f\x90\x9d]"
    r"|[^\W\d][¡-©«®±³¹»-¿\u201a„\u2039\u203a]+[^\W\d]|[ÂÃ][^\x00-\x7fÀ-ÿ]|[£¥][À-ÿ]|[ÐÞðþ][^\x00-\x7f]"
)


class Row(NamedTuple):
    line: int
    """Where it begins, counted from 1."""

    stop: int
    """The offset after it."""

    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def load(name: str, encoding: str | None) -> bytes:
    data = compression.read(name)
    signatures.refuse_others(name, data[: signatures.HEAD], "csv")
    encoding = encoding or _encoding(name, data)
    if not (encoding == "utf-8" and _is_utf8(data)):
        try:
            data = data.decode(encoding).encode()
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise ValueError(
                f"{name}, line {line}: the text is not {encoding}. Pass the right encoding."
            ) from None
    data = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    data = data.replace(b"\n" + codecs.BOM_UTF8, b"\n")  # Where files were joined.
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _as_array(data: bytes) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def _is_utf8(data: bytes) -> bool:
    try:
        _as_array(data).cast(pa.large_string())  # Checks without making a copy.
    except pa.ArrowInvalid:
        return False
    return True


def _encoding(name: str, data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:256]
    for parity, encoding in enumerate(["utf-16-be", "utf-16-le"]):
        if head[parity::2].count(0) > len(head) // 4 and not head[1 - parity :: 2].count(0):
            return encoding
    if data.startswith(codecs.BOM_UTF8) or _is_utf8(data):
        return "utf-8"
    foreign = b"\n".join(re.findall(rb"(?m)^[^\x80-\xff\n]*[\x80-\xff].*", data)[:2000])
    # Guessers often take Western text for its neighbours, so one is asked only for a hint.
    if not _NOT_WESTERN.search(foreign.decode("cp1252", "replace").replace("\ufffd", "\x81")):
        return "cp1252"
    import charset_normalizer

    guess = charset_normalizer.from_bytes(foreign).best()
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    raise ValueError(
        f"{name}, line {line}: the text is neither UTF-8 nor Western Windows text. Pass its "
        f"encoding, {'perhaps' if guess else 'as in'} "
        f"encoding={guess.encoding if guess else 'cp1251'!r}."
    )


def rows(data: bytes, delimiter: bytes, quoted: bool = True) -> Iterator[Row]:
    """Every row, empty ones too, with trimmed cells. Slow: it serves a file's start, and errors."""
    end = rb"(%b|\n|\Z)" % re.escape(delimiter)
    inside = rb'(?: *"([^"]*(?:""[^"]*)*)" *' if quoted else rb"(?:(?!)()"
    cell = re.compile(rb"%b|([^%b\n]*))%b" % (inside, re.escape(delimiter), end))
    line, start = 1, 0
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


def tighten_quotes(name: str, data: bytes, delimiter: bytes) -> bytes:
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
            line = data.count(b"\n", 0, match.start()) + 1
            raise ValueError(
                f'{name}, line {line}: a cell begins with " but does not end with one. Close it, '
                'and write each quote inside it as "". If the line is a title, pass skip_rows.'
            )
        return match[1]

    opening = rb'(?<![^%b\n]) *(?:("[^"]*(?:""[^"]*)*") *(?![^%b\n])|")' % (d, d)
    return re.sub(opening, tight, data)
