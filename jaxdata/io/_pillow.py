"""Formats other than JPEG, through Pillow."""

import contextlib
import importlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from jaxdata.io import _picture, _png
from jaxdata.io._picture import Orientation, Picture, Unreadable, check_frame, to_channels

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25
_TIFF_BITS = 258


def decode(data: bytes, kind: str, channels: int | None) -> Picture:
    """The first frame, as uint8 or uint16. None keeps the file's channels."""
    with _opened(data, kind) as image:
        turned = _turned_by_pillow(image)
        if kind == "PNG" and data[_PNG_DEPTH] == 16:
            pixels = to_channels(_with_key(_deep_png(image, data), image, 1), channels)
        elif kind == "PNG" and image.mode == "L" and data[_PNG_DEPTH] < 8:
            step = 255 // (2 ** data[_PNG_DEPTH] - 1)
            pixels = to_channels(_with_key(np.array(image)[..., None], image, step), channels)
        elif image.mode.startswith("I;16") or (kind, image.mode) == ("PPM", "I"):
            pixels = to_channels(_deep_grey(image), channels)
        elif image.mode in ("I", "F"):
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
        else:
            values = np.array(image).reshape(image.height, image.width, -1)
        if values.dtype == bool:
            values = (values.view(np.uint8) != 0).astype(np.uint8)
        elif image.mode == "L" and bits < 8:
            values //= 255 // (2**bits - 1)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return _as_stored(values, image, turned)


def decode_jpeg(data: bytes, channels: int, shrink: int) -> np.ndarray:
    with _opened(data, "JPEG") as image:
        mode = "L" if channels < 3 else "RGB"
        return _plain(image.convert(mode).reduce(shrink), len(mode))


@contextlib.contextmanager
def _opened(data: bytes, kind: str) -> Iterator[Any]:
    """`Image.open` would try other formats, and apply a limit on pixels that is not ours."""
    name = "WebP" if kind == "WebP" else kind.title()
    try:
        if kind == "PNG":
            _png.check_chunks(data)
        plugin = importlib.import_module(f"PIL.{name}ImagePlugin")
        with getattr(plugin, f"{name}ImageFile")(io.BytesIO(data)) as image:
            check_frame(image.height, image.width)
            yield image
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen kinds.
        raise Unreadable(f"the {kind} is damaged or of an unsupported kind ({error})") from None


def _turned_by_pillow(image: Any) -> Orientation | None:
    """The orientation of a TIFF, which Pillow applies and forgets as it loads."""
    if image.format != "TIFF":
        return None
    number = image.getexif().get(_picture.ORIENTATION_TAG)
    return _picture.ORIENTATIONS.get(number, _picture.AS_STORED)


def _as_stored(pixels: np.ndarray, image: Any, turned: Orientation | None) -> Picture:
    if turned is None:
        number = _picture.exif_orientation(image.info.get("exif") or b"")
        return Picture(pixels, _picture.ORIENTATIONS[number])
    return Picture(np.ascontiguousarray(turned.inverse().apply(pixels)), turned)


def _bits(image: Any, data: bytes) -> int:
    if image.format == "PNG":
        return data[_PNG_DEPTH]
    return image.tag_v2.get(_TIFF_BITS, (1,))[0] if image.format == "TIFF" else 8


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


def _deep_grey(image: Any) -> np.ndarray:
    spare_bits = 16 - _bits(image, b"") if image.format == "TIFF" else 0
    return np.array(image).astype(np.uint16)[..., None] << spare_bits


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
