"""From a file's bytes to blocks of whole lines, in UTF-8 with plain line ends."""

import codecs
import io
import re
from collections.abc import Iterator

from jaxdata._sources.formats import compression, limits, signatures
from jaxdata._sources.formats.content import Content

BLOCK_BYTES = 1 << 21
_FOREIGN_LINES = 2000
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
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


class Lines:
    """Each iteration reads the file anew. Lines to skip are emptied, so that none is renumbered."""

    def __init__(
        self, path: str, encoding: str | None, skip_rows: int | tuple[int, ...] | None
    ) -> None:
        self._path = path
        self._content = Content(path, compression.codec_of(compression.head(path, 16)))
        with self._content.open() as read:
            head = read(0, max(signatures.HEAD, 256))
        signatures.refuse_others(path, head[: signatures.HEAD], "csv")
        self._encoding = encoding or _marked_encoding(head[:256]) or self._guess_encoding()
        self._above = skip_rows if isinstance(skip_rows, int) else 0
        listed = skip_rows if isinstance(skip_rows, tuple) else ()
        count = self._count() if min(listed, default=0) < 0 else 0
        self._listed = {line if line >= 0 else count + line for line in listed}

    def __iter__(self) -> Iterator[bytes]:
        first = 0
        for block in self._decoded():
            count = block.count(b"\n")
            listed = {line - first for line in self._listed if first <= line < first + count}
            if listed or first < self._above:
                block = b"\n".join(
                    b"" if at in listed or first + at < self._above else line
                    for at, line in enumerate(block.split(b"\n"))
                )
            if (at := block.find(bytes(4))) >= 0:
                line = first + block.count(b"\n", 0, at) + 1
                raise ValueError(
                    f"{self._path}, line {line}: the text has a run of zero bytes, as a crash or a "
                    f"broken download leaves. Replace the file, or list {line - 1} in "
                    "skip_rows=[...]."
                )
            yield block
            first += count

    def _count(self) -> int:
        """The number of lines, without the empty ones at the end."""
        count = seen = 0
        for block in self._decoded():
            if text := block.rstrip(b"\n"):
                count = seen + text.count(b"\n") + 1
            seen += block.count(b"\n")
        return count

    def _raw(self) -> Iterator[bytes]:
        """The last is empty."""
        with self._content.open() as read:
            offset = 0
            while block := read(offset, BLOCK_BYTES):
                yield block
                offset += len(block)
        yield b""

    def _decoded(self) -> Iterator[bytes]:
        codec = codecs.getincrementaldecoder(self._encoding)()
        decoder = io.IncrementalNewlineDecoder(codec, translate=True)
        line, rest = 1, b""
        for raw in self._raw():
            try:
                data = rest + decoder.decode(raw, final=not raw).encode()
            except UnicodeError as error:
                raise ValueError(
                    f"{self._path}, line {line + _lines_before(error)}: the text is not "
                    f"{self._encoding}. Pass the right encoding."
                ) from None
            if not raw:
                data = data.removesuffix(b"\x1a")
                data += b"\n" if data and not data.endswith(b"\n") else b""
            cut = data.rfind(b"\n") + 1
            block, rest = data[:cut], data[cut:]
            if len(rest) > limits.CSV_ROW_BYTES:
                raise long_row(self._path)
            if block:  # Marks also stand where files were joined.
                yield block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
                line += block.count(b"\n")

    def _guess_encoding(self) -> str:
        decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
        try:
            for raw in self._raw():
                decoder.decode(raw, final=not raw)
                line += raw.count(b"\n")
            return "utf-8"
        except UnicodeDecodeError as error:
            line += _lines_before(error)
        found: list[bytes] = []
        for raw in self._raw():
            found += re.findall(rb"(?m)^[^\x80-\xff\n]*[\x80-\xff].*", raw)
            if len(found) >= _FOREIGN_LINES:
                break
        foreign = b"\n".join(found[:_FOREIGN_LINES])
        # Guessers often take Western text for its neighbours, so one is asked only for a hint.
        if not _NOT_WESTERN.search(foreign.decode("cp1252", "replace").replace("\ufffd", "\x81")):
            return "cp1252"
        import charset_normalizer

        guess = charset_normalizer.from_bytes(foreign).best()
        raise ValueError(
            f"{self._path}, line {line}: the text is neither UTF-8 nor Western Windows text. Pass "
            f"its encoding, {'perhaps' if guess else 'as in'} "
            f"encoding={guess.encoding if guess else 'cp1251'!r}."
        )


def long_row(path: str) -> limits.Refused:
    return limits.Refused(
        f"{path} has a row of over {limits.CSV_ROW_BYTES:,} bytes, which is the limit."
    )


def _lines_before(error: UnicodeError) -> int:
    return error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0


def _marked_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for parity, encoding in enumerate(["utf-16-be", "utf-16-le"]):
        if head[parity::2].count(0) > len(head) // 4 and not head[1 - parity :: 2].count(0):
            return encoding
    return None
