"""Decodes images as they are stored: no rotation by EXIF, no resizing."""

import io
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from jaxdata._elements.columns import aligned_empty
from jaxdata._sources.formats import png
from jaxdata.io._formats import open_image
from jaxdata.io._picture import Unreadable, to_8_bits

# Above this many samples, opening an image costs little beside decoding it.
_SMALL = 96 * 96 * 3
_STRIP_SAMPLES = 1 << 20


def decode(
    data: bytes, channels: int | None = None, dtype: type | np.dtype = np.uint8
) -> np.ndarray:
    """A private (H, W, C) array of uint8 or uint16, scaled from the file's depth if they differ.

    The image is converted to `channels`, from 1 to 4. None keeps those of the file.
    """
    try:
        # Published datasets hold flawed JPEGs, which are part of them and which TensorFlow reads.
        pixels = open_image(data, channels, strict=False).pixels()
    except Unreadable as error:
        raise ValueError(f"the image cannot be decoded, as {error}") from None
    if pixels.dtype == dtype:
        return pixels
    return to_8_bits(pixels) if dtype == np.uint8 else pixels.astype(dtype) * 257


def decode_alike(
    files: Sequence[bytes], shape: tuple[int, int, int], dtype: np.dtype
) -> np.ndarray:
    """Images that should all have `shape`, as one (N, H, W, C) array."""
    out = aligned_empty((len(files), *shape), dtype)
    samples = shape[0] * shape[1] * shape[2]
    small = dtype == np.uint8 and samples <= _SMALL
    step = max(_STRIP_SAMPLES // samples, 1)
    for start in range(0, len(files), step):
        some, target = files[start : start + step], out[start : start + step]
        if small and _decode_strip(some, target):
            continue
        for data, row in zip(some, target, strict=True):
            pixels = decode(data, shape[2], dtype)
            if pixels.shape != shape:
                raise ValueError(f"the image has shape {pixels.shape}, not the declared {shape}")
            row[...] = pixels
    return out


def _decode_strip(files: Sequence[bytes], out: np.ndarray) -> bool:
    """Decodes plain PNGs as one tall image, and returns False if any of them is not plain.

    Opening a small PNG costs Pillow several times as much as decoding it.
    """
    count, height, width, channels = out.shape
    start = png.header(height, width, channels)
    size = height * (1 + width * channels)
    streams = [png.only_stream(data, start) for data in files]
    try:
        inflated = [_inflate(stream, size) for stream in streams]
    except zlib.error:
        return False
    if set(map(len, inflated)) != {size}:
        return False
    # A first row's filter expects zeros above it, so a black row goes before each image.
    rows = bytes(size // height).join([b"", *inflated])
    strip = png.assemble(png.header(count * (height + 1), width, channels), zlib.compress(rows, 0))
    try:
        with Image.open(io.BytesIO(strip), formats=["PNG"]) as image:
            out[...] = np.asarray(image).reshape(count, height + 1, width, channels)[:, 1:]
    except OSError:
        return False
    return True


def _inflate(stream: bytes, size: int) -> bytes:
    """Nothing, unless the stream ends within `size` bytes and its checksum holds."""
    inflater = zlib.decompressobj()
    rows = inflater.decompress(stream, size + 1)
    return rows if inflater.eof else b""
