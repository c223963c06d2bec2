"""What each policy draws: ops, and their amounts as torchvision scales them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment import _random
from jaxdata.augment._exact import unfused
from jaxdata.augment._policies.steps import Op

Step = tuple[jax.Array, jax.Array]

# What AutoAugment's search found (Cubuk et al., 2019), as torchvision has it. Each line is a
# sub-policy of two steps. A step is an op, its probability, and a magnitude of 0 to 9.
POLICIES = {
    "imagenet": """
        posterize 0.4 8      rotate 0.6 9
        solarize 0.6 5       autocontrast 0.6 0
        equalize 0.8 0       equalize 0.6 0
        posterize 0.6 7      posterize 0.6 6
        equalize 0.4 0       solarize 0.2 4
        equalize 0.4 0       rotate 0.8 8
        solarize 0.6 3       equalize 0.6 0
        posterize 0.8 5      equalize 1.0 0
        rotate 0.2 3         solarize 0.6 8
        equalize 0.6 0       posterize 0.4 6
        rotate 0.8 8         color 0.4 0
        rotate 0.4 9         equalize 0.6 0
        equalize 0.0 0       equalize 0.8 0
        invert 0.6 0         equalize 1.0 0
        color 0.6 4          contrast 1.0 8
        rotate 0.8 8         color 1.0 2
        color 0.8 8          solarize 0.8 7
        sharpness 0.4 7      invert 0.6 0
        shear_x 0.6 5        equalize 1.0 0
        color 0.4 0          equalize 0.6 0
        equalize 0.4 0       solarize 0.2 4
        solarize 0.6 5       autocontrast 0.6 0
        invert 0.6 0         equalize 1.0 0
        color 0.6 4          contrast 1.0 8
        equalize 0.8 0       equalize 0.6 0
    """,
    "cifar10": """
        invert 0.1 0         contrast 0.2 6
        rotate 0.7 2         translate_x 0.3 9
        sharpness 0.8 1      sharpness 0.9 3
        shear_y 0.5 8        translate_y 0.7 9
        autocontrast 0.5 0   equalize 0.9 0
        shear_y 0.2 7        posterize 0.3 7
        color 0.4 3          brightness 0.6 7
        sharpness 0.3 9      brightness 0.7 9
        equalize 0.6 0       equalize 0.5 0
        contrast 0.6 7       sharpness 0.6 5
        color 0.7 7          translate_x 0.5 8
        equalize 0.3 0       autocontrast 0.4 0
        translate_y 0.4 3    sharpness 0.2 6
        brightness 0.9 6     color 0.2 8
        solarize 0.5 2       invert 0.0 0
        equalize 0.2 0       autocontrast 0.6 0
        equalize 0.2 0       equalize 0.6 0
        color 0.9 9          equalize 0.6 0
        autocontrast 0.8 0   solarize 0.2 8
        brightness 0.1 3     color 0.7 0
        solarize 0.4 5       autocontrast 0.9 0
        translate_y 0.9 9    translate_y 0.7 9
        autocontrast 0.9 0   solarize 0.8 3
        equalize 0.8 0       invert 0.1 0
        translate_y 0.7 9    autocontrast 0.9 0
    """,
}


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
    ops = [_random.integer(key, f"rand op {i}", Op.EQUALIZE + 1) for i in range(count)]
    return [_step(key, f"rand {i}", op, magnitude, ranges) for i, op in enumerate(ops)]


@jax.jit
def trivial_steps(key: jax.Array) -> list[Step]:
    op = _random.integer(key, "trivial op", Op.EQUALIZE + 1)
    magnitude = _random.integer(key, "trivial magnitude", 31).astype(jnp.float32)
    return [_step(key, "trivial", op, magnitude, Ranges(30, 0.99, (32, 32), 135, 0.99, (8, 2)))]


@functools.partial(jax.jit, static_argnames=("policy", "frame"))
def auto_steps(key: jax.Array, policy: str, frame: tuple[int, int]) -> list[Step]:
    words = np.array(POLICIES[policy].split()).reshape(-1, 2, 3)
    words[..., 0] = [[int(Op[name.upper()]) for name in pair] for pair in words[..., 0]]
    chosen = jnp.asarray(words.astype(np.float32))[_random.integer(key, "sub-policy", len(words))]
    steps = []
    for i, (op, p, magnitude) in enumerate(chosen):
        op = jnp.where(_random.chance(key, f"auto {i}", p), op, 0)
        steps.append(_step(key, f"auto sign {i}", op, magnitude, _standard(9, frame)))
    return steps


def mix_step(
    key: jax.Array, label: str, severity: jax.Array, frame: tuple[int, ...], geometry: bool
) -> Step:
    first = Op.SHEAR_X if geometry else Op.BRIGHTNESS
    op = int(first) + _random.integer(key, f"{label} op", Op.EQUALIZE + 1 - first)
    magnitude = _random.uniform(key, f"{label} magnitude", jnp.zeros_like(severity), severity)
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
    signed = jnp.where(_random.coin(key, f"{label} sign"), -size, size)
    bits = jnp.round(ranges.bits[0] + unfused(share * (ranges.bits[1] - ranges.bits[0])))
    return op, jnp.where(op == Op.POSTERIZE, bits, jnp.where(op == Op.SOLARIZE, 1 - share, signed))
