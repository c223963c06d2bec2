"""Opens a path, a file's bytes or pixels as a picture. Formats are told apart by content.

The decoders are imported at their first use, to keep `import jaxdata` light.
"""

import functools
import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata._storage import files, urls
from jaxdata.io._picture import Orientation, Picture, Size, Unreadable, check_frame, to_channels

Input = str | bytes | np.ndarray

# An uncompressed image at the limit on pixels, with four channels of 16 bits.
_MOST_BYTES = 1 << 31
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF....WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<AVIF>....ftypavi[fs])|(?P<PPM>P[1-6]\s)",
    re.DOTALL,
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
_module = functools.cache(importlib.import_module)


class DecodeError(ValueError):
    """`reason` is a clause that says why the value in that `row` of a batch cannot be decoded."""

    reason: str
    path: str | None
    row: int

    @classmethod
    def of(cls, value: Input, error: Unreadable | str, row: int = 0) -> "DecodeError":
        what = f"these {len(value):,} bytes" if isinstance(value, bytes) else "this array"
        path = urls.redacted(value) if isinstance(value, str) else None
        fix = "Replace the file, or leave it out with ds.ignore_errors()."
        failed = cls(f"Cannot decode {path or what}: {error}. {fix}")
        failed.reason, failed.path, failed.row = str(error), path, row
        return failed


def field(x: Any, key: str) -> Any:
    """`x`, or what it holds under `key` if it is a dict."""
    if isinstance(x, Mapping) and key not in x:
        raise ValueError(
            f"A dict must hold its path or bytes under {key!r}, but has the fields {list(x)}. "
            "Rename the field, or pass its value alone."
        )
    return x[key] if isinstance(x, Mapping) else x


def normalize(value: Any, name: str = "The image", pixels: bool = True) -> Input:
    """A path, a file's contents, or if it may be `pixels`, an array of two or three axes."""
    if isinstance(value, np.ndarray):
        if pixels and value.ndim in (2, 3) and value.dtype.kind in "biuf":
            return value
        if value.ndim == 1 and value.dtype == np.uint8:
            return value.tobytes()
        value = value if value.ndim else value.item()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, (str, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, Mapping) and {"bytes", "path"} <= value.keys():  # As Hugging Face has it.
        if pixels:  # A mask in that form would be taken for two fields, and left behind.
            raise TypeError(f"{name} is a dict. In a map, put each file's 'bytes' in its place.")
        return normalize(value["bytes"] or value["path"], name, pixels)
    shape = f" of {value.dtype} and shape {value.shape}" if isinstance(value, np.ndarray) else ""
    raise TypeError(
        f"{name} must be a path{', a NumPy image' * pixels} or a file's bytes. Got "
        f"{type(value).__name__}{shape}. In a Dataset, decode before batch() and on the host: "
        "ds.map(fn, host=True)."
    )


def open_image(value: Input, channels: int | None, strict: bool = True) -> Picture:
    """A picture of uint8 or uint16. None keeps the file's channels."""
    if not isinstance(value, np.ndarray):
        data = read(value)
        if (kind := _kind(data)) == "JPEG":
            return _module("jaxdata.io._jpeg").Jpeg(data, channels, strict)
        return _module("jaxdata.io._pillow").decode(data, kind, channels)
    check_frame(*value.shape[:2])
    pixels = value[..., None] if value.ndim == 2 else value
    if pixels.dtype not in (np.uint8, np.uint16) or not 1 <= pixels.shape[2] <= 4:
        raise TypeError(
            "An image that is already decoded must be uint8 or uint16 with 1 to 4 channels, "
            f"but is {value.dtype} of shape {value.shape}. Use jaxdata.augment for others."
        )
    return Picture(to_channels(pixels, channels))


def open_mask(value: Input) -> Picture:
    """A picture of the stored numbers. A file gives one channel, even if it was saved with more."""
    if isinstance(value, np.ndarray):
        check_frame(*value.shape[:2])
        return Picture(np.atleast_3d(value))
    if (kind := _kind(data := read(value))) == "JPEG":
        opened = open_image(data, None)
    else:
        opened = _module("jaxdata.io._pillow").decode(data, kind, None, mask=True)
    values = opened.pixels()
    if values.shape[-1] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise Unreadable(
            "a mask holds one index for each pixel, and this one holds colours: decode it "
            "without mask=True and look the colours up, or save it with a palette"
        )
    return Picture(values[..., :1], opened.orientation)


def header(data: bytes) -> tuple[Size, Orientation]:
    """A file's stored size and its orientation. No pixel is decoded, except a TIFF's."""
    if (kind := _kind(data)) not in ("JPEG", "TIFF"):
        return _module("jaxdata.io._pillow").header(data, kind)
    picture = open_image(data, None)
    return picture.frame, picture.orientation


def read(path: str | bytes) -> bytes:
    """The contents of a local file, or of an fsspec URL. Bytes are contents already."""
    if isinstance(path, bytes):
        return path
    if "://" in path:
        return files.read_bytes(path)
    # Each system call hands the GIL over, and `open().read()` makes twice as many.
    descriptor = os.open(os.path.expanduser(path), _READ_FLAGS)
    try:
        if (size := os.fstat(descriptor).st_size) > _MOST_BYTES:
            raise Unreadable(f"it has {size:,} bytes, above the limit of {_MOST_BYTES:,}")
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def _kind(data: bytes) -> str:
    if found := _SIGNATURES.match(data):
        return str(found.lastgroup)
    other = f"it begins with {data[:8]!r}, as none of {', '.join(_SIGNATURES.groupindex)} does"
    reasons = (why for start, why in _IMPOSTORS.items() if re.match(start, data[:4096], re.DOTALL))
    raise Unreadable(next(reasons, other))
