"""Curves that depend on the image: autocontrast and equalize."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import white_level
from jaxdata.augment._backends import fastest, settled
from jaxdata.augment._exact import divide, unfused
from jaxdata.augment._image import Example, get_intensities, with_image
from jaxdata.augment._op import op
from jaxdata.augment._pixels import along_rows, as_rows, channel_count, quotient, store, take


@op
def autocontrast(x: Example, *, max_value: ArrayLike = 1.0) -> Example:
    """Stretches each channel to run from 0 to white. A flat channel stays as it is.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        max_value: White, for a float image. An integer image is white at full scale.

    >>> autocontrast(jnp.array([[10, 20, 60]], jnp.uint8)).tolist()
    [[0, 51, 255]]
    """
    image = get_intensities(x)
    return with_image(x, stretched(image, white_level(max_value, image)))


@op
def random_autocontrast(
    key: jax.Array, x: Example, p: ArrayLike = 0.5, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `autocontrast` with probability `p`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        p: A scalar from 0 to 1.
        max_value: As in `autocontrast`.

    >>> random_autocontrast(jax.random.key(0), jnp.array([[0.25, 0.5]]), 1).tolist()
    [[0.0, 1.0]]
    """
    image = get_intensities(x)
    chosen = _random.chance(key, "autocontrast", p)
    return with_image(x, lax.cond(chosen, stretched, _same, image, white_level(max_value, image)))


@op
def equalize(x: Example, *, max_value: ArrayLike = 1.0) -> Example:
    """Spreads each channel's values evenly over 256 levels, by Pillow's rule.

    A channel with fewer than 255 pixels below its highest level stays as it is. Floats beyond the
    range count as black or white. The result is a staircase, so its gradient is 0.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        max_value: White, for a float image. An integer image is white at full scale.

    >>> equalize(jnp.tile(jnp.array([10, 11, 12, 13], jnp.uint8), (85, 1)))[0].tolist()
    [0, 85, 170, 255]
    """
    image = get_intensities(x)
    return with_image(x, equalized(image, white_level(max_value, image)))


@op
def random_equalize(
    key: jax.Array, x: Example, p: ArrayLike = 0.5, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `equalize` with probability `p`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        p: A scalar from 0 to 1.
        max_value: As in `equalize`.

    >>> random_equalize(jax.random.key(0), jnp.full((1, 2), 9, jnp.uint8)).tolist()
    [[9, 9]]
    """
    image = get_intensities(x)
    chosen = _random.chance(key, "equalize", p)
    return with_image(x, lax.cond(chosen, equalized, _same, image, white_level(max_value, image)))


@jax.jit
def stretched(image: jax.Array, white: jax.Array) -> jax.Array:
    rows, width = as_rows(image), image.shape[1]
    # Halves, since the difference of two floats may overflow.
    low, high = (end.astype(white.dtype) / 2 for end in _extremes(image))
    gain = along_rows(quotient(jnp.broadcast_to(white, low.shape), high - low), width)
    result = unfused(rows.astype(white.dtype) / 2 - along_rows(low, width)) * gain
    return jnp.where(gain > 0, store(result, image.dtype), rows).reshape(image.shape)


@jax.custom_jvp
def _extremes(image: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lowest and the highest value of each channel."""
    rows, width = as_rows(image), image.shape[1]
    return rows.min(0).reshape(width, -1).min(0), rows.max(0).reshape(width, -1).max(0)


@_extremes.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # JAX's own rule divides by the number of pixels that equal the result. That can be 0, where
    # XLA computes the pixels a second time and rounds them differently.
    pixels, slopes = (x[0].reshape(-1, channel_count(primals[0])) for x in (primals, tangents))
    channels = jnp.arange(pixels.shape[1])
    ends = slopes[pixels.argmin(0), channels], slopes[pixels.argmax(0), channels]
    return _extremes(*primals), ends


@jax.jit
def equalized(image: jax.Array, white: jax.Array, wanted: ArrayLike = True) -> jax.Array:
    """If not `wanted`, the result is of no use, and a GPU is spared the counting."""
    levels, channels = as_rows(image), channel_count(image)
    if image.dtype != jnp.uint8:
        scaled = levels.astype(white.dtype) * divide(255, unfused(white))
        levels = store(lax.stop_gradient(scaled), jnp.dtype("uint8"))
    first_bins = along_rows(256 * jnp.arange(channels, dtype=jnp.uint32), image.shape[1])
    bins = levels.astype(jnp.uint32) + first_bins
    below = _counts_below(bins, jnp.asarray(wanted), channels)

    # The most that lie below any level, short of all of them, lie below the highest one.
    step = jnp.where(below < image.size // channels, below, 0).max(1, keepdims=True) // 255
    table = jnp.minimum((below + step // 2) // jnp.maximum(step, 1), 255)
    if image.dtype == jnp.uint8:
        table = jnp.where(step > 0, table, jnp.arange(256, dtype=table.dtype)[None])
        return take(settled(table.astype(jnp.uint8).ravel()), bins, 0).reshape(image.shape)
    table = store(table.astype(white.dtype) * unfused(white * (1 / 255)), image.dtype)
    result = take(settled(table.ravel()), bins, 0)
    changes = along_rows(step[:, 0] > 0, image.shape[1])
    return jnp.where(changes, result, as_rows(image)).reshape(image.shape)


def _counts_below(bins: jax.Array, wanted: jax.Array, channels: int) -> jax.Array:
    """For each channel and level, how many pixels are darker: (C, 256) in int32."""

    def scatter(bins: jax.Array, wanted: jax.Array) -> jax.Array:
        places = jnp.where(wanted, bins, 256 * channels).ravel()
        counts = jnp.zeros(256 * channels, jnp.int32).at[places].add(1, mode="drop")
        counts = counts.reshape(channels, 256)
        return counts.cumsum(1, jnp.int32) - counts

    def loop(bins: jax.Array, _: jax.Array) -> jax.Array:
        def count(counts: jax.Array, place: jax.Array) -> tuple[jax.Array, Any]:
            one_more = lax.dynamic_slice(counts, (place,), (1,)) + 1
            return lax.dynamic_update_slice(counts, one_more, (place,)), None

        # Under `shard_map`, these zeros vary over the same devices as `bins`, as a carry must.
        zeros = jnp.zeros_like(bins, jnp.int32, shape=(256 * channels,))
        counts, _ = lax.scan(count, zeros, bins.ravel())
        none = zeros[:channels]
        return lax.scan(lambda total, n: (total + n, total), none, counts.reshape(channels, 256).T)[
            1
        ].T

    def single(*args: jax.Array) -> jax.Array:
        # A loop compiled as one CPU kernel cannot hold a scatter.
        return lax.platform_dependent(*args, cpu=loop, default=scatter)

    return fastest(bins, wanted, single=single, cpu=scatter, default=scatter)


def _same(image: jax.Array, _: jax.Array) -> jax.Array:
    return image
