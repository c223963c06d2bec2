"""timm's RandAugment, which DeiT, Swin, ConvNeXt and MAE were trained with."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    NOT_NEGATIVE,
    Fill,
    Limits,
    amount,
    option,
    white_level,
    whole_number,
)
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry.warp import PILLOWS, Canvas, canvas
from jaxdata.augment._image import Example, get_colours, with_image
from jaxdata.augment._op import op
from jaxdata.augment._pixels import add, is_integer
from jaxdata.augment._policies import steps
from jaxdata.augment._policies.steps import Op

SOLARIZE_ADD = Op.IDENTITY
"""It takes the place of the op that does nothing, which timm lacks."""

_TOP = 10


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

    They are those of `rand_augment` that do something, with invert and solarize-add.

    Args:
        key: One JAX key.
        x: An RGB or grey image, or a dict with one under "image". The shape and dtype are kept.
        num_ops: timm's `n`. It cannot be traced.
        magnitude, magnitude_std: `m` and `mstd`. Each op's is normal, and clipped from 0 to 10.
        p: The chance that each op which is drawn is applied.
        method: Pillow's filter for the warps.
        fill: timm's training scripts pass the dataset's mean colour.
        mask_fill, max_value: As in `rand_augment`.

    >>> timm_rand_augment(jax.random.key(0), jnp.ones((4, 4, 3), jnp.uint8), 0).shape
    (4, 4, 3)
    """
    _random.check_key(key)
    white, filter_ = white_level(max_value, get_colours(x)), option("method", method, PILLOWS)
    source = canvas(x, "bilinear", "constant", fill, mask_fill)._replace(method=PILLOWS[filter_])
    mean = amount("magnitude", magnitude, within=Limits(0, _TOP, "from 0 to 10"))
    spread = amount("magnitude_std", magnitude_std, within=NOT_NEGATIVE)
    for i in range(whole_number("num_ops", num_ops, 0)):
        which = _random.integer(key, f"timm op {i}", len(Op)).astype(jnp.int32)
        level = mean + unfused(spread * _random.normals(key, f"timm level {i}", ()))
        chosen, negative = _random.chance(key, f"timm {i}", p), _random.coin(key, f"timm sign {i}")
        source = step(source, which, jnp.clip(level, 0, _TOP), negative, white, chosen)
    return with_image(source.x, source.image)


def step(
    source: Canvas,
    which: jax.Array,
    level: jax.Array,
    negative: jax.Array,
    white: jax.Array,
    chosen: jax.Array,
) -> Canvas:
    size = _amount(which, level, negative, source.image.shape[:2]).astype(white.dtype)
    source = steps.apply(source, jnp.where(chosen, which, Op.IDENTITY), size, white)
    image, lift = source.image, jnp.where(chosen & (which == SOLARIZE_ADD), size * white, 0)
    is_dark = image < white * (0.5 if is_integer(image) else 128 / 255)
    image = jnp.where(is_dark, add(image, lift), image)
    return source._replace(x=with_image(source.x, image), image=image)


@functools.partial(jax.jit, static_argnames="frame")
def _amount(
    which: jax.Array, level: jax.Array, negative: jax.Array, frame: tuple[int, int]
) -> jax.Array:
    tops = np.full(len(Op), 0.9, np.float32)
    tops[[Op.SHEAR_X, Op.SHEAR_Y, Op.ROTATE]] = 0.3, 0.3, 30
    tops[[Op.TRANSLATE_Y, Op.TRANSLATE_X]] = np.multiply(frame, -0.45)
    tops[[Op.POSTERIZE, Op.SOLARIZE, SOLARIZE_ADD]] = 4, 256, 110
    size = unfused(unfused(level * (1 / _TOP)) * jnp.asarray(tops)[which])
    whole = jnp.floor(size + 1e-4)
    return jnp.select(
        [which == Op.POSTERIZE, which == Op.SOLARIZE, which == SOLARIZE_ADD],
        [4 - whole, (255.5 - whole) / 255, whole / 255],
        jnp.where(negative, -size, size),
    )
