"""Perspective warps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import UNIT, Fill, Limits, Mode, WarpMethod, amount, known, shaped
from jaxdata.augment._exact import divide, unfused
from jaxdata.augment._geometry.warp import Canvas, canvas, grid, linear, warp
from jaxdata.augment._image import Example
from jaxdata.augment._op import BadValue, op
from jaxdata.augment._pixels import quotient

_CORNERS = np.array([[0, 0], [0, 1], [1, 1], [1, 0]], np.float32)
_FORM = "the (y, x) of the top left, top right, bottom right and bottom left corners"
_NEAR = Limits(-4, 4, "fractions of the frame", " Divide pixels by [height, width].")


@op
def perspective(
    x: Example,
    corners: ArrayLike,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Moves the picture's four corners, keeping lines straight and the size as it is.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        corners: (4, 2): where the top left, top right, bottom right and bottom left corners go,
            each as (y, x) in fractions of the frame. They must make a convex shape.
        method, mode, fill, mask_fill: As in `affine`.

    >>> perspective(jnp.array([[1, 1, 3, 3]]), [[0, 0], [0, 0.5], [1, 0.5], [1, 0]]).tolist()
    [[1, 3, 0, 0]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    checked = shaped("corners", corners, source.image, (4, 2), _FORM, _NEAR)
    values, mirrored = known(corners), False
    if values is not None:
        dy, dx = (np.roll(values, -1, 0) - values).T
        turns = dy * np.roll(dx, -1) - dx * np.roll(dy, -1)
        if not ((turns > 0).all() or (turns < 0).all()):
            raise BadValue(
                f"corners must make a convex shape, but are {values.tolist()}. Give {_FORM}, in "
                "that order."
            )
        mirrored = bool(turns[0] > 0)
    return _project(source, checked, mirrored)


@op
def random_perspective(
    key: jax.Array,
    x: Example,
    distortion: ArrayLike = 0.5,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `perspective` with each corner moved inwards, as torchvision's RandomPerspective.

    Above a distortion of 0.5 a draw may fold the picture over. Its moves are then cut to 0.5's.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        distortion: From 0 to 1. A corner moves up to half of this along each axis, evenly.
        method, mode, fill, mask_fill: As in `affine`.

    >>> int(random_perspective(jax.random.key(0), jnp.full((9, 9), 7))[4, 4])
    7
    """
    source = canvas(x, method, mode, fill, mask_fill)
    limit = amount("distortion", distortion, source.image, within=UNIT)
    return _project(source, _pull_in(_random.fractions(key, "perspective", (4, 2)), limit))


@jax.jit
def _pull_in(draws: jax.Array, limit: jax.Array) -> jax.Array:
    def corners(limit: jax.Array) -> jax.Array:
        return unfused(unfused(draws * limit) * (0.5 - _CORNERS)) + _CORNERS

    dy, dx = (jnp.roll(corners(limit), -1, 0) - corners(limit)).T
    convex = (unfused(dx * jnp.roll(dy, -1)) - unfused(dy * jnp.roll(dx, -1)) > 1e-3).all()
    return corners(jnp.where(convex, limit, jnp.minimum(limit, 0.5)))


def _project(source: Canvas, corners: jax.Array, mirrored: bool = False) -> Example:
    forward = _homography(corners)
    places = _places(forward, source.image.shape[:2])
    return warp(source, places, functools.partial(_move_points, forward), mirrored=mirrored)


@jax.jit
def _homography(corners: jax.Array) -> jax.Array:
    """The matrix that takes (y, x, 1) from the unit square to `corners` (after Heckbert, 1989)."""

    def cross(a: jax.Array, b: jax.Array) -> jax.Array:
        return unfused(a[0] * b[1]) - unfused(a[1] * b[0])

    origin, right, opposite, below = corners
    skew, up, back = (origin - right) + (opposite - below), right - opposite, below - opposite
    tilt_y = quotient(cross(up, skew), cross(up, back))
    tilt_x = quotient(cross(skew, back), cross(up, back))
    down = below - origin + unfused(tilt_y * below)
    across = right - origin + unfused(tilt_x * right)
    rows = [[down[i], across[i], origin[i]] for i in range(2)]
    return jnp.array([*rows, [tilt_y, tilt_x, jnp.ones_like(tilt_y)]])


@jax.jit
def _move_points(matrix: jax.Array, y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A point beyond the horizon goes far away, rather than back in from the other side.
    depth = jnp.maximum(linear(matrix[2], y, x), 1e-6)
    return quotient(linear(matrix[0], y, x), depth), quotient(linear(matrix[1], y, x), depth)


@functools.partial(jax.jit, static_argnames="frame")
def _places(forward: jax.Array, frame: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    def shifted(rows: int, columns: int) -> jax.Array:
        return jnp.roll(forward.T, (-rows, -columns), (0, 1))

    # The adjugate inverts a homography without a division. In pixels, it leaves the identity exact.
    inverse = unfused(shifted(1, 1) * shifted(2, 2)) - unfused(shifted(1, 2) * shifted(2, 1))
    sides = np.array([*frame, 1])
    inverse *= (sides[:, None] / sides[None]).astype(forward.dtype)
    y, x = (places + 0.5 for places in grid(frame, forward.dtype))
    new_y, new_x, depth = (linear(row, y, x) for row in unfused(inverse))
    reach = divide(1, jnp.where(jnp.abs(depth) > 1e-12, depth, 1e-12))
    return unfused(new_y * reach) - 0.5, unfused(new_x * reach) - 0.5
