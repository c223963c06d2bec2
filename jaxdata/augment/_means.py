"""Means of an image, exact for integers and without overflow for floats."""

import functools
import operator

import jax
import jax.numpy as jnp

from jaxdata.augment._forms import fastest, settled
from jaxdata.augment._pixels import as_rows, bounded, is_integer, unfused, work_dtype

# With fewer, XLA:CPU computes the rows again for each block, and takes up to four times as long.
_BLOCKS = 8
_NARROWEST_FOLDED = 32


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
    return unfused(_column_sums(rows * (1 / count)))


def _exact_channel_sums(rows: jax.Array, width: int, bits: int) -> jax.Array:
    """Sums in int32, taking as few of the `bits` at a time as it needs not to overflow."""
    room = max(1, 31 - (rows.shape[0] * width).bit_length())
    if bits <= room:
        return _column_sums(rows.astype(jnp.int32)).reshape(width, -1).sum(0).astype(jnp.float32)
    high = _exact_channel_sums(rows >> room, width, bits - room)
    low = _exact_channel_sums(rows & (2**room - 1), width, room)
    return high * float(2**room) + low


def _column_sums(rows: jax.Array) -> jax.Array:
    if len(rows) < _BLOCKS or rows.shape[1] < _NARROWEST_FOLDED:
        return _plain(rows)
    return fastest(rows, single=_folded, cpu=_plain, default=_plain)


def _plain(rows: jax.Array) -> jax.Array:
    return rows.sum(0, dtype=rows.dtype)


def _folded(rows: jax.Array) -> jax.Array:
    """Adds blocks of rows together. XLA:CPU vectorises that, but walks a sum down each column."""
    whole = len(rows) // _BLOCKS * _BLOCKS
    block = settled(functools.reduce(operator.add, jnp.split(rows[:whole], _BLOCKS)))
    terms = list(block) if len(block) < _BLOCKS else [_plain(block)]
    return functools.reduce(operator.add, [*terms, *rows[whole:]])
