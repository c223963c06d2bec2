"""Decodes images, recordings and videos on the host, for `map(..., host=True)`, as NumPy arrays.

Formats are recognised by content. Images may be JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF and PPM.
Decoding and resizing release the GIL and the lock that host functions share, so a host map decodes
on every core.
"""

from jaxdata.io._audio import decode_audio
from jaxdata.io._functions import decode_image, decode_random_resized_crop, decode_scale_jitter
from jaxdata.io._video import decode_random_clip, decode_video

__all__ = [
    "decode_audio",
    "decode_image",
    "decode_random_clip",
    "decode_random_resized_crop",
    "decode_scale_jitter",
    "decode_video",
]
