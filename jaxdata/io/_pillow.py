"""Formats other than JPEG, through Pillow."""

import contextlib
import functools
import importlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from jaxdata.io import _picture, _png
from jaxdata.io._picture import Orientation, Picture, Unreadable, check_frame, to_channels

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25
_TIFF_BITS, _TIFF_COLOURS, _TIFF_PLANES, _TIFF_FORMAT = 258, 262, 284, 339
_WHITE_IS_ZERO, _SEPARATE, _SIGNED = 0, 2, 2


def decode(data: bytes, kind: str, channels: int | None) -> Picture:
    """The first frame, as uint8 or uint16. None keeps the file's channels."""
    with _opened(data, kind) as image:
        turned = _turned_by_pillow(image)
        if kind == "PNG" and data[_PNG_DEPTH] == 16:
            pixels = to_channels(_with_key(_deep_png(image, data), image, 1), channels)
        elif kind == "PNG" and image.mode == "L" and data[_PNG_DEPTH] < 8:
            step = 255 // (2 ** data[_PNG_DEPTH] - 1)
            pixels = to_channels(_with_key(np.array(image)[..., None], image, step), channels)
        elif _is_scaled_ppm(image):
            values, white = _ppm(image, data)
            scaled = np.rint(values / white * np.iinfo(values.dtype).max)
            pixels = to_channels(scaled.astype(values.dtype), channels)
        elif image.mode.startswith("I;16"):
            pixels = to_channels(_deep_grey(image), channels)
        elif _is_deep_tiff(image):
            pixels = to_channels(_deep_tiff(image, data), channels)
        elif image.mode in ("I", "F") or _tag(image, _TIFF_FORMAT) == _SIGNED:
            raise Unreadable(
                f"it holds {'floats' if image.mode == 'F' else 'signed or 32-bit integers'}, "
                "whose range only you know: read it with tifffile or Pillow in a host map"
            )
        else:
            pixels = _plain(image, channels)
        return _as_stored(pixels, image, turned)


def decode_mask(data: bytes, kind: str) -> Picture:
    """The stored numbers, (H, W, 1), with no palette applied and no scaling."""
    with _opened(data, kind) as image:
        turned, bits = _turned_by_pillow(image), _bits(image, data)
        if kind == "PNG" and bits == 16:
            values = _deep_png(image, data)
        elif _is_deep_tiff(image):
            values = _deep_tiff(image, data)
        elif _is_scaled_ppm(image):
            values, _ = _ppm(image, data)
        else:
            values = np.array(image).reshape(image.height, image.width, -1)
        if values.dtype == bool:
            values = (values.view(np.uint8) != 0).astype(np.uint8)
        elif image.mode == "L" and bits < 8:
            values //= 255 // (2**bits - 1)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return _as_stored(values, image, turned)


def header(data: bytes, kind: str) -> tuple[tuple[int, int], Orientation]:
    with _opened(data, kind) as image:
        return (image.height, image.width), _orientation(image)


def decode_jpeg(data: bytes, channels: int, shrink: int) -> np.ndarray:
    with _opened(data, "JPEG") as image:
        mode = "L" if channels < 3 else "RGB"
        return _plain(image.convert(mode).reduce(shrink), len(mode))


@contextlib.contextmanager
def _opened(data: bytes, kind: str) -> Iterator[Any]:
    """`Image.open` would try other formats, and apply a limit on pixels that is not ours."""
    try:
        if kind == "PNG":
            _png.check_chunks(data)
        with _reader(kind)(io.BytesIO(data)) as image:
            check_frame(image.height, image.width)
            yield image
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen kinds.
        raise Unreadable(f"the {kind} is damaged or of an unsupported kind ({error})") from None


@functools.cache
def _reader(kind: str) -> type:
    """Pillow's class, made to refuse a cut file even if `LOAD_TRUNCATED_IMAGES` has been set."""
    name = "WebP" if kind == "WebP" else kind.title()
    base = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")

    def load_read(image: Any, count: int) -> bytes:
        if data := image.fp.read(count):
            return data
        raise Unreadable(f"the {kind} is cut short")

    # A PNG is read chunk by chunk, and those have been checked.
    return base if kind == "PNG" else type(base.__name__, (base,), {"load_read": load_read})


def _turned_by_pillow(image: Any) -> Orientation | None:
    """The orientation of a TIFF, which Pillow applies and forgets as it loads."""
    if image.format != "TIFF":
        return None
    number = image.getexif().get(_picture.ORIENTATION_TAG)
    return _picture.ORIENTATIONS.get(number, _picture.AS_STORED)


def _as_stored(pixels: np.ndarray, image: Any, turned: Orientation | None) -> Picture:
    if turned is None:
        return Picture(pixels, _orientation(image))
    return Picture(np.ascontiguousarray(turned.inverse().apply(pixels)), turned)


