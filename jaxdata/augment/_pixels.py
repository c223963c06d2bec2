"""Arithmetic on pixels of any dtype.

Integer results must not depend on how a program was compiled. XLA may add floats in any order,
merge constants, and fuse a product with a sum; each changes a rounding, which can tip a pixel to
the next level. So on the way to an integer, sums are in integers, float steps are `unfused`, and
quotients come from `divide`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata.augment._division import divide

_NEXT_TO_NOTHING = 1e-30
_MOST_UNROLLED = 48


def is_integer(image: jax.Array) -> bool:
    return jnp.issubdtype(image.dtype, jnp.integer)


def work_dtype(image: jax.Array) -> np.dtype:
    """The dtype to compute in: float32, as sums overflow or drift in 16 bits, or else float64."""
    return np.dtype(np.float64 if image.dtype == np.float64 else np.float32)


def full_scale(image: jax.Array) -> float:
    """The level that an amount of 1 stands for."""
    return float(jnp.iinfo(image.dtype).max) if is_integer(image) else 1.0


def unfused(value: jax.Array) -> jax.Array:
    """A finite `value` unchanged, behind a step that no compiler merges arithmetic across.

    An optimization barrier would not do: XLA:CPU refuses one in a loop compiled as one kernel.
    """
    return jnp.minimum(value, jnp.finfo(value.dtype).max)


def bounded(value: jax.Array) -> jax.Array:
    """`value` with an overflow held at the largest float, as infinity would go on to make NaN."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    largest = jnp.finfo(value.dtype).max
    return jnp.clip(value, -largest, largest)


@jax.custom_jvp
def quotient(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """`top / bottom`, or 0 where `bottom` is next to nothing. The slope is never NaN either."""
    usable = jnp.abs(bottom) > _NEXT_TO_NOTHING
    return jnp.where(usable, bounded(divide(top, jnp.where(usable, bottom, 1))), 0)


@quotient.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule squares the divisor, which overflows long before the slope does.
    result, inverse = quotient(*primals), quotient(jnp.ones_like(primals[1]), primals[1])
    return result, (tangents[0] - result * tangents[1]) * inverse


def ordered_sum(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """`term(0) + term(1) + ...`, added in that order in every program."""
    if count <= _MOST_UNROLLED:
        return functools.reduce(operator.add, (unfused(term(i)) for i in range(count)))
    return lax.fori_loop(1, count, lambda i, total: total + unfused(term(i)), unfused(term(0)))


def store(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Computed `values` in an image's dtype. Integers round and saturate."""
    if jnp.issubdtype(dtype, jnp.floating):
        return bounded(values.astype(dtype))
    if dtype == np.bool_:
        return values >= 0.5
    limits = jnp.iinfo(dtype)
    result = jnp.clip(jnp.round(values), float(limits.min), float(limits.max)).astype(dtype)
    if limits.bits <= 16:
        return result
    # float32 does not hold the largest level of a wider type.
    return jnp.where(values >= float(limits.max), np.array(limits.max, dtype), result)


def add(image: jax.Array, change: jax.Array) -> jax.Array:
    """`image + change` in the image's dtype. Integers round and saturate; `change` is in levels."""
    values = image.astype(change.dtype)
    if not is_integer(image):
        return (values + change).astype(image.dtype)
    change = jnp.round(change)
    result = store(values + change, image.dtype)
    # float32 does not hold every pixel of a wider type.
    return result if image.dtype.itemsize <= 2 else jnp.where(change == 0, image, result)


def blend(image: jax.Array, other: jax.Array, factor: jax.Array) -> jax.Array:
    """`other` at a factor of 0, exactly `image` at 1, and further from `other` beyond that."""
    values = image.astype(factor.dtype)
    if is_integer(image):
        return add(image, (values - unfused(other)) * (unfused(factor) - 1))
    # One bounded term cannot meet an opposite infinity, and `other` is often the smaller array.
    return (values * factor + bounded(other * (1 - factor))).astype(image.dtype)


def channel_count(image: jax.Array) -> int:
    return image.shape[2] if image.ndim == 3 else 1


def along_rows(per_channel: jax.Array, width: int) -> jax.Array:
    """A value for each channel, of shape (C,), laid out to broadcast against `as_rows`."""
    return jnp.tile(per_channel, width)[None]


def as_rows(image: jax.Array) -> jax.Array:
    """(H, W, C) as (H, W * C). XLA:CPU vectorises the last axis, and three channels are too few."""
    return image.reshape(image.shape[0], -1)


def planes(image: jax.Array) -> list[jax.Array]:
    """Each channel as (H, W, 1), in the work dtype."""
    return jnp.split(image.astype(work_dtype(image)), 3, axis=2)
