"""Arithmetic that gives the same float32 bits in every program and on every device.

XLA may add floats in any order, merge constants, and fuse a product with a sum. It has a GPU
approximate a quotient, and each back end has its own `exp` and `sin`. Each changes a rounding,
which can tip a pixel to the next level. So on the way to an integer, float steps are `unfused` and
the rest comes from here. The series are for amounts and small tables, not for pixels.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment._backends import settled

_MOST_UNROLLED = 48
_FRACTION_BITS = 23
_ONE = 1 << _FRACTION_BITS
_BIAS = 127
# In units of the last place, which double at a power of two.
_MOST_ERROR = 4
# The first part of log(2) has so few bits that its product with an exponent is exact.
_LOG_2 = 355 / 512, math.log(2) - 355 / 512
_SMALLEST_POWER, _LARGEST_POWER = -87, 88


def unfused(value: jax.Array) -> jax.Array:
    """A finite `value` unchanged, behind a step that no compiler merges arithmetic across.

    An optimization barrier would not do: XLA:CPU refuses one in a loop compiled as one kernel.
    """
    return jnp.minimum(value, jnp.finfo(value.dtype).max)


def ordered_sum(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """`term(0) + term(1) + ...`, added in that order in every program."""
    if count <= _MOST_UNROLLED:
        return functools.reduce(operator.add, (unfused(term(i)) for i in range(count)))
    return lax.fori_loop(1, count, lambda i, total: total + unfused(term(i)), unfused(term(0)))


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


@jax.jit
def exp(x: jax.Array) -> jax.Array:
    if x.dtype != np.float32:
        return jnp.exp(x)
    held = jnp.clip(x, _SMALLEST_POWER, _LARGEST_POWER)
    twos = jnp.round(held * (1 / math.log(2)))
    rest = unfused(held - unfused(twos * _LOG_2[0])) - unfused(twos * _LOG_2[1])
    scale = lax.bitcast_convert_type((twos.astype(jnp.int32) + 127) << 23, jnp.float32)
    result = _series(rest, [1 / math.factorial(n) for n in range(8)]) * scale
    return settled(unfused(jnp.where(x < _SMALLEST_POWER, 0, result)))


@jax.custom_jvp
def log(x: jax.Array) -> jax.Array:
    """For `x` above 0."""
    if x.dtype != np.float32:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int32)
    twos = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> 23
    near_one = lax.bitcast_convert_type(bits - (twos << 23), jnp.float32)
    ratio = unfused(divide(near_one - 1, near_one + 1))
    rest = ratio * _series(unfused(ratio * ratio), [2 / n for n in range(1, 11, 2)])
    return unfused(unfused(twos.astype(x.dtype) * math.log(2)) + unfused(rest))


log.defjvps(lambda tangent, _, x: tangent / x)


@jax.jit
def cos_and_sin(degrees: jax.Array) -> jax.Array:
    """Stacked on a new first axis. In float32, quarter turns are exact."""
    if degrees.dtype != np.float32:
        return jnp.stack([jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))])
    quarters = jnp.round(unfused(degrees) * (1 / 90))
    angle = unfused(unfused(unfused(degrees) - unfused(quarters * 90)) * (math.pi / 180))
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(10)]
    square = unfused(angle * angle)
    cos, sin = _series(square, terms[0::2]), unfused(angle * _series(square, terms[1::2]))
    turns = quarters.astype(jnp.int32)
    pair = jnp.where((turns & 1 == 0)[None], jnp.stack([cos, sin]), jnp.stack([-sin, cos]))
    return settled(jnp.where((turns & 2 == 0)[None], pair, -pair))


@jax.jit
def rounded_root(squares: jax.Array) -> jax.Array:
    """The whole number nearest to each square root, even if the device's root is a little off."""
    below = jnp.floor(jnp.sqrt(squares))
    return below + (squares > (below + 0.5) ** 2).astype(below.dtype)


def _series(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = unfused(unfused(total * x) + coefficient)
    return total
