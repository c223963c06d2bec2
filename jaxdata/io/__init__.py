"""Decodes image files on the host, for `map(..., host=True)`. Results are NumPy arrays.

JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF and PPM are told apart by content. Decoding and resizing
release the GIL and the lock that host functions share, so a host map decodes on every core.
"""

from jaxdata.io._functions import decode_image, decode_random_resized_crop

__all__ = ["decode_image", "decode_random_resized_crop"]
