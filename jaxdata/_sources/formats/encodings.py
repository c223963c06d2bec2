"""From a file's bytes to whole lines of UTF-8. chardet names the encoding, and Python decodes."""

import codecs
import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._storage import limits
from jaxdata._storage.compression import Blocks
from jaxdata._storage.content import Content
from jaxdata._storage.limits import Refused

# Plain ASCII, such as "+AOk-", can pass for these.
_SEVEN_BIT = ["utf-7", "hz"]
_SAMPLE_BYTES = 200_000  # As much as chardet looks at.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def check(encoding: Any) -> str | None:
    try:
        "".encode(encoding or "utf-8")  # Also refuses codecs that are not for text.
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding must name a text encoding, such as 'cp1252'. Got {encoding!r}."
        ) from None
    return encoding and codecs.lookup(encoding).name


def detect(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, exclude_encodings=_SEVEN_BIT, compat_names=False)["encoding"]
    return "utf-8" if found in (None, "ascii") else codecs.lookup(found).name


def of_lines(path: str, head: bytes, given: str | None) -> str:
    """What a byte order mark says, or else `given`, or else the kind of Unicode."""
    found = detect(head[:1024]) if is_telling(head[:1024]) else "utf-8"
    if found in _MARKED or (not given and found.startswith(("utf-16", "utf-32"))):
        given = found
    if not given and b"\0" in head[:16]:
        raise Refused(
            f"{path} begins with zero bytes, so it is not UTF-8 text. If it is text, pass its "
            "encoding, such as encoding='utf-16-le'."
        )
    return codecs.lookup(given or "utf-8").name.removesuffix("-sig")


def is_telling(data: bytes) -> bool:
    """Plain ASCII reads the same in all the encodings that have no zero bytes."""
    return not data.isascii() or b"\0" in data


def of_table(path: str, content: Content) -> str:
    """Unicode, or Western Windows text where the library's reading agrees."""

    def telling() -> Iterator[tuple[int, bytes]]:
        pieces = whole_lines(path, content.blocks(), limits.CSV_ROW_BYTES, returns=True)
        return ((span.start, piece) for span, piece in pieces if is_telling(piece))

    sample = b""
    for _, piece in telling():
        # In UTF-16, a line end's byte can be half of a letter, so no byte may go.
        lines = [piece] if b"\0" in piece else piece.splitlines(keepends=True)
        sample += b"".join(line for line in lines if is_telling(line))
        if len(sample) > _SAMPLE_BYTES:
            break
    sample += bytes(-len(sample) % 4 if b"\0" in sample else 0)  # Completes a wide line feed.
    if (found := detect(sample)).startswith("utf"):
        return found
    for first, piece in telling():
        western, other = (piece.decode(name, "replace") for name in ("cp1252", found))
        if western == other and piece.decode(errors="ignore").isascii():
            continue
        for number, line in enumerate(piece.splitlines(), first + 1):
            # A line of UTF-8 shows that files were joined.
            own = "utf-8" if line.decode(errors="ignore").encode() == line else found
            western, other = (line.decode(name, "replace") for name in ("cp1252", own))
            if western != other:
                raise ValueError(
                    f"{path}, line {number}: the file is not all UTF-8, and its encoding is in "
                    f"doubt. With encoding='cp1252' this line reads {western[:100]!r}, and with "
                    f"encoding={own!r} it reads {other[:100]!r}. Pass the file's encoding, or "
                    "save it in one."
                )
    return "cp1252"


def recoded(path: str, blocks: Blocks, encoding: str, line_feeds: bool = False) -> Blocks:
    """With `line_feeds`, every kind of line end becomes one."""
    codec, line = codecs.getincrementaldecoder(encoding)(), 1
    decoder: Any = io.IncrementalNewlineDecoder(codec, translate=True) if line_feeds else codec
    with contextlib.closing(blocks):
        for block in itertools.chain(blocks, [b""]):
            try:
                text = decoder.decode(block, final=not block).encode()
            except UnicodeError as error:
                before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
                raise Refused(
                    f"{path}, line {line + line_ends(before)}: the text is not {encoding}. Pass "
                    "the file's encoding, as in encoding='cp1252'."
                ) from None
            line += line_ends(text)
            yield text


def whole_lines(
    path: str, blocks: Blocks, limit: int, returns: bool = False, first: int = 0
) -> Iterator[tuple[range, bytes]]:
    """Pieces of whole lines, after those lines' numbers. With `returns`, a lone CR ends one."""
    begun = bytearray()
    with contextlib.closing(blocks):
        for block in blocks:
            end = block.rfind(b"\n") + 1
            end = max(end, block.rfind(b"\r", end, -1) + 1) if returns else end
            if len(begun) + (block.find(b"\n") if end else len(block)) > limit:
                raise Refused(
                    f"Line {first + 1} of {path} is over {limit:,} bytes long, which is the limit. "
                    "Break it into shorter lines."
                )
            if end:
                piece, begun = b"".join([begun, memoryview(block)[:end]]), bytearray()
                yield range(first, first := first + line_ends(piece, returns)), piece
            begun += block[end:]
    if begun and (first or begun != codecs.BOM_UTF8):
        yield range(first, first + line_ends(last := bytes(begun), returns) + 1), last


def line_ends(data: bytes, returns: bool = True) -> int:
    """How many there are. NumPy counts faster than `bytes` does."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if returns and b"\r" in data:
        ends |= (codes == ord("\r")) & ~np.append(ends[1:], False)
    return int(np.count_nonzero(ends))
