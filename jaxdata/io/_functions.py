"""The public decoders, each of one image."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxdata import _image_fields
from jaxdata._batch_check import is_batch
from jaxdata._threads import user_lock
from jaxdata.io import _annotations, _arguments, _open
from jaxdata.io._arguments import Method
from jaxdata.io._decoder import Decoder
from jaxdata.io._layout import Random


def decode_image(
    path_or_bytes: Any,
    size: Sequence[int] | None = None,
    *,
    channels: int | None = 3,
    fit: Literal["stretch", "crop", "pad"] = "stretch",
    crop_fraction: float = 1.0,
    short_side: int | None = None,
    method: Method = "bilinear",
    fill: float | Sequence[float] = 0,
    mask_fill: float = 0,
    dtype: Any = "uint8",
    upright: bool = True,
    mask: bool = False,
) -> Any:
    """Reads an image as an (H, W, C) array, resized if `size` or `short_side` is given.

    Resizing is antialiased. For a bilinear one, a JPEG is decoded at the smallest of 1/8, 1/4, 1/2
    and full size that is not below what the result needs. A damaged file raises ValueError.

    Args:
        path_or_bytes: A path, an fsspec URL, a file's bytes, or a decoded image. Or a dict
            with one under "image": its masks (files or arrays), boxes and keypoints move with the
            image as in `jaxdata.augment`, and a new dict is returned.
        size: The result's (height, width). None keeps the file's.
        channels: 1 grey, 2 grey and alpha, 3 RGB, 4 RGBA, or None for the file's own.
        fit: "stretch" changes the aspect ratio. "crop" keeps it and cuts off the sides that
            overhang; "pad" keeps it and centres the image on `fill`.
        crop_fraction: With `fit="crop"`, the share of each side of that crop to keep.
        short_side: Resize the shorter side to this, and keep the aspect ratio. With `size` and
            `fit="crop"`, then cut out the centre, as torchvision's Resize and CenterCrop do.
        method: The filter, as in Pillow. Masks always take the nearest pixel.
        fill: With `fit="pad"`, the colour of the padding in fractions of full scale: one number,
            or one for each channel.
        mask_fill: With `fit="pad"`, the padding of a mask of labels.
        dtype: uint8, or uint16 to keep all bits of a 16-bit file. White is the largest value.
        upright: Whether to turn the image as its EXIF orientation says.
        mask: Read the stored numbers, such as a palette's indices, as (H, W) in the file's dtype,
            and resize by the nearest pixel.

    >>> file = b"P5 2 1 255 " + bytes([0, 200])  # A grey PPM of one row.
    >>> decode_image(file, (1, 4), channels=1)[..., 0].tolist()
    [[0, 50, 150, 200]]
    >>> decode_image({"image": file, "label": 7}, (8, 8), fit="pad")["image"].shape
    (8, 8, 3)
    """
    channels = 1 if _arguments.flag(mask, "mask") else channels
    decoder = _arguments.fitting(
        size, channels, fit, crop_fraction, short_side, method, fill, mask_fill, dtype, upright
    )
    if not mask:
        return _decode(path_or_bytes, decoder)
    if isinstance(path_or_bytes, Mapping):
        raise ValueError("In a dict, put the mask under 'mask', and leave mask=True out.")
    if method != "bilinear" or any(decoder.fill) or decoder.dtype != np.uint8:
        raise ValueError("With mask=True, method, fill and dtype have no effect. Use mask_fill.")
    with user_lock.released():
        return _annotations.decode_mask(path_or_bytes, decoder)


def decode_random_resized_crop(
    rng: np.random.Generator,
    path_or_bytes: Any,
    size: Sequence[int],
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    *,
    channels: int | None = 3,
    method: Method = "bilinear",
    dtype: Any = "uint8",
    upright: bool = True,
) -> Any:
    """A random window of an image, resized to `size`, as an (H, W, C) array.

    The window is drawn as by torchvision's RandomResizedCrop. A JPEG is decoded at the smallest
    scale that the window allows. If the file is known to be sound, the rows under it are skipped.

    Args:
        rng: What `random_map(fn, host=True)` passes to `fn`.
        path_or_bytes, channels, method, dtype, upright: As in `decode_image`. Boxes are clipped,
            and what lies outside is cleared in "boxes_valid", "keypoints_valid" or "bbox_valid".
        size: The result's (height, width).
        scale: The range of the window's share of the area, drawn evenly.
        ratio: The range of its width over its height, drawn evenly in the logarithm.

    >>> file = b"P5 40 30 255 " + bytes(1200)
    >>> decode_random_resized_crop(np.random.default_rng(0), file, (8, 8)).shape
    (8, 8, 3)
    """
    _arguments.generator(rng, "decode_random_resized_crop(rng, x, size)")
    decoder = _arguments.cropping([size], scale, ratio, channels, method, dtype, upright)
    return _decode(path_or_bytes, decoder, [[rng.random]])


def decode_scale_jitter(
    rng: np.random.Generator,
    path_or_bytes: Any,
    size: Sequence[int],
    scale: Sequence[float] = (0.1, 2.0),
    *,
    channels: int | None = 3,
    method: Method = "bilinear",
    fill: float | Sequence[float] = 0,
    mask_fill: float = 0,
) -> Any:
    """Large-scale jitter, from the whole photograph in one antialiased resize.

    The image is brought to a random multiple of the size that would just fit in `size`. What then
    overhangs is cropped at a random place, and what falls short is padded evenly.

    Args:
        rng: What `random_map(fn, host=True)` passes to `fn`.
        path_or_bytes, channels, method, fill, mask_fill: As in `decode_image`.
        size: The result's (height, width).
        scale: The range of the multiple, drawn evenly.

    >>> decode_scale_jitter(np.random.default_rng(0), b"P5 40 30 255 " + bytes(1200), (8, 8)).shape
    (8, 8, 3)
    """
    _arguments.generator(rng, "decode_scale_jitter(rng, x, size)")
    decoder = _arguments.jittering(size, scale, channels, method, fill, mask_fill)
    return _decode(path_or_bytes, decoder, [[rng.random]])


def _decode(x: Any, decoder: Decoder, randoms: list[list[Random]] | None = None) -> Any:
    value = _open.field(x, "image")
    if isinstance(value, np.ndarray) and value.ndim in (2, 3) and is_batch(value.shape):
        raise ValueError(f"The image, of shape {value.shape}, is a batch. Decode before batch().")
    with user_lock.released():
        ((turn, (layout,)),) = decoder.decode([value], batch := decoder.allocate(1), randoms)
        if value is x:
            return batch[0][0]
        changes = _annotations.moved(x, turn, layout, decoder)
        return _image_fields.replaced(x, {"image": batch[0][0]} | changes)
