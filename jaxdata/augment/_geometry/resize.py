"""Resizing, of the whole image or of a window, one axis at a time.

Each new pixel sums the few old ones near it. A matrix product would spend most of its work on
zeros, and add in an order that differs between programs.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment import _check, _random
from jaxdata.augment._backends import settled
from jaxdata.augment._check import Fill, Numbers, ResizeMethod
from jaxdata.augment._exact import divide, ordered_sum, unfused
from jaxdata.augment._geometry import crop, sampling
from jaxdata.augment._geometry.annotations import Points, move
from jaxdata.augment._op import Example, get_image, get_pixels, op
from jaxdata.augment._pixels import as_rows, bounded, store, take, work_dtype

# How many pixels each kernel reaches to either side.
_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2}
_SLACK = 1e-3


@op
def resize(
    x: Example,
    size: Sequence[int],
    method: ResizeMethod = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = True,
) -> Example:
    """Resamples at pixel centres. Unlike tf.image's, it keeps the dtype and antialiases by default.

    Args:
        method: "nearest", "bilinear" or "bicubic". Bicubic overshoots at edges.
        preserve_aspect_ratio: Makes the result the largest that fits in `size` undistorted.
        antialias: Whether shrinking averages all the pixels that it covers. "nearest" never does.

    >>> resize(jnp.array([[0.0, 1.0]]), (1, 4)).tolist()
    [[0.0, 0.25, 0.75, 1.0]]
    """
    image = get_image(x)
    fitted = np.array(_check.size(size, image), np.float32)
    if _check.flag("preserve_aspect_ratio", preserve_aspect_ratio):
        sides = np.array(image.shape[:2], np.float32)
        fitted = np.round((fitted / sides).min() * sides)
    return _resize(x, image, fitted, method, antialias)


@op
def resize_with_pad(
    x: Example,
    target_height: int,
    target_width: int,
    method: ResizeMethod = "bilinear",
    antialias: bool = True,
    *,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `resize` to fit the target undistorted, and pads the rest evenly: a letterbox.

    >>> resize_with_pad(jnp.ones((2, 4), jnp.uint8), 3, 2).tolist()
    [[0, 0], [1, 1], [0, 0]]
    """
    source = sampling.canvas(x, "nearest", "constant", fill, mask_fill)
    size = _check.target(target_height, target_width)
    # In float32 and rounded down, which is what gives tf.image's sizes.
    sides, target = np.array(source.image.shape[:2], np.float32), np.array(size, np.float32)
    fitted = sides / (sides / target).max()
    top, left = (max(int(spare / 2), 0) for spare in target - fitted)
    x = _resize(x, source.image, fitted, method, antialias)
    source = source._replace(x=x, image=get_pixels(x))
    return crop.window(source, -top, -left, size, keeps_frame=True)


@op
def resized_crop(
    x: Example,
    box: Numbers,
    size: Sequence[int],
    method: ResizeMethod = "bilinear",
    antialias: bool = True,
) -> Example:
    """Cuts out a box and applies `resize` to it, in one resampling.

    The box is (ymin, xmin, ymax, xmax), from 0 to 1. It may be traced, and lie between pixels.

    >>> resized_crop(jnp.array([[9.0, 9.0, 0.0, 1.0]]), (0, 0.5, 1, 1), (1, 4)).tolist()
    [[0.0, 0.25, 0.75, 1.0]]
    """
    corners = unfused(_check.box_in_pixels(box, image := get_image(x)))
    extent = jnp.maximum(corners[2:] - corners[:2], 1e-6)
    return zoom(x, image, (corners[:2], extent), size, method, antialias)


@op
def random_resized_crop(
    key: jax.Array,
    x: Example,
    size: Sequence[int],
    scale: Numbers = (0.08, 1.0),
    ratio: Numbers = (3 / 4, 4 / 3),
    method: ResizeMethod = "bilinear",
    antialias: bool = True,
) -> Example:
    """Inception's crop: `resized_crop` of a window drawn as torchvision's RandomResizedCrop does.

    Its share of the area is drawn evenly from `scale`, and its width over its height from `ratio`,
    evenly in the logarithm. If ten draws all fail to fit, it is the largest central one of a ratio.

    >>> random_resized_crop(jax.random.key(0), jnp.zeros((30, 40, 3), jnp.uint8), (8, 8)).shape
    (8, 8, 3)
    """
    image = get_image(x)
    scales = _check.span("scale", scale, image, _check.AREA)
    ratios = _check.span("ratio", ratio, image, _check.POSITIVE)
    window = _random.window(key, "resized crop", image.shape[:2], scales, ratios)[:2]
    return zoom(x, image, window, size, method, antialias)


