"""Division that gives the same bits on every device.

A CPU rounds a quotient correctly. XLA has a GPU approximate it, to two units in the last place,
which is enough to tip a pixel to the next level. Integer arithmetic mends the difference.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

_FRACTION_BITS = 23
_ONE = 1 << _FRACTION_BITS
_BIAS = 127
# In units of the last place, which double at a power of two.
_MOST_ERROR = 4


@jax.jit
def divide(top: ArrayLike, bottom: jax.Array) -> jax.Array:
    """`top / bottom`, correctly rounded."""
    top, bottom = jnp.broadcast_arrays(jnp.asarray(top, bottom.dtype), bottom)
    return _divide(top, bottom) if bottom.dtype == np.float32 else top / bottom


@jax.custom_jvp
def _divide(top: jax.Array, bottom: jax.Array) -> jax.Array:
    return lax.platform_dependent(top, bottom, cpu=lax.div, default=mended_quotient)


@_divide.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _divide(*primals), jax.jvp(lax.div, primals, tangents)[1]


def mended_quotient(top: jax.Array, bottom: jax.Array, roughly: Any = lax.div) -> jax.Array:
    """The float32 quotient that IEEE 754 asks for, from a division that is `roughly` right."""
    (high, top_power), (low, bottom_power) = _parts(top), _parts(bottom)
    smaller = (high < low).astype(jnp.int32)
    high, power = high << smaller, top_power - bottom_power - smaller + _BIAS
    guess = (roughly(high.astype(jnp.float32), low.astype(jnp.float32)) * _ONE).astype(jnp.int32)
    # Both products wrap around, but their difference is small, and so is exact.
    twice_left = ((high << _FRACTION_BITS) - guess * low) * 2
    for step in range(_MOST_ERROR):
        half = (2 * step + 1) * low
        guess += (twice_left > half).astype(jnp.int32) - (twice_left < -half).astype(jnp.int32)
    sign = (_bits(top) ^ _bits(bottom)) & np.int32(-(2**31))
    result = lax.bitcast_convert_type(sign | (((power - 1) << _FRACTION_BITS) + guess), jnp.float32)
    ordinary = _is_ordinary(top_power) & _is_ordinary(bottom_power) & _is_ordinary(power)
    return jnp.where(ordinary, result, roughly(top, bottom))


def _bits(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(value, jnp.int32)


def _parts(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The 24 significant bits, and the biased exponent."""
    return _bits(value) & (_ONE - 1) | _ONE, (_bits(value) >> _FRACTION_BITS) & 0xFF


def _is_ordinary(power: jax.Array) -> jax.Array:
    """Whether an exponent is not that of zero, a subnormal number, infinity or NaN."""
    return (power > 0) & (power < 0xFF)