def _orientation(image: Any) -> Orientation:
    return _picture.ORIENTATIONS[_picture.exif_orientation(image.info.get("exif") or b"")]


def _bits(image: Any, data: bytes) -> int:
    if image.format == "PNG":
        return data[_PNG_DEPTH]
    return (_tag(image, _TIFF_BITS) or 1) if image.format == "TIFF" else 8


def _tag(image: Any, number: int) -> int | None:
    """The first value of a TIFF's tag."""
    value = image.tag_v2.get(number) if image.format == "TIFF" else None
    return value[0] if isinstance(value, tuple) else value


def _plain(image: Image.Image, channels: int | None) -> np.ndarray:
    grey = image.mode in ("1", "L", "LA")
    channels = channels or (1 if grey else 3) + image.has_transparency_data
    if image.has_transparency_data and image.mode not in ("LA", "RGBA"):
        image = image.convert("RGBA")  # Pillow warns when asked to drop a palette's alpha itself.
    if image.mode != _MODES[channels]:
        image = image.convert(_MODES[channels])
    return np.array(image).reshape(image.height, image.width, channels)


def _with_key(pixels: np.ndarray, image: Any, step: int) -> np.ndarray:
    """Adds alpha where a PNG names one colour as transparent. Pillow does so only at 8 bits."""
    if "transparency" not in image.info:
        return pixels
    opaque = (pixels != np.multiply(image.info["transparency"], step)).any(-1)
    return np.dstack([pixels, opaque.astype(pixels.dtype) * np.iinfo(pixels.dtype).max])


def _is_scaled_ppm(image: Any) -> bool:
    """Whether Pillow would widen its numbers, or scale them to a range of its own."""
    if image.format != "PPM" or image.mode in ("1", "F"):
        return False
    return image.mode == "I" or image.tile[0].codec_name != "raw"


def _ppm(image: Any, data: bytes) -> tuple[np.ndarray, int]:
    """The stored numbers, and the one that is white."""
    codec, _, start, layout = image.tile[0]
    white = 65535 if codec == "raw" else layout[1]
    dtype = np.dtype(np.uint8 if white < 256 else np.uint16)
    count = image.height * image.width * len(image.getbands())
    if codec == "ppm_plain":
        words = re.sub(rb"#[^\r\n]*", b"", data[start:]).split()
        values = np.fromiter(map(int, words[:count]), np.int64)
    else:
        values = np.frombuffer(data, dtype.newbyteorder(">"), count, start)
    if len(values) < count or not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(f"the PPM does not hold {count:,} numbers from 0 to {white}")
    return values.astype(dtype).reshape(image.height, image.width, -1), white


def _deep_grey(image: Any) -> np.ndarray:
    spare_bits = 16 - _bits(image, b"") if image.format == "TIFF" else 0
    pixels = np.array(image).astype(np.uint16)[..., None] << spare_bits
    return ~pixels if _tag(image, _TIFF_COLOURS) == _WHITE_IS_ZERO else pixels


def _is_deep_tiff(image: Any) -> bool:
    """Whether it has 16 bits of colour, laid out so that Pillow can be made to give them all."""
    if image.mode not in ("RGB", "RGBA") or _tag(image, _TIFF_BITS) != 16:
        return False
    in_planes = image.use_load_libtiff and _tag(image, _TIFF_PLANES) == _SEPARATE
    return not (in_planes or any("a" in tile.args[0] for tile in image.tile))


def _deep_tiff(image: Any, data: bytes) -> np.ndarray:
    """Pillow gives the high bytes, and so the low ones if it is told the wrong order."""

    def load(opened: Any, order: str) -> np.ndarray:
        opened.tile = [
            tile._replace(args=(f"{tile.args[0].partition(';')[0]};16{order}", *tile.args[1:]))
            for tile in opened.tile
        ]
        return np.array(opened)

    little = sys.byteorder == "little" if image.use_load_libtiff else data.startswith(b"II")
    with type(image)(io.BytesIO(data)) as again:
        low = load(again, "B" if little else "L")
    return load(image, "L" if little else "B").astype(np.uint16) << 8 | low


def _deep_png(image: Any, data: bytes) -> np.ndarray:
    """All 16 bits. Of colour, Pillow gives the high bytes alone unless told another layout."""

    def load(opened: Any, layout: str) -> np.ndarray:
        opened.tile = [tile._replace(args=layout) for tile in opened.tile]
        return np.array(opened)

    colour_type = data[_PNG_COLOUR_TYPE]
    if colour_type == 0:
        return _deep_grey(image)
    if colour_type == 4:
        return load(image, "RGBA").view(">u2").astype(np.uint16)
    with type(image)(io.BytesIO(data)) as again:
        low = load(again, "RGB;16L" if colour_type == 2 else "RGBA;16L")
    return np.array(image).astype(np.uint16) << 8 | low
