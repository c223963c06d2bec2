"""Resizes a window of an image, one axis at a time.

Each new pixel sums the few old ones near it. A matrix product would spend most of its work on
zeros, and add in an order that differs between programs.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jaxdata.augment._border import take
from jaxdata.augment._division import divide
from jaxdata.augment._forms import settled
from jaxdata.augment._pixels import as_rows, bounded, ordered_sum, store, unfused, work_dtype

# How many pixels each kernel reaches to either side.
METHODS = {"nearest": 0, "bilinear": 1, "bicubic": 2}
_SLACK = 1e-3


@functools.partial(jax.jit, static_argnames=("size", "method", "antialias"))
def resample(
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
