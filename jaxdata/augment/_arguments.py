"""Checks of arrays, amounts and sizes. Shapes are always checked; values where they are known."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment._op import BadType, BadValue, describe
from jaxdata.augment._pixels import is_integer, work_dtype

Array = jax.Array | np.ndarray


def as_numbers(name: str, value: Any) -> Array:
    """`value` as an array of real numbers.

    Host data stays in NumPy: inside a trace, its values would no longer be known as a JAX array.
    """
    array: Array
    if isinstance(value, jax.Array):
        array = value
    elif isinstance(value, list | tuple) and any(map(_is_traced, jax.tree.leaves(value))):
        array = jnp.asarray(value)
    else:
        array = np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating, bool)):
        raise BadType(f"{name} must hold real numbers, but is {describe(value)}.")
    return array


def known(array: Array) -> np.ndarray | None:
    """The values in float64, or None for a tracer."""
    return None if _is_traced(array) else np.asarray(array).astype(np.float64)


def amounts(name: str, value: Any) -> Array:
    """Finite numbers of any shape."""
    array = as_numbers(name, value)
    values = known(array)
    if values is not None and not np.isfinite(values).all():
        raise BadValue(f"{name} must be finite, but is {values}.")
    return array


def amount(name: str, value: ArrayLike, image: jax.Array, *, minimum: float = -np.inf) -> jax.Array:
    """One finite number, as a scalar of the dtype in which `image` is computed."""
    array = amounts(name, value)
    if array.shape != ():
        raise BadValue(
            f"{name} must be one number, but has shape {array.shape}. "
            "To give each image of a batch its own, use jax.vmap."
        )
    number = known(array)
    if number is not None and number < minimum:
        raise BadValue(f"{name} must be {minimum:g} or more, but is {number:g}.")
    return jnp.asarray(array, work_dtype(image))


def interval(
    lower: ArrayLike, upper: ArrayLike, image: jax.Array, *, minimum: float = -np.inf
) -> tuple[jax.Array, jax.Array]:
    """Two amounts in order. They may be equal, so that a schedule can start from no change."""
    ends = amount("lower", lower, image, minimum=minimum), amount("upper", upper, image)
    low, high = known(as_numbers("lower", lower)), known(as_numbers("upper", upper))
    if low is not None and high is not None and np.float32(low) > np.float32(high):
        raise BadValue(
            f"the range is reversed: lower is {low:g} and upper is {high:g}. "
            f"Pass lower={high:g}, upper={low:g}."
        )
    return ends


def check_fraction(name: str, value: Any, image: jax.Array) -> None:
    """Refuses an amount in levels for an integer image, whose amounts are fractions."""
    values = known(as_numbers(name, value))
    if is_integer(image) and values is not None and (np.abs(values) > 1).any():
        worst, scale = values.flat[np.abs(values).argmax()], jnp.iinfo(image.dtype).max
        raise BadValue(
            f"for an image of dtype {image.dtype}, {name} is a fraction of full scale, at most 1 "
            f"in size, but it has the value {worst:g}. Pass {worst:g} / {scale}, or work in levels "
            "on image.astype(jnp.float32)."
        )


def height_and_width(size: Sequence[int], image: jax.Array) -> tuple[int, int]:
    """Reads a `size`: (height, width), or (height, width, channels) with the image's channels."""
    if any(map(_is_traced, jax.tree.leaves(size))):
        raise BadType(
            "size sets a shape, so it cannot be traced. Pass Python integers, and under jax.jit "
            "bind them first: functools.partial(op, size=(24, 24))."
        )
    try:
        sides = tuple(operator.index(side) for side in size)
    except TypeError:
        raise BadType(
            f"size must be integers (height, width), such as (24, 24), but is {describe(size)}."
        ) from None
    channels = image.shape[2] if image.ndim == 3 else 1
    if len(sides) < 2 or sides[2:] not in ((), (channels,)):
        raise BadValue(
            f"size must be (height, width), or (height, width, {channels}) for an image of shape "
            f"{image.shape}, but is {sides}."
        )
    if min(sides) < 1:
        raise BadValue(f"size must be at least (1, 1), but is {sides}.")
    return sides[0], sides[1]


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)
