"""Cuts out a window, which may reach beyond the image: the engine of crops and padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata._fields import Field
from jaxdata.augment._annotations import move
from jaxdata.augment._border import Border, Edges, look_up
from jaxdata.augment._forms import settled
from jaxdata.augment._image import Example
from jaxdata.augment._pixels import along_rows, as_rows, channel_count

Offset = int | jax.Array
# Pixels ((above, below), (before, after)).
Reach = tuple[tuple[int, int], tuple[int, int]]

# On a CPU, a gather is the faster way for a small image, and copying whole rows for a large one.
_WORTH_COPYING = 20_000


def window(
    x: Example,
    image: jax.Array,
    top: Offset,
    left: Offset,
    size: tuple[int, int],
    edges: Edges | None = None,
    *,
    reach: Reach | None = None,
    keeps_frame: bool = False,
) -> Example:
    """The part of `x` of `size` from (top, left) on. Without `edges`, it must lie in the image.

    `reach` is how far beyond each edge a window with traced offsets can lie, if that is known.
    """
    if isinstance(top, int) and isinstance(left, int):
        below, after = top + size[0] - image.shape[0], left + size[1] - image.shape[1]
        reach = (max(-top, 0), max(below, 0)), (max(-left, 0), max(after, 0))

    def move_points(y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (
            y * (image.shape[0] / size[0]) - jnp.asarray(top, y.dtype) / size[0],
            x * (image.shape[1] / size[1]) - jnp.asarray(left, x.dtype) / size[1],
        )

    def cut(pixels: jax.Array, mask: Field | None) -> jax.Array:
        if edges and reach and edges.mode == "constant" and pixels.size >= _WORTH_COPYING:
            framed = _framed(pixels, edges.around(pixels, mask).fill, reach)
            return _inner(framed, top + reach[0][0], left + reach[1][0], size)
        if edges:
            return _overhanging(pixels, top, left, size, edges.around(pixels, mask))
        if isinstance(top, int) and isinstance(left, int):
            return pixels[top : top + size[0], left : left + size[1]]
        return _inner(pixels, top, left, size)

    return move(x, image, cut, move_points, keeps_frame=keeps_frame)


@functools.partial(jax.jit, static_argnames="size")
def _inner(pixels: jax.Array, top: jax.Array, left: jax.Array, size: tuple[int, int]) -> jax.Array:
    channels = channel_count(pixels)
    start = top.astype(jnp.uint32), left.astype(jnp.uint32) * np.uint32(channels)
    rows = lax.dynamic_slice(as_rows(pixels), start, (size[0], size[1] * channels))
    return rows.reshape(*size, *pixels.shape[2:])


@functools.partial(jax.jit, static_argnames="size")
def _overhanging(
    pixels: jax.Array, top: jax.Array, left: jax.Array, size: tuple[int, int], border: Border
) -> jax.Array:
    rows, columns = (jnp.arange(side, dtype=jnp.int32) for side in size)
    return look_up(pixels, (rows + top)[:, None], (columns + left)[None], border)


@functools.partial(jax.jit, static_argnames="reach")
def _framed(pixels: jax.Array, fill: jax.Array, reach: Reach) -> jax.Array:
    def block(height: int, width: int) -> jax.Array:
        return jnp.broadcast_to(along_rows(fill, width), (height, width * len(fill)))

    (above, below), (before, after) = reach
    height, width = len(pixels), before + pixels.shape[1] + after
    middle = jnp.hstack([block(height, before), as_rows(pixels), block(height, after)])
    rows = settled(jnp.vstack([block(above, width), middle, block(below, width)]))
    return rows.reshape(len(rows), width, *pixels.shape[2:])
