"""Curves from old values to new: gamma, invert, posterize, solarize, autocontrast and equalize."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment import _check, _pixels, _random
from jaxdata.augment._backends import fastest, settled, settled_singly
from jaxdata.augment._exact import divide, exp, log, unfused
from jaxdata.augment._op import Example, get_intensities, image_op
from jaxdata.augment._pixels import along_rows, as_rows, bounded, full_scale, is_integer, store

# Pillow's threshold of 256, which spares even white.
_ABOVE_WHITE = 256 / 255 + 1e-6
_BITS = _check.Limits(0, 8, "from 0 to 8", " It counts the bits to keep.")


@image_op(get_intensities)
def adjust_gamma(x: Example, gamma: ArrayLike = 1, gain: ArrayLike = 1) -> Example:
    """Computes `gain * x ** gamma`, with integers as fractions of full scale.

    `gamma` is 0 or more. A negative value keeps its sign, where tf.image gives NaN.

    >>> adjust_gamma(jnp.uint8([[0, 51, 255]]), 2).tolist()
    [[0, 10, 255]]
    """
    power = _check.amount("gamma", gamma, x, _check.NOT_NEGATIVE)
    return _gamma(x, power, _check.amount("gain", gain, x))


@image_op(get_intensities)
def random_gamma(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_gamma` with a gamma drawn evenly from `lower` to `upper`.

    >>> random_gamma(jax.random.key(0), jnp.uint8([[0, 255]]), 0.5, 2).tolist()
    [[0, 255]]
    """
    power = _random.factor(key, "gamma", lower, upper, x)
    return _gamma(x, power, jnp.ones_like(power))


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

    if image.dtype == jnp.uint8:  # A power costs more than a look-up.
        return jnp.take(settled(curve(jnp.arange(256, dtype=gamma.dtype))), image, mode="clip")
    unchanged = (gamma == 1) & (gain == 1) & is_integer(image)
    return jnp.where(unchanged, image, curve(image.astype(gamma.dtype)))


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


@image_op(get_intensities)
def invert(x: Example, *, max_value: ArrayLike = 1.0) -> Example:
    """Subtracts each value from white.

    >>> invert(jnp.uint8([[0, 55]])).tolist()
    [[255, 200]]
    """
    return inverted(x, _check.white(max_value, x))


