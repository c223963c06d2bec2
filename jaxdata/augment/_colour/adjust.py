"""Brightness, contrast, saturation, hue and grey: as tf.image has them, and as torchvision does."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _check, _pixels, _random
from jaxdata.augment._backends import fastest, settled, settled_singly
from jaxdata.augment._check import NOT_NEGATIVE, BadValue, Limits, amount
from jaxdata.augment._exact import unfused
from jaxdata.augment._op import Example, get_colours, get_intensities, image_op
from jaxdata.augment._pixels import add, blend, bounded, channel_count, full_scale, planes, quotient

Adjustment = Callable[[jax.Array, jax.Array], jax.Array]

_HUE = Limits(-1, 1, "a fraction of the colour wheel, from -1 to 1", " Divide degrees by 360.")
_MAX_HUE = Limits(0, 0.5, "a fraction of the colour wheel, from 0 to 0.5", _HUE.fix)
_ORDERS = np.array(list(itertools.permutations(range(4))), np.int32)


@image_op(get_intensities)
def adjust_brightness(x: Example, delta: ArrayLike) -> Example:
    """Adds `delta` to every value. For an integer image it is from -1 to 1.

    >>> adjust_brightness(jnp.uint8([[0, 250]]), 10 / 255).tolist()
    [[10, 255]]
    """
    return _brighten(x, _check.level("delta", delta, x))


@image_op(get_intensities)
def random_brightness(key: jax.Array, x: Example, max_delta: ArrayLike) -> Example:
    """Applies `adjust_brightness` with a delta drawn evenly from `-max_delta` to `max_delta`.

    >>> 90 <= random_brightness(jax.random.key(0), jnp.uint8([[100]]), 10 / 255).item() <= 110
    True
    """
    limit = _check.level("max_delta", max_delta, x, NOT_NEGATIVE)
    return _brighten(x, _random.uniform(key, "brightness", -limit, limit))


@jax.jit
def _brighten(image: jax.Array, delta: jax.Array) -> jax.Array:
    return add(image, unfused(delta) * full_scale(image))


@image_op(get_intensities)
def adjust_contrast(x: Example, contrast_factor: ArrayLike) -> Example:
    """Scales each value's distance from its channel's mean. 1 changes nothing, and 0 is flat.

    >>> adjust_contrast(jnp.uint8([[100, 200]]), 2.5).tolist()
    [[25, 255]]
    """
    return _contrast(x, amount("contrast_factor", contrast_factor, x))


@image_op(get_intensities)
def random_contrast(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_contrast` with a factor drawn evenly from `lower`, 0 or more, to `upper`.

    >>> random_contrast(jax.random.key(0), jnp.array([[1.0, 3.0]]), 2, 2).tolist()
    [[0.0, 4.0]]
    """
    return _contrast(x, _random.factor(key, "contrast", lower, upper, x))


@jax.jit
def _contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    rows = settled_singly(_pixels.as_rows(image))
    means = _pixels.along_rows(_pixels.channel_means(rows.reshape(image.shape)), image.shape[1])
    return settled_singly(blend(rows, settled_singly(means), factor)).reshape(image.shape)


@image_op(get_colours)
def adjust_saturation(x: Example, saturation_factor: ArrayLike) -> Example:
    """Multiplies the saturation in HSV by 0 or more. At 0, a pixel is the grey of its top channel.

    Saturation stops at 1, where a pixel's lowest channel is 0. So apply it before `normalize`.

    >>> adjust_saturation(jnp.uint8([[[200, 150, 100]]]), 0.5).tolist()
    [[[200, 175, 150]]]
    """
    return _saturate(x, amount("saturation_factor", saturation_factor, x, NOT_NEGATIVE))


