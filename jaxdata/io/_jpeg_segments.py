"""The segments at the head of a JPEG file, and the harmless flaws that real writers leave."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxdata.io._picture import Unreadable

SIGNATURE = b"\xff\xd8\xff"
END = b"\xff\xd9"
JFIF, EXIF, ADOBE, SCAN = 0xE0, 0xE1, 0xEE, 0xDA
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEQUENTIAL = frozenset({0xC0, 0xC1})

# A marker that a length follows. libjpeg too passes over anything else.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
_ALIGNMENT_BYTES = 4


class Segment(NamedTuple):
    """`start` and `stop` enclose the body, which follows the marker and the length."""

    marker: int
    start: int
    stop: int


def head(data: bytes) -> Iterator[Segment]:
    """The segments up to and including the first scan's header."""
    position = 2
    while (found := _MARKER.search(data, position)) and found[0] != END:
        start = found.end() + 2
        position = start + max(int.from_bytes(data[start - 2 : start]) - 2, 0)
        if position > len(data):
            break
        marker = data[start - 3]
        yield Segment(marker, start, position)
        if marker == SCAN:
            return
    raise Unreadable("the JPEG ends before its pixels begin")


def tidy(data: bytes, segments: list[Segment], frame: Segment) -> bytes:
    """The same pixels, in a file whose head gives libjpeg nothing to warn about.

    libjpeg reports only its first warning, so a harmless one would hide damage further on.
    """
    components = data[frame.start + 5]
    sequential = frame.marker in SEQUENTIAL
    parts = [SIGNATURE[:2]]
    for marker, start, stop in segments:
        body = data[start:stop]
        if marker == JFIF and body.startswith(b"JFIF\0"):
            body = body[:5] + b"\x01" + body[6:]
        elif marker == ADOBE and len(body) >= 12 and body[11]:
            body = body[:11] + (b"\x02" if components == 4 else b"\x01")
        elif marker == SCAN and sequential:
            body = body[:-3] + b"\x00\x3f\x00"  # Some phones leave these constants at zero.
        elif marker >= JFIF and marker != ADOBE:
            continue
        parts += [bytes([0xFF, marker]), (len(body) + 2).to_bytes(2), body]
    scan = segments[-1]
    parts.append(data[scan.stop :])
    # A single scan that is cut short is noticed by its missing blocks, with or without an end.
    if sequential and data[scan.start : scan.start + 1] == bytes([components]):
        parts.append(END)
    return b"".join(parts)


def is_padding(warning: str, data: bytes, scan: Segment) -> bool:
    """Whether libjpeg's warning is of bytes that a writer added after whole blocks.

    Damaged data leaves bytes over too, but they are seldom few and never all alike.
    """
    surplus = _SURPLUS.search(warning)
    end = data.find(END, scan.stop)
    if not surplus or end < 0:
        return False
    count = int(surplus[1])
    if count <= _ALIGNMENT_BYTES:
        return True
    return surplus[2] == "d9" and len(set(data[end - count : end])) == 1
