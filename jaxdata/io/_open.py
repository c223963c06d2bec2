"""Opens a path, a file's bytes or pixels as a picture. Formats are told apart by content.

The decoders are imported at their first use, to keep `import jaxdata` light.
"""

import functools
import importlib
import os
import re
from typing import Any

import numpy as np

from jaxdata._storage import files
from jaxdata.io._picture import Orientation, Picture, Size, Unreadable, check_frame, to_channels

Input = str | bytes | np.ndarray

# An uncompressed image at the limit on pixels, with four channels of 16 bits.
MOST_BYTES = 1 << 31
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_SIGNATURES = re.compile(
    rb"""(?P<JPEG> \xff\xd8\xff )
       | (?P<PNG> \x89PNG\r\n\x1a\n )
       | (?P<WebP> RIFF....WEBP )
       | (?P<GIF> GIF8[79]a )
       | (?P<BMP> BM )
       | (?P<TIFF> II[*+]\0 | MM\0[*+] )
       | (?P<AVIF> ....ftypavi[fs] )
       | (?P<PPM> P[1-6]\s )""",
    re.VERBOSE | re.DOTALL,
)
# What else turns up under an image's name.
_IMPOSTORS = {
    rb"\Z": "it is empty",
    rb"\s*<": "it is a web page or other markup, as a failed download leaves",
    rb"version https://git-lfs": "it is a Git LFS pointer, which `git lfs pull` replaces",
    rb"....ftyp(hei|hev|mif|msf)": "it is HEIC, which has to be converted to JPEG or PNG first",
    rb".PNG|\x89.NG|\x89P.G|\x89PN": "the PNG's signature is damaged",
    rb"[ -~]+\.\w{3,4}\Z": "it is the name of a file: give a path as str, as with os.fsdecode",
}


def normalize(value: Any, name: str) -> Input:
    """A path, a file's contents, or an array of two or more axes."""
    if type(value) is bytes or type(value) is str:
        return value
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.dtype == np.uint8:
            return value.tobytes()
        if value.ndim in (2, 3) and value.dtype.kind in "biuf":
            return value
        raise TypeError(
            f"{name} must be one path, one file's bytes or one image, but is an array of "
            f"{value.dtype} and shape {value.shape}. If that is a batch, decode before batch()."
        )
    raise TypeError(
        f"{name} must be a path, a file's bytes, a NumPy image, or a dict with one under 'image'. "
        f"Got {type(value).__name__}. In a Dataset, decode one example at a time and on the host: "
        "ds.map(fn, host=True)."
    )


def open_image(value: Input, channels: int | None, strict: bool = True) -> Picture:
    """A picture of uint8 or uint16. None keeps the file's channels."""
    if isinstance(value, np.ndarray):
        pixels = _with_channels(value)
        if pixels.dtype not in (np.uint8, np.uint16) or not 1 <= pixels.shape[2] <= 4:
            raise TypeError(
                "An image that is already decoded must be uint8 or uint16 with 1 to 4 channels, "
                f"but is {value.dtype} of shape {value.shape}. Use jaxdata.augment for others."
            )
        return Picture(to_channels(pixels, channels))
    data = value if isinstance(value, bytes) else read(value)
    kind = _kind(data)
    if kind == "JPEG":
        return _module("_jpeg").Jpeg(data, channels, strict)
    return _module("_pillow").decode(data, kind, channels)


def header(data: bytes) -> tuple[Size, Orientation]:
    """A file's stored size and its orientation. No pixel is decoded, except a TIFF's."""
    if (kind := _kind(data)) not in ("JPEG", "TIFF"):
        return _module("_pillow").header(data, kind)
    picture = open_image(data, None)
    return picture.frame, picture.orientation


def open_mask(value: Input) -> Picture:
    """A picture of the stored numbers. A file gives one channel, even if it was saved with more."""
    if isinstance(value, np.ndarray):
        return Picture(_with_channels(value))
    data = value if isinstance(value, bytes) else read(value)
    kind = _kind(data)
    opened = (
        open_image(data, None) if kind == "JPEG" else _module("_pillow").decode_mask(data, kind)
    )
    values = opened.pixels()
    if values.shape[-1] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise Unreadable(
            "a mask holds one index for each pixel, and this one holds colours: decode it "
            "without mask=True and look the colours up, or save it with a palette"
        )
    return Picture(values[..., :1], opened.orientation)


def to_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    return _module("_jpeg").encode(pixels, quality)


def read(path: str) -> bytes:
    """The contents of a local file, or of an fsspec URL."""
    if "://" in path:
        return files.read_bytes(path)
    # Each system call hands the GIL over, and `open().read()` makes twice as many.
    descriptor = os.open(os.path.expanduser(path), _READ_FLAGS)
    try:
        size = os.fstat(descriptor).st_size
        if size > MOST_BYTES:
            raise Unreadable(f"it has {size:,} bytes, above the limit of {MOST_BYTES:,}")
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def _with_channels(array: np.ndarray) -> np.ndarray:
    check_frame(*array.shape[:2])
    return array[..., None] if array.ndim == 2 else array


def _kind(data: bytes) -> str:
    found = _SIGNATURES.match(data)
    if found:
        return str(found.lastgroup)
    for pattern, reason in _IMPOSTORS.items():
        if re.match(pattern, data[:4096], re.DOTALL):
            raise Unreadable(reason)
    raise Unreadable(
        f"it begins with {data[:8]!r}, as none of {', '.join(_SIGNATURES.groupindex)} does"
    )


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"jaxdata.io.{name}")
