"""The public decoders, each of one image."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxdata import _image_fields
from jaxdata._batch_check import is_batch
from jaxdata._threads import user_lock
from jaxdata.io import _annotations, _arguments
from jaxdata.io._decoder import Decoder
from jaxdata.io._layout import Random


def decode_image(
    path_or_bytes: Any,
    size: Sequence[int] | None = None,
    *,
    channels: int | None = 3,
    fit: Literal["stretch", "crop", "pad"] = "stretch",
    crop_fraction: float = 1.0,
    upright: bool = True,
    mask: bool = False,
) -> Any:
    """Reads an image as a uint8 (H, W, C) array, resized if `size` is given.

    Resizing is bilinear and antialiased. A JPEG is decoded at the smallest of 1/8, 1/4, 1/2 and
    full size that is not below what the result needs. A damaged file raises ValueError.

    Args:
        path_or_bytes: A path, an fsspec URL, a file's bytes, or a decoded uint8 image. Or a dict
            with one under "image": its masks (files or arrays), boxes and keypoints move with the
            image as in `jaxdata.augment`, and a new dict is returned.
        size: The result's (height, width). None keeps the file's.
        channels: 1 grey, 2 grey and alpha, 3 RGB, 4 RGBA, or None for the file's own.
        fit: "stretch" changes the aspect ratio. "crop" keeps it and cuts off the sides that
            overhang; "pad" keeps it and centres the image on zeros.
        crop_fraction: With `fit="crop"`, the share of each side of that crop to keep. ImageNet's
            resize to 256 and central crop of 224 is `crop_fraction=224 / 256`.
        upright: Whether to turn the image as its EXIF orientation says.
        mask: Read the stored numbers, such as a palette's indices, as (H, W) in the file's dtype,
            and resize by the nearest pixel.

    >>> file = b"P5 2 1 255 " + bytes([0, 200])  # A grey PPM of one row.
    >>> decode_image(file, (1, 4), channels=1)[..., 0].tolist()
    [[0, 50, 150, 200]]
    >>> decode_image({"image": file, "label": 7}, (8, 8), fit="pad")["image"].shape
    (8, 8, 3)
    """
    mask = _arguments.flag(mask, "mask")
    channels = _arguments.channels(channels)
    view = _arguments.fit(size, 1 if mask else channels, fit, crop_fraction)
    decoder = Decoder(view, channels, _arguments.flag(upright, "upright"))
    if not mask:
        return _decode(path_or_bytes, decoder)
    if isinstance(path_or_bytes, Mapping):
        raise ValueError(
            "mask=True is for a single file. In a dict, put the mask under 'mask' and leave "
            "mask=True out."
        )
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
    upright: bool = True,
) -> Any:
    """A random window of an image, resized to `size`, as a uint8 (H, W, C) array.

    The window is drawn as by torchvision's RandomResizedCrop. A JPEG is decoded at the smallest
    scale that the window allows and, once the file is known to be sound, no further down.

    Args:
        rng: What `random_map(fn, host=True)` passes to `fn`.
        path_or_bytes, channels, upright: As in `decode_image`. Boxes are clipped, and what lies
            outside the window is cleared in "boxes_valid", "keypoints_valid" or "bbox_valid".
        size: The result's (height, width).
        scale: The range of the window's share of the area, drawn evenly.
        ratio: The range of its width over its height, drawn evenly in the logarithm.

    >>> file = b"P5 40 30 255 " + bytes(1200)
    >>> decode_random_resized_crop(np.random.default_rng(0), file, (8, 8)).shape
    (8, 8, 3)
    """
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"The first argument must be a numpy.random.Generator. Got {type(rng).__name__}. Write "
            "ds.random_map(lambda rng, x: decode_random_resized_crop(rng, x, size), host=True)."
        )
    channels = _arguments.channels(channels)
    view = _arguments.random_crop(size, channels, scale, ratio)
    decoder = Decoder(view, channels, _arguments.flag(upright, "upright"))
    return _decode(path_or_bytes, decoder, [rng.random])


def _decode(x: Any, decoder: Decoder, randoms: list[Random] | None = None) -> Any:
    is_example = isinstance(x, (dict, Mapping))
    if is_example and "image" not in x:
        raise ValueError(
            f"A dict must hold its path or bytes under 'image', but has the fields {list(x)}. "
            "Rename the field, or pass its value alone."
        )
    value = x["image"] if is_example else x
    if isinstance(value, np.ndarray) and value.ndim in (2, 3) and is_batch(value.shape):
        raise ValueError(f"The image, of shape {value.shape}, is a batch. Decode before batch().")
    with user_lock.released():
        images, (placed,) = decoder.decode([value], randoms)
        if not is_example:
            return images[0]
        return _image_fields.replaced(
            x, {"image": images[0]} | _annotations.moved(x, placed, decoder)
        )
