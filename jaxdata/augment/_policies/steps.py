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

from jaxdata._image_fields import Annotation
from jaxdata.augment._backends import fastest
from jaxdata.augment._colour.filters import sharpen
from jaxdata.augment._colour.histogram import equalized, stretched
from jaxdata.augment._colour.jitter import scale_brightness, scale_contrast, scale_saturation
from jaxdata.augment._colour.tone import inverted, posterized, solarized
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry import motion
from jaxdata.augment._geometry.annotations import move
from jaxdata.augment._geometry.border import Border
from jaxdata.augment._geometry.warp import Canvas, sample
from jaxdata.augment._image import get_pixels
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
    image, frame = source.image, source.image.shape[:2]
    result = apply_to_image(image, op, amount, white, *source.sampling(image))

    def move_pixels(pixels: jax.Array, mask: Annotation | None) -> jax.Array:
        return _warp_if_geometric(pixels, op, amount, *source.sampling(pixels, mask))

    def move_points(y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return motion.move_points(_to_motion(op, amount, frame), frame, y, x)

    x = move(source.x, image, move_pixels, move_points, keeps_frame=False, outline=1, moved=result)
    return source._replace(x=x, image=get_pixels(x))


@functools.partial(jax.jit, static_argnames="method")
def apply_to_image(
    image: jax.Array,
    op: jax.Array,
    amount: jax.Array,
    white: jax.Array,
    border: Border,
    method: str,
) -> jax.Array:
    def branches(
        image: jax.Array, op: jax.Array, amount: jax.Array, white: jax.Array, border: Border
    ) -> tuple[jax.Array, list[Callable[[], jax.Array]]]:
        factor = 1 + unfused(amount)
        return jnp.where(op > Op.ROTATE, op - Op.ROTATE + 1, jnp.minimum(op, 1)), [
            lambda: image,
            lambda: _warp(image, op, amount, border, method),
            lambda: scale_brightness(image, factor),
            lambda: scale_saturation(image, factor),
            lambda: scale_contrast(image, factor),
            lambda: sharpen(image, factor),
            lambda: posterized(image, amount, white),
            lambda: solarized(image, amount * white, white),
            lambda: stretched(image, white),
            lambda: equalized(image, white, op == Op.EQUALIZE),
            lambda: inverted(image, white),
        ]

    def switch(*args: Any) -> jax.Array:
        return lax.switch(*branches(*args))

    def select(*args: Any) -> jax.Array:
        which, options = branches(*args)
        return lax.select_n(which, *(option() for option in options))

    result = fastest(image, op, amount, white, border, single=switch, cpu=None, default=select)
    return bounded(result)


def rounded(op: jax.Array, amount: jax.Array) -> jax.Array:
    """torchvision translates by whole pixels, rounded towards 0."""
    return jnp.where((op == Op.TRANSLATE_X) | (op == Op.TRANSLATE_Y), jnp.trunc(amount), amount)


def _is_geometric(op: jax.Array) -> jax.Array:
    return (op >= Op.SHEAR_X) & (op <= Op.ROTATE)


@functools.partial(jax.jit, static_argnames="method")
def _warp_if_geometric(
    pixels: jax.Array, op: jax.Array, amount: jax.Array, border: Border, method: str
) -> jax.Array:
    return lax.cond(
        _is_geometric(op), lambda: _warp(pixels, op, amount, border, method), lambda: pixels
    )


def _warp(
    pixels: jax.Array, op: jax.Array, amount: jax.Array, border: Border, method: str
) -> jax.Array:
    frame = pixels.shape[:2]
    return sample(pixels, *motion.places(_to_motion(op, amount, frame), frame), border, method)


@functools.partial(jax.jit, static_argnames="frame")
def _to_motion(op: jax.Array, amount: jax.Array, frame: tuple[int, int]) -> motion.Motion:
    """No motion at all for an op that is not geometric."""

    def only(*ops: Op) -> jax.Array:
        return jnp.where(op == np.array(ops, np.int32), amount, 0)

    slopes = only(Op.SHEAR_Y, Op.SHEAR_X)
    from_corner = unfused(slopes * np.array([frame[1] / 2, frame[0] / 2], amount.dtype))
    shift = only(Op.TRANSLATE_Y, Op.TRANSLATE_X) - from_corner
    return motion.compose(only(Op.ROTATE)[0], slopes, jnp.ones_like(amount), shift)
