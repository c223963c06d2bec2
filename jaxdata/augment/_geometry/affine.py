"""Rotation, translation, scale and shear."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdata.augment import _check, _random
from jaxdata.augment._check import Fill, Limits, Mode, Numbers, WarpMethod
from jaxdata.augment._exact import cos_and_sin, divide, unfused
from jaxdata.augment._geometry.annotations import Points
from jaxdata.augment._geometry.sampling import Canvas, canvas
from jaxdata.augment._geometry.warp import grid, linear, warp
from jaxdata.augment._op import Example, op

_IN_PIXELS = " Divide pixels by the height and the width."
_OFFSET = Limits(-1, 1, "fractions of the frame, from -1 to 1", _IN_PIXELS)
_MAX_OFFSET = Limits(0, 1, "fractions of the frame, from 0 to 1", _IN_PIXELS)
_SHEAR = Limits(-89.9, 89.9, "angles between -90 and 90")
_MAX_SHEAR = Limits(0, 89.9, "angles of 0 or more, below 90")
_SCALE = Limits(1e-6, 1e6, "above 0, within a millionfold of 1")


@op
def affine(
    x: Example,
    degrees: ArrayLike = 0,
    offset: Numbers = (0, 0),
    scale: ArrayLike = 1,
    shear: Numbers = (0, 0),
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Shears, scales and rotates about the centre, then translates, in one resampling.

    The amounts are those of `rotate`, `translate` and `shear`, and a `scale` above 1 enlarges. The
    size is kept, and there is no antialiasing. torchvision's `affine` turns the other way.

    >>> affine(jnp.array([[1, 2], [3, 4]]), degrees=180, offset=(0, 0.5)).tolist()
    [[0, 4], [0, 2]]
    """
    return _given(canvas(x, method, mode, fill, mask_fill), degrees, offset, scale, shear)


