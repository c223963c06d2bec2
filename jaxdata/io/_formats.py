"""Tells formats apart by content, and opens each with its decoder.

The decoders are imported at their first use, to keep `import jaxdata` light.
"""

import functools
import importlib
import re
from typing import Any

import numpy as np

from jaxdata.io._picture import Decoded, Picture, Unreadable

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


def open_image(data: bytes, channels: int | None, *, strict: bool = True) -> Picture:
    """A picture of uint8 or uint16. None keeps the file's channels."""
    kind = _kind(data)
    if kind == "JPEG":
        return _decoder("_jpeg").Jpeg(data, channels, strict)
    return _decoder("_pillow").decode(data, kind, channels)


def open_mask(data: bytes) -> Picture:
    """A picture of the stored numbers, with one channel."""
    kind = _kind(data)
    picture = (
        open_image(data, None) if kind == "JPEG" else _decoder("_pillow").decode_mask(data, kind)
    )
    return Decoded(one_channel(picture.pixels()), picture.orientation)


def one_channel(values: np.ndarray) -> np.ndarray:
    """The (H, W, 1) indices of a mask that may have been saved as RGB, or with alpha."""
    if values.shape[-1] > 2 and (values[..., 1:3] != values[..., :1]).any():
        raise Unreadable(
            "a mask holds one index for each pixel, and this one holds colours: decode it "
            "without mask=True and look the colours up, or save it with a palette"
        )
    return values[..., :1]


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
def _decoder(name: str) -> Any:
    return importlib.import_module(f"jaxdata.io.{name}")
