"""The little of PNG's framing that Pillow leaves us to do."""

import struct
import zlib

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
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


def only_stream(data: bytes, start: bytes) -> bytes:
    """The zlib stream of a file that has the `header` `start` and one data chunk; else nothing."""
    expected = start + max(len(data) - 57, 0).to_bytes(4) + b"IDAT"
    return data[41:-16] if data.startswith(expected) else b""
