"""Blur, sharpness, noise and erasing. What is erased keeps its annotations."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment import _check, _pixels, _random
from jaxdata.augment._backends import settled
from jaxdata.augment._check import NOT_NEGATIVE, BadType, BadValue, Fill, Numbers
from jaxdata.augment._exact import divide, exp, ordered_sum, unfused
from jaxdata.augment._op import Example, get_image, get_intensities, image_op
from jaxdata.augment._pixels import as_rows, blend, bounded, channel_count, is_integer, store, take

_TABLE_STARTS = 1 << 15


@image_op(get_intensities)
def gaussian_blur(x: Example, sigma: ArrayLike, kernel_size: int | None = None) -> Example:
    """Blurs each channel with a deviation of `sigma` pixels, reflecting the image at its edges.

    `kernel_size` is odd. By default it reaches 3 sigma each way, so a traced `sigma` needs it.

    >>> gaussian_blur(jnp.uint8([[0, 0, 100, 0, 0]]), 1, kernel_size=3).tolist()
    [[0, 27, 45, 27, 0]]
    """
    return blur(x, _check.amount("sigma", sigma, x, NOT_NEGATIVE), kernel_width(kernel_size, sigma))


@image_op(get_intensities)
def random_gaussian_blur(
    key: jax.Array,
    x: Example,
    lower: ArrayLike = 0.1,
    upper: ArrayLike = 2.0,
    kernel_size: int | None = None,
) -> Example:
    """Applies `gaussian_blur` with a sigma drawn evenly. By default the kernel is that of `upper`.

    >>> random_gaussian_blur(jax.random.key(0), jnp.uint8([[9, 9, 9]])).tolist()
    [[9, 9, 9]]
    """
    return blur(x, _random.factor(key, "blur", lower, upper, x), kernel_width(kernel_size, upper))


def kernel_width(kernel_size: Any, sigma: ArrayLike, reach: int = 3) -> int:
    if kernel_size is not None:
        if (width := _check.whole("kernel_size", kernel_size, 1)) % 2 == 0:
            raise BadValue(f"kernel_size must be odd, but is {width}. Pass {width + 1}.")
        return width
    if (value := _check.known(sigma)) is None:
        raise BadType(
            "sigma is traced, so it cannot set the kernel's width. Pass kernel_size too: an odd "
            f"integer, about {2 * reach} times the largest sigma."
        )
    return 2 * math.ceil(reach * value) + 1


@functools.partial(jax.jit, static_argnames="taps")
def blur(image: jax.Array, sigma: jax.Array, taps: int) -> jax.Array:
    radius, (height, width), channels = taps // 2, image.shape[:2], channel_count(image)
    distance = np.arange(-radius, radius + 1, dtype=sigma.dtype)
    weights = exp(-0.5 * distance**2 * unfused(divide(1, jnp.maximum(sigma, 0.01) ** 2)))
    total = ordered_sum(lambda i: weights[i], taps)
    weights = settled(unfused(weights * unfused(divide(1, total))))

    def smooth(padded: jax.Array, axis: int, stride: int, length: int) -> jax.Array:
        def term(i: Any) -> jax.Array:
            shifted = jax.lax.dynamic_slice_in_dim(padded, i * stride, length, axis)
            return shifted.astype(sigma.dtype) * weights[i]

        return settled(bounded(ordered_sum(term, taps)))

    rows, columns = (np.pad(np.arange(side), radius, "reflect") for side in (height, width))
    places = jnp.asarray(rows)[:, None] * width + jnp.asarray(columns)[None]
    padded = settled(as_rows(take(settled(image).reshape(height * width, -1), places, 0)))
    result = smooth(smooth(padded, 0, 1, height), 1, channels, width * channels)
    return store(result, image.dtype).reshape(image.shape)


@image_op(get_intensities)
def adjust_sharpness(x: Example, sharpness_factor: ArrayLike) -> Example:
    """Scales each value's distance from a 3x3 smoothing, as Pillow does. Edge pixels are kept.

    >>> int(adjust_sharpness(jnp.pad(jnp.uint8([[130]]), 1), 0)[1, 1])  # 2 would sharpen.
    50
    """
    return sharpen(x, _check.amount("sharpness_factor", sharpness_factor, x))


@image_op(get_intensities)
def random_sharpness(key: jax.Array, x: Example, lower: ArrayLike, upper: ArrayLike) -> Example:
    """Applies `adjust_sharpness` with a factor drawn evenly from `lower`, 0 or more, to `upper`.

    >>> int(random_sharpness(jax.random.key(0), jnp.pad(jnp.uint8([[130]]), 1), 2, 2)[1, 1])
    210
    """
    return sharpen(x, _random.factor(key, "sharpness", lower, upper, x))


@jax.jit
def sharpen(image: jax.Array, factor: jax.Array) -> jax.Array:
    if min(image.shape[:2]) < 3:
        return image
    rows, step = settled(as_rows(image)), channel_count(image)
    down = [slice(i, len(rows) - 2 + i) for i in range(3)]
    across = [slice(i * step, rows.shape[1] - (2 - i) * step) for i in range(3)]
    # Integers add exactly, and floats are scaled first so that they cannot overflow.
    before, after = (1, 1 / 13) if is_integer(image) else (1 / 16, 16 / 13)
    centre = rows[1:-1, step:-step]
    if image.dtype.itemsize == 1:  # Bytes may be added in any order, and this one takes fewest.
        tall = settled(rows[:-2].astype(jnp.int16) + rows[1:-1] + rows[2:])
        near = [tall[:, x] for x in across]
    else:
        values = rows.astype(factor.dtype) * before
        near = [values[y, x] for y in down for x in across]
    total = sum(near, 4 * (centre.astype(near[0].dtype) * before)).astype(factor.dtype)
    inner = settled(blend(centre, bounded(total * after), factor))
    return jax.lax.dynamic_update_slice(rows, inner, (1, step)).reshape(image.shape)


@image_op(get_intensities)
def random_gaussian_noise(key: jax.Array, x: Example, stddev: ArrayLike = 0.1) -> Example:
    """Adds independent normal noise to every value.

    >>> round(float(random_gaussian_noise(jax.random.key(0), jnp.zeros((99, 99)), 3).std()))
    3
    """
    spread = unfused(_check.level("stddev", stddev, x, NOT_NEGATIVE)) * _pixels.full_scale(x)
    return _pixels.add(x, _random.normals(key, "noise", x.shape) * unfused(spread))


@image_op(get_image)
def cutout(x: Example, box: Numbers, *, fill: Fill = 0) -> Example:
    """Fills the pixels whose centres lie in a box (ymin, xmin, ymax, xmax), from 0 to 1.

    >>> cutout(jnp.array([[1, 2, 3, 4]]), (0, 0.25, 1, 0.75)).tolist()
    [[1, 0, 0, 4]]
    """
    corners = jnp.ceil(unfused(_check.box_in_pixels(box, x)) - 0.5)
    return paste(x, _flat(fill, x), corners[:2], corners[2:])


@image_op(get_image)
def random_cutout(key: jax.Array, x: Example, size: Sequence[int], *, fill: Fill = 0) -> Example:
    """Fills a patch centred on any pixel with equal chance, as DeVries and Taylor's Cutout.

    `size` is its (height, width) in pixels, which may be traced. It may overhang the edge.

    >>> int(random_cutout(jax.random.key(0), jnp.ones((3, 3)), (1, 1)).sum())
    8
    """
    sides = _check.finite("size", size)
    if sides.shape not in ((2,), (3,)) or not jnp.issubdtype(sides.dtype, jnp.integer):
        raise BadType(f"size must be integers (height, width), such as (16, 16), but is {size}.")
    if not _check.is_traced(sides):
        _check.size([side or 1 for side in sides.tolist()], x)  # 0 is no change.
    extent = jnp.asarray(sides[:2], jnp.int32)
    centre = jnp.stack([_random.integer(key, f"cutout {i}", x.shape[i]) for i in range(2)])
    start = centre.astype(jnp.int32) - extent // 2
    return paste(x, _flat(fill, x), start, start + extent)


@image_op(get_image)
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

    Its share of the area is drawn evenly from `scale`, and its height over its width from `ratio`,
    evenly in the logarithm. If ten draws all fail to fit, nothing is erased. "noise" is standard
    normal for a float image, which suits a normalized one, and even over an integer one's levels.

    >>> int(random_erasing(jax.random.key(0), jnp.ones((4, 4)), 1, (0.25, 0.25), (1, 1)).sum())
    12
    """
    chosen, scales = _random.chance(key, "erase", p), _check.span("scale", scale, x, _check.AREA)
    low, high = _check.span("ratio", ratio, x, _check.POSITIVE)
    ratios = divide(1, high), divide(1, low)
    start, extent, fits = _random.window(key, "erase", x.shape[:2], scales, ratios, 1)
    is_noise = isinstance(fill, str) and _check.option("fill", fill, ["noise"])
    cover = _noise(key, as_rows(x)) if is_noise else _flat(fill, x)
    return paste(x, cover, start, start + jnp.where(chosen & fits, extent, 0))


