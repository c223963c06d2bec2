"""Arithmetic on pixels of any dtype: rounding, blending, layout and means."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment._backends import fastest, settled
from jaxdata.augment._exact import divide, unfused

_NEXT_TO_NOTHING = 1e-30
# With fewer, XLA:CPU computes the rows again for each block, and takes up to four times as long.
_BLOCKS = 8
_NARROWEST_FOLDED = 32
# The last place of a sum with this is worth 1, so its low bits are the other term, rounded.
_ROUNDER = np.float32(1.5 * 2**23)


def is_integer(image: jax.Array) -> bool:
    return jnp.issubdtype(image.dtype, jnp.integer)


def work_dtype(image: jax.Array) -> np.dtype:
    """The dtype to compute in: float32, as sums overflow or drift in 16 bits, or else float64."""
    return np.dtype(np.float64 if image.dtype == np.float64 else np.float32)


def full_scale(image: jax.Array) -> float:
    """The level that an amount of 1 stands for."""
    return float(jnp.iinfo(image.dtype).max) if is_integer(image) else 1.0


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


def store(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Computed `values` in an image's dtype. Integers round and saturate."""
    if jnp.issubdtype(dtype, jnp.floating):
        return bounded(values.astype(dtype))
    if dtype == np.bool_:
        return values >= 0.5
    limits = jnp.iinfo(dtype)
    if limits.bits <= 16:
        return _nearest(jnp.clip(values, float(limits.min), float(limits.max))).astype(dtype)
    result = jnp.clip(jnp.round(values), float(limits.min), float(limits.max)).astype(dtype)
    # float32 does not hold the largest level of a wider type.
    return jnp.where(values >= float(limits.max), np.array(limits.max, dtype), result)


def _nearest(values: jax.Array) -> jax.Array:
    """Small `values` rounded to int32. Every back end adds faster than it converts a float."""
    if values.dtype != np.float32:
        return jnp.round(values).astype(jnp.int32)
    return (values + _ROUNDER).view(jnp.int32) - _ROUNDER.view(np.int32)


def add(image: jax.Array, change: jax.Array) -> jax.Array:
    """`image + change` in the image's dtype. Integers round and saturate; `change` is in levels."""
    values = image.astype(change.dtype)
    if not is_integer(image):
        return (values + change).astype(image.dtype)
    if (limits := jnp.iinfo(image.dtype)).bits <= 16:
        levels = image.astype(jnp.int32) + _nearest(jnp.clip(change, -(2.0**16), 2.0**16))
        return jnp.clip(levels, limits.min, limits.max).astype(image.dtype)
    change = jnp.round(change)  # float32 does not hold every pixel of a wider type.
    return jnp.where(change == 0, image, store(values + change, image.dtype))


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


def take(array: jax.Array, places: jax.Array, axis: int) -> jax.Array:
    """`jnp.take` of places that are known to be in range."""
    return jnp.take(array, places.astype(jnp.uint32), axis, mode="clip")


def channel_means(image: jax.Array) -> jax.Array:
    """The mean of each channel, of shape (C,) in the work dtype; (1,) for an (H, W) image."""
    height, width = image.shape[:2]
    rows = as_rows(image)
    if is_integer(image):
        totals = _exact_channel_sums(rows, width, jnp.iinfo(image.dtype).bits)
        return unfused(totals * (1 / (height * width)))
    shares = _column_shares(rows.astype(work_dtype(image)), height * width)
    return bounded(shares.reshape(width, -1).sum(0))


def mean_of_rows(rows: jax.Array) -> jax.Array:
    """The mean of all values of a float array of two axes."""
    return _column_shares(rows, rows.size).sum()


def _column_shares(rows: jax.Array, count: int) -> jax.Array:
    # Dividing first keeps the sum from overflowing. The step between this sum and the next keeps
    # XLA from merging them into one long sum, which is slower on a CPU and drifts further.
    return unfused(down_columns(rows * (1 / count)))


def _exact_channel_sums(rows: jax.Array, width: int, bits: int) -> jax.Array:
    """Sums in int32, taking as few of the `bits` at a time as it needs not to overflow."""
    room = max(1, 31 - (rows.shape[0] * width).bit_length())
    if bits <= room:
        return down_columns(rows.astype(jnp.int32)).reshape(width, -1).sum(0).astype(jnp.float32)
    high = _exact_channel_sums(rows >> room, width, bits - room)
    low = _exact_channel_sums(rows & (2**room - 1), width, room)
    return high * float(2**room) + low


def down_columns(rows: jax.Array, join: Any = jnp.add) -> jax.Array:
    """The sum of each column, or its `jnp.minimum` or `jnp.maximum`."""

    def plain(rows: jax.Array) -> jax.Array:
        return join.reduce(rows, 0, rows.dtype if join is jnp.add else None)

    def folded(rows: jax.Array) -> jax.Array:
        """Joins blocks of rows. XLA:CPU vectorises that, but walks down each column in `plain`."""
        whole = len(rows) // _BLOCKS * _BLOCKS
        block = settled(functools.reduce(join, jnp.split(rows[:whole], _BLOCKS)))
        terms = list(block) if len(block) < _BLOCKS else [plain(block)]
        return functools.reduce(join, [*terms, *rows[whole:]])

    if len(rows) < _BLOCKS or rows.shape[1] < _NARROWEST_FOLDED:
        return plain(rows)
    return fastest(rows, single=folded, cpu=plain, default=plain)
