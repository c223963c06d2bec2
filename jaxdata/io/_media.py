"""What the decoders of recordings and videos share: FFmpeg, and telling a file that is cut short.

Decoders just stop where such a file does, so its container is asked how long it should be.
"""

import contextlib
import importlib
import io
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxdata._storage import files
from jaxdata._threads import user_lock
from jaxdata.io import _open
from jaxdata.io._picture import Unreadable

Read = Callable[[int, int], bytes]
"""From an offset and a size to the bytes there."""

_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ONES = 0xFFFFFFFF
_LAST_PAGE_FLAG = 4
_TS_PACKET = 188
# A program that writes to a pipe cannot go back to give a size, and leaves one from here up.
_PLACEHOLDER = 0x7F000000
_SPHERE_HEADER = 1024
_SPHERE_SIZES = re.compile(rb"\n(?:sample_count|sample_n_bytes|channel_count) -\w+ (\d+)")
_XING = re.compile(
    rb"\xff[\xe0-\xff].{11,36}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.S
)


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Decoding {extra} needs {name.partition('.')[0]}. "
            f"Install jaxdata with its extra, as in '.[{extra}]'."
        ) from error


@contextlib.contextmanager
def opened(x: Any, field: str) -> Iterator[tuple[IO[bytes], str | None]]:
    """The file that `x` is, or has under `field`, and what tells its version if it has a name.

    In the body other functions may run, and errors name the file.
    """
    value: Any = _open.normalize(_open.field(x, field), f"The {field}", pixels=False)
    try:
        with user_lock.released():
            name = files.pin(os.path.expanduser(value)) if isinstance(value, str) else None
            with files.open_file(name) if name else io.BytesIO(value) as file:
                yield file, name and repr(name.stamp)
    except Unreadable as error:
        raise _open.DecodeError.of(value, error) from None


@contextlib.contextmanager
def ffmpeg_stream(file: IO[bytes], kind: str) -> Iterator[Any]:
    """The main stream of "audio" or "video", whose decoder raises for damage or marks it."""
    av = library("av", kind)
    file.seek(0)
    try:
        # A playlist under a video's name must not make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "data"}
        with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
            stream = container.streams.best(kind)
            if stream is None or stream.codec_context is None:
                raise Unreadable(f"it has no {kind} that FFmpeg can decode")
            # H.264's marks damaged frames itself, and would also raise after a sound seek.
            if stream.codec_context.name != "h264":
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1  # Other files have the other cores.
            yield stream
    except av.FFmpegError as error:
        raise Unreadable(f"it is damaged, cut short or no {kind} ({error.strerror})") from None


def check_whole(file: IO[bytes]) -> None:
    """Raises if the file says that it has more bytes than it does."""
    if not (size := file.seek(0, io.SEEK_END)):
        raise Unreadable("it is empty")
    if _end(lambda offset, count: files.read_at(file, min(offset, size), count), size) > size:
        raise Unreadable(f"it is cut short at {size:,} bytes")


def _end(read: Read, size: int) -> int:
    head = read(0, 64)
    if head.startswith(b"RF64"):
        return 8 + int.from_bytes(head[20:28], "little")
    if head.startswith((b"RIFF", b"FORM")):
        return _riff_end(read, size)
    if head.startswith(b".snd"):
        stated = int.from_bytes(head[8:12])
        return 0 if stated >= _PLACEHOLDER else int.from_bytes(head[4:8]) + stated
    if head.startswith(b"NIST_1A") and b"shorten" not in (text := read(0, _SPHERE_HEADER)):
        return _SPHERE_HEADER + math.prod(map(int, _SPHERE_SIZES.findall(text)))
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return _mp4_end(read, size)
    if head.startswith(b"\x1aE\xdf\xa3"):
        return _matroska_end(read(0, 256))
    if head.startswith(b"OggS"):
        return _ogg_end(read, size)
    if read(0, 4 * _TS_PACKET)[::_TS_PACKET] == b"GGGG":
        return size + -size % _TS_PACKET
    tag = 10 + sum(byte << 7 * i for i, byte in enumerate(head[9:5:-1]))
    start = tag if head.startswith(b"ID3") else 0
    xing = _XING.match(read(start, 64))
    # Some encoders count the tag, and some do not.
    return int.from_bytes(xing[1]) if xing else 0


def _riff_end(read: Read, size: int) -> int:
    """A long AVI is several chunks."""
    end = 0
    while (head := read(end, 8)).startswith((b"RIFF", b"FORM")):
        stated = int.from_bytes(head[4:], "little" if head.startswith(b"RIFF") else "big")
        # Some writers count the whole file, or a byte of padding that they leave out.
        if stated >= _PLACEHOLDER or end + stated in (size, size - 7):
            return size
        end += 8 + stated
    return end


def _mp4_end(read: Read, size: int) -> int:
    end = 0
    while (head := read(end, 16))[4:8].isalnum():
        stated = int.from_bytes(head[:4])
        stated = int.from_bytes(head[8:]) if stated == 1 else stated
        if stated < 8:  # It runs to the end.
            return size
        end += stated
        if head[4:8] == b"mdat" and end > size:
            return end
    return 0  # Phones append data of their own, and FFmpeg itself notices a cut index.


def _matroska_end(head: bytes) -> int:
    start = head.find(b"\x18S\x80g") + 4
    if not 4 <= start < len(head):
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    stated = int.from_bytes(head[start : start + width]) & unknown
    return 0 if stated == unknown else start + width + stated


def _ogg_end(read: Read, size: int) -> int:
    """It checks each page too, since decoders pass over a bad one without a word."""
    end, is_last = 0, False
    while len(head := read(end, 27 + 255)) > 26 and head.startswith(b"OggS"):
        page = read(end, length := 27 + head[26] + sum(head[27 : 27 + head[26]]))
        # Ogg's checksum is zlib's, with the bits in the other order and none inverted.
        found = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED), _ONES) ^ _ONES
        if len(page) == length and found.to_bytes(4).translate(_REVERSED) != page[22:26]:
            raise Unreadable(f"it is damaged at offset {end:,}")
        end, is_last = end + length, bool(page[5] & _LAST_PAGE_FLAG)
    if not is_last and size - end > 26:
        raise Unreadable(f"it is damaged at offset {end:,}")
    if not is_last and end == size:
        raise Unreadable(
            "it lacks the mark of its end, so it may be cut short. If it is whole, as from some "
            "recorders, `ffmpeg -i IN -c copy OUT` adds the mark"
        )
    return end if is_last else size + 1
