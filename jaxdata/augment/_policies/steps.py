"""One step of a policy: any of fifteen ops, chosen and sized by traced numbers.

The ops and their amounts are those of torchvision's RandAugment, and AutoAugment's invert. The five
geometric ops share a branch, since they are one warp.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata.augment._backends import fastest
from jaxdata.augment._colour import adjust, filters, tone
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry import affine
from jaxdata.augment._geometry.annotations import Points, move
from jaxdata.augment._geometry.sampling import Canvas, Sampling, sample
from jaxdata.augment._op import get_pixels
from jaxdata.augment._pixels import bounded


class Op(enum.IntEnum):
    """Each comment gives the meaning of the op's amount."""

    IDENTITY = 0
    SHEAR_X = enum.auto()  # A slope, about the top left corner.
    SHEAR_Y = enum.auto()
    TRANSLATE_X = enum.auto()  # Pixels.
    TRANSLATE_Y = enum.auto()
    ROTATE = enum.auto()  # Degrees.
    BRIGHTNESS = enum.auto()  # The factor, less 1.
    COLOR = enum.auto()
    CONTRAST = enum.auto()
    SHARPNESS = enum.auto()
    POSTERIZE = enum.auto()  # The bits kept.
    SOLARIZE = enum.auto()  # The threshold, as a fraction of white.
    AUTOCONTRAST = enum.auto()
    EQUALIZE = enum.auto()
    INVERT = enum.auto()


def apply(source: Canvas, op: jax.Array, amount: jax.Array, white: jax.Array) -> Canvas:
    """Applies one `Op` to the image, and to its annotations if the op is geometric."""
    image, frame, amount = source.image, source.image.shape[:2], amount.astype(white.dtype)
    result = _apply_to_image(image, op, amount, white, source.sampling(image))

    def move_pixels(pixels: jax.Array, mask: Any) -> jax.Array:
        return _warp_if_geometric(pixels, op, amount, source.sampling(pixels, mask))

    def move_points(y: jax.Array, x: jax.Array) -> Points:
        return affine.move_points(_to_motion(op, amount, frame), frame, y, x)

    x = move(source.x, image, move_pixels, move_points, outline=1, moved=result)
    return source._replace(x=x, image=get_pixels(x))


def rounded(op: jax.Array, amount: jax.Array) -> jax.Array:
    """torchvision translates by whole pixels, rounded towards 0."""
    return jnp.where((op == Op.TRANSLATE_X) | (op == Op.TRANSLATE_Y), jnp.trunc(amount), amount)


@jax.jit
def _apply_to_image(*args: Any) -> jax.Array:
    def switch(*args: Any) -> jax.Array:
        return lax.switch(*_branches(*args))

    def select(*args: Any) -> jax.Array:
        which, options = _branches(*args)
        return lax.select_n(which, *(option() for option in options))

    return bounded(fastest(*args, single=switch, cpu=None, default=select))


def _branches(
    image: jax.Array, op: jax.Array, amount: jax.Array, white: jax.Array, how: Sampling
) -> tuple[jax.Array, list[Callable[[], jax.Array]]]:
    factor = 1 + unfused(amount)
    return jnp.where(op > Op.ROTATE, op - Op.ROTATE + 1, jnp.minimum(op, 1)), [
        lambda: image,
        lambda: _warp(image, op, amount, how),
        lambda: adjust.scale_brightness(image, factor),
        lambda: adjust.scale_saturation(image, factor),
        lambda: adjust.scale_contrast(image, factor),
        lambda: filters.sharpen(image, factor),
        lambda: tone.posterized(image, amount, white),
        lambda: tone.solarized(image, amount * white, white),
        lambda: tone.stretched(image, white),
        lambda: tone.equalized(image, white, op == Op.EQUALIZE),
        lambda: tone.inverted(image, white),
    ]


@jax.jit
def _warp_if_geometric(pixels: jax.Array, op: jax.Array, amount: Any, how: Sampling) -> jax.Array:
    is_geometric = (op >= Op.SHEAR_X) & (op <= Op.ROTATE)
    return lax.cond(is_geometric, lambda: _warp(pixels, op, amount, how), lambda: pixels)


def _warp(pixels: jax.Array, op: jax.Array, amount: jax.Array, how: Sampling) -> jax.Array:
    frame = pixels.shape[:2]
    return sample(pixels, *affine.places(_to_motion(op, amount, frame), frame), how)


@functools.partial(jax.jit, static_argnames="frame")
def _to_motion(op: jax.Array, amount: jax.Array, frame: tuple[int, int]) -> affine.Motion:
    """No motion at all for an op that is not geometric."""

    def only(*ops: Op) -> jax.Array:
        return jnp.where(op == np.array(ops, np.int32), amount, 0)

    slopes = only(Op.SHEAR_Y, Op.SHEAR_X)
    from_corner = unfused(slopes * np.array([frame[1] / 2, frame[0] / 2], amount.dtype))
    shift = only(Op.TRANSLATE_Y, Op.TRANSLATE_X) - from_corner
    return affine.compose(only(Op.ROTATE)[0], slopes, jnp.ones_like(amount), shift)
