"""Arithmetic on pixels of any dtype.

Integer results must not depend on how a program was compiled. XLA may add floats in any order,
merge constants, and fuse a product with a sum; each changes a rounding, which can tip a pixel to
the next level. So on the way to an integer, sums are in integers and float steps are `unfused`.
"""

import jax
import jax.numpy as jnp
import numpy as np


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


def add(image: jax.Array, change: jax.Array) -> jax.Array:
    """`image + change` in the image's dtype. Integers round and saturate; `change` is in levels."""
    values = image.astype(change.dtype)
    if not is_integer(image):
        return (values + change).astype(image.dtype)
    limits = jnp.iinfo(image.dtype)
    change = jnp.round(change)
    total = values + change
    result = jnp.clip(total, float(limits.min), float(limits.max)).astype(image.dtype)
    if limits.bits <= 16:
        return result
    # float32 holds neither the largest level of a wider type nor every pixel.
    result = jnp.where(total >= float(limits.max), np.array(limits.max, image.dtype), result)
    return jnp.where(change == 0, image, result)


def as_rows(image: jax.Array) -> jax.Array:
    """(H, W, C) as (H, W * C). XLA:CPU vectorises the last axis, and three channels are too few."""
    return image.reshape(image.shape[0], -1)


def channel_means(image: jax.Array) -> jax.Array:
    """The mean of each channel, of shape (C,) in the work dtype; (1,) for an (H, W) image."""
    height, width = image.shape[:2]
    rows = as_rows(image)
    if is_integer(image):
        totals = _exact_channel_sums(rows, width, jnp.iinfo(image.dtype).bits)
        return unfused(totals * (1 / (height * width)))
    return _column_shares(rows.astype(work_dtype(image)), height * width).reshape(width, -1).sum(0)


def mean_of_rows(rows: jax.Array) -> jax.Array:
    """The mean of all values of a float array of two axes."""
    return _column_shares(rows, rows.size).sum()


def _column_shares(rows: jax.Array, count: int) -> jax.Array:
    # The product between this sum and the next keeps XLA from merging them into one long sum,
    # which is slower on a CPU and drifts further.
    return rows.sum(0) * (1 / count)


def _exact_channel_sums(rows: jax.Array, width: int, bits: int) -> jax.Array:
    """Sums in int32, taking as few of the `bits` at a time as it needs not to overflow."""
    room = max(1, 31 - (rows.shape[0] * width).bit_length())
    if bits <= room:
        return rows.astype(jnp.int32).sum(0).reshape(width, -1).sum(0).astype(jnp.float32)
    high = _exact_channel_sums(rows >> room, width, bits - room)
    low = _exact_channel_sums(rows & (2**room - 1), width, room)
    return high * float(2**room) + low
