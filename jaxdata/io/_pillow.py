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

from jaxdata.io import _picture, _png
from jaxdata.io._picture import ORIENTATIONS, Orientation, Picture, Size, Unreadable

_PNG_DEPTH, _PNG_COLOUR_TYPE, _GREY_AND_ALPHA = 24, 25, 4
_TIFF_BITS, _TIFF_COLOURS, _TIFF_PLANES, _TIFF_FORMAT = 258, 262, 284, 339
_WHITE_IS_ZERO, _SEPARATE, _SIGNED = 0, 2, 2


def decode(data: bytes, kind: str, channels: int | None, mask: bool = False) -> Picture:
    """The first frame: as uint8 or uint16, or for a `mask` as the stored numbers."""
    with _opened(data, kind) as image:
        # Pillow applies the orientation of a TIFF as it loads, and then forgets it.
        tags = image.getexif() if kind == "TIFF" else {}
        turn = ORIENTATIONS.get(tags.get(_picture.ORIENTATION_TAG, 0))
        pixels = _numbers(image, data) if mask else _colours(image, data, channels)
        return Picture(turn.undo(pixels), turn) if turn else Picture(pixels, _orientation(image))


def header(data: bytes, kind: str) -> tuple[Size, Orientation]:
    with _opened(data, kind) as image:
        return (image.height, image.width), _orientation(image)


def decode_jpeg(data: bytes, channels: int, shrink: int) -> np.ndarray:
    with _opened(data, "JPEG") as image:
        return np.atleast_3d(np.array(image.convert("L" if channels < 3 else "RGB").reduce(shrink)))


@contextlib.contextmanager
def _opened(data: bytes, kind: str) -> Iterator[Any]:
    """`Image.open` would try other formats, and apply a limit on pixels that is not ours."""
    try:
        if kind == "PNG":
            _png.check_chunks(data)
        with _reader(kind)(io.BytesIO(data)) as image:
            _picture.check_frame(image.height, image.width)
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


def _colours(image: Any, data: bytes, channels: int | None) -> np.ndarray:
    """Pillow converts what has 8 bits. The rest is scaled from the stored numbers."""
    bits, white = _bits(image, data), _ppm_white(image)
    if image.format == "PNG" and image.mode == "L" and bits < 8:
        white = 2**bits - 1
    if white or image.mode.startswith("I;16") or _is_deep_colour(image, bits):
        pixels = _numbers(image, data)
        key, full = image.info.get("transparency"), np.iinfo(pixels.dtype).max
        if key is not None:  # A PNG may name one colour as transparent.
            pixels = np.dstack([pixels, (pixels != key).any(-1) * pixels.dtype.type(white or full)])
        if white:
            pixels = np.rint(pixels / white * full).astype(pixels.dtype)
        elif image.format == "TIFF":
            pixels = pixels << 16 - bits
            pixels = ~pixels if _tag(image, _TIFF_COLOURS) == _WHITE_IS_ZERO else pixels
        return _picture.to_channels(pixels, channels)
    if image.mode in ("I", "F") or _tag(image, _TIFF_FORMAT) == _SIGNED:
        raise Unreadable(
            f"it holds {'floats' if image.mode == 'F' else 'signed or 32-bit integers'}, "
            "whose range only you know: read it with tifffile or Pillow in a host map"
        )
    grey, has_alpha = image.mode in ("1", "L", "LA"), image.has_transparency_data
    mode = _png.MODES[channels or (1 if grey else 3) + has_alpha]
    if has_alpha and image.mode not in ("LA", "RGBA"):
        image = image.convert("RGBA")  # Pillow warns when asked to drop a palette's alpha itself.
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def _numbers(image: Any, data: bytes) -> np.ndarray:
    """The (H, W, C) numbers as they are stored, with no palette applied and no scaling."""
    if white := _ppm_white(image):
        return _ppm(image, data, white)
    if _is_deep_colour(image, bits := _bits(image, data)):
        return _deep_colour(image, data)
    values = np.atleast_3d(np.array(image))
    if values.dtype == bool:
        return (values.view(np.uint8) != 0).astype(np.uint8)
    if image.mode == "L" and bits < 8:
        values //= 255 // (2**bits - 1)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _orientation(image: Any) -> Orientation:
    return ORIENTATIONS[_picture.exif_orientation(image.info.get("exif") or b"")]


def _bits(image: Any, data: bytes) -> int:
    if image.format == "TIFF":
        return _tag(image, _TIFF_BITS) or 1
    return data[_PNG_DEPTH] if image.format == "PNG" else 8


def _tag(image: Any, number: int) -> int | None:
    """The first value of a TIFF's tag."""
    value = image.tag_v2.get(number) if image.format == "TIFF" else None
    return value[0] if isinstance(value, tuple) else value


def _ppm_white(image: Any) -> int:
    """Of a PPM whose numbers Pillow would widen, or scale to a range of its own. Otherwise 0."""
    if image.format != "PPM" or image.mode in ("1", "F"):
        return 0
    codec, _, _, layout = image.tile[0]
    return 65535 * (image.mode == "I") if codec == "raw" else layout[1]


def _ppm(image: Any, data: bytes, white: int) -> np.ndarray:
    codec, _, start, _ = image.tile[0]
    dtype, count = np.min_scalar_type(white), image.height * image.width * len(image.getbands())
    if codec == "ppm_plain":
        words = re.sub(rb"#[^\r\n]*", b"", data[start:]).split()
        values = np.fromiter(map(int, words[:count]), np.int64)
    else:
        values = np.frombuffer(data, dtype.newbyteorder(">"), count, start)
    if len(values) < count or not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(f"the PPM does not hold {count:,} numbers from 0 to {white}")
    return values.astype(dtype).reshape(image.height, image.width, -1)


def _is_deep_colour(image: Any, bits: int) -> bool:
    """Whether it has 16 bits of colour, laid out so that Pillow can be made to give them all."""
    if bits != 16 or image.mode not in ("RGB", "RGBA"):
        return False
    in_planes = _tag(image, _TIFF_PLANES) == _SEPARATE and image.use_load_libtiff
    return not (in_planes or any("a" in tile.args[0] for tile in image.tile))


def _deep_colour(image: Any, data: bytes) -> np.ndarray:
    """Pillow gives the high bytes, and so the low ones if it is told the wrong order."""

    def told(args: Any, layout: str) -> Any:
        if isinstance(args, str):
            return layout.format(bands=args.partition(";")[0])
        return told(args[0], layout), *args[1:]

    def load(opened: Any, layout: str) -> np.ndarray:
        opened.tile = [tile._replace(args=told(tile.args, layout)) for tile in opened.tile]
        return np.array(opened)

    if image.format == "PNG" and data[_PNG_COLOUR_TYPE] == _GREY_AND_ALPHA:
        return load(image, "RGBA").view(">u2").astype(np.uint16)
    is_native = getattr(image, "use_load_libtiff", False)
    right, wrong = "LB" if (sys.byteorder == "little" if is_native else data[:2] == b"II") else "BL"
    with type(image)(io.BytesIO(data)) as again:
        low = load(again, "{bands};16" + wrong)
    return load(image, "{bands};16" + right).astype(np.uint16) << 8 | low
