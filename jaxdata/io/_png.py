"""The little of PNG's framing that Pillow leaves us to do."""

import contextlib
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from jaxdata.io._picture import Unreadable

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Above this many samples, opening an image costs little beside decoding it.
_SMALL = 96 * 96 * 3
# A strip is copied several times, which is cheap only while it is small.
_STRIP_SAMPLES = 1 << 17
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


def _chunk(kind: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([len(body).to_bytes(4), kind, body, checksum.to_bytes(4)])


def header(height: int, width: int, channels: int, bits: int = 8) -> bytes:
    """How a file of this shape begins, if it has no palette and is not interlaced."""
    fields = struct.pack(">IIBBxxx", width, height, bits, _COLOUR_TYPES[channels])
    return SIGNATURE + _chunk(b"IHDR", fields)


def assemble(start: bytes, stream: bytes) -> bytes:
    """A whole file, from its `header` and the zlib stream of its filtered rows."""
    return start + _chunk(b"IDAT", stream) + _chunk(b"IEND", b"")


def encode(image: np.ndarray) -> bytes:
    """A file from a uint8 or uint16 (H, W, C) image, C from 1 to 4.

    Pillow cannot write 16-bit colour. Every row is stored as its difference from the one above.
    """
    height, width, channels = image.shape
    samples = np.ascontiguousarray(image, image.dtype.newbyteorder(">"))
    raw = samples.view(np.uint8).reshape(height, -1)
    rows = np.empty((height, 1 + raw.shape[1]), np.uint8)
    rows[:, 0] = 2  # The filter "Up".
    rows[:, 1:] = raw
    rows[1:, 1:] -= raw[:-1]
    return assemble(header(height, width, channels, 8 * image.itemsize), zlib.compress(rows.data))


def check_chunks(data: bytes) -> None:
    """Pillow does not compare the checksums of a PNG's pixels."""
    view, start = memoryview(data), 8
    if view[12:16] != b"IHDR" and len(data) >= 16:
        raise Unreadable("the PNG does not begin with its header")
    while True:
        stop = start + 8 + int.from_bytes(view[start : start + 4])
        if stop + 4 > len(data):
            raise Unreadable(f"the PNG is cut short or damaged in the chunk at byte {start:,}")
        if zlib.crc32(view[start + 4 : stop]) != int.from_bytes(view[stop : stop + 4]):
            raise Unreadable(f"the PNG's chunk at byte {start:,} does not match its checksum")
        if view[start + 4 : start + 8] == b"IEND":
            return
        start = stop + 4


def decode_small(files: Sequence[bytes], out: np.ndarray | list[None]) -> bool:
    """Fills the (N, H, W, C) `out` if all files are small, plain PNGs of that very shape.

    Opening a small PNG costs Pillow several times as much as decoding it, so many are given to it
    as one tall image.
    """
    if isinstance(out, list) or out.dtype != np.uint8 or not 0 < out[:1].size <= _SMALL:
        return False
    from PIL import Image

    (height, width, channels), step = out.shape[1:], _STRIP_SAMPLES // out[0].size
    start, size = header(height, width, channels), height * (1 + width * channels)
    with contextlib.suppress(ValueError, zlib.error):
        for first in range(0, len(files), step):
            # A first row's filter expects zeros above it, so a black row goes before each image.
            inflated = [_inflate(data, start, size) for data in files[first : first + step]]
            rows = zlib.compress(bytes(size // height).join([b"", *inflated]), 0)
            tall, mode = (width, len(inflated) * (height + 1)), MODES[channels]
            images = np.asarray(Image.frombytes(mode, tall, rows, "zip", mode))
            out[first : first + step] = images.reshape(-1, height + 1, width, channels)[:, 1:]
        return True
    return False


def _inflate(data: bytes, start: bytes, size: int) -> bytes:
    """The rows of a file with the `header` `start` and one sound chunk of `size`."""
    length = len(data) - 57  # To bound it is to bound what it may inflate to.
    is_plain = 0 < length < 2 * size and data.startswith(start + length.to_bytes(4) + b"IDAT")
    if not is_plain or len(rows := zlib.decompress(data[41:-16], bufsize=size + 1)) != size:
        raise ValueError
    return rows
