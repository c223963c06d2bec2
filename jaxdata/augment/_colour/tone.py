"""Fixed curves from old values to new: gamma, invert, posterize and solarize."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    NOT_NEGATIVE,
    amount,
    check_fraction,
    interval,
    traced_or_whole,
    white_level,
)
from jaxdata.augment._backends import settled
from jaxdata.augment._exact import divide, exp, log, unfused
from jaxdata.augment._image import Example, get_intensities, with_image
from jaxdata.augment._op import BadValue, op
from jaxdata.augment._pixels import bounded, full_scale, is_integer, store

# Pillow's threshold of 256, which spares even white.
_ABOVE_WHITE = 256 / 255 + 1e-6


@op
def adjust_gamma(x: Example, gamma: ArrayLike = 1, gain: ArrayLike = 1) -> Example:
    """Computes `gain * x ** gamma`, with integers as fractions of full scale.

    A negative value keeps its sign, where tf.image gives NaN.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        gamma: A scalar, 0 or more. On values below 1, more than 1 darkens.
        gain: A scalar.

    >>> adjust_gamma(jnp.array([[0, 51, 255]], jnp.uint8), 2).tolist()
    [[0, 10, 255]]
    """
    image = get_intensities(x)
    power = amount("gamma", gamma, image, within=NOT_NEGATIVE)
    return with_image(x, _gamma(image, power, amount("gain", gain, image)))


@op
def random_gamma(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_gamma` with a gamma drawn evenly from `lower` to `upper`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        lower, upper: Scalars, 0 or more.

    >>> random_gamma(jax.random.key(0), jnp.array([[0, 255]], jnp.uint8), 0.5, 2).tolist()
    [[0, 255]]
    """
    image = get_intensities(x)
    power = _random.factor(key, "gamma", lower, upper, image)
    return with_image(x, _gamma(image, power, jnp.ones_like(power)))


@op
def invert(x: Example, *, max_value: ArrayLike = 1.0) -> Example:
    """Subtracts each value from white. The shape and dtype are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        max_value: White, for a float image. An integer image is white at full scale.

    >>> invert(jnp.array([[0, 55]], jnp.uint8)).tolist()
    [[255, 200]]
    """
    image = get_intensities(x)
    return with_image(x, inverted(image, white_level(max_value, image)))


