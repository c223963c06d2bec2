"""RandAugment, TrivialAugment, AutoAugment and AugMix: what each draws, and at what amounts."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata import _image_fields
from jaxdata.augment import _check, _random
from jaxdata.augment._check import Fill, Limits, WarpMethod
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry.sampling import PILLOWS, Canvas, canvas
from jaxdata.augment._op import Example, get_colours, op, with_image
from jaxdata.augment._pixels import add, is_integer, store
from jaxdata.augment._policies import steps
from jaxdata.augment._policies.steps import Op

# An `Op` and its amount.
Drawn = tuple[jax.Array, jax.Array]

# timm lacks the op that does nothing, and has this one in its place.
SOLARIZE_ADD = Op.IDENTITY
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


@op
def rand_augment(
    key: jax.Array,
    x: Example,
    num_ops: int = 2,
    magnitude: ArrayLike = 9,
    *,
    method: WarpMethod = "nearest",
    fill: Fill = 0,
    mask_fill: float = 0,
    max_value: ArrayLike = 1.0,
) -> Example:
    """Applies `num_ops` ops, each drawn evenly from torchvision's fourteen, with a random sign.

    They are: nothing, shear and translation along each axis, rotation, brightness, saturation,
    contrast, sharpness, posterize, solarize, autocontrast and equalize. `magnitude` is from 0 to
    30, and may be fractional. The published results are for uint8, which saturates.

    >>> rand_augment(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).dtype.name
    'uint8'
    """
    source, white = _read(x, method, fill, mask_fill, max_value)
    count = _check.whole("num_ops", num_ops, 0)
    level = _check.amount("magnitude", magnitude, within=Limits(0, 30, "from 0 to 30"))
    return _run(source, white, rand_steps(key, count, level, source.image.shape[:2]))


@functools.partial(jax.jit, static_argnames=("count", "frame"))
def rand_steps(
    key: jax.Array, count: int, magnitude: jax.Array, frame: tuple[int, int]
) -> list[Drawn]:
    ranges, magnitude = _standard(30, frame), jnp.clip(magnitude, 0, 30)
    ops = [_random.integer(key, f"rand op {i}", Op.EQUALIZE + 1) for i in range(count)]
    return [_step(key, f"rand {i}", op, magnitude, ranges) for i, op in enumerate(ops)]


@op
def trivial_augment(
    key: jax.Array,
    x: Example,
    *,
    method: WarpMethod = "nearest",
    fill: Fill = 0,
    mask_fill: float = 0,
    max_value: ArrayLike = 1.0,
) -> Example:
    """Applies one of `rand_augment`'s ops at a random magnitude, as TrivialAugmentWide does.

    The ranges are wide: up to 135 degrees, and 32 pixels whatever the image's size.

    >>> trivial_augment(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).shape
    (32, 32, 3)
    """
    return _run(*_read(x, method, fill, mask_fill, max_value), trivial_steps(key))


@jax.jit
def trivial_steps(key: jax.Array) -> list[Drawn]:
    op = _random.integer(key, "trivial op", Op.EQUALIZE + 1)
    magnitude = _random.integer(key, "trivial magnitude", 31).astype(jnp.float32)
    return [_step(key, "trivial", op, magnitude, Ranges(30, 0.99, (32, 32), 135, 0.99, (8, 2)))]


@op
def auto_augment(
    key: jax.Array,
    x: Example,
    policy: Literal["imagenet", "cifar10"] = "imagenet",
    *,
    method: WarpMethod = "nearest",
    fill: Fill = 0,
    mask_fill: float = 0,
    max_value: ArrayLike = 1.0,
) -> Example:
    """Applies one of the 25 pairs of ops that AutoAugment learned, as torchvision does.

    >>> auto_augment(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), "cifar10").shape
    (32, 32, 3)
    """
    source, white = _read(x, method, fill, mask_fill, max_value)
    drawn = auto_steps(key, _check.option("policy", policy, POLICIES), source.image.shape[:2])
    return _run(source, white, drawn)


@functools.partial(jax.jit, static_argnames=("policy", "frame"))
def auto_steps(key: jax.Array, policy: str, frame: tuple[int, int]) -> list[Drawn]:
    words = np.array(POLICIES[policy].split()).reshape(-1, 2, 3)
    words[..., 0] = [[int(Op[name.upper()]) for name in pair] for pair in words[..., 0]]
    chosen = jnp.asarray(words.astype(np.float32))[_random.integer(key, "sub-policy", len(words))]
    drawn = []
    for i, (which, p, magnitude) in enumerate(chosen):
        which = jnp.where(_random.chance(key, f"auto {i}", p), which, 0)
        drawn.append(_step(key, f"auto sign {i}", which, magnitude, _standard(9, frame)))
    return drawn


@op
def aug_mix(
    key: jax.Array,
    x: Example,
    severity: ArrayLike = 3,
    width: int = 3,
    depth: int | None = None,
    alpha: ArrayLike = 1.0,
    *,
    method: WarpMethod = "bilinear",
    fill: Fill = 0,
    max_value: ArrayLike = 1.0,
) -> Example:
    """Blends the image with `width` chains of `rand_augment`'s ops, as torchvision's AugMix.

    A blend of several warps has no one place for a box. So if `x` has a mask, boxes or keypoints,
    only the colour ops are drawn, and the annotations stay true as they are.

    Args:
        severity: From 1 to 10: how many of the ten magnitudes may be drawn.
        depth: The ops in each chain. None draws 1, 2 or 3 for each.
        alpha: Above 0: the concentration of the chains' weights, and of the image's own share.

    >>> aug_mix(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), width=1, depth=1).shape
    (32, 32, 3)
    """
    source, white = _read(x, method, fill, 0, max_value)
    image, geometry = source.image, not _image_fields.find(x, source.image.shape[:2])
    severity = _check.amount("severity", severity, within=Limits(1, 10, "from 1 to 10"))
    alpha = _check.amount("alpha", alpha, within=_check.POSITIVE)
    width = _check.whole("width", width, 1)
    most = 3 if depth is None else _check.whole("depth", depth, 1)
    own, rest = _random.dirichlet(key, "mix own", alpha, (2,))
    weights = rest * _random.dirichlet(key, "mix", alpha, (width,))
    total = unfused(own * image.astype(white.dtype))
    for chain in range(width):
        length, drawn = depth or 1 + _random.integer(key, f"mix depth {chain}", 3), []
        for i in range(most):
            which, size = mix_step(key, f"mix {chain} {i}", severity, image.shape[:2], geometry)
            drawn.append((jnp.where(i < length, which, 0), size))
        part = _run(source._replace(x=image), white, drawn)
        total += unfused(weights[chain] * part.astype(white.dtype))
    return with_image(x, store(total, image.dtype))


@functools.partial(jax.jit, static_argnames=("label", "frame", "geometry"))
def mix_step(key: jax.Array, label: str, severity: jax.Array, frame: Any, geometry: bool) -> Drawn:
    first = Op.SHEAR_X if geometry else Op.BRIGHTNESS
    which = int(first) + _random.integer(key, f"{label} op", Op.EQUALIZE + 1 - first)
    magnitude = _random.uniform(key, f"{label} magnitude", jnp.zeros_like(severity), severity)
    ranges = Ranges(9, 0.3, (frame[0] / 3, frame[1] / 3), 30, 0.9, (4, 0))
    return _step(key, label, which, jnp.clip(jnp.floor(magnitude), 0, 9), ranges)


def _read(x: Example, method: str, fill: Fill, mask_fill: float, top: Any) -> tuple[Canvas, Any]:
    white = _check.white(top, get_colours(x))
    return canvas(x, method, "constant", fill, mask_fill), white


def _run(source: Canvas, white: jax.Array, drawn: list[Drawn]) -> Example:
    for which, size in drawn:
        source = steps.apply(source, which, steps.rounded(which, size), white)
    return with_image(source.x, source.image)


def _standard(top: int, frame: tuple[int, int]) -> Ranges:
    return Ranges(top, 0.3, (frame[0] * 150 / 331, frame[1] * 150 / 331), 30, 0.9, (8, 4))


def _step(key: jax.Array, label: str, op: jax.Array, magnitude: jax.Array, ranges: Ranges) -> Drawn:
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


@op
def timm_rand_augment(
    key: jax.Array,
    x: Example,
    num_ops: int = 2,
    magnitude: ArrayLike = 9,
    magnitude_std: ArrayLike = 0.5,
    p: ArrayLike = 0.5,
    *,
    method: Literal["bilinear", "bicubic"] = "bicubic",
    fill: Fill = 128 / 255,
    mask_fill: float = 0,
    max_value: ArrayLike = 1.0,
) -> Example:
    """timm's `rand-m9-mstd0.5-inc1`: fifteen ops, all of which grow with the magnitude.

    They are those of `rand_augment` that do something, with invert and solarize-add. Each that is
    drawn is applied with probability `p`, at a normal magnitude that is clipped from 0 to 10.
    `method` is Pillow's filter. For `fill`, timm's training scripts pass the dataset's mean colour.

    >>> timm_rand_augment(jax.random.key(0), jnp.ones((4, 4, 3), jnp.uint8), 0).shape
    (4, 4, 3)
    """
    source, white = _read(x, "bilinear", fill, mask_fill, max_value)
    source = source._replace(method=PILLOWS[_check.option("method", method, PILLOWS)])
    mean = _check.amount("magnitude", magnitude, within=Limits(0, 10, "from 0 to 10"))
    spread = _check.amount("magnitude_std", magnitude_std, within=_check.NOT_NEGATIVE)
    for i in range(_check.whole("num_ops", num_ops, 0)):
        which = _random.integer(key, f"timm op {i}", len(Op)).astype(jnp.int32)
        level = mean + unfused(spread * _random.normals(key, f"timm level {i}", ()))
        chosen, negative = _random.chance(key, f"timm {i}", p), _random.coin(key, f"timm sign {i}")
        source = timm_step(source, which, jnp.clip(level, 0, 10), negative, white, chosen)
    return with_image(source.x, source.image)


def timm_step(
    source: Canvas, which: Any, level: Any, negative: Any, white: Any, chosen: Any
) -> Canvas:
    tops = np.full(len(Op), 0.9, np.float32)
    tops[[Op.SHEAR_X, Op.SHEAR_Y, Op.ROTATE]] = 0.3, 0.3, 30
    tops[[Op.TRANSLATE_Y, Op.TRANSLATE_X]] = np.multiply(source.image.shape[:2], -0.45)
    tops[[Op.POSTERIZE, Op.SOLARIZE, SOLARIZE_ADD]] = 4, 256, 110
    size = unfused(unfused(level * (1 / 10)) * jnp.asarray(tops)[which])
    whole = jnp.floor(size + 1e-4)
    size = jnp.select(
        [which == Op.POSTERIZE, which == Op.SOLARIZE, which == SOLARIZE_ADD],
        [4 - whole, (255.5 - whole) / 255, whole / 255],
        jnp.where(negative, -size, size),
    )
    source = steps.apply(source, jnp.where(chosen, which, Op.IDENTITY), size, white)
    image, lift = source.image, jnp.where(chosen & (which == SOLARIZE_ADD), size * white, 0)
    is_dark = image < white * (0.5 if is_integer(image) else 128 / 255)
    image = jnp.where(is_dark, add(image, lift), image)
    return source._replace(x=with_image(source.x, image), image=image)
