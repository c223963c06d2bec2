"""Elementary functions that give the same float32 bits on every device.

Each back end has its own `exp` and `sin`, and they differ in the last place. These are series of
products and sums alone, which all round alike. They are for amounts and small tables, not pixels.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata.augment._division import divide
from jaxdata.augment._forms import settled
from jaxdata.augment._pixels import unfused

# The first part of log(2) has so few bits that its product with an exponent is exact.
_LOG_2 = 355 / 512, math.log(2) - 355 / 512
_SMALLEST_POWER, _LARGEST_POWER = -87, 88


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
