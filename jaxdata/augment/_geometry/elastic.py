"""Elastic warps."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import NOT_NEGATIVE, Fill, Mode, WarpMethod, amount, shaped
from jaxdata.augment._colour.filters import blur, kernel_width
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry.border import Border
from jaxdata.augment._geometry.warp import Canvas, canvas, grid, sample, warp
from jaxdata.augment._image import Example
from jaxdata.augment._op import op

_POINTS_ON_A_SIDE = 32
_STEPS = 12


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
    """Takes each pixel from a place near its own.

    Boxes and keypoints need the field inverted, which is done by iteration. That is accurate if
    the displacement changes by well under a pixel from each pixel to the next.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        displacement: (H, W, 2), in pixels: the result at (y, x) is the image at
            `(y, x) + displacement[y, x]`.
        method, mode, fill, mask_fill: As in `affine`.

    >>> elastic(jnp.array([[0.0, 8.0]]), [[[0, 0.25], [0, -0.5]]]).tolist()
    [[2.0, 4.0]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    shape, form = (*source.image.shape[:2], 2), "a move (y, x) for each pixel"
    return _displace(source, shaped("displacement", displacement, source.image, shape, form))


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

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        alpha: The strength: before the blur, moves are drawn evenly up to `alpha / 2` pixels.
        sigma: The blur, in pixels. The moves then have a deviation of about `0.08 * alpha / sigma`.
        kernel_size: As in `gaussian_blur`, but by default it reaches 4 sigma.
        method, mode, fill, mask_fill: As in `affine`.

    >>> random_elastic(jax.random.key(0), jnp.full((1, 3), 7), mode="edge").tolist()
    [[7, 7, 7]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    strength = amount("alpha", alpha, source.image, within=NOT_NEGATIVE)
    spread = amount("sigma", sigma, source.image, within=NOT_NEGATIVE)
    noise = _random.fractions(key, "elastic", (*source.image.shape[:2], 2)) - 0.5
    field = blur(noise.astype(spread.dtype), spread, kernel_width(kernel_size, sigma, reach=4))
    return _displace(source, unfused(field * strength))


def _displace(source: Canvas, field: jax.Array) -> Example:
    y, x = grid(field.shape, field.dtype)
    places = y + field[..., 0], x + field[..., 1]
    return warp(source, places, functools.partial(_move_points, field), _POINTS_ON_A_SIDE)


@jax.jit
def _move_points(field: jax.Array, y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Solves `new + field(new) = old`."""
    if y.size == 0:
        return y, x
    height, width = field.shape[:2]
    old = jnp.stack([y.reshape(1, -1) * height, x.reshape(1, -1) * width], axis=-1) - 0.5
    border = Border("edge", jnp.zeros(2, field.dtype))

    def step(_: ArrayLike, moved: jax.Array) -> jax.Array:
        new = old - moved
        # Going only part of the way also settles where the field is steep.
        return 0.3 * moved + 0.7 * sample(field, new[..., 0], new[..., 1], border, "bilinear")

    moved = lax.fori_loop(1, _STEPS, step, step(0, jnp.zeros_like(old)))
    return y - moved[..., 0].reshape(y.shape) / height, x - moved[..., 1].reshape(x.shape) / width
