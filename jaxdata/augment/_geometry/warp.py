"""Perspective and elastic warps, and what the affine ones share with them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _check, _random
from jaxdata.augment._check import Fill, Mode, WarpMethod
from jaxdata.augment._colour.filters import blur, kernel_width
from jaxdata.augment._exact import divide, unfused
from jaxdata.augment._geometry.annotations import PointMap, Points, move
from jaxdata.augment._geometry.sampling import Canvas, Sampling, canvas, sample
from jaxdata.augment._op import Example, op
from jaxdata.augment._pixels import quotient

_CORNERS = np.array([[0, 0], [0, 1], [1, 1], [1, 0]], np.float32)
_FORM = "the (y, x) of the top left, top right, bottom right and bottom left corners"
_NEAR = _check.Limits(-4, 4, "fractions of the frame", " Divide pixels by [height, width].")
_POINTS_ON_A_SIDE, _STEPS = 32, 12


def warp(source: Canvas, places: Points, points: PointMap, outline: int = 1, **more: Any) -> Any:
    """Takes each pixel of the result from its entry in `places`, two (H, W) arrays."""

    def sampled(pixels: jax.Array, mask: Any) -> jax.Array:
        return sample(pixels, *places, source.sampling(pixels, mask))

    return move(source.x, source.image, sampled, points, outline=outline, **more)


def grid(frame: tuple[int, ...], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The places of the rows, (H, 1), and of the columns, (1, W)."""
    return jnp.arange(frame[0], dtype=dtype)[:, None], jnp.arange(frame[1], dtype=dtype)[None]


def linear(row: Any, y: jax.Array, x: jax.Array) -> jax.Array:
    """One row (a, b, c) of a matrix, applied to (y, x, 1)."""
    return (unfused(row[0] * y) + unfused(row[2])) + unfused(row[1] * x)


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

    `corners` is (4, 2): where the top left, top right, bottom right and bottom left ones go, each
    as (y, x) in fractions of the frame. They must make a convex shape.

    >>> perspective(jnp.array([[1, 1, 3, 3]]), [[0, 0], [0, 0.5], [1, 0.5], [1, 0]]).tolist()
    [[1, 3, 0, 0]]
    """
    source, mirrored = canvas(x, method, mode, fill, mask_fill), False
    checked = _check.shaped("corners", corners, (4, 2), _FORM, source.image, _NEAR)
    if (values := _check.known(corners)) is not None:
        dy, dx = (np.roll(values, -1, 0) - values).T
        turns = dy * np.roll(dx, -1) - dx * np.roll(dy, -1)
        if not (mirrored := bool((turns > 0).all())) and not (turns < 0).all():
            problem = f"corners must make a convex shape, but are {values.tolist()}"
            raise _check.BadValue(f"{problem}. Give {_FORM}, in that order.")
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

    `distortion` is from 0 to 1, and a corner moves up to half of it along each axis. Above 0.5 a
    draw may fold the picture over. Its moves are then cut to those of 0.5.

    >>> int(random_perspective(jax.random.key(0), jnp.full((9, 9), 7))[4, 4])
    7
    """
    source = canvas(x, method, mode, fill, mask_fill)
    limit = _check.amount("distortion", distortion, source.image, _check.UNIT)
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
    return warp(source, places, functools.partial(_project_points, forward), mirrored=mirrored)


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
def _project_points(matrix: jax.Array, y: jax.Array, x: jax.Array) -> Points:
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


@op
def elastic(
    x: Example,
    displacement: ArrayLike,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Takes the pixel at (y, x) from `(y, x) + displacement[y, x]`, which is (H, W, 2) in pixels.

    Boxes and keypoints need the field inverted, which is done by iteration. That is accurate if
    the displacement changes by well under a pixel from each pixel to the next.

    >>> elastic(jnp.array([[0.0, 8.0]]), [[[0, 0.25], [0, -0.5]]]).tolist()
    [[2.0, 4.0]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    shape, form = (*source.image.shape[:2], 2), "a move (y, x) for each pixel"
    return _displace(source, _check.shaped("displacement", displacement, shape, form, source.image))


@op
def random_elastic(
    key: jax.Array,
    x: Example,
    alpha: ArrayLike = 50.0,
    sigma: ArrayLike = 5.0,
    kernel_size: int | None = None,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `elastic` with blurred noise, as torchvision's ElasticTransform.

    Moves are drawn evenly up to `alpha / 2` pixels, and blurred as in `gaussian_blur`, but by
    default to 4 sigma. They then have a deviation of about `0.08 * alpha / sigma`.

    >>> random_elastic(jax.random.key(0), jnp.full((1, 3), 7), mode="edge").tolist()
    [[7, 7, 7]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    strength = _check.amount("alpha", alpha, source.image, _check.NOT_NEGATIVE)
    spread = _check.amount("sigma", sigma, source.image, _check.NOT_NEGATIVE)
    noise = _random.fractions(key, "elastic", (*source.image.shape[:2], 2)) - 0.5
    field = blur(noise.astype(spread.dtype), spread, kernel_width(kernel_size, sigma, reach=4))
    return _displace(source, unfused(field * strength))


def _displace(source: Canvas, field: jax.Array) -> Example:
    y, x = grid(field.shape, field.dtype)
    places = y + field[..., 0], x + field[..., 1]
    return warp(source, places, functools.partial(_displace_points, field), _POINTS_ON_A_SIDE)


@jax.jit
def _displace_points(field: jax.Array, y: jax.Array, x: jax.Array) -> Points:
    """Solves `new + field(new) = old`."""
    if y.size == 0:
        return y, x
    (height, width), how = field.shape[:2], Sampling("bilinear", "edge", jnp.zeros(2, field.dtype))
    old = jnp.stack([y.reshape(1, -1) * height, x.reshape(1, -1) * width], axis=-1) - 0.5

    def step(_: ArrayLike, moved: jax.Array) -> jax.Array:
        # Going only part of the way also settles where the field is steep.
        return 0.3 * moved + 0.7 * sample(field, *jnp.unstack(old - moved, axis=-1), how)

    moved = jax.lax.fori_loop(1, _STEPS, step, step(0, jnp.zeros_like(old)))
    return y - moved[..., 0].reshape(y.shape) / height, x - moved[..., 1].reshape(x.shape) / width
