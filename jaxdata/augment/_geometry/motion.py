"""Affine motions: from an op's amounts to a matrix, and from the matrix to a warp."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, Limits, amount, per_axis, shaped, span
from jaxdata.augment._exact import cos_and_sin, divide, unfused
from jaxdata.augment._geometry.warp import Canvas, grid, linear, warp
from jaxdata.augment._image import Example

_IN_PIXELS = " Divide pixels by the height and the width."
_OFFSET = Limits(-1, 1, "fractions of the frame, from -1 to 1", _IN_PIXELS)
_MAX_OFFSET = Limits(0, 1, "fractions of the frame, from 0 to 1", _IN_PIXELS)
_SHEAR = Limits(-89.9, 89.9, "angles between -90 and 90")
_MAX_SHEAR = Limits(0, 89.9, "angles of 0 or more, below 90")
_SCALE = Limits(1e-6, 1e6, "above 0, within a millionfold of 1")


class Motion(NamedTuple):
    """`new = matrix @ old + shift`, for (y, x) in pixels from the centre of the frame."""

    matrix: jax.Array
    inverse: jax.Array
    shift: jax.Array


def apply_given(
    source: Canvas,
    degrees: Any = 0,
    offset: Any = (0, 0),
    scale: Any = 1,
    shear: Any = (0, 0),
    name: str = "shear",
) -> Example:
    """Checks and applies the amounts of `affine`. `name` is what the op calls its shear."""
    image = source.image
    degrees, scale = amount("degrees", degrees, image), amount("scale", scale, image, within=_SCALE)
    offset = shaped("offset", offset, image, (2,), "a pair (y, x)", _OFFSET)
    shear = shaped(name, shear, image, (2,), "a pair (y, x)", _SHEAR)
    return _apply(source, _from_amounts(degrees, offset, scale, shear, image.shape[:2]))


def apply_random(
    key: jax.Array,
    label: str,
    source: Canvas,
    max_degrees: Any = 0,
    max_offset: Any = 0,
    scale: Any = (1, 1),
    max_shear: Any = 0,
    name: str = "max_shear",
) -> Example:
    """Checks and applies the amounts of `random_affine`."""
    image = source.image
    turn = amount("max_degrees", max_degrees, image, within=NOT_NEGATIVE)
    offset = per_axis("max_offset", max_offset, image, _MAX_OFFSET)
    shear = per_axis(name, max_shear, image, _MAX_SHEAR)
    drawn = _from_amounts(
        _random.uniform(key, f"{label} angle", -turn, turn),
        _random.uniforms(key, f"{label} offset", offset),
        _random.uniform(key, f"{label} scale", *span("scale", scale, image, _SCALE)),
        _random.uniforms(key, f"{label} shear", shear),
        image.shape[:2],
    )
    return _apply(source, drawn)


def compose(degrees: jax.Array, slopes: jax.Array, scale: jax.Array, shift: jax.Array) -> Motion:
    """A shear by the tangents `slopes` (y, x), then a scale, a rotation and a shift."""
    cos, sin = cos_and_sin(degrees)
    slope_y, slope_x = slopes
    both = 1 + unfused(slope_y * slope_x)
    a, b = unfused(cos * both) + unfused(sin * slope_x), -unfused(cos * slope_y) - sin
    c, d = unfused(sin * both) - unfused(cos * slope_x), cos - unfused(sin * slope_y)
    # Shears and rotations keep areas, so the adjugate is the inverse.
    matrix, inverse = jnp.array([[a, b], [c, d]]), jnp.array([[d, -b], [-c, a]])
    return Motion(
        unfused(matrix * scale), unfused(inverse * unfused(divide(1, scale))), unfused(shift)
    )


@functools.partial(jax.jit, static_argnames="frame")
def places(motion: Motion, frame: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Where each pixel of the result comes from."""
    middle = (frame[0] - 1) / 2, (frame[1] - 1) / 2
    y, x = grid(frame, motion.shift.dtype)
    y, x = unfused(y - middle[0]) - motion.shift[0], unfused(x - middle[1]) - motion.shift[1]
    rows = [(*row, jnp.asarray(middle[i], y.dtype)) for i, row in enumerate(motion.inverse)]
    return linear(rows[0], y, x), linear(rows[1], y, x)


@functools.partial(jax.jit, static_argnames="frame")
def move_points(
    motion: Motion, frame: tuple[int, int], y: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves fractions of the frame. Adding the change leaves them exact if there is none."""
    (a, b), (c, d) = motion.matrix
    down, across = (y - 0.5) * frame[0], (x - 0.5) * frame[1]
    return (
        y + linear((a - 1, b, motion.shift[0]), down, across) / frame[0],
        x + linear((c, d - 1, motion.shift[1]), down, across) / frame[1],
    )


@functools.partial(jax.jit, static_argnames="frame")
def _from_amounts(
    degrees: jax.Array,
    offset: jax.Array,
    scale: jax.Array,
    shear: jax.Array,
    frame: tuple[int, int],
) -> Motion:
    cos, sin = cos_and_sin(shear)
    slopes = unfused(divide(sin, cos))
    shift = unfused(offset) * jnp.array(frame, offset.dtype)
    return compose(degrees, slopes, jnp.maximum(scale, _SCALE.lowest), shift)


def _apply(source: Canvas, motion: Motion) -> Example:
    frame = source.image.shape[:2]
    return warp(source, places(motion, frame), functools.partial(move_points, motion, frame))
