"""Decodes image files on the host, for `map(..., host=True)`. Results are NumPy arrays.

JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF and PPM are told apart by content. Decoding and resizing
release the GIL, so the threads of a host map use every core.
"""

from jaxdata.io._decode import decode_image, decode_random_resized_crop

__all__ = ["decode_image", "decode_random_resized_crop"]
