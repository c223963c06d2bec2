"""What lies beyond the edge of an image."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._image_fields import Annotation
from jaxdata.augment._arguments import Mode, as_numbers, fill_colour, known, option
from jaxdata.augment._backends import settled
from jaxdata.augment._op import BadValue
from jaxdata.augment._pixels import channel_count, take


@functools.partial(jax.tree_util.register_dataclass, data_fields=["fill"], meta_fields=["mode"])
@dataclasses.dataclass(frozen=True)
class Border:
    mode: str
    fill: jax.Array
    """Of shape (C,), in the dtype of the pixels."""


class Edges(NamedTuple):
    """An op's arguments, from which each array that it moves gets its `Border`."""

    mode: str
    fill: Any
    mask_fill: Any

    def around(self, pixels: jax.Array, mask: Annotation | None = None) -> Border:
        if mask is None:
            return Border(self.mode, fill_colour(self.fill, pixels))
        return Border(self.mode, _label(self.mask_fill if mask.holds_labels else 0, pixels))


def borders(image: jax.Array, mode: str, fill: Any, mask_fill: Any) -> Edges:
    option("mode", mode, get_args(Mode))
    for name, value in (("fill", fill), ("mask_fill", mask_fill)):
        values = known(as_numbers(name, value))
        if mode != "constant" and values is not None and values.any():
            raise BadValue(f"{name} has no effect with mode={mode!r}. Drop one of the two.")
    fill_colour(fill, image)  # A wrong one is an error even where the op turns out to fill nothing.
    return Edges(mode, fill, mask_fill)


def _label(mask_fill: Any, mask: jax.Array) -> jax.Array:
    label = as_numbers("mask_fill", mask_fill)
    if label.shape != ():
        raise BadValue(f"mask_fill must be one number, but has shape {label.shape}.")
    value = known(label)
    if value is not None and not jnp.issubdtype(mask.dtype, jnp.floating):
        with np.errstate(invalid="ignore"):
            fits = value.astype(mask.dtype) == value
        if not fits:
            raise BadValue(
                f"mask_fill is {value:g}, which a mask of dtype {mask.dtype} cannot hold. Choose "
                "another value, or widen the mask."
            )
    return jnp.full(channel_count(mask), label, mask.dtype)


def look_up(pixels: jax.Array, rows: jax.Array, columns: jax.Array, border: Border) -> jax.Array:
    """The pixels at int32 `rows` (H, 1) and `columns` (1, W), which may lie outside the image.

    For a small image on a CPU, this one gather is faster than padding and then slicing, which XLA
    may fuse with the ops around it into a loop several times slower.
    """
    found = take(pixels.reshape(-1, len(border.fill)), _nearest(pixels, rows, columns, border), 0)
    if border.mode == "constant":
        found = jnp.where(_inside(pixels, rows, columns)[..., None], found, border.fill[None, None])
    return found.reshape(*found.shape[:2], *pixels.shape[2:])


def reader(pixels: jax.Array, border: Border) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """As `look_up`, for places that differ from pixel to pixel. The function gives (H, W, C)."""
    table = settled(jnp.concatenate([pixels.reshape(-1, len(border.fill)), border.fill[None]]))

    def read(rows: jax.Array, columns: jax.Array) -> jax.Array:
        rows, columns = rows.astype(jnp.int32), columns.astype(jnp.int32)
        places = _nearest(pixels, rows, columns, border)
        if border.mode == "constant":
            places = jnp.where(_inside(pixels, rows, columns), places, len(table) - 1)
        return settled(take(table, settled(places), 0))

    return read


def _inside(pixels: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    height, width = pixels.shape[:2]
    return (rows.astype(jnp.uint32) < height) & (columns.astype(jnp.uint32) < width)


def _nearest(pixels: jax.Array, rows: jax.Array, columns: jax.Array, border: Border) -> jax.Array:
    height, width = pixels.shape[:2]
    return _fold(rows, height, border.mode) * width + _fold(columns, width, border.mode)


def _fold(places: jax.Array, length: int, mode: str) -> jax.Array:
    if mode != "reflect" or length == 1:
        return jnp.clip(places, 0, length - 1)
    return length - 1 - jnp.abs(jnp.abs(places) % (2 * length - 2) - (length - 1))