def _resize(x: Example, image: jax.Array, sides: np.ndarray, method: str, antialias: bool) -> Any:
    size, dtype = (max(int(sides[0]), 1), max(int(sides[1]), 1)), work_dtype(image)
    step = np.array(image.shape[:2], dtype) / np.array(size, dtype)
    scaled = _scaler(np.zeros(2, dtype), step, size, method, antialias)
    move_pixels = (lambda pixels, _: pixels) if size == image.shape[:2] else scaled
    return move(x, image, move_pixels, lambda y, x: (y, x), keeps_frame=True)


def zoom(x: Example, image: jax.Array, window: Any, size: Any, method: str, antialias: bool) -> Any:
    """Resizes a `window`, which is a start (y, x) and an extent in pixels."""
    (start, extent), size = window, _check.size(size, image)
    step, (height, width) = extent * (1 / np.array(size, extent.dtype)), image.shape[:2]

    def move_points(y: jax.Array, x: jax.Array) -> Points:
        return (y * height - start[0]) / extent[0], (x * width - start[1]) / extent[1]

    return move(x, image, _scaler(start, step, size, method, antialias), move_points)


def _scaler(start: Any, step: Any, size: tuple[int, int], method: str, antialias: bool) -> Any:
    radius = _RADII[_check.option("method", method, _RADII)]
    smooth = _check.flag("antialias", antialias)
    return lambda pixels, mask: _resample(pixels, start, step, size, 0 if mask else radius, smooth)


@functools.partial(jax.jit, static_argnames=("size", "radius", "antialias"))
def _resample(
    pixels: jax.Array, start: Any, step: Any, size: tuple[int, int], radius: int, antialias: bool
) -> jax.Array:
    """The window that begins at `start` (y, x), with `step` (y, x) old pixels to each new one.

    The window must lie in the image. Pixels wholly outside it have no weight.
    """
    frame, shape = pixels.shape[:2], (*size, *pixels.shape[2:])
    pixels, start, step = settled(pixels), unfused(start), unfused(step)
    if radius == 0:
        centres = [_centres(start[i], step[i], size[i]).astype(jnp.int32) for i in range(2)]
        y, x = (settled(jnp.minimum(centres[i], frame[i] - 1)) for i in range(2))
        places = y[:, None] * frame[1] + x[None]
        return settled(take(pixels.reshape(frame[0] * frame[1], -1), places, 0)).reshape(shape)

    y, down = _taps(start[0], step[0], frame[0], size[0], radius, antialias)
    x, across = _taps(start[1], step[1], frame[1], size[1], radius, antialias)
    rows, dtype = as_rows(pixels), work_dtype(pixels)
    tall = ordered_sum(lambda i: take(rows, y[i], 0).astype(dtype) * down[i][:, None], len(y))
    tall = settled(bounded(tall)).reshape(size[0], frame[1], -1)
    result = ordered_sum(lambda i: take(tall, x[i], 1) * across[i][None, :, None], len(x))
    return settled(store(result, pixels.dtype)).reshape(shape)


def _centres(start: jax.Array, step: jax.Array, count: int) -> jax.Array:
    return start + unfused((jnp.arange(count, dtype=step.dtype) + 0.5) * step)


def _taps(start: Any, step: Any, length: int, count: int, radius: int, antialias: bool) -> Points:
    """Which of `length` old pixels make each of `count` new ones, and how much: (taps, count)."""
    stretch = jnp.maximum(step, 1) if antialias else jnp.ones_like(step)
    taps = min(math.ceil(2 * radius * (max(length / count, 1) if antialias else 1)), length)
    centres = _centres(start, step, count) - 0.5
    first = jnp.clip(jnp.floor(centres - radius * stretch) + 1, 0, length - taps)
    places = first[None] + jnp.arange(taps, dtype=first.dtype)[:, None]

    distance = unfused(jnp.abs(places - centres[None]) * unfused(divide(1, stretch)))
    weights = jnp.maximum(1 - distance, 0) if radius == 1 else _cubic(distance)
    inside = (places + 1 > start + _SLACK) & (places < start + unfused(step * count) - _SLACK)
    # The pixel under the centre always counts, so that an empty window has a colour too.
    inside |= jnp.abs(places - centres[None]) <= 0.5 + _SLACK
    weights = settled(jnp.where(inside, weights, 0))
    share = unfused(divide(1, ordered_sum(lambda i: weights[i], taps)))
    return settled(places.astype(jnp.int32)), settled(unfused(weights * share[None]))


def _cubic(distance: jax.Array) -> jax.Array:
    """Keys' kernel with a = -0.5, as in tf.image and Pillow."""
    d = jnp.minimum(distance, 2)
    near = (1 - d) * (1 + unfused(d * (1 - unfused(1.5 * d))))
    return jnp.where(d < 1, near, unfused((2 - d) * (2 - d)) * (0.5 * (1 - d)))
