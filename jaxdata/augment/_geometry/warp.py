"""Samples an image at any places: the engine of affine, perspective and elastic warps.

Places are (y, x) in pixels, with whole numbers at the pixels' centres.
"""

import functools
import itertools
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._image_fields import Annotation
from jaxdata.augment._arguments import WarpMethod, option
from jaxdata.augment._backends import settled
from jaxdata.augment._exact import ordered_sum, unfused
from jaxdata.augment._geometry.annotations import PointMap, move
from jaxdata.augment._geometry.border import Border, Edges, borders, reader
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._pixels import store, work_dtype

# Far beyond any image, and small enough for int32.
_FAR = 2.0**30
PILLOWS = {"bilinear": "Pillow's bilinear", "bicubic": "Pillow's bicubic"}
"""Methods that blend no fill into the edge of the image."""


class Canvas(NamedTuple):
    """An op's input, and how to sample it."""

    x: Example
    image: jax.Array
    method: str
    edges: Edges

    def sampling(self, pixels: jax.Array, mask: Annotation | None = None) -> tuple[Border, str]:
        return self.edges.around(pixels, mask), "nearest" if mask else self.method


def canvas(x: Example, method: str, mode: str, fill: Any, mask_fill: Any) -> Canvas:
    image = get_image(x)
    option("method", method, get_args(WarpMethod))
    return Canvas(x, image, method, borders(image, mode, fill, mask_fill))


def warp(
    source: Canvas,
    places: tuple[jax.Array, jax.Array],
    move_points: PointMap,
    outline: int = 1,
    mirrored: bool = False,
) -> Example:
    """Takes each pixel of the result from its entry in `places`, two (H, W) arrays."""

    def sampled(pixels: jax.Array, mask: Annotation | None) -> jax.Array:
        return sample(pixels, *places, *source.sampling(pixels, mask))

    x, image = source.x, source.image
    return move(
        x, image, sampled, move_points, keeps_frame=False, outline=outline, mirrored=mirrored
    )


@functools.partial(jax.jit, static_argnames="method")
def sample(pixels: jax.Array, y: jax.Array, x: jax.Array, border: Border, method: str) -> jax.Array:
    """The pixels at (y, x), which have two axes each."""
    y, x = jnp.clip(y, -_FAR, _FAR), jnp.clip(x, -_FAR, _FAR)
    if method in PILLOWS.values():
        return _as_pillow(pixels, y, x, border.fill, method == PILLOWS["bicubic"])
    read, shape = reader(pixels, border), (*y.shape, *pixels.shape[2:])
    if method == "nearest":
        # Ties all go one way, or a shift of half a pixel would drop every second column.
        return read(jnp.floor(y + 0.5002), jnp.floor(x + 0.5002)).reshape(shape)
    y, x = settled(y), settled(x)
    top, left = jnp.floor(y), jnp.floor(x)
    down, across = (1 - (y - top), y - top), (1 - (x - left), x - left)

    def corner(i: int) -> jax.Array:
        weight = unfused(down[i // 2] * across[i % 2]).astype(work_dtype(pixels))
        return read(top + i // 2, left + i % 2).astype(weight.dtype) * weight[..., None]

    return settled(store(unfused(ordered_sum(corner, 4)), pixels.dtype)).reshape(shape)


def _as_pillow(
    pixels: jax.Array, y: jax.Array, x: jax.Array, fill: jax.Array, cubic: bool
) -> jax.Array:
    def taps(places: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        first = jnp.floor(places)
        t = (places - first).astype(work_dtype(pixels))
        if not cubic:
            return [(first, 1 - t), (first + 1, t)]
        u, bend = 1 - t, unfused(t * (1 - t))  # Keys' kernel, with a = -1.
        weights = -bend * u, u * (1 + bend), t * (1 + bend), -bend * t
        return [(first + i, unfused(weight)) for i, weight in enumerate(weights, -1)]

    y, x = settled(y), settled(x)
    read, terms = reader(pixels, Border("edge", fill)), [*itertools.product(taps(y), taps(x))]

    def term(i: int) -> jax.Array:
        (row, down), (column, across) = terms[i]
        return read(row, column).astype(down.dtype) * unfused(down * across)[..., None]

    values = store(unfused(ordered_sum(term, len(terms))), pixels.dtype)
    inside = (y >= -0.5) & (y < pixels.shape[0] - 0.5) & (x >= -0.5) & (x < pixels.shape[1] - 0.5)
    values = jnp.where(inside[..., None], values, fill[None, None])
    return settled(values).reshape(*y.shape, *pixels.shape[2:])


def grid(frame: tuple[int, ...], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The places of the rows, (H, 1), and of the columns, (1, W)."""
    return jnp.arange(frame[0], dtype=dtype)[:, None], jnp.arange(frame[1], dtype=dtype)[None]


def linear(row: Any, y: jax.Array, x: jax.Array) -> jax.Array:
    """One row (a, b, c) of a matrix, applied to (y, x, 1)."""
    return (unfused(row[0] * y) + unfused(row[2])) + unfused(row[1] * x)
