"""Cutout and random erasing. They cover part of the image, and leave annotations as they are."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    AREA,
    POSITIVE,
    Fill,
    Numbers,
    amounts,
    box_in_frame,
    fill_colour,
    height_and_width,
    option,
    span,
)
from jaxdata.augment._exact import divide, unfused
from jaxdata.augment._image import Example, get_image, with_image
from jaxdata.augment._op import BadType, describe, is_traced, op
from jaxdata.augment._pixels import along_rows, as_rows, channel_count

_TABLE_STARTS = 1 << 15


@op
def cutout(x: Example, box: Numbers, *, fill: Fill = 0) -> Example:
    """Fills the pixels whose centres lie in a box. The shape and dtype are kept.

    Args:
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        box: (ymin, xmin, ymax, xmax), from 0 to 1.
        fill: A scalar, or one for each channel. For an integer image, a fraction of full scale.

    >>> cutout(jnp.array([[1, 2, 3, 4]]), (0, 0.25, 1, 0.75)).tolist()
    [[1, 0, 0, 4]]
    """
    image = get_image(x)
    corners = box_in_frame(box, image)
    corners = jnp.ceil(unfused(corners * np.array(image.shape[:2] * 2, corners.dtype)) - 0.5)
    return with_image(x, paste(image, _flat(fill, image), corners[:2], corners[2:]))


@op
def random_cutout(key: jax.Array, x: Example, size: Sequence[int], *, fill: Fill = 0) -> Example:
    """Fills a patch centred on any pixel with equal chance, as DeVries and Taylor's Cutout.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        size: The patch's (height, width) in pixels, which may be traced. It may overhang the edge.
        fill: As in `cutout`.

    >>> int(random_cutout(jax.random.key(0), jnp.ones((3, 3)), (1, 1)).sum())
    8
    """
    image = get_image(x)
    extent = _patch_size(size, image)
    centre = jnp.stack([_random.integer(key, f"cutout {i}", image.shape[i]) for i in range(2)])
    start = centre.astype(jnp.int32) - extent // 2
    return with_image(x, paste(image, _flat(fill, image), start, start + extent))


@op
def random_erasing(
    key: jax.Array,
    x: Example,
    p: ArrayLike = 0.5,
    scale: Numbers = (0.02, 0.33),
    ratio: Numbers = (0.3, 3.3),
    *,
    fill: Fill | Literal["noise"] = 0,
) -> Example:
    """With probability `p`, fills a window drawn as torchvision's RandomErasing does.

    If ten draws all fail to fit inside the image, nothing is erased.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image, or a dict with one under "image".
        p: A scalar from 0 to 1.
        scale: The range of the window's share of the area, drawn evenly.
        ratio: The range of its height over its width, drawn evenly in the logarithm.
        fill: As in `cutout`, or "noise": standard normal for a float image, which suits a
            normalized one, and even over the levels for an integer image.

    >>> int(random_erasing(jax.random.key(0), jnp.ones((4, 4)), 1, (0.25, 0.25), (1, 1)).sum())
    12
    """
    image = get_image(x)
    chosen = _random.chance(key, "erase", p)
    scales, (low, high) = span("scale", scale, image, AREA), span("ratio", ratio, image, POSITIVE)
    ratios = divide(1, high), divide(1, low)
    start, extent, fits = _random.window(key, "erase", image.shape[:2], scales, ratios, 1)
    if isinstance(fill, str):
        option("fill", fill, ["noise"])
        cover = _noise(key, as_rows(image))
    else:
        cover = _flat(fill, image)
    return with_image(x, paste(image, cover, start, start + jnp.where(chosen & fits, extent, 0)))


@jax.jit
def paste(image: jax.Array, cover: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
    """`image` with `cover`, laid out `as_rows`, from the pixel `start` (y, x) up to `end`."""
    rows, step = as_rows(image), channel_count(image)
    y, x = (jnp.arange(length, dtype=jnp.int32) for length in rows.shape)
    start, end = start.astype(jnp.int32), end.astype(jnp.int32)
    down, across = (y >= start[0]) & (y < end[0]), (x >= start[1] * step) & (x < end[1] * step)
    return jnp.where(down[:, None] & across[None], cover, rows).reshape(image.shape)


def _patch_size(size: Sequence[int], image: jax.Array) -> jax.Array:
    sides = amounts("size", size)
    if sides.shape not in ((2,), (3,)) or not jnp.issubdtype(sides.dtype, jnp.integer):
        raise BadType(
            f"size must be integers (height, width), such as (16, 16), but is {describe(size)}."
        )
    if not is_traced(sides):
        height_and_width([side or 1 for side in sides.tolist()], image)  # 0 is no change.
    return jnp.asarray(sides[:2], jnp.int32)


def _flat(fill: Fill, image: jax.Array) -> jax.Array:
    return along_rows(fill_colour(fill, image), image.shape[1])


def _noise(key: jax.Array, rows: jax.Array) -> jax.Array:
    """Each row joins two random runs of a table. A draw for each value takes 70 times as long."""
    (height, width), is_float = rows.shape, jnp.issubdtype(rows.dtype, jnp.floating)
    table = jnp.asarray(_table(_TABLE_STARTS + width, rows.dtype, is_float))
    starts = (_random.fractions(key, "erase noise", (2, height)) * _TABLE_STARTS).astype(jnp.uint32)
    one, other = map(jax.vmap(lambda at: jax.lax.dynamic_slice(table, [at], [width])), starts)
    if is_float:
        return (one + other).astype(rows.dtype)
    return one ^ other


@functools.lru_cache(maxsize=8)
def _table(count: int, dtype: np.dtype, is_float: bool) -> np.ndarray:
    """Two floats sum to a standard normal one, and two levels' XOR is any level."""
    rng = np.random.RandomState(0)
    if is_float:
        values = rng.standard_normal(count)
        return ((values - values.mean()) / values.std() * 0.5**0.5).astype(np.float32)
    return rng.randint(0, 2 if dtype.kind == "b" else jnp.iinfo(dtype).max + 1, count, dtype)