@image_op(get_intensities)
def random_invert(
    key: jax.Array, x: Example, p: ArrayLike = 0.5, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `invert` with probability `p`.

    >>> random_invert(jax.random.key(0), jnp.array([[0.25]]), 1).tolist()
    [[0.75]]
    """
    return jnp.where(_random.chance(key, "invert", p), inverted(x, _check.white(max_value, x)), x)


@jax.jit
def inverted(image: jax.Array, white: jax.Array) -> jax.Array:
    if is_integer(image):
        return jnp.array(jnp.iinfo(image.dtype).max, image.dtype) - jnp.maximum(image, 0)
    return (white - image.astype(white.dtype)).astype(image.dtype)


@image_op(get_intensities)
def posterize(x: Example, bits: int | jax.Array, *, max_value: ArrayLike = 1.0) -> Example:
    """Keeps the highest `bits`, from 0 to 8, of each value. 8 changes nothing in any dtype.

    A float image gets the levels that it would as uint8, as in Pillow. torchvision's levels for
    floats are lower by up to 1 / 256.

    >>> posterize(jnp.uint8([[63, 64, 255]]), 2).tolist()
    [[0, 64, 192]]
    """
    kept = _check.finite("bits", _check.traced_or_whole("bits", bits), _BITS)
    return posterized(x, kept, _check.white(max_value, x))


@image_op(get_intensities)
def random_posterize(
    key: jax.Array,
    x: Example,
    lower: int | jax.Array,
    upper: int | jax.Array,
    *,
    max_value: ArrayLike = 1.0,
) -> Example:
    """Applies `posterize` with bits drawn evenly from `lower` to `upper`, both included.

    >>> random_posterize(jax.random.key(0), jnp.uint8([[255]]), 1, 2).item() in (128, 192)
    True
    """
    ends = _check.traced_or_whole("lower", lower), _check.traced_or_whole("upper", upper)
    low, high = _check.interval(*ends, x, _BITS)
    bits = jnp.minimum(jnp.floor(_random.uniform(key, "posterize", low, high + 1)), high)
    return posterized(x, bits, _check.white(max_value, x))


@jax.jit
def posterized(image: jax.Array, bits: ArrayLike, white: jax.Array) -> jax.Array:
    dropped = 8 - jnp.clip(jnp.asarray(bits).astype(jnp.int32), 0, 8)
    if image.dtype == jnp.uint8:
        return image & (255 << dropped).astype(jnp.uint8)
    step = (1 << dropped).astype(white.dtype)
    levels = jnp.round(bounded(image.astype(white.dtype) * divide(255, unfused(white))))
    kept = store(jnp.floor(divide(levels, step)) * step * unfused(white * (1 / 255)), image.dtype)
    return jnp.where(dropped == 0, image, kept)


@image_op(get_intensities)
def solarize(x: Example, threshold: ArrayLike, *, max_value: ArrayLike = 1.0) -> Example:
    """Inverts the values at or above `threshold`. For an integer image, 256 / 255 inverts none.

    >>> solarize(jnp.uint8([[127, 128, 250]]), 128 / 255).tolist()
    [[127, 127, 5]]
    """
    _check.not_in_levels("threshold", threshold, x, _ABOVE_WHITE)
    level = _check.amount("threshold", threshold, x) * full_scale(x)
    return solarized(x, level, _check.white(max_value, x))


@image_op(get_intensities)
def random_solarize(
    key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `solarize` with a threshold drawn evenly from `lower` to `upper`.

    >>> random_solarize(jax.random.key(0), jnp.array([[0.25, 1.0]]), 0.5, 0.9).tolist()
    [[0.25, 0.0]]
    """
    level = _random.uniform(key, "solarize", *_check.interval(lower, upper, x)) * full_scale(x)
    _check.not_in_levels("lower", lower, x, _ABOVE_WHITE)
    _check.not_in_levels("upper", upper, x, _ABOVE_WHITE)
    return solarized(x, level, _check.white(max_value, x))


@jax.jit
def solarized(image: jax.Array, level: jax.Array, white: jax.Array) -> jax.Array:
    if is_integer(image):
        level = unfused(level) * (1 - 2.0**-22)  # So that 128 / 255 * 255 is not above 128.
    return jnp.where(image.astype(level.dtype) >= level, inverted(image, white), image)


@image_op(get_intensities)
def autocontrast(x: Example, *, max_value: ArrayLike = 1.0) -> Example:
    """Stretches each channel to run from 0 to white. A flat channel stays as it is.

    >>> autocontrast(jnp.uint8([[10, 20, 60]])).tolist()
    [[0, 51, 255]]
    """
    return stretched(x, _check.white(max_value, x))


@image_op(get_intensities)
def random_autocontrast(
    key: jax.Array, x: Example, p: ArrayLike = 0.5, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `autocontrast` with probability `p`.

    >>> random_autocontrast(jax.random.key(0), jnp.array([[0.25, 0.5]]), 1).tolist()
    [[0.0, 1.0]]
    """
    chosen = _random.chance(key, "autocontrast", p)
    return lax.cond(chosen, stretched, _same, x, _check.white(max_value, x))


@jax.jit
def stretched(image: jax.Array, white: jax.Array) -> jax.Array:
    rows, width = as_rows(image), image.shape[1]
    # Halves, since the difference of two floats may overflow.
    low, high = (end.astype(white.dtype) / 2 for end in _extremes(image))
    gain = along_rows(_pixels.quotient(jnp.broadcast_to(white, low.shape), high - low), width)
    result = unfused(rows.astype(white.dtype) / 2 - along_rows(low, width)) * gain
    return jnp.where(gain > 0, store(result, image.dtype), rows).reshape(image.shape)


@jax.custom_jvp
def _extremes(image: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The lowest and the highest value of each channel."""
    rows, width = settled_singly(as_rows(image)), image.shape[1]
    low, high = (_pixels.down_columns(rows, end) for end in (jnp.minimum, jnp.maximum))
    return low.reshape(width, -1).min(0), high.reshape(width, -1).max(0)


@_extremes.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # JAX's own rule divides by the number of pixels that equal the result. That can be 0, where
    # XLA computes the pixels a second time and rounds them differently.
    channels = jnp.arange(_pixels.channel_count(primals[0]))
    pixels, slopes = (x[0].reshape(-1, len(channels)) for x in (primals, tangents))
    ends = slopes[pixels.argmin(0), channels], slopes[pixels.argmax(0), channels]
    return _extremes(*primals), ends


@image_op(get_intensities)
def equalize(x: Example, *, max_value: ArrayLike = 1.0) -> Example:
    """Spreads each channel's values evenly over 256 levels, by Pillow's rule.

    A channel with fewer than 255 pixels below its highest level stays as it is. Floats beyond the
    range count as black or white. The result is a staircase, so its gradient is 0.

    >>> equalize(jnp.tile(jnp.uint8([10, 11, 12, 13]), (85, 1)))[0].tolist()
    [0, 85, 170, 255]
    """
    return equalized(x, _check.white(max_value, x))


@image_op(get_intensities)
def random_equalize(
    key: jax.Array, x: Example, p: ArrayLike = 0.5, *, max_value: ArrayLike = 1.0
) -> Example:
    """Applies `equalize` with probability `p`.

    >>> random_equalize(jax.random.key(0), jnp.uint8([[9, 9]])).tolist()
    [[9, 9]]
    """
    chosen = _random.chance(key, "equalize", p)
    return lax.cond(chosen, equalized, _same, x, _check.white(max_value, x))


@jax.jit
def equalized(image: jax.Array, white: jax.Array, wanted: ArrayLike = True) -> jax.Array:
    """If not `wanted`, the result is of no use, and a GPU is spared the counting."""
    levels = pixels = image.reshape(-1, _pixels.channel_count(image))
    if image.dtype != jnp.uint8:
        scaled = pixels.astype(white.dtype) * divide(255, unfused(white))
        levels = store(lax.stop_gradient(scaled), jnp.dtype("uint8"))
    below = fastest(levels, jnp.asarray(wanted), single=_darker, cpu=_scattered, default=_scattered)

    # The most that lie below any level, short of all of them, lie below the highest one.
    step = jnp.where(below < len(pixels), below, 0).max(1, keepdims=True) // 255
    table = jnp.minimum(lax.div(below + step // 2, jnp.maximum(step, 1)), 255)
    if image.dtype == jnp.uint8:
        table = jnp.where(step > 0, table, np.arange(256)[None]).astype(jnp.uint8)
    else:
        table = store(table.astype(white.dtype) * unfused(white * (1 / 255)), image.dtype)
    result = jnp.take_along_axis(settled(table.T), levels, 0, mode="clip")
    result = result if levels is pixels else jnp.where(step.T > 0, result, pixels)
    return result.reshape(image.shape)


def _scattered(levels: jax.Array, wanted: jax.Array) -> jax.Array:
    """For each channel and level of (N, C) pixels, how many are darker: (C, 256) in int32."""
    size = 256 * levels.shape[1]
    bins = jnp.where(wanted, levels + np.arange(0, size, 256, dtype=np.uint32)[None], size).ravel()
    counts = jnp.zeros(size, jnp.int32).at[bins].add(1, mode="drop").reshape(-1, 256)
    return counts.cumsum(1, jnp.int32) - counts


def _darker(levels: jax.Array, wanted: jax.Array) -> jax.Array:
    """As `_scattered`. One CPU kernel can hold neither a scatter nor a cumsum."""

    def one_more(counts: jax.Array, level: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(counts, lax.dynamic_slice(counts, level, [1]) + 1, level)

    def count(counts: list[jax.Array], pixel: jax.Array) -> tuple[list[jax.Array], None]:
        # With an array for each channel, one count need not wait for the last to be stored.
        return list(map(one_more, counts, pixel.astype(jnp.uint32)[:, None])), None

    def earlier(counts: jax.Array) -> jax.Array:
        """The sum of those before each of 16 counts."""
        after = lax.broadcasted_iota(jnp.int32, counts.shape, counts.ndim - 1)
        return settled(sum(counts[..., i, None] * (after > i) for i in range(15)))

    def loop(levels: jax.Array, _: jax.Array) -> jax.Array:
        # Under `shard_map`, these zeros vary over the same devices as `levels`, as a carry must.
        zeros = [jnp.zeros_like(levels, jnp.int32, shape=256)] * levels.shape[1]
        counts = settled(jnp.stack(lax.scan(count, zeros, levels)[0])).reshape(-1, 16, 16)
        within = earlier(counts)
        groups = earlier(settled(within[..., -1] + counts[..., -1]))
        return (within + groups[..., None]).reshape(-1, 256)

    return lax.platform_dependent(levels, wanted, cpu=loop, default=_scattered)


def _same(image: jax.Array, _: jax.Array) -> jax.Array:
    return image
