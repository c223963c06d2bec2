"""Gain, noise and speed."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.audio import _signal
from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, Limits, amount, interval, known
from jaxdata.augment._image import Example
from jaxdata.augment._op import BadType, scoped

_FACTOR = Limits(0.25, 4, "from 0.25 to 4")
# A speed is a whole number of these parts, so that places are exact in a recording of any length.
_PARTS = 1000
# The filter is a sinc under a Hann window, with so many zeros on each side.
_ZEROS = 8


@scoped
def gain(x: Example, decibels: ArrayLike) -> Example:
    """Makes a recording louder, or with negative `decibels` quieter. It is not clipped.

    >>> gain(jnp.array([0.25]), 20).tolist()
    [2.5]
    """
    audio, _ = _signal.samples(x)
    return _signal.put(x, "audio", audio * 10 ** (amount("decibels", decibels) / 20))


@scoped
def random_gain(key: jax.Array, x: Example, max_decibels: ArrayLike = 6) -> Example:
    """`gain` by an amount drawn evenly from `-max_decibels` to `max_decibels`."""
    most = amount("max_decibels", max_decibels, within=NOT_NEGATIVE)
    return gain(x, _random.uniform(key, "gain", -most, most))


@scoped
def random_noise(
    key: jax.Array, x: Example, lower: ArrayLike = 10, upper: ArrayLike = 30, noise: Any = None
) -> Example:
    """Adds noise, at a signal-to-noise ratio drawn evenly from `lower` to `upper` decibels.

    Both powers are those within the true length, and the padding stays silent.

    Args:
        noise: Samples (M,), which are looped from a random start. By default the noise is white.
    """
    audio, length = _signal.samples(x)
    places = jnp.arange(len(audio))
    if noise is None:
        noise = _random.normals(key, "noise", audio.shape)
    else:
        noise, count = _signal.samples(noise)
        start = _random.integer(key, "noise start", 2**31 - 1 - len(audio)).astype(jnp.int32)
        noise = noise[(start + places) % count]
    noise = jnp.where(places < length, noise, 0)
    ratio = _random.uniform(key, "noise ratio", *interval(lower, upper, audio))
    energy = jnp.sum(noise**2)
    scale = jnp.sqrt(jnp.sum(audio**2) / jnp.where(energy > 0, energy, 1)) * 10 ** (-ratio / 20)
    return _signal.put(x, "audio", audio + jax.lax.stop_gradient(scale) * noise)


@scoped
def speed(x: Example, factor: float) -> Example:
    """Plays a recording `factor` times as fast, which raises its pitch as much.

    It is resampled with no aliasing, and N samples become `ceil(N / factor)`. So `factor` cannot be
    traced. It is rounded to three decimals.

    >>> speed(jnp.zeros(900), 0.9).shape
    (1000,)
    """
    parts = _parts("factor", factor)
    return _resampled(x, parts, parts, parts)


@scoped
def random_speed(key: jax.Array, x: Example, lower: float = 0.9, upper: float = 1.1) -> Example:
    """`speed` by a factor drawn evenly from `lower` to `upper`, which cannot be traced.

    The result has room for the slowest, `ceil(N / lower)` samples, so nothing is cut off. Silence
    fills the rest, and in a dict "audio_length" says where that begins.
    """
    least, most = _parts("lower", lower), _parts("upper", upper)
    interval(lower, upper, jnp.zeros(()))
    parts = least + _random.integer(key, "speed", most - least + 1).astype(jnp.int32)
    return _resampled(x, parts, least, most)


def _parts(name: str, factor: Any) -> int:
    amount(name, factor, within=_FACTOR)
    if (value := known(factor)) is None:
        raise BadType(f"{name} sets a shape, so it cannot be traced. Pass a Python number.")
    return round(float(value) * _PARTS)


def _resampled(x: Example, parts: Any, least: int, most: int) -> Example:
    audio, length = _signal.samples(x)
    whole, rest = jnp.divmod(length, parts)
    length = whole * _PARTS - (-rest * _PARTS // parts)
    count, reach = -(-len(audio) * _PARTS // least), math.ceil(_ZEROS * max(most / _PARTS, 1))
    return _signal.put(x, "audio", _interpolated(audio, parts, length, count, reach), length)


@functools.partial(jax.jit, static_argnames=("count", "reach"))
def _interpolated(
    audio: jax.Array, parts: jax.Array, length: jax.Array, count: int, reach: int
) -> jax.Array:
    """The places repeat every `_PARTS` samples, and so do the weights."""
    rounds, taps = -(-count // _PARTS), np.arange(1 - reach, reach + 1)
    before, phase = jnp.divmod(jnp.arange(_PARTS) * parts, _PARTS)
    cutoff = jnp.minimum(_PARTS / parts, 1)
    distance = (taps[:, None] - phase[None] / _PARTS) * cutoff
    window = jnp.where(jnp.abs(distance) < _ZEROS, jnp.cos(distance * np.pi / (2 * _ZEROS)) ** 2, 0)
    weights = jnp.sinc(distance) * window
    weights = jax.lax.optimization_barrier(weights / weights.sum(0, keepdims=True))
    padded, places = jnp.pad(audio, reach), jnp.arange(rounds)[:, None] * parts + before[None]
    total = sum(
        padded.at[places + reach + tap].get(mode="clip") * weight[None]
        for tap, weight in zip(taps, weights, strict=True)
    )
    return jnp.where(jnp.arange(count) < length, jnp.ravel(total)[:count], 0)
