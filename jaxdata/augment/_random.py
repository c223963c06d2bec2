"""Random numbers for ops, hashed from the bits of a key.

An op needs a few numbers for each image, and on a CPU the threefry calls behind `jax.random` cost
as much as the pixels of a small image. Each draw has a label, so that ops given the same key draw
unrelated numbers.
"""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata.augment._check import NOT_NEGATIVE, UNIT, Range, amount, interval
from jaxdata.augment._exact import divide, exp, log, ordered_sum, rounded_root, unfused

_WINDOWS_TRIED = 10


def integer(key: jax.Array, label: str, count: int) -> jax.Array:
    """A uint32 from 0 to `count - 1`, each as likely as the next to one part in 2**32 / count."""
    return _bits(key, label) % np.uint32(count)


def coin(key: jax.Array, label: str) -> jax.Array:
    """A bool that is true half the time."""
    return _bits(key, label) >= np.uint32(2**31)


def uniform(key: jax.Array, label: str, lower: jax.Array, upper: jax.Array) -> jax.Array:
    """A scalar from `lower` to `upper`, in their dtype, and differentiable in both."""
    return between((_bits(key, label) >> 8).astype(lower.dtype) * 2.0**-24, lower, upper)


def between(fraction: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
    return lower + unfused(fraction * unfused(upper - lower))


def factor(key: jax.Array, label: str, lower: Any, upper: Any, image: jax.Array) -> jax.Array:
    """A `uniform` draw from an op's own `lower` to its `upper`, which must be 0 or more."""
    return uniform(key, label, *interval(lower, upper, image, within=NOT_NEGATIVE))


def chance(key: jax.Array, label: str, p: Any) -> jax.Array:
    """A bool that is true with probability `p`: never at 0, and always at 1."""
    return (_bits(key, label) >> 8).astype(jnp.float32) * 2.0**-24 < amount("p", p, within=UNIT)


def fractions(key: jax.Array, label: str, shape: tuple[int, ...]) -> jax.Array:
    """Independent float32 values, spread evenly between 0 and 1 and never at either."""
    return _fractions(_bits(key, f"{label}/0"), _bits(key, f"{label}/1"), shape)


def uniforms(key: jax.Array, label: str, limits: jax.Array) -> jax.Array:
    """Independent values from `-limits` to `limits`."""
    return unfused((2 * fractions(key, label, limits.shape) - 1) * limits)


def normals(key: jax.Array, label: str, shape: tuple[int, ...]) -> jax.Array:
    """Independent float32 values of mean 0 and variance 1."""
    return unfused(lax.erf_inv(2 * fractions(key, label, shape) - 1) * math.sqrt(2))


@functools.partial(jax.jit, static_argnames=("label", "shape"))
def dirichlet(key: jax.Array, label: str, alpha: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Shares that sum to 1 along the last axis. Of two, each follows Beta(alpha, alpha).

    `jax.random` loops until a gamma draw is accepted. Here Marsaglia and Tsang's method gets a
    fixed number of tries, which all fail less than once in 10**10 draws.
    """
    alpha = jnp.clip(alpha, 1e-12, 1e12)
    tries = (8, *shape)
    d, normal = alpha + 2 / 3, normals(key, f"{label} normal", tries)
    root = 1 + unfused(normal * lax.rsqrt(9 * d))
    log_cube = unfused(3 * jnp.log(jnp.maximum(root, 1e-10)))
    bound = unfused(normal**2 / 2) + unfused(d * (log_cube - jnp.expm1(log_cube)))
    accepted = (root > 0) & (jnp.log(fractions(key, f"{label} test", tries)) < bound)
    # That draws for alpha + 1. A power of a fraction brings it down, in logarithms as it is tiny.
    logs = _first_where(accepted, log_cube, jnp.zeros(shape, log_cube.dtype))
    logs += unfused(jnp.log(fractions(key, f"{label} power", shape)) * (1 / alpha))
    weights = jnp.exp(logs - lax.stop_gradient(logs.max(-1, keepdims=True)))
    return weights / ordered_sum(lambda i: weights[..., i], shape[-1])[..., None]


@functools.partial(jax.jit, static_argnames=("label", "frame", "margin"))
def window(
    key: jax.Array, label: str, frame: Any, scales: Range, ratios: Range, margin: int = 0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A start (y, x) and an extent in whole pixels, and whether any draw left `margin` to spare."""
    sides = np.array(frame, scales[0].dtype)
    draws = fractions(key, label, (2, _WINDOWS_TRIED + 1))
    area = unfused(between(draws[0, 1:], *scales) * float(frame[0] * frame[1]))
    aspect = exp(between(draws[1, 1:], *log(jnp.stack(ratios))))
    tries = rounded_root(lax.stop_gradient(jnp.stack([divide(area, aspect), area * aspect], -1)))
    fits = ((tries >= 1) & (tries <= sides[None] - margin)).all(-1)

    central = jnp.stack([divide(sides[1], unfused(ratios[0])), sides[0] * ratios[1]])
    extent = _first_where(fits, tries, jnp.clip(jnp.round(lax.stop_gradient(central)), 1, sides))
    spare = sides - extent
    anywhere = jnp.minimum(jnp.floor(draws[:, 0] * (spare + 1)), spare)
    return jnp.where(fits.any(), anywhere, jnp.floor(spare / 2)), extent, fits.any()


def _first_where(accepted: jax.Array, tries: jax.Array, otherwise: jax.Array) -> jax.Array:
    """The first of the `tries`, along their first axis, that was `accepted`."""
    for i in reversed(range(len(tries))):
        otherwise = jnp.where(accepted[i], tries[i], otherwise)
    return otherwise


def derive(key: jax.Array, label: str) -> jax.Array:
    """A key of the same kind as `key`, unrelated to it and to those of other labels."""
    words = jnp.stack([_bits(key, f"{label}/{i}") for i in range(len(_words(key)))])
    is_legacy = key.dtype == np.uint32
    return words if is_legacy else jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def _bits(key: jax.Array, label: str) -> jax.Array:
    return _hash(key, np.uint32(zlib.crc32(label.encode())))


@jax.jit
def _hash(key: jax.Array, salt: jax.Array) -> jax.Array:
    state = functools.reduce(lambda state, word: _mix(state ^ word), _words(key), salt)
    # Consecutive seeds differ in a few bits of the last word, which has been mixed only once.
    state = _mix(state + salt)
    # This changes 5 values in 2**32. It is here because XLA will not repeat a division for each
    # pixel, as it otherwise may the whole hash: in a chain on a CPU, that cost 70 times the time.
    return state % np.uint32(2**32 - 5)


@functools.partial(jax.jit, static_argnames="shape")
def _fractions(first: jax.Array, second: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = _mix(_mix(places * np.uint32(0x9E3779B1) + first) ^ second) % np.uint32(2**32 - 5)
    return ((bits >> 8) | 1).astype(jnp.float32) * 2.0**-24


def _mix(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which each bit affects every other (MurmurHash3's constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _words(key: jax.Array) -> jax.Array:
    return key if key.dtype == np.uint32 else jax.random.key_data(key)