@op
def random_invert(
    key: jax.Array, x: Example, p: ArrayLike = 0.5, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `invert` with probability `p`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        p: A scalar from 0 to 1.
        max_value: As in `invert`.

    >>> random_invert(jax.random.key(0), jnp.array([[0.25]]), 1).tolist()
    [[0.75]]
    """
    image = get_intensities(x)
    chosen = _random.chance(key, "invert", p)
    return with_image(x, jnp.where(chosen, inverted(image, white_level(max_value, image)), image))


@op
def posterize(x: Example, bits: int | jax.Array, *, max_value: ArrayLike = 1.0) -> Example:
    """Keeps the highest `bits` of 8 in each value. The shape and dtype are kept.

    A float image gets the levels that it would as uint8, as in Pillow. torchvision's levels for
    floats are lower by up to 1 / 256.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        bits: An integer from 0 to 8, which may be traced. 8 changes nothing in any dtype.
        max_value: As in `invert`.

    >>> posterize(jnp.array([[63, 64, 255]], jnp.uint8), 2).tolist()
    [[0, 64, 192]]
    """
    image = get_intensities(x)
    return with_image(x, posterized(image, _bits("bits", bits), white_level(max_value, image)))


@op
def random_posterize(
    key: jax.Array,
    x: Example,
    lower: int | jax.Array,
    upper: int | jax.Array,
    *,
    max_value: ArrayLike = 1.0,
) -> Example:
    """Applies `posterize` with bits drawn evenly from `lower` to `upper`, both included.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        lower, upper: Integers from 0 to 8.
        max_value: As in `invert`.

    >>> random_posterize(jax.random.key(0), jnp.uint8([[255]]), 1, 2).item() in (128, 192)
    True
    """
    image = get_intensities(x)
    low, high = interval(_bits("lower", lower), _bits("upper", upper), image)
    bits = jnp.minimum(jnp.floor(_random.uniform(key, "posterize", low, high + 1)), high)
    return with_image(x, posterized(image, bits, white_level(max_value, image)))


@op
def solarize(x: Example, threshold: ArrayLike, *, max_value: ArrayLike = 1.0) -> Example:
    """Inverts the values at or above `threshold`. The shape and dtype are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        threshold: A scalar. For an integer image, a fraction of full scale, where 256 / 255
            changes nothing. For a float image, in its own units.
        max_value: As in `invert`.

    >>> solarize(jnp.array([[127, 128, 250]], jnp.uint8), 128 / 255).tolist()
    [[127, 127, 5]]
    """
    image = get_intensities(x)
    check_fraction("threshold", threshold, image, _ABOVE_WHITE)
    level = amount("threshold", threshold, image) * full_scale(image)
    return with_image(x, solarized(image, level, white_level(max_value, image)))


@op
def random_solarize(
    key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `solarize` with a threshold drawn evenly from `lower` to `upper`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        lower, upper: Thresholds, as in `solarize`.
        max_value: As in `invert`.

    >>> random_solarize(jax.random.key(0), jnp.array([[0.25, 1.0]]), 0.5, 0.9).tolist()
    [[0.25, 0.0]]
    """
    image = get_intensities(x)
    check_fraction("lower", lower, image, _ABOVE_WHITE)
    check_fraction("upper", upper, image, _ABOVE_WHITE)
    level = _random.uniform(key, "solarize", *interval(lower, upper, image)) * full_scale(image)
    return with_image(x, solarized(image, level, white_level(max_value, image)))


@jax.jit
def inverted(image: jax.Array, white: jax.Array) -> jax.Array:
    if is_integer(image):
        return jnp.array(jnp.iinfo(image.dtype).max, image.dtype) - jnp.maximum(image, 0)
    return (white - image.astype(white.dtype)).astype(image.dtype)


@jax.jit
def posterized(image: jax.Array, bits: ArrayLike, white: jax.Array) -> jax.Array:
    dropped = 8 - jnp.clip(jnp.asarray(bits).astype(jnp.int32), 0, 8)
    if image.dtype == jnp.uint8:
        return image & (255 << dropped).astype(jnp.uint8)
    step = (1 << dropped).astype(white.dtype)
    levels = jnp.round(bounded(image.astype(white.dtype) * divide(255, unfused(white))))
    kept = store(jnp.floor(divide(levels, step)) * step * unfused(white * (1 / 255)), image.dtype)
    return jnp.where(dropped == 0, image, kept)


@jax.jit
def solarized(image: jax.Array, level: jax.Array, white: jax.Array) -> jax.Array:
    if is_integer(image):
        level = unfused(level) * (1 - 2.0**-22)  # So that 128 / 255 * 255 is not above 128.
    return jnp.where(image.astype(level.dtype) >= level, inverted(image, white), image)


def _bits(name: str, value: int | jax.Array) -> int | jax.Array:
    bits = traced_or_whole(name, value)
    if isinstance(bits, int) and not 0 <= bits <= 8:
        raise BadValue(f"{name} must be from 0 to 8, but is {bits}. It counts the bits to keep.")
    return bits


@jax.jit
def _gamma(image: jax.Array, gamma: jax.Array, gain: jax.Array) -> jax.Array:
    def curve(values: jax.Array) -> jax.Array:
        size = unfused(jnp.abs(values) * (1 / full_scale(image)))
        if image.dtype == jnp.uint8:  # So that every device gives the same levels.
            powers = jnp.where(size > 0, exp(gamma * log(jnp.maximum(size, 1e-3))), gamma == 0)
        else:
            powers = _power(size, gamma)
        levels = unfused(powers * full_scale(image))
        return store(jnp.where(values < 0, -gain, gain) * levels, image.dtype)

    if image.dtype == jnp.uint8 and image.size > 256:
        # A power costs more than a look-up.
        return jnp.take(settled(curve(jnp.arange(256, dtype=gamma.dtype))), image, mode="clip")
    return jnp.where(
        (gamma == 1) & (gain == 1) & is_integer(image), image, curve(image.astype(gamma.dtype))
    )


@jax.custom_jvp
def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """For a base of 0 or more. The slope at 0, infinite for exponents below 1, is taken as 0."""
    return unfused(base**exponent)


@_power.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    base, exponent = primals
    result, positive = _power(base, exponent), jnp.where(base > 0, base, 1)
    by_base = jnp.where(base > 0, exponent * unfused(positive ** (exponent - 1)), exponent == 1)
    by_exponent = bounded(result * jnp.log(positive))
    return result, unfused(by_base) * tangents[0] + by_exponent * tangents[1]
