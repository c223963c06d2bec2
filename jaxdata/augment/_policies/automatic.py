"""RandAugment, TrivialAugment, AutoAugment and AugMix."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata import _image_fields
from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    POSITIVE,
    Fill,
    Limits,
    WarpMethod,
    amount,
    option,
    white_level,
    whole_number,
)
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry.border import Border
from jaxdata.augment._geometry.warp import Canvas, canvas
from jaxdata.augment._image import Example, get_colours, with_image
from jaxdata.augment._op import op
from jaxdata.augment._pixels import store
from jaxdata.augment._policies import magnitudes, steps
from jaxdata.augment._policies.magnitudes import POLICIES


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
    contrast, sharpness, posterize, solarize, autocontrast and equalize. Annotations follow the
    geometry. The published results are for uint8, which saturates; floats are not clipped.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image". The shape and dtype are kept.
        num_ops: An integer, 0 or more, and not traced.
        magnitude: A scalar from 0 to 30. It may be fractional, and traced.
        method, fill, mask_fill: As in `affine`.
        max_value: White, for a float image. An integer image is white at full scale.

    >>> rand_augment(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).dtype.name
    'uint8'
    """
    source, white = _read(key, x, method, fill, mask_fill, max_value)
    count = whole_number("num_ops", num_ops, 0)
    level = amount("magnitude", magnitude, within=Limits(0, 30, "from 0 to 30"))
    return _run(source, white, magnitudes.rand_steps(key, count, level, source.image.shape[:2]))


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

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image". The shape and dtype are kept.
        method, fill, mask_fill, max_value: As in `rand_augment`.

    >>> trivial_augment(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8)).shape
    (32, 32, 3)
    """
    source, white = _read(key, x, method, fill, mask_fill, max_value)
    return _run(source, white, magnitudes.trivial_steps(key))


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

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image". The shape and dtype are kept.
        policy: "imagenet" or "cifar10".
        method, fill, mask_fill, max_value: As in `rand_augment`.

    >>> auto_augment(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), "cifar10").shape
    (32, 32, 3)
    """
    source, white = _read(key, x, method, fill, mask_fill, max_value)
    drawn = magnitudes.auto_steps(key, option("policy", policy, POLICIES), source.image.shape[:2])
    return _run(source, white, drawn)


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
    """Blends the image with several chains of `rand_augment`'s ops, as torchvision's AugMix.

    A blend of several warps has no one place for a box. So if `x` has a mask, boxes or keypoints,
    only the colour ops are drawn, and the annotations stay true as they are.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image". The shape and dtype are kept.
        severity: From 1 to 10: how many of the ten magnitudes may be drawn.
        width: The number of chains.
        depth: The ops in each chain. None draws 1, 2 or 3 for each.
        alpha: Above 0: the concentration of the chains' weights, and of the image's own share.
        method, fill, max_value: As in `rand_augment`.

    >>> aug_mix(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), width=1, depth=1).shape
    (32, 32, 3)
    """
    source, white = _read(key, x, method, fill, 0, max_value)
    mixed = _mix(
        key,
        source.image,
        amount("severity", severity, within=Limits(1, 10, "from 1 to 10")),
        amount("alpha", alpha, within=POSITIVE),
        white,
        source.edges.around(source.image),
        method,
        whole_number("width", width, 1),
        None if depth is None else whole_number("depth", depth, 1),
        geometry=not _image_fields.find(x, source.image.shape[:2]),
    )
    return with_image(x, mixed)


def _read(
    key: jax.Array, x: Example, method: str, fill: Fill, mask_fill: float, max_value: ArrayLike
) -> tuple[Canvas, jax.Array]:
    _random.check_key(key)
    white = white_level(max_value, get_colours(x))
    return canvas(x, method, "constant", fill, mask_fill), white


def _run(source: Canvas, white: jax.Array, drawn: list[magnitudes.Step]) -> Example:
    for which, size in drawn:
        source = steps.apply(source, which, steps.rounded(which, size).astype(white.dtype), white)
    return with_image(source.x, source.image)


@functools.partial(jax.jit, static_argnames=("method", "width", "depth", "geometry"))
def _mix(
    key: jax.Array,
    image: jax.Array,
    severity: jax.Array,
    alpha: jax.Array,
    white: jax.Array,
    border: Border,
    method: str,
    width: int,
    depth: int | None,
    geometry: bool,
) -> jax.Array:
    own, rest = _random.dirichlet(key, "mix own", alpha, (2,))
    weights = jnp.concatenate([own[None], rest * _random.dirichlet(key, "mix", alpha, (width,))])
    parts = [image]
    for chain in range(width):
        length, part = depth or 1 + _random.integer(key, f"mix depth {chain}", 3), image
        for i in range(depth or 3):
            label = f"mix {chain} {i}"
            which, size = magnitudes.mix_step(key, label, severity, image.shape[:2], geometry)
            which = jnp.where(i < length, which, 0)
            part = steps.apply_to_image(
                part, which, steps.rounded(which, size).astype(white.dtype), white, border, method
            )
        parts.append(part)
    terms = [unfused(weights[i] * part.astype(white.dtype)) for i, part in enumerate(parts)]
    return store(sum(terms[1:], terms[0]), image.dtype)
