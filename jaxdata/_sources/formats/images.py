"""Decodes images as they are stored: no rotation by EXIF, no resizing."""

import io
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from jaxdata._plan.columns import aligned_empty
from jaxdata._sources.formats import png

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Pillow can hand other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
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
        if data.startswith(png.SIGNATURE) and data[24:25] == b"\x10":
            pixels = _to_channels(_decode_deep_png(data), channels)
        else:
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                pixels = _decode_plain(image, channels)
    except Image.UnidentifiedImageError:
        raise ValueError(f"its {len(data)} bytes are not an image in a known format") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image cannot be decoded ({error})") from None
    if pixels.dtype == dtype:
        return pixels
    return (pixels >> 8).astype(dtype) if dtype == np.uint8 else pixels.astype(dtype) * 257


def _decode_plain(image: Image.Image, channels: int | None) -> np.ndarray:
    grey = image.mode in ("1", "L", "LA")
    channels = channels or (1 if grey else 3) + image.has_transparency_data
    if image.has_transparency_data and image.mode not in _MODES.values():
        image = image.convert("RGBA")  # Pillow warns when asked to drop a palette's alpha itself.
    if image.mode != _MODES[channels]:
        image = image.convert(_MODES[channels])
    return np.array(image).reshape(image.height, image.width, channels)


def _decode_deep_png(data: bytes) -> np.ndarray:
    """All 16 bits. Of colour, Pillow gives the high bytes alone unless told another layout."""

    def load(layout: str | None) -> np.ndarray:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            if layout:
                image.tile = [tile._replace(args=layout) for tile in image.tile]
            return np.array(image)

    colour_type = data[25:26]
    if colour_type == b"\x00":
        return load(None).astype(np.uint16)[..., None]
    if colour_type == b"\x04":
        return load("RGBA").view(">u2").astype(np.uint16)
    low = load("RGB;16L" if colour_type == b"\x02" else "RGBA;16L")
    return load(None).astype(np.uint16) << 8 | low


def _to_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """What `Image.convert` does, for 16 bits."""
    stored = pixels.shape[-1]
    if channels in (None, stored):
        return pixels
    colour = pixels[..., : 3 if stored > 2 else 1]
    alpha = pixels[..., -1:] if stored % 2 == 0 else np.full_like(pixels[..., :1], 65535)
    if channels in (3, 4):
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif stored > 2:
        colour = np.rint(colour @ [[0.299], [0.587], [0.114]]).astype(np.uint16)
    return np.concatenate([colour, alpha] if channels in (2, 4) else [colour], axis=-1)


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
        inflated = [zlib.decompress(stream, zlib.MAX_WBITS, size) for stream in streams]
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
