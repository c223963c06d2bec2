"""Resizing, of the whole image or of a window, one axis at a time.

Each new pixel sums the few old ones near it. A matrix product would spend most of its work on
zeros, and add in an order that differs between programs.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._image_fields import Annotation
from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    AREA,
    POSITIVE,
    Fill,
    Numbers,
    ResizeMethod,
    box_in_frame,
    flag,
    height_and_width,
    option,
    span,
    target_size,
)
from jaxdata.augment._backends import settled
from jaxdata.augment._exact import divide, ordered_sum, unfused
from jaxdata.augment._geometry.annotations import move
from jaxdata.augment._geometry.border import borders
from jaxdata.augment._geometry.crop import window
from jaxdata.augment._image import Example, get_image, get_pixels
from jaxdata.augment._op import op
from jaxdata.augment._pixels import as_rows, bounded, store, take, work_dtype

# How many pixels each kernel reaches to either side.
METHODS = {"nearest": 0, "bilinear": 1, "bicubic": 2}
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
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        size: The new (height, width).
        method: "nearest", "bilinear" or "bicubic". A mask is always sampled nearest. Bicubic
            overshoots at edges: integers saturate, and floats are not clipped.
        preserve_aspect_ratio: Makes the result the largest that fits in `size` undistorted.
        antialias: Whether shrinking averages all the pixels that it covers. "nearest" never does.

    >>> resize(jnp.array([[0.0, 1.0]]), (1, 4)).tolist()
    [[0.0, 0.25, 0.75, 1.0]]
    """
    image = get_image(x)
    size = height_and_width(size, image)
    if flag("preserve_aspect_ratio", preserve_aspect_ratio):
        sides = np.array(image.shape[:2], np.float32)
        fitted = np.round((np.array(size, np.float32) / sides).min() * sides)
        size = max(int(fitted[0]), 1), max(int(fitted[1]), 1)
    return _resize(x, image, size, method, antialias)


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
    """Resizes to fit the target undistorted, and pads the rest evenly: a letterbox.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        target_height, target_width: The size of the result.
        method, antialias: As in `resize`.
        fill, mask_fill: As in `pad`.

    >>> resize_with_pad(jnp.ones((2, 4), jnp.uint8), 3, 2).tolist()
    [[0, 0], [1, 1], [0, 0]]
    """
    image, size = get_image(x), target_size(target_height, target_width)
    edges = borders(image, "constant", fill, mask_fill)
    # In float32 and rounded down, which is what gives tf.image's sizes.
    sides, target = np.array(image.shape[:2], np.float32), np.array(size, np.float32)
    fitted = sides / (sides / target).max()
    top, left = (max(int(spare / 2), 0) for spare in target - fitted)
    x = _resize(x, image, (max(int(fitted[0]), 1), max(int(fitted[1]), 1)), method, antialias)
    return window(x, get_pixels(x), -top, -left, size, edges, keeps_frame=True)


