"""From stored pixels to the floats that a model takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment import _check
from jaxdata.augment._backends import fastest
from jaxdata.augment._op import Example, get_image, get_pixels, image_op
from jaxdata.augment._pixels import as_rows, full_scale, is_integer, mean_of_rows, work_dtype

Mean = Callable[[jax.Array], jax.Array]
Statistic = ArrayLike | Sequence[float]

_SPREAD = _check.POSITIVE._replace(fix=" Use 1 for a constant channel.")


@image_op(get_pixels)
def to_float(x: Example) -> Example:
    """Converts an image or a batch to float32, dividing integers by their dtype's largest value.

    >>> to_float(jnp.uint8([[0, 255]])).tolist()
    [[0.0, 1.0]]
    """
    values = x.astype(work_dtype(x))
    return values / full_scale(x) if is_integer(x) else values


@image_op(get_pixels)
def normalize(x: Example, mean: Statistic, std: Statistic) -> Example:
    """Computes `(to_float(x) - mean) / std`, for an image or a batch with channels last.

    Each is a scalar, one number for each channel, or an array that broadcasts to the image.

    >>> normalize(jnp.uint8([[0, 255]]), mean=0.5, std=0.5).tolist()
    [[-1.0, 1.0]]
    """
    centre, spread = _statistic("mean", mean, x, _check.ANY), _statistic("std", std, x, _SPREAD)
    return (to_float(x) - centre) / spread


def _statistic(name: str, value: Any, image: jax.Array, within: _check.Limits) -> jax.Array:
    """A mean or a deviation, with as many axes as `image`."""
    array = _check.finite(name, value, within)
    shape = (1,) * (image.ndim - array.ndim) + array.shape
    if len(shape) > image.ndim or any(n not in (1, image.shape[i]) for i, n in enumerate(shape)):
        raise _check.BadValue(
            f"{name} has shape {array.shape}, which does not fit an image of shape {image.shape}. "
            "Give one number, or one for each channel; a channels-first image needs "
            "jnp.moveaxis(image, -3, -1)."
        )
    _check.not_in_levels(name, array, image)
    return jnp.asarray(array, work_dtype(image)).reshape(shape)


@image_op(get_image)
@jax.jit
def per_image_standardization(x: Example) -> Example:
    """Shifts and scales one image to mean 0 and variance 1, in float32.

    The statistics are over all N values of the image. The divisor is at least `1 / sqrt(N)`, so
    a constant image gives zeros. Integers are taken as levels, not as fractions of full scale.

    >>> per_image_standardization(jnp.uint8([[10, 14]])).round(3).tolist()
    [[-1.0, 1.0]]
    """
    rows, small = as_rows(x).astype(work_dtype(x)), is_integer(x) and x.dtype.itemsize <= 4
    single: Callable[..., jax.Array] = _moments if small else _moments_of_any
    batched: Callable[..., jax.Array] = _moments if small else _shrunk_moments
    # Under vmap, XLA:CPU sums a whole image several times faster than it sums columns.
    whole = functools.partial(batched, mean=jnp.mean)
    shrink, mean, variance = fastest(rows, single=single, cpu=whole, default=whole)
    # The floor goes under the root, whose slope at 0 is infinite.
    gain = lax.rsqrt(jnp.maximum(variance, 1 / x.size))
    return ((_shifted(rows, shrink) - mean) * gain).reshape(x.shape)


def _shifted(rows: jax.Array, shrink: ArrayLike) -> jax.Array:
    # The mean of a constant image is off by a rounding, which the small divisor would magnify.
    # Measured from one of its own values, that image is exactly zero.
    return rows * shrink - lax.stop_gradient(rows[0, 0]) * shrink


def _moments(rows: jax.Array, mean: Mean = mean_of_rows, shrink: ArrayLike = 1.0) -> jax.Array:
    """`shrink`, and the mean and the variance of the `_shifted` values."""
    shifted = _shifted(rows, shrink)
    centre = mean(shifted)
    return jnp.stack([jnp.asarray(shrink, rows.dtype), centre, mean((shifted - centre) ** 2)])


def _shrunk_moments(rows: jax.Array, mean: Mean = mean_of_rows) -> jax.Array:
    """Shrinks values whose squares might overflow, by a power of two so that it is exact."""
    peak, shrink = jnp.abs(lax.stop_gradient(rows)).max(), jnp.ones((), rows.dtype)
    for bits in range(48, jnp.finfo(rows.dtype).maxexp, 20):
        shrink = jnp.where(peak > 2.0**bits, 2.0 ** (28 - bits), shrink)
    return _moments(rows, mean, shrink)


def _moments_of_any(rows: jax.Array) -> jax.Array:
    moments = _moments(rows)
    return lax.cond(jnp.isfinite(moments[2]), lambda: moments, lambda: _shrunk_moments(rows))
