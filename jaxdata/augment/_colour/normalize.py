"""From stored pixels to the floats that a model takes."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment._arguments import amounts, check_fraction, known
from jaxdata.augment._backends import fastest
from jaxdata.augment._image import Example, get_image, get_pixels, with_image
from jaxdata.augment._op import BadValue, op
from jaxdata.augment._pixels import as_rows, full_scale, is_integer, mean_of_rows, work_dtype

Mean = Callable[[jax.Array], jax.Array]


@op
def to_float(x: Example) -> Example:
    """Converts to float32, dividing integers by their dtype's largest value: uint8 gives 0 to 1.

    Floats keep their values, and float64 its dtype.

    Args:
        x: An image or a batch of any shape, or a dict with one under "image".

    >>> to_float(jnp.array([[0, 255]], jnp.uint8)).tolist()
    [[0.0, 1.0]]
    """
    return with_image(x, _to_float(get_pixels(x)))


@op
def normalize(
    x: Example, mean: ArrayLike | Sequence[float], std: ArrayLike | Sequence[float]
) -> Example:
    """Computes `(to_float(x) - mean) / std`, in float32 (float64 for float64).

    Args:
        x: An image or a batch with channels last, or a dict with one under "image".
        mean: A scalar, one number for each channel, or an array that broadcasts to the image. For
            an integer image, as a fraction of full scale; for a float image, in its own units.
        std: The same, and above 0.

    >>> normalize(jnp.array([[0, 255]], jnp.uint8), mean=0.5, std=0.5).tolist()
    [[-1.0, 1.0]]
    """
    image = get_pixels(x)
    centre, spread = _statistic("mean", mean, image), _statistic("std", std, image)
    values = known(std)
    if values is not None and (values <= 0).any():
        raise BadValue(f"std must be above 0, but is {values}. Use 1 for a constant channel.")
    return with_image(x, (_to_float(image) - centre) / spread)


@op
def per_image_standardization(x: Example) -> Example:
    """Shifts and scales one image to mean 0 and variance 1, in float32 (float64 for float64).

    The statistics are over all N values of the image. The divisor is at least `1 / sqrt(N)`, so
    a constant image gives zeros. Integers are taken as levels, not as fractions of full scale.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".

    >>> per_image_standardization(jnp.array([[10, 14]], jnp.uint8)).round(3).tolist()
    [[-1.0, 1.0]]
    """
    return with_image(x, _standardize(get_image(x)))


def _to_float(image: jax.Array) -> jax.Array:
    values = image.astype(work_dtype(image))
    return values / full_scale(image) if is_integer(image) else values


def _statistic(name: str, value: ArrayLike | Sequence[float], image: jax.Array) -> jax.Array:
    """A mean or a deviation, with as many axes as `image`."""
    array = amounts(name, value)
    shape = (1,) * (image.ndim - array.ndim) + array.shape
    if len(shape) > image.ndim or any(
        n not in (1, m) for n, m in zip(shape, image.shape, strict=True)
    ):
        raise BadValue(
            f"{name} has shape {array.shape}, which does not fit an image of shape {image.shape}. "
            "Give one number, or one for each channel; a channels-first image needs "
            "jnp.moveaxis(image, -3, -1)."
        )
    check_fraction(name, array, image)
    return jnp.asarray(array, work_dtype(image)).reshape(shape)


@jax.jit
def _standardize(image: jax.Array) -> jax.Array:
    rows = as_rows(image).astype(work_dtype(image))
    small = is_integer(image) and image.dtype.itemsize <= 4
    single: Callable[..., jax.Array] = _moments if small else _moments_of_any
    batched: Callable[..., jax.Array] = _moments if small else _shrunk_moments
    # Under vmap, XLA:CPU sums a whole image several times faster than it sums columns.
    whole = functools.partial(batched, mean=jnp.mean)
    shrink, mean, variance = fastest(rows, single=single, cpu=whole, default=whole)
    # The floor goes under the root, whose slope at 0 is infinite.
    gain = lax.rsqrt(jnp.maximum(variance, 1 / image.size))
    return ((_shifted(rows, shrink) - mean) * gain).reshape(image.shape)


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