@jax.jit
def paste(image: jax.Array, cover: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
    """`image` with `cover`, laid out `as_rows`, from the pixel `start` (y, x) up to `end`."""
    rows, step = as_rows(image), channel_count(image)
    y, x = (jnp.arange(length, dtype=jnp.int32) for length in rows.shape)
    start, end = start.astype(jnp.int32), end.astype(jnp.int32)
    down, across = (y >= start[0]) & (y < end[0]), (x >= start[1] * step) & (x < end[1] * step)
    return jnp.where(down[:, None] & across[None], cover, rows).reshape(image.shape)


def _flat(fill: Any, image: jax.Array) -> jax.Array:
    return _pixels.along_rows(_check.colour(fill, image), image.shape[1])


def _noise(key: jax.Array, rows: jax.Array) -> jax.Array:
    """Each row joins two random runs of a table. A draw for each value takes 70 times as long."""
    (height, width), is_float = rows.shape, jnp.issubdtype(rows.dtype, jnp.floating)
    table = jnp.asarray(_table(_TABLE_STARTS + width, rows.dtype, is_float))
    starts = (_random.fractions(key, "erase noise", (2, height)) * _TABLE_STARTS).astype(jnp.uint32)
    one, other = map(jax.vmap(lambda at: jax.lax.dynamic_slice(table, [at], [width])), starts)
    return (one + other).astype(rows.dtype) if is_float else one ^ other


@functools.lru_cache(maxsize=8)
def _table(count: int, dtype: np.dtype, is_float: bool) -> np.ndarray:
    """Two floats sum to a standard normal one, and two levels' XOR is any level."""
    rng = np.random.RandomState(0)
    if is_float:
        values = rng.standard_normal(count)
        return ((values - values.mean()) / values.std() * 0.5**0.5).astype(np.float32)
    return rng.randint(0, 2 if dtype.kind == "b" else jnp.iinfo(dtype).max + 1, count, dtype)
