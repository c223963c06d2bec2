"""Between colour and grey."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._exact import unfused
from jaxdata.augment._image import Example, get_colours, with_image
from jaxdata.augment._op import op
from jaxdata.augment._pixels import channel_count, planes, store


@op
def rgb_to_grayscale(x: Example) -> Example:
    """Gives (H, W, 1): `0.2989 R + 0.587 G + 0.114 B`, in the same dtype.

    Args:
        x: An RGB image, or a dict with one under "image". A grey image keeps its values.

    >>> rgb_to_grayscale(jnp.array([[[255, 0, 0]]], jnp.uint8)).tolist()
    [[[76]]]
    """
    return with_image(x, _grey(get_colours(x)))


@op
def grayscale_to_rgb(x: Example) -> Example:
    """Gives (H, W, 3) by repeating the one channel.

    Args:
        x: An (H, W, 1) or (H, W) image, or a dict with one under "image". RGB stays as it is.

    >>> grayscale_to_rgb(jnp.array([[7]])).tolist()
    [[[7, 7, 7]]]
    """
    image = get_colours(x)
    return with_image(x, jnp.broadcast_to(jnp.atleast_3d(image), (*image.shape[:2], 3)))


@op
def random_grayscale(key: jax.Array, x: Example, p: ArrayLike = 0.1) -> Example:
    """Sets every channel to `rgb_to_grayscale`'s value, with probability `p`. The shape is kept.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image".
        p: A scalar from 0 to 1.

    >>> random_grayscale(jax.random.key(0), jnp.array([[[255, 0, 0]]], jnp.uint8), 1).tolist()
    [[[76, 76, 76]]]
    """
    image = get_colours(x)
    chosen = _random.chance(key, "grayscale", p)
    return with_image(x, _grey_if(chosen, image) if channel_count(image) == 3 else image)


@jax.jit
def _grey(image: jax.Array) -> jax.Array:
    if channel_count(image) == 1:
        return jnp.atleast_3d(image)
    r, g, b = planes(image)
    return store(unfused(0.2989 * r) + unfused(0.587 * g) + unfused(0.114 * b), image.dtype)


@jax.jit
def _grey_if(chosen: jax.Array, image: jax.Array) -> jax.Array:
    return jax.lax.cond(chosen, lambda: jnp.broadcast_to(_grey(image), image.shape), lambda: image)