@image_op(get_colours)
def random_saturation(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_saturation` with a factor drawn evenly from `lower` to `upper`.

    >>> random_saturation(jax.random.key(0), jnp.array([[[4.0, 3.0, 2.0]]]), 2, 3).tolist()
    [[[4.0, 2.0, 0.0]]]
    """
    return _saturate(x, _random.factor(key, "saturation", lower, upper, x))


@image_op(get_colours)
def adjust_hue(x: Example, delta: ArrayLike) -> Example:
    """Turns the hue by a fraction of the colour wheel, from -1 to 1. Grey stays as it is.

    >>> adjust_hue(jnp.uint8([[[255, 0, 0]]]), 1 / 3).tolist()
    [[[0, 255, 0]]]
    """
    return turn_hue(x, amount("delta", delta, x, _HUE))


@image_op(get_colours)
def random_hue(key: jax.Array, x: Example, max_delta: ArrayLike) -> Example:
    """Applies `adjust_hue` with a delta drawn evenly up to `max_delta`, at most 0.5, either way.

    >>> int(random_hue(jax.random.key(0), jnp.uint8([[[255, 0, 0]]]), 0.5).max())
    255
    """
    limit = amount("max_delta", max_delta, x, _MAX_HUE)
    return turn_hue(x, _random.uniform(key, "hue", -limit, limit))


def _at_any_scale(fn: Adjustment) -> Adjustment:
    """For a function of RGB pixels that scales with them. It passes a grey image through.

    Slopes are taken with each pixel scaled to 1, where they are the same and nothing overflows.
    """
    scalable = jax.custom_jvp(fn)

    @scalable.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        image, size = primals
        if _pixels.is_integer(image):
            return jax.jvp(fn, primals, tangents)
        values = image.astype(size.dtype)
        peak = jnp.clip(jnp.abs(values).max(2, keepdims=True), 1e-30, 1e30)
        by_pixel = jax.jvp(lambda x: fn(x, size), [values / peak], [tangents[0].astype(size.dtype)])
        by_size = jax.jvp(lambda s: fn(values / peak, s), [size], [jnp.ones_like(size)])
        slope = by_pixel[1] + bounded(by_size[1] * peak) * tangents[1]
        return scalable(image, size), slope.astype(image.dtype)

    return jax.jit(lambda x, size: scalable(x, size) if channel_count(x) == 3 else x)


@_at_any_scale
def _saturate(image: jax.Array, factor: jax.Array) -> jax.Array:
    _, chroma, value = _wheel(image)
    factor = jnp.minimum(factor, jnp.maximum(quotient(value, chroma), 1))
    return add(image, unfused(value - image.astype(value.dtype)) * (1 - factor))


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


@image_op(get_colours)
@jax.jit
def rgb_to_hsv(x: Example) -> Example:
    """Gives hue, saturation and value as (H, W, 3).

    For floats, hue and saturation run from 0 to 1, and value is in the image's units. For
    integers, all three run to full scale, as in Pillow; that loses some colours.

    >>> rgb_to_hsv(jnp.array([[[0.25, 0.5, 0.5]]])).tolist()
    [[[0.5, 0.5, 0.5]]]
    """
    hue, chroma, value = _wheel(grayscale_to_rgb(x))
    saturation, scale = jnp.where(value > 0, quotient(chroma, value), 0), full_scale(x)
    # Selected, not stacked: in some versions XLA:CPU takes four times as long over a stack.
    channel = np.arange(3).reshape(1, 1, 3)
    rest = jnp.where(channel == 1, saturation * scale, value)
    return _pixels.store(jnp.where(channel == 0, hue * (scale / 6), rest), x.dtype)


@image_op(get_intensities)
@jax.jit
def hsv_to_rgb(x: Example) -> Example:
    """The inverse of `rgb_to_hsv`.

    >>> hsv_to_rgb(jnp.array([[[0.5, 0.5, 0.5]]])).tolist()
    [[[0.25, 0.5, 0.5]]]
    """
    if channel_count(x) != 3:
        raise BadValue(f"expected a result of rgb_to_hsv, of shape (H, W, 3), but got {x.shape}.")
    hue, saturation, value = planes(x)
    hue, saturation = (unfused(part * (1 / full_scale(x))) for part in (hue, saturation))
    shortfalls = _shortfalls(unfused(6 * (hue - jnp.floor(hue))))
    return _pixels.store(value * (1 - unfused(saturation * shortfalls)), x.dtype)


@image_op(get_colours)
@jax.jit
def rgb_to_grayscale(x: Example) -> Example:
    """Gives (H, W, 1): `0.2989 R + 0.587 G + 0.114 B`. A grey image keeps its values.

    >>> rgb_to_grayscale(jnp.uint8([[[255, 0, 0]]])).tolist()
    [[[76]]]
    """
    if channel_count(x) == 1:
        return jnp.atleast_3d(x)
    r, g, b = planes(x)
    return _pixels.store(unfused(0.2989 * r) + unfused(0.587 * g) + unfused(0.114 * b), x.dtype)


@image_op(get_colours)
def grayscale_to_rgb(x: Example) -> Example:
    """Gives (H, W, 3) by repeating the one channel. RGB stays as it is.

    >>> grayscale_to_rgb(jnp.array([[7]])).tolist()
    [[[7, 7, 7]]]
    """
    return jnp.broadcast_to(jnp.atleast_3d(x), (*x.shape[:2], 3))


@image_op(get_colours)
def random_grayscale(key: jax.Array, x: Example, p: ArrayLike = 0.1) -> Example:
    """Sets every channel to `rgb_to_grayscale`'s value, with probability `p`. The shape is kept.

    >>> random_grayscale(jax.random.key(0), jnp.uint8([[[255, 0, 0]]]), 1).tolist()
    [[[76, 76, 76]]]
    """
    chosen = _random.chance(key, "grayscale", p)
    return _grey_if(chosen, x) if channel_count(x) == 3 else x


@jax.jit
def _grey_if(chosen: jax.Array, image: jax.Array) -> jax.Array:
    return jax.lax.cond(chosen, lambda: rgb_to_grayscale(image).repeat(3, 2), lambda: image)


@image_op(get_colours)
def color_jitter(
    x: Example,
    brightness: ArrayLike = 1,
    contrast: ArrayLike = 1,
    saturation: ArrayLike = 1,
    hue: ArrayLike = 0,
) -> Example:
    """Changes four things in turn, as torchvision does, but rounds to nearest and clips no float.

    `brightness` scales each value, `contrast` its distance from the image's mean grey, and
    `saturation` its distance from its pixel's grey. These differ from the `adjust_` ops, which are
    tf.image's. `hue` is as in `adjust_hue`.

    >>> color_jitter(jnp.uint8([[50, 100]]), brightness=2, contrast=0.5).tolist()
    [[125, 175]]
    """
    return _in_order(x, *_factors(x, brightness, contrast, saturation), amount("hue", hue, x, _HUE))


@image_op(get_colours)
def random_color_jitter(
    key: jax.Array,
    x: Example,
    brightness: ArrayLike = 0,
    contrast: ArrayLike = 0,
    saturation: ArrayLike = 0,
    hue: ArrayLike = 0,
) -> Example:
    """Applies the steps of `color_jitter` in a random order, as torchvision's ColorJitter.

    For a strength `s` of 0 or more, the factor is drawn evenly from `max(1 - s, 0)` to `1 + s`.
    `hue` is the largest turn either way, from 0 to 0.5.

    >>> 60 <= random_color_jitter(jax.random.key(0), jnp.uint8([[100]]), 0.4, 0.4).item() <= 140
    True
    """
    strengths = _factors(x, brightness, contrast, saturation)
    return _shuffled(key, x, strengths, amount("hue", hue, x, _MAX_HUE))


def _factors(image: jax.Array, *values: ArrayLike) -> list[jax.Array]:
    named = zip(("brightness", "contrast", "saturation"), values, strict=True)
    return [amount(name, value, image, NOT_NEGATIVE) for name, value in named]


def scale_brightness(image: jax.Array, factor: jax.Array) -> jax.Array:
    return blend(image, jnp.zeros_like(factor), factor)


def scale_contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    means = _pixels.channel_means(image)
    return blend(image, _luma(*means) if len(means) == 3 else means[0], factor)


def scale_saturation(image: jax.Array, factor: jax.Array) -> jax.Array:
    return image if channel_count(image) == 1 else blend(image, _luma(*planes(image)), factor)


def _luma(r: jax.Array, g: jax.Array, b: jax.Array) -> jax.Array:
    # Measured from green, so that the luma of a grey is exactly that grey.
    return g + (unfused(0.299 * bounded(r - g)) + unfused(0.114 * bounded(b - g)))


_STEPS: list[Adjustment] = [scale_brightness, scale_contrast, scale_saturation, turn_hue]


@jax.jit
def _in_order(image: jax.Array, *amounts: jax.Array) -> jax.Array:
    for step, value in zip(_STEPS, amounts, strict=True):
        image = settled(bounded(step(image, value)))
    return image


@jax.jit
def _shuffled(key: jax.Array, image: jax.Array, strengths: list[Any], hue: jax.Array) -> jax.Array:
    def in_turn(image: jax.Array, order: jax.Array, amounts: list[jax.Array]) -> jax.Array:
        steps = [lambda x, i=i: _STEPS[i](x, amounts[i]) for i in range(4)]
        for turn in range(4):
            image = settled(bounded(jax.lax.switch(order[turn], steps, image)))
        return image

    ranges = {str(i): (jnp.maximum(1 - each, 0), 1 + each) for i, each in enumerate(strengths)}
    ranges["hue"] = -hue, hue
    amounts = [_random.uniform(key, f"jitter {name}", *ends) for name, ends in ranges.items()]
    order = jnp.asarray(_ORDERS)[_random.integer(key, "jitter order", len(_ORDERS))]
    return fastest(image, order, amounts, single=in_turn, cpu=None, default=in_turn)
