"""Blur, sharpness and noise."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, amount, check_fraction, known, whole_number
from jaxdata.augment._backends import settled
from jaxdata.augment._exact import divide, exp, ordered_sum, unfused
from jaxdata.augment._image import Example, get_intensities, with_image
from jaxdata.augment._op import BadType, BadValue, op
from jaxdata.augment._pixels import (
    add,
    as_rows,
    blend,
    bounded,
    channel_count,
    full_scale,
    is_integer,
    store,
    take,
)


@op
def gaussian_blur(x: Example, sigma: ArrayLike, kernel_size: int | None = None) -> Example:
    """Blurs each channel, reflecting the image at its edges. The shape and dtype are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        sigma: The deviation in pixels. 0 changes nothing.
        kernel_size: The kernel's width, an odd integer. By default it reaches 3 sigma each way,
            so a traced `sigma` needs it.

    >>> gaussian_blur(jnp.array([[0, 0, 100, 0, 0]], jnp.uint8), 1, kernel_size=3).tolist()
    [[0, 27, 45, 27, 0]]
    """
    image = get_intensities(x)
    spread = amount("sigma", sigma, image, within=NOT_NEGATIVE)
    return with_image(x, blur(image, spread, kernel_width(kernel_size, sigma)))


@op
def random_gaussian_blur(
    key: jax.Array,
    x: Example,
    lower: ArrayLike = 0.1,
    upper: ArrayLike = 2.0,
    kernel_size: int | None = None,
) -> Example:
    """Applies `gaussian_blur` with a sigma drawn evenly from `lower` to `upper`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        lower, upper: Scalars in pixels, 0 or more.
        kernel_size: An odd integer. By default it reaches 3 times `upper` each way.

    >>> random_gaussian_blur(jax.random.key(0), jnp.full((1, 3), 9, jnp.uint8)).tolist()
    [[9, 9, 9]]
    """
    image = get_intensities(x)
    sigma = _random.factor(key, "blur", lower, upper, image)
    return with_image(x, blur(image, sigma, kernel_width(kernel_size, upper)))


@op
def adjust_sharpness(x: Example, sharpness_factor: ArrayLike) -> Example:
    """Scales each value's distance from a 3x3 smoothing, as Pillow does. Edge pixels are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        sharpness_factor: A scalar: 0 smooths, 1 changes nothing, and 2 sharpens.

    >>> int(adjust_sharpness(jnp.zeros((3, 3), jnp.uint8).at[1, 1].set(130), 0)[1, 1])
    50
    """
    image = get_intensities(x)
    return with_image(x, sharpen(image, amount("sharpness_factor", sharpness_factor, image)))


@op
def random_sharpness(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_sharpness` with a factor drawn evenly from `lower` to `upper`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        lower, upper: Scalars, 0 or more.

    >>> image = jnp.zeros((3, 3), jnp.uint8).at[1, 1].set(130)
    >>> 130 <= int(random_sharpness(jax.random.key(0), image, 1, 2)[1, 1]) <= 210
    True
    """
    image = get_intensities(x)
    factor = _random.factor(key, "sharpness", lower, upper, image)
    return with_image(x, sharpen(image, factor))


@op
def random_gaussian_noise(key: jax.Array, x: Example, stddev: ArrayLike = 0.1) -> Example:
    """Adds independent normal noise to every value. The shape and dtype are kept.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        stddev: A scalar, 0 or more. For an integer image, a fraction of full scale.

    >>> round(float(random_gaussian_noise(jax.random.key(0), jnp.zeros((99, 99)), 3).std()))
    3
    """
    image = get_intensities(x)
    check_fraction("stddev", stddev, image)
    spread = amount("stddev", stddev, image, within=NOT_NEGATIVE)
    return with_image(x, _add_noise(image, _random.normals(key, "noise", image.shape), spread))


def kernel_width(kernel_size: Any, sigma: ArrayLike, reach: int = 3) -> int:
    if kernel_size is None:
        value = known(sigma)
        if value is None:
            raise BadType(
                "sigma is traced, so it cannot set the kernel's width. Pass kernel_size too: an "
                f"odd integer, about {2 * reach} times the largest sigma."
            )
        return 2 * math.ceil(reach * value) + 1
    width = whole_number("kernel_size", kernel_size, 1)
    if width % 2 == 0:
        raise BadValue(f"kernel_size must be odd, but is {width}. Pass {width + 1}.")
    return width


@functools.partial(jax.jit, static_argnames="taps")
def blur(image: jax.Array, sigma: jax.Array, taps: int) -> jax.Array:
    radius, (height, width), channels = taps // 2, image.shape[:2], channel_count(image)
    distance = np.arange(-radius, radius + 1, dtype=sigma.dtype)
    weights = exp(-0.5 * distance**2 * unfused(divide(1, jnp.maximum(sigma, 0.01) ** 2)))
    total = ordered_sum(lambda i: weights[i], taps)
    weights = settled(unfused(weights * unfused(divide(1, total))))

    def smooth(padded: jax.Array, axis: int, stride: int, length: int) -> jax.Array:
        def term(i: Any) -> jax.Array:
            shifted = jax.lax.dynamic_slice_in_dim(padded, i * stride, length, axis)
            return shifted.astype(sigma.dtype) * weights[i]

        return settled(bounded(ordered_sum(term, taps)))

    rows, columns = (np.pad(np.arange(side), radius, "reflect") for side in (height, width))
    places = jnp.asarray(rows)[:, None] * width + jnp.asarray(columns)[None]
    padded = settled(as_rows(take(settled(image).reshape(height * width, -1), places, 0)))
    result = smooth(smooth(padded, 0, 1, height), 1, channels, width * channels)
    return store(result, image.dtype).reshape(image.shape)


@jax.jit
def sharpen(image: jax.Array, factor: jax.Array) -> jax.Array:
    if min(image.shape[:2]) < 3:
        return image
    rows, step = settled(as_rows(image)), channel_count(image)
    height, length = rows.shape
    # Integers add exactly, and floats are scaled first so that they cannot overflow.
    before, after = (1, 1 / 13) if is_integer(image) else (1 / 16, 16 / 13)

    def near(down: int, across: int) -> jax.Array:
        part = rows[down : height - 2 + down, across * step : length - (2 - across) * step]
        return part.astype(factor.dtype) * before

    total = sum((near(*place) for place in np.ndindex(3, 3)), 4 * near(1, 1))
    inner = settled(blend(rows[1:-1, step:-step], bounded(total * after), factor))
    return jax.lax.dynamic_update_slice(rows, inner, (1, step)).reshape(image.shape)


@jax.jit
def _add_noise(image: jax.Array, noise: jax.Array, spread: jax.Array) -> jax.Array:
    return add(image, noise * unfused(unfused(spread) * full_scale(image)))
