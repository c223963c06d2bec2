"""Brightness and contrast."""

import jax
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, amount, check_fraction
from jaxdata.augment._exact import unfused
from jaxdata.augment._image import Example, get_intensities, with_image
from jaxdata.augment._op import op
from jaxdata.augment._pixels import add, along_rows, as_rows, blend, channel_means, full_scale


@op
def adjust_brightness(x: Example, delta: ArrayLike) -> Example:
    """Adds `delta` to every value. The shape and dtype are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        delta: A scalar. For an integer image, a fraction of full scale from -1 to 1, and the
            result rounds and saturates. For a float image, in its own units, with no clipping.

    >>> import jax.numpy as jnp
    >>> adjust_brightness(jnp.array([[0, 250]], jnp.uint8), 10 / 255).tolist()
    [[10, 255]]
    """
    image = get_intensities(x)
    check_fraction("delta", delta, image)
    return with_image(x, _brighten(image, amount("delta", delta, image)))


@op
def random_brightness(key: jax.Array, x: Example, max_delta: ArrayLike) -> Example:
    """Applies `adjust_brightness` with a delta drawn evenly from `-max_delta` to `max_delta`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        max_delta: A scalar, 0 or more. For an integer image, a fraction of full scale, at most 1.

    >>> import jax.numpy as jnp
    >>> image = random_brightness(jax.random.key(0), jnp.full((2, 2, 3), 100, jnp.uint8), 10 / 255)
    >>> 90 <= int(image[0, 0, 0]) <= 110
    True
    """
    image = get_intensities(x)
    check_fraction("max_delta", max_delta, image)
    limit = amount("max_delta", max_delta, image, within=NOT_NEGATIVE)
    return with_image(x, _brighten(image, _random.uniform(key, "brightness", -limit, limit)))


@op
def adjust_contrast(x: Example, contrast_factor: ArrayLike) -> Example:
    """Scales each value's distance from its channel's mean. The shape and dtype are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image". An integer image rounds
            and saturates; a float image is not clipped.
        contrast_factor: A scalar: 1 changes nothing, and 0 makes each channel flat.

    >>> import jax.numpy as jnp
    >>> adjust_contrast(jnp.array([[100, 200]], jnp.uint8), 2.5).tolist()
    [[25, 255]]
    """
    image = get_intensities(x)
    return with_image(x, _contrast(image, amount("contrast_factor", contrast_factor, image)))


@op
def random_contrast(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_contrast` with a factor drawn evenly from `lower` to `upper`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        lower: A scalar, 0 or more.
        upper: A scalar, `lower` or more.

    >>> import jax.numpy as jnp
    >>> random_contrast(jax.random.key(0), jnp.array([[1.0, 3.0]]), 2, 2).tolist()
    [[0.0, 4.0]]
    """
    image = get_intensities(x)
    factor = _random.factor(key, "contrast", lower, upper, image)
    return with_image(x, _contrast(image, factor))


@jax.jit
def _brighten(image: jax.Array, delta: jax.Array) -> jax.Array:
    return add(image, unfused(delta) * full_scale(image))


@jax.jit
def _contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    means = along_rows(channel_means(image), image.shape[1])
    return blend(as_rows(image), means, factor).reshape(image.shape)