@op
def random_affine(
    key: jax.Array,
    x: Example,
    max_degrees: ArrayLike = 0,
    max_offset: Numbers = 0,
    scale: Numbers = (1, 1),
    max_shear: Numbers = 0,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `affine` with each amount drawn evenly and independently.

    `scale` is a range (lower, upper), and the others are the most either way. `max_offset` and
    `max_shear` are one number, or (y, x).

    >>> random_affine(jax.random.key(0), jnp.ones((1, 4)), scale=(2, 3)).round(3).tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    return _drawn(key, "affine", source, max_degrees, max_offset, scale, max_shear)


@op
def rotate(
    x: Example,
    degrees: ArrayLike,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Rotates counter-clockwise about the centre, keeping the size.

    >>> rotate(jnp.array([[1, 2], [3, 4]]), 90).tolist()
    [[2, 4], [1, 3]]
    """
    return _given(canvas(x, method, mode, fill, mask_fill), degrees=degrees)


@op
def random_rotate(
    key: jax.Array,
    x: Example,
    max_degrees: ArrayLike,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `rotate` with an angle drawn evenly from `-max_degrees` to `max_degrees`.

    >>> int(random_rotate(jax.random.key(0), jnp.arange(9).reshape(3, 3), 180)[1, 1])
    4
    """
    return _drawn(key, "rotate", canvas(x, method, mode, fill, mask_fill), degrees=max_degrees)


@op
def translate(
    x: Example,
    offset: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Moves the picture within its frame by (down, right), as fractions of its height and width.

    >>> translate(jnp.array([[1, 2, 3, 4]]), (0, 0.25)).tolist()
    [[0, 1, 2, 3]]
    """
    return _given(canvas(x, method, mode, fill, mask_fill), offset=offset)


@op
def random_translate(
    key: jax.Array,
    x: Example,
    max_offset: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `translate` by up to `max_offset` either way, which is one number or (y, x).

    >>> random_translate(jax.random.key(0), jnp.array([[1, 1]]), 0.3, mode="edge").tolist()
    [[1, 1]]
    """
    return _drawn(key, "translate", canvas(x, method, mode, fill, mask_fill), offset=max_offset)


@op
def shear(
    x: Example,
    degrees: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Slants the picture about its centre by angles (y, x) between -90 and 90, along x first.

    A positive x slides the top to the right, and a positive y slides the left side down.

    >>> shear(jnp.array([[0, 1, 0], [0, 2, 0], [0, 3, 0]]), (0, 45)).tolist()
    [[0, 0, 1], [0, 2, 0], [3, 0, 0]]
    """
    return _given(canvas(x, method, mode, fill, mask_fill), shear=degrees, name="degrees")


@op
def random_shear(
    key: jax.Array,
    x: Example,
    max_degrees: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `shear` by up to `max_degrees` either way, which is one number or (y, x).

    >>> random_shear(jax.random.key(0), jnp.arange(9).reshape(3, 3), (0, 30))[1].tolist()
    [3, 4, 5]
    """
    return _drawn(key, "shear", canvas(x, method, mode, fill, mask_fill), shear=max_degrees)


def _given(
    source: Canvas,
    degrees: Any = 0,
    offset: Any = (0, 0),
    scale: Any = 1,
    shear: Any = (0, 0),
    name: str = "shear",
) -> Example:
    """Checks and applies the amounts of `affine`. `name` is what the op calls its shear."""
    return _apply(
        source,
        _check.amount("degrees", degrees, source.image),
        _check.shaped("offset", offset, (2,), "a pair (y, x)", source.image, _OFFSET),
        _check.amount("scale", scale, source.image, _SCALE),
        _check.shaped(name, shear, (2,), "a pair (y, x)", source.image, _SHEAR),
    )


def _drawn(
    key: jax.Array,
    label: str,
    source: Canvas,
    degrees: Any = 0,
    offset: Any = 0,
    scale: Any = (1, 1),
    shear: Any = 0,
) -> Example:
    def per_axis(name: str, value: Any, within: Limits) -> jax.Array:
        pair = value if _check.numbers(name, value).shape else [value, value]
        return _check.shaped(name, pair, (2,), "one number or a pair (y, x)", source.image, within)

    turn = _check.amount("max_degrees", degrees, source.image, _check.NOT_NEGATIVE)
    slant = per_axis("max_degrees" if label == "shear" else "max_shear", shear, _MAX_SHEAR)
    return _apply(
        source,
        _random.uniform(key, f"{label} angle", -turn, turn),
        _random.uniforms(key, f"{label} offset", per_axis("max_offset", offset, _MAX_OFFSET)),
        _random.uniform(key, f"{label} scale", *_check.span("scale", scale, source.image, _SCALE)),
        _random.uniforms(key, f"{label} shear", slant),
    )


def _apply(source: Canvas, *amounts: jax.Array) -> Example:
    frame = source.image.shape[:2]
    motion = _from_amounts(*amounts, frame)
    return warp(source, places(motion, frame), functools.partial(move_points, motion, frame))


class Motion(NamedTuple):
    """`new = matrix @ old + shift`, for (y, x) in pixels from the centre of the frame."""

    matrix: jax.Array
    inverse: jax.Array
    shift: jax.Array


@functools.partial(jax.jit, static_argnames="frame")
def _from_amounts(degrees: Any, offset: Any, scale: Any, shear: Any, frame: Any) -> Motion:
    cos, sin = cos_and_sin(shear)
    shift = unfused(offset) * jnp.array(frame, offset.dtype)
    return compose(degrees, unfused(divide(sin, cos)), jnp.maximum(scale, _SCALE.lowest), shift)


def compose(degrees: jax.Array, slopes: jax.Array, scale: jax.Array, shift: jax.Array) -> Motion:
    """A shear by the tangents `slopes` (y, x), then a scale, a rotation and a shift."""
    (cos, sin), (slope_y, slope_x) = cos_and_sin(degrees), slopes
    both = 1 + unfused(slope_y * slope_x)
    a, b = unfused(cos * both) + unfused(sin * slope_x), -unfused(cos * slope_y) - sin
    c, d = unfused(sin * both) - unfused(cos * slope_x), cos - unfused(sin * slope_y)
    # Shears and rotations keep areas, so the adjugate is the inverse.
    inverse = jnp.array([[d, -b], [-c, a]]) * unfused(divide(1, scale))
    return Motion(unfused(jnp.array([[a, b], [c, d]]) * scale), unfused(inverse), unfused(shift))


@functools.partial(jax.jit, static_argnames="frame")
def places(motion: Motion, frame: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Where each pixel of the result comes from."""
    middle = (frame[0] - 1) / 2, (frame[1] - 1) / 2
    y, x = grid(frame, motion.shift.dtype)
    y, x = unfused(y - middle[0]) - motion.shift[0], unfused(x - middle[1]) - motion.shift[1]
    rows = [(*row, jnp.asarray(middle[i], y.dtype)) for i, row in enumerate(motion.inverse)]
    return linear(rows[0], y, x), linear(rows[1], y, x)


@functools.partial(jax.jit, static_argnames="frame")
def move_points(motion: Motion, frame: tuple[int, int], y: jax.Array, x: jax.Array) -> Points:
    """Moves fractions of the frame. Adding the change leaves them exact if there is none."""
    (a, b), (c, d) = motion.matrix
    centred = (y - 0.5) * frame[0], (x - 0.5) * frame[1]
    down = linear((a - 1, b, motion.shift[0]), *centred) / frame[0]
    return y + down, x + linear((c, d - 1, motion.shift[1]), *centred) / frame[1]
