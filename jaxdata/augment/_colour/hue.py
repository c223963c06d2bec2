"""Hue, saturation and HSV."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, Limits, amount
from jaxdata.augment._colour.grayscale import grayscale_to_rgb
from jaxdata.augment._exact import unfused
from jaxdata.augment._image import Example, get_colours, get_intensities, with_image
from jaxdata.augment._op import BadValue, op
from jaxdata.augment._pixels import (
    add,
    bounded,
    channel_count,
    full_scale,
    is_integer,
    planes,
    quotient,
    store,
)

Adjustment = Callable[[jax.Array, jax.Array], jax.Array]

_IN_DEGREES = " Divide degrees by 360."
HUE = Limits(-1, 1, "a fraction of the colour wheel, from -1 to 1", _IN_DEGREES)
MAX_HUE = Limits(0, 0.5, "a fraction of the colour wheel, from 0 to 0.5", _IN_DEGREES)


@op
def adjust_saturation(x: Example, saturation_factor: ArrayLike) -> Example:
    """Multiplies the saturation in HSV. The shape and dtype are kept, and grey stays as it is.

    Saturation stops at 1, where a pixel's lowest channel is 0. So apply it before `normalize`.

    Args:
        x: An RGB or grey image, or a dict with one under "image". Floats may have any scale.
        saturation_factor: A scalar, 0 or more: 0 gives the grey of the highest channel.

    >>> adjust_saturation(jnp.array([[[200, 150, 100]]], jnp.uint8), 0.5).tolist()
    [[[200, 175, 150]]]
    """
    image = get_colours(x)
    factor = amount("saturation_factor", saturation_factor, image, within=NOT_NEGATIVE)
    return with_image(x, _saturate(image, factor))


@op
def random_saturation(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_saturation` with a factor drawn evenly from `lower` to `upper`.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image".
        lower, upper: Scalars, 0 or more.

    >>> random_saturation(jax.random.key(0), jnp.array([[[4.0, 3.0, 2.0]]]), 2, 3).tolist()
    [[[4.0, 2.0, 0.0]]]
    """
    image = get_colours(x)
    factor = _random.factor(key, "saturation", lower, upper, image)
    return with_image(x, _saturate(image, factor))


@op
def adjust_hue(x: Example, delta: ArrayLike) -> Example:
    """Turns the hue. The shape and dtype are kept, and grey stays as it is.

    Args:
        x: An RGB or grey image, or a dict with one under "image". Floats may have any scale.
        delta: A fraction of the colour wheel, from -1 to 1.

    >>> adjust_hue(jnp.array([[[255, 0, 0]]], jnp.uint8), 1 / 3).tolist()
    [[[0, 255, 0]]]
    """
    image = get_colours(x)
    return with_image(x, turn_hue(image, amount("delta", delta, image, within=HUE)))


@op
def random_hue(key: jax.Array, x: Example, max_delta: ArrayLike) -> Example:
    """Applies `adjust_hue` with a delta drawn evenly from `-max_delta` to `max_delta`.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image".
        max_delta: A scalar from 0 to 0.5.

    >>> int(random_hue(jax.random.key(0), jnp.array([[[255, 0, 0]]], jnp.uint8), 0.5).max())
    255
    """
    image = get_colours(x)
    limit = amount("max_delta", max_delta, image, within=MAX_HUE)
    return with_image(x, turn_hue(image, _random.uniform(key, "hue", -limit, limit)))


@op
def rgb_to_hsv(x: Example) -> Example:
    """Gives hue, saturation and value as (H, W, 3), in the same dtype.

    For floats, hue and saturation run from 0 to 1, and value is in the image's units. For
    integers, all three run to full scale, as in Pillow; that loses some colours.

    Args:
        x: An RGB or grey image, or a dict with one under "image".

    >>> rgb_to_hsv(jnp.array([[[0.25, 0.5, 0.5]]])).tolist()
    [[[0.5, 0.5, 0.5]]]
    """
    return with_image(x, _to_hsv(grayscale_to_rgb(get_colours(x))))


