"""What each policy draws: ops, and their amounts as torchvision scales them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment import _draws
from jaxdata.augment._learned import POLICIES
from jaxdata.augment._pixels import unfused
from jaxdata.augment._steps import Op

Step = tuple[jax.Array, jax.Array]


class Ranges(NamedTuple):
    """The amounts at the top of a policy's scale of magnitudes."""

    top: int
    slope: float
    pixels: tuple[float, float]
    degrees: float
    factor: float
    bits: tuple[int, int]
    """At the bottom and at the top."""


@functools.partial(jax.jit, static_argnames=("count", "frame"))
def rand_steps(
    key: jax.Array, count: int, magnitude: jax.Array, frame: tuple[int, int]
) -> list[Step]:
    ranges, magnitude = _standard(30, frame), jnp.clip(magnitude, 0, 30)
    ops = [_draws.integer(key, f"rand op {i}", Op.EQUALIZE + 1) for i in range(count)]
    return [_step(key, f"rand {i}", op, magnitude, ranges) for i, op in enumerate(ops)]


@jax.jit
def trivial_steps(key: jax.Array) -> list[Step]:
    op = _draws.integer(key, "trivial op", Op.EQUALIZE + 1)
    magnitude = _draws.integer(key, "trivial magnitude", 31).astype(jnp.float32)
    return [_step(key, "trivial", op, magnitude, Ranges(30, 0.99, (32, 32), 135, 0.99, (8, 2)))]


@functools.partial(jax.jit, static_argnames=("policy", "frame"))
def auto_steps(key: jax.Array, policy: str, frame: tuple[int, int]) -> list[Step]:
    words = np.array(POLICIES[policy].split()).reshape(-1, 2, 3)
    words[..., 0] = [[int(Op[name.upper()]) for name in pair] for pair in words[..., 0]]
    chosen = jnp.asarray(words.astype(np.float32))[_draws.integer(key, "sub-policy", len(words))]
    steps = []
    for i, (op, p, magnitude) in enumerate(chosen):
        op = jnp.where(_draws.chance(key, f"auto {i}", p), op, 0)
        steps.append(_step(key, f"auto sign {i}", op, magnitude, _standard(9, frame)))
    return steps


def mix_step(
    key: jax.Array, label: str, severity: jax.Array, frame: tuple[int, ...], geometry: bool
) -> Step:
    first = Op.SHEAR_X if geometry else Op.BRIGHTNESS
    op = int(first) + _draws.integer(key, f"{label} op", Op.EQUALIZE + 1 - first)
    magnitude = _draws.uniform(key, f"{label} magnitude", jnp.zeros_like(severity), severity)
    ranges = Ranges(9, 0.3, (frame[0] / 3, frame[1] / 3), 30, 0.9, (4, 0))
    return _step(key, label, op, jnp.clip(jnp.floor(magnitude), 0, 9), ranges)


def _standard(top: int, frame: tuple[int, int]) -> Ranges:
    return Ranges(top, 0.3, (frame[0] * 150 / 331, frame[1] * 150 / 331), 30, 0.9, (8, 4))


def _step(key: jax.Array, label: str, op: jax.Array, magnitude: jax.Array, ranges: Ranges) -> Step:
    op, share = op.astype(jnp.int32), unfused(unfused(magnitude) * (1 / ranges.top))
    tops = np.full(len(Op), ranges.factor, share.dtype)
    tops[[Op.SHEAR_X, Op.SHEAR_Y]] = ranges.slope
    # A whole number of pixels must not be rounded down for want of the last bit.
    tops[[Op.TRANSLATE_Y, Op.TRANSLATE_X]] = np.multiply(ranges.pixels, 1 + 1e-6)
    tops[Op.ROTATE] = ranges.degrees
    size = unfused(share * jnp.asarray(tops)[op])
    signed = jnp.where(_draws.coin(key, f"{label} sign"), -size, size)
    bits = jnp.round(ranges.bits[0] + unfused(share * (ranges.bits[1] - ranges.bits[0])))
    return op, jnp.where(op == Op.POSTERIZE, bits, jnp.where(op == Op.SOLARIZE, 1 - share, signed))