@op
def resized_crop(
    x: Example,
    box: Numbers,
    size: Sequence[int],
    method: ResizeMethod = "bilinear",
    antialias: bool = True,
) -> Example:
    """Cuts out a box and resizes it, in one resampling.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        box: (ymin, xmin, ymax, xmax), from 0 to 1. It may be traced, and need not lie on the grid.
        size: The result's (height, width).
        method, antialias: As in `resize`.

    >>> resized_crop(jnp.array([[9.0, 9.0, 0.0, 1.0]]), (0, 0.5, 1, 1), (1, 4)).tolist()
    [[0.0, 0.25, 0.75, 1.0]]
    """
    image = get_image(x)
    size, corners = height_and_width(size, image), box_in_frame(box, image)
    corners = unfused(corners * np.array(image.shape[:2] * 2, corners.dtype))
    extent = jnp.maximum(corners[2:] - corners[:2], 1e-6)
    return zoom(x, image, corners[:2], extent, size, method, antialias)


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

    If ten draws all fail to fit, it takes the largest central window that `ratio` allows.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        size: The result's (height, width).
        scale: The range of the window's share of the area, drawn evenly.
        ratio: The range of its width over its height, drawn evenly in the logarithm.
        method, antialias: As in `resize`.

    >>> random_resized_crop(jax.random.key(0), jnp.zeros((30, 40, 3), jnp.uint8), (8, 8)).shape
    (8, 8, 3)
    """
    image = get_image(x)
    size = height_and_width(size, image)
    scales, ratios = span("scale", scale, image, AREA), span("ratio", ratio, image, POSITIVE)
    _random.check_key(key)
    start, extent, _ = _random.window(key, "resized crop", image.shape[:2], scales, ratios)
    return zoom(x, image, start, extent, size, method, antialias)


def _resize(
    x: Example, image: jax.Array, size: tuple[int, int], method: str, antialias: bool
) -> Example:
    option("method", method, METHODS)
    flag("antialias", antialias)
    dtype = work_dtype(image)
    step = np.array(image.shape[:2], dtype) / np.array(size, dtype)

    def scaled(pixels: jax.Array, mask: Annotation | None) -> jax.Array:
        if size == image.shape[:2]:
            return pixels
        return _resample(
            pixels, np.zeros(2, dtype), step, size, "nearest" if mask else method, antialias
        )

    return move(x, image, scaled, lambda y, x: (y, x), keeps_frame=True)


def zoom(
    x: Example,
    image: jax.Array,
    start: jax.Array,
    extent: jax.Array,
    size: tuple[int, int],
    method: str,
    antialias: bool,
) -> Example:
    option("method", method, METHODS)
    flag("antialias", antialias)
    step = extent * (1 / np.array(size, extent.dtype))

    def scaled(pixels: jax.Array, mask: Annotation | None) -> jax.Array:
        return _resample(pixels, start, step, size, "nearest" if mask else method, antialias)

    def move_points(y: ArrayLike, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        return (
            (y * image.shape[0] - start[0]) / extent[0],
            (x * image.shape[1] - start[1]) / extent[1],
        )

    return move(x, image, scaled, move_points, keeps_frame=False)


@functools.partial(jax.jit, static_argnames=("size", "method", "antialias"))
def _resample(
    pixels: jax.Array,
    start: jax.Array,
    step: jax.Array,
    size: tuple[int, int],
    method: str,
    antialias: bool,
) -> jax.Array:
    """The window that begins at `start` (y, x), with `step` (y, x) old pixels to each new one.

    The window must lie in the image. Pixels wholly outside it have no weight.
    """
    height, width = pixels.shape[:2]
    pixels, start, step = settled(pixels), unfused(start), unfused(step)
    if method == "nearest":
        rows, columns = (
            jnp.minimum(_centres(start[i], step[i], size[i]).astype(jnp.int32), pixels.shape[i] - 1)
            for i in range(2)
        )
        result = take(
            pixels.reshape(height * width, -1),
            settled(rows)[:, None] * width + settled(columns)[None],
            0,
        )
        return settled(result).reshape(*size, *pixels.shape[2:])

    dtype = work_dtype(pixels)
    rows, row_weights = _taps(start[0], step[0], height, size[0], method, antialias)
    columns, column_weights = _taps(start[1], step[1], width, size[1], method, antialias)
    flat = as_rows(pixels)
    tall = ordered_sum(
        lambda i: take(flat, rows[i], 0).astype(dtype) * row_weights[i][:, None], len(rows)
    )
    tall = settled(bounded(tall)).reshape(size[0], width, -1)
    result = ordered_sum(
        lambda i: take(tall, columns[i], 1) * column_weights[i][None, :, None], len(columns)
    )
    return settled(store(result, pixels.dtype)).reshape(*size, *pixels.shape[2:])


def _centres(start: jax.Array, step: jax.Array, count: int) -> jax.Array:
    return start + unfused((jnp.arange(count, dtype=step.dtype) + 0.5) * step)


def _taps(
    start: jax.Array, step: jax.Array, length: int, count: int, method: str, antialias: bool
) -> tuple[jax.Array, jax.Array]:
    """Which of `length` old pixels make each of `count` new ones, and how much: (taps, count)."""
    radius = METHODS[method]
    stretch = jnp.maximum(step, 1) if antialias else jnp.ones_like(step)
    widest = max(length / count, 1) if antialias else 1
    taps = min(math.ceil(2 * radius * widest), length)
    centres = _centres(start, step, count) - 0.5
    first = jnp.clip(jnp.floor(centres - radius * stretch) + 1, 0, length - taps)
    places = first[None] + jnp.arange(taps, dtype=first.dtype)[:, None]

    distance = unfused(jnp.abs(places - centres[None]) * unfused(divide(1, stretch)))
    weights = jnp.maximum(1 - distance, 0) if method == "bilinear" else _cubic(distance)
    end = start + unfused(step * count)
    inside = (places + 1 > start + _SLACK) & (places < end - _SLACK)
    # The pixel under the centre always counts, so that an empty window has a colour too.
    inside |= jnp.abs(places - centres[None]) <= 0.5 + _SLACK
    weights = settled(jnp.where(inside, weights, 0))
    total = ordered_sum(lambda i: weights[i], taps)
    return settled(places.astype(jnp.int32)), settled(
        unfused(weights * unfused(divide(1, total))[None])
    )


def _cubic(distance: jax.Array) -> jax.Array:
    """Keys' kernel with a = -0.5, as in tf.image and Pillow."""
    d = jnp.minimum(distance, 2)
    near = (1 - d) * (1 + unfused(d * (1 - unfused(1.5 * d))))
    return jnp.where(d < 1, near, unfused((2 - d) * (2 - d)) * (0.5 * (1 - d)))
