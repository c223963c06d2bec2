"""A CSV file as blocks of whole lines in UTF-8."""

import codecs
import contextlib
from collections.abc import Iterator

from jaxdata._sources.formats import encodings, signatures
from jaxdata._sources.formats.encodings import line_ends
from jaxdata._sources.tables.csv_options import Options
from jaxdata._storage import compression, limits
from jaxdata._storage.compression import Blocks
from jaxdata._storage.content import Content, Spool

_SAMPLE_BYTES = 200_000  # As much as chardet looks at.


class Lines:
    """Each iteration reads the file anew, and gives blocks after the number of lines before them.

    The first `above` lines and the `listed` ones are emptied, so that none is renumbered.
    """

    def __init__(self, path: str, options: Options, spool: Spool) -> None:
        self._path, encoding, skip = path, options.encoding, options.skip_rows
        self._content = Content(path, compression.codec_of(compression.head(path, 16)), spool)
        with self._content.open() as read:
            signatures.refuse_others(path, read(0, signatures.HEAD), "csv")
        with contextlib.closing(self._content.blocks()) as blocks:
            self._encoding = encoding or (any(map(_is_telling, blocks)) and self._detected())
        self.above, listed = (0, skip) if isinstance(skip, tuple) else (skip or 0, ())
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
        blocks, encoding = self._content.blocks(), self._encoding
        return self._cut(encodings.recoded(self._path, blocks, encoding) if encoding else blocks)

    def _cut(self, blocks: Blocks) -> Iterator[tuple[range, bytes]]:
        return encodings.whole_lines(self._path, blocks, limits.CSV_ROW_BYTES, returns=True)

    def _telling(self) -> Iterator[tuple[int, bytes]]:
        with contextlib.closing(self._content.blocks()) as blocks:
            yield from ((span.start, b) for span, b in self._cut(blocks) if _is_telling(b))

    def _detected(self) -> str:
        """Unicode, or Western Windows text where the library's reading agrees."""
        sample = b""
        for _, block in self._telling():
            # In UTF-16, a line end's byte can be half of a letter, so no byte may go.
            lines = [block] if b"\0" in block else block.splitlines(keepends=True)
            sample += b"".join(line for line in lines if _is_telling(line))
            if len(sample) > _SAMPLE_BYTES:
                break
        sample += bytes(-len(sample) % 4 if b"\0" in sample else 0)  # Completes a wide line feed.
        if (found := encodings.detect(sample)).startswith("utf"):
            return found
        for first, block in self._telling():
            if _readings(block, found) or not block.decode(errors="ignore").isascii():
                for number, line in enumerate(block.splitlines(), first + 1):
                    # A line of UTF-8 shows that files were joined.
                    own = "utf-8" if line.decode(errors="ignore").encode() == line else found
                    if both := _readings(line, own):
                        raise ValueError(
                            f"{self._path}, line {number}: the file is not all UTF-8, and its "
                            f"encoding is in doubt. With encoding='cp1252' this line reads "
                            f"{both[0][:100]!r}, and with encoding={own!r} it reads "
                            f"{both[1][:100]!r}. Pass the file's encoding, or save it in one."
                        )
        return "cp1252"


def _readings(data: bytes, encoding: str) -> tuple[str, str] | None:
    """As Western Windows text and in the encoding, if those differ."""
    western, other = (data.decode(name, "replace") for name in ("cp1252", encoding))
    return None if western == other else (western, other)


def _is_telling(data: bytes) -> bool:
    """Plain ASCII reads the same in all the encodings that have no zero bytes."""
    return not data.isascii() or b"\0" in data