@op
def hsv_to_rgb(x: Example) -> Example:
    """The inverse of `rgb_to_hsv`.

    Args:
        x: An (H, W, 3) image, or a dict with one under "image".

    >>> hsv_to_rgb(jnp.array([[[0.5, 0.5, 0.5]]])).tolist()
    [[[0.25, 0.5, 0.5]]]
    """
    image = get_intensities(x)
    if channel_count(image) != 3:
        raise BadValue(
            f"expected hue, saturation and value as (height, width, 3), but got {image.shape}. "
            "Pass a result of rgb_to_hsv."
        )
    return with_image(x, _to_rgb(image))


def _at_any_scale(fn: Adjustment) -> Adjustment:
    """For a function of RGB pixels that scales with them. It passes a grey image through.

    Slopes are taken with each pixel scaled to 1, where they are the same and nothing overflows.
    """
    scalable = jax.custom_jvp(fn)

    @scalable.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        image, size = primals
        if is_integer(image):
            return jax.jvp(fn, primals, tangents)
        values = image.astype(size.dtype)
        peak = jnp.clip(jnp.abs(values).max(2, keepdims=True), 1e-30, 1e30)
        by_pixel = jax.jvp(lambda x: fn(x, size), [values / peak], [tangents[0].astype(size.dtype)])
        by_size = jax.jvp(lambda s: fn(values / peak, s), [size], [jnp.ones_like(size)])
        slope = by_pixel[1] + bounded(by_size[1] * peak) * tangents[1]
        return scalable(image, size), slope.astype(image.dtype)

    return jax.jit(
        lambda image, size: scalable(image, size) if channel_count(image) == 3 else image
    )


@_at_any_scale
def turn_hue(image: jax.Array, delta: jax.Array) -> jax.Array:
    hue, chroma, _ = _wheel(image)
    turned = hue + unfused(6 * (delta - jnp.floor(delta)))
    # As a change to the pixels, so that a delta of 0 is exact.
    return add(image, chroma * (_shortfalls(hue) - _shortfalls(turned)))


def _wheel(image: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The hue from 0 to 6, the highest channel less the lowest, and the highest: (H, W, 1)."""
    r, g, b = planes(image)
    value = jnp.maximum(jnp.maximum(r, g), b)
    chroma = unfused(value - jnp.minimum(jnp.minimum(r, g), b))
    lead = jnp.where(value == r, g - b, jnp.where(value == g, b - r, r - g))
    sector = jnp.where(value == r, jnp.where(g < b, 6, 0), jnp.where(value == g, 2, 4))
    return sector.astype(value.dtype) + quotient(bounded(lead), chroma), chroma, value


def _shortfalls(hue: jax.Array) -> jax.Array:
    """How far each channel is below the highest, as a share of the chroma, for hues 0 to 12."""
    away = jnp.abs(hue - np.array([[[6, 8, 4]]], hue.dtype))
    return jnp.clip(2 - jnp.abs(jnp.where(away > 6, away - 6, away) - 3), 0, 1)


@_at_any_scale
def _saturate(image: jax.Array, factor: jax.Array) -> jax.Array:
    _, chroma, value = _wheel(image)
    factor = jnp.minimum(factor, jnp.maximum(quotient(value, chroma), 1))
    return add(image, unfused(value - image.astype(value.dtype)) * (1 - factor))


@jax.jit
def _to_hsv(image: jax.Array) -> jax.Array:
    hue, chroma, value = _wheel(image)
    saturation = jnp.where(value > 0, quotient(chroma, value), 0)
    scale = full_scale(image)
    # Selected, not stacked: in some versions XLA:CPU takes four times as long over a stack.
    channel = np.arange(3).reshape(1, 1, 3)
    rest = jnp.where(channel == 1, saturation * scale, value)
    return store(jnp.where(channel == 0, hue * (scale / 6), rest), image.dtype)


@jax.jit
def _to_rgb(image: jax.Array) -> jax.Array:
    hue, saturation, value = planes(image)
    hue, saturation = (unfused(part * (1 / full_scale(image))) for part in (hue, saturation))
    shortfalls = _shortfalls(unfused(6 * (hue - jnp.floor(hue))))
    return store(value * (1 - unfused(saturation * shortfalls)), image.dtype)
