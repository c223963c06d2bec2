"""Reads an image at any places, within its edges or beyond them.

Places are (y, x) in pixels, with whole numbers at the pixels' centres.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._image_fields import Annotation
from jaxdata.augment import _check
from jaxdata.augment._backends import settled
from jaxdata.augment._exact import ordered_sum, unfused
from jaxdata.augment._op import Example, get_image
from jaxdata.augment._pixels import channel_count, store, take, work_dtype

# Far beyond any image, and small enough for int32.
_FAR = 2.0**30
PILLOWS = {"bilinear": "Pillow's bilinear", "bicubic": "Pillow's bicubic"}
"""Methods that blend no fill into the edge of the image."""


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["fill"], meta_fields=["method", "mode"]
)
@dataclasses.dataclass(frozen=True)
class Sampling:
    method: str
    mode: str
    fill: jax.Array
    """Of shape (C,), in the dtype of the pixels."""


class Canvas(NamedTuple):
    """An op's input, and the arguments from which each array that it moves gets its `Sampling`."""

    x: Example
    image: jax.Array
    method: str = "nearest"
    mode: str = "constant"
    fill: Any = 0
    mask_fill: Any = 0

    def sampling(self, pixels: jax.Array, mask: Annotation | None = None) -> Sampling:
        if mask is None:
            return Sampling(self.method, self.mode, _check.colour(self.fill, pixels))
        label = _check.numbers("mask_fill", self.mask_fill if mask.holds_labels else 0)
        value = _check.known(label)
        if value is not None and not jnp.issubdtype(pixels.dtype, jnp.floating):
            with np.errstate(invalid="ignore"):
                if value.astype(pixels.dtype) != value:
                    raise _check.BadValue(
                        f"mask_fill is {value:g}, which a mask of dtype {pixels.dtype} cannot "
                        "hold. Choose another value, or widen the mask."
                    )
        return Sampling("nearest", self.mode, jnp.full(channel_count(pixels), label, pixels.dtype))


def canvas(x: Example, method: str, mode: str, fill: Any, mask_fill: Any) -> Canvas:
    image = get_image(x)
    _check.option("method", method, get_args(_check.WarpMethod))
    _check.option("mode", mode, get_args(_check.Mode))
    for name, value in (("fill", fill), ("mask_fill", mask_fill)):
        values = _check.known(_check.numbers(name, value))
        if mode != "constant" and values is not None and values.any():
            raise _check.BadValue(f"{name} has no effect with mode={mode!r}. Drop one of the two.")
    if shape := _check.numbers("mask_fill", mask_fill).shape:
        raise _check.BadValue(f"mask_fill must be one number, but has shape {shape}.")
    _check.colour(fill, image)  # A wrong one is an error even where the op fills nothing.
    return Canvas(x, image, method, mode, fill, mask_fill)


@jax.jit
def sample(pixels: jax.Array, y: jax.Array, x: jax.Array, how: Sampling) -> jax.Array:
    """The pixels at (y, x), which have two axes each."""
    y, x = jnp.clip(y, -_FAR, _FAR), jnp.clip(x, -_FAR, _FAR)
    shape, as_pillow = (*y.shape, *pixels.shape[2:]), how.method in PILLOWS.values()
    read = _reader(pixels, "edge" if as_pillow else how.mode, how.fill)
    if how.method == "nearest":
        # Ties all go one way, or a shift of half a pixel would drop every second column.
        return read(jnp.floor(y + 0.5002), jnp.floor(x + 0.5002)).reshape(shape)
    y, x = settled(y), settled(x)
    terms = [*itertools.product(_taps(y, how.method), _taps(x, how.method))]

    def term(i: int) -> jax.Array:
        (row, down), (column, across) = terms[i]
        weight = unfused(down * across).astype(work_dtype(pixels))
        return read(row, column).astype(weight.dtype) * weight[..., None]

    values = store(unfused(ordered_sum(term, len(terms))), pixels.dtype)
    if as_pillow:
        inside = (y >= -0.5) & (y < len(pixels) - 0.5) & (x >= -0.5) & (x < pixels.shape[1] - 0.5)
        values = jnp.where(inside[..., None], values, how.fill[None, None])
    return settled(values).reshape(shape)


def _taps(places: jax.Array, method: str) -> list[tuple[jax.Array, jax.Array]]:
    first = jnp.floor(places)
    t = places - first
    if method != PILLOWS["bicubic"]:
        return [(first, 1 - t), (first + 1, t)]
    u, bend = 1 - t, unfused(t * (1 - t))  # Keys' kernel, with a = -1.
    weights = -bend * u, u * (1 + bend), t * (1 + bend), -bend * t
    return [(first + i, unfused(weight)) for i, weight in enumerate(weights, -1)]


def _reader(pixels: jax.Array, mode: str, fill: jax.Array) -> Callable[..., jax.Array]:
    table = settled(jnp.concatenate([pixels.reshape(-1, len(fill)), fill[None]]))

    def read(rows: jax.Array, columns: jax.Array) -> jax.Array:
        places, inside = locate(pixels, rows.astype(jnp.int32), columns.astype(jnp.int32), mode)
        places = jnp.where(inside, places, len(table) - 1) if mode == "constant" else places
        return settled(take(table, settled(places), 0))

    return read


def locate(pixels: jax.Array, y: jax.Array, x: jax.Array, mode: str) -> tuple[jax.Array, jax.Array]:
    """For int32 places, the numbers of the pixels that stand for them, and which are inside."""

    def fold(places: jax.Array, length: int) -> jax.Array:
        if mode != "reflect" or length == 1:
            return jnp.clip(places, 0, length - 1)
        return length - 1 - jnp.abs(jnp.abs(places) % (2 * length - 2) - (length - 1))

    height, width = pixels.shape[:2]
    inside = (y.astype(jnp.uint32) < height) & (x.astype(jnp.uint32) < width)
    return fold(y, height) * width + fold(x, width), inside
