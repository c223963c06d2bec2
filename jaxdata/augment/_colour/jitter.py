"""Colour jitter, with torchvision's and Pillow's meaning of each factor."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, amount
from jaxdata.augment._backends import fastest, settled
from jaxdata.augment._colour.hue import HUE, MAX_HUE, turn_hue
from jaxdata.augment._exact import unfused
from jaxdata.augment._image import Example, get_colours, with_image
from jaxdata.augment._op import op
from jaxdata.augment._pixels import blend, bounded, channel_count, channel_means, planes


@op
def color_jitter(
    x: Example,
    brightness: ArrayLike = 1,
    contrast: ArrayLike = 1,
    saturation: ArrayLike = 1,
    hue: ArrayLike = 0,
) -> Example:
    """Changes four things in turn, as torchvision does. The shape and dtype are kept.

    The first three differ from the `adjust_` ops, which are tf.image's. torchvision rounds each
    step down and clips floats; here integers round to nearest and floats are not clipped.

    Args:
        x: An RGB or grey image, or a dict with one under "image".
        brightness: Scales each value.
        contrast: Scales each value's distance from the image's mean grey.
        saturation: Scales each value's distance from its pixel's grey.
        hue: As in `adjust_hue`.

    >>> color_jitter(jnp.array([[50, 100]], jnp.uint8), brightness=2, contrast=0.5).tolist()
    [[125, 175]]
    """
    image = get_colours(x)
    factors = _checked(image, brightness, contrast, saturation)
    return with_image(x, _in_order(image, *factors, amount("hue", hue, image, within=HUE)))


@op
def random_color_jitter(
    key: jax.Array,
    x: Example,
    brightness: ArrayLike = 0,
    contrast: ArrayLike = 0,
    saturation: ArrayLike = 0,
    hue: ArrayLike = 0,
) -> Example:
    """Applies the steps of `color_jitter` in a random order, as torchvision's ColorJitter.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image".
        brightness, contrast, saturation: Strengths of 0 or more. For a strength `s`, the factor is
            drawn evenly from `max(1 - s, 0)` to `1 + s`.
        hue: From 0 to 0.5: the largest turn either way.

    >>> image = jnp.full((1, 1, 3), 100, jnp.uint8)
    >>> 60 <= int(random_color_jitter(jax.random.key(0), image, 0.4, 0.4, 0.4, 0.1).max()) <= 140
    True
    """
    image = get_colours(x)
    strengths = _checked(image, brightness, contrast, saturation)
    _random.check_key(key)
    return with_image(
        x, _shuffled(key, image, strengths, amount("hue", hue, image, within=MAX_HUE))
    )


def scale_brightness(image: jax.Array, factor: jax.Array) -> jax.Array:
    return blend(image, jnp.zeros_like(factor), factor)


def scale_contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    return blend(image, _mean_grey(image), factor)


def scale_saturation(image: jax.Array, factor: jax.Array) -> jax.Array:
    return image if channel_count(image) == 1 else blend(image, _luma(*planes(image)), factor)


def _checked(image: jax.Array, *values: ArrayLike) -> list[jax.Array]:
    named = zip(("brightness", "contrast", "saturation"), values, strict=True)
    return [amount(name, value, image, within=NOT_NEGATIVE) for name, value in named]


def _luma(r: jax.Array, g: jax.Array, b: jax.Array) -> jax.Array:
    # Measured from green, so that the luma of a grey is exactly that grey.
    return g + (unfused(0.299 * bounded(r - g)) + unfused(0.114 * bounded(b - g)))


def _mean_grey(image: jax.Array) -> jax.Array:
    means = channel_means(image)
    return _luma(*means) if len(means) == 3 else means[0]


@jax.jit
def _in_order(image: jax.Array, *amounts: jax.Array) -> jax.Array:
    for step, value in zip(_STEPS, amounts, strict=True):
        image = settled(bounded(step(image, value)))
    return image


@jax.jit
def _shuffled(
    key: jax.Array, image: jax.Array, strengths: list[jax.Array], hue: jax.Array
) -> jax.Array:
    amounts = [
        _random.uniform(key, f"jitter {i}", jnp.maximum(1 - strength, 0), 1 + strength)
        for i, strength in enumerate(strengths)
    ]
    amounts.append(_random.uniform(key, "jitter hue", -hue, hue))
    order = jnp.asarray(_ORDERS)[_random.integer(key, "jitter order", len(_ORDERS))]
    return fastest(image, order, amounts, single=_in_turn, cpu=None, default=_in_turn)


def _in_turn(image: jax.Array, order: jax.Array, amounts: list[jax.Array]) -> jax.Array:
    steps = [lambda x, i=i: _STEPS[i](x, amounts[i]) for i in range(4)]
    for turn in range(4):
        image = settled(bounded(lax.switch(order[turn], steps, image)))
    return image


_STEPS: list[Callable[..., jax.Array]] = [
    scale_brightness,
    scale_contrast,
    scale_saturation,
    turn_hue,
]
_ORDERS = np.array(list(itertools.permutations(range(4))), np.int32)
