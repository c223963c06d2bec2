"""Crops and padding: windows that may reach beyond the image. No pixel is blended."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata._image_fields import Annotation
from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    Fill,
    Limits,
    Mode,
    amount,
    as_numbers,
    height_and_width,
    known,
    target_size,
    traced_or_whole,
    whole_number,
)
from jaxdata.augment._backends import settled
from jaxdata.augment._geometry.annotations import move
from jaxdata.augment._geometry.border import Border, Edges, borders, look_up
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._op import BadType, BadValue, describe, op
from jaxdata.augment._pixels import along_rows, as_rows, channel_count

Padding = int | Sequence[int] | Sequence[Sequence[int]]
Offset = int | jax.Array
# Pixels ((above, below), (before, after)).
Reach = tuple[tuple[int, int], tuple[int, int]]

# On a CPU, a gather is the faster way for a small image, and copying whole rows for a large one.
_WORTH_COPYING = 20_000


@op
def random_crop(
    key: jax.Array,
    x: Example,
    size: Sequence[int],
    *,
    padding: Padding = 0,
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Cuts out a window, at any place where it fits with equal chance.

    Boxes are clipped to the window. Boxes and keypoints wholly outside it are cleared in
    "boxes_valid", "keypoints_valid" and `["objects"]["bbox_valid"]`, which are added if absent.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        size: The window's (height, width), which must fit. A third number must equal C.
        padding, mode, fill, mask_fill: As in `pad`, which is applied first.

    >>> random_crop(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), (24, 24)).shape
    (24, 24, 3)
    """
    image = get_image(x)
    height, width = height_and_width(size, image)
    above, before, padded = _margins(padding, image)
    spare_rows, spare_columns = padded[0] - height, padded[1] - width
    if spare_rows < 0 or spare_columns < 0:
        raise BadValue(
            f"a crop of size {(height, width)} does not fit in an image of height and width "
            f"{padded}. Ask for a smaller size, or pad or resize the image first."
        )
    top = _random.integer(key, "crop top", spare_rows + 1)
    left = _random.integer(key, "crop left", spare_columns + 1)
    edges = borders(image, mode, fill, mask_fill)
    if padded == image.shape[:2]:
        return window(x, image, top, left, (height, width))
    top, left = top.astype(jnp.int32) - above, left.astype(jnp.int32) - before
    reach = (
        (above, padded[0] - image.shape[0] - above),
        (before, padded[1] - image.shape[1] - before),
    )
    return window(x, image, top, left, (height, width), edges, reach=reach)


@op
def central_crop(x: Example, central_fraction: float) -> Example:
    """Keeps the middle of each side. To give a size instead, use `resize_with_crop_or_pad`.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        central_fraction: Above 0 and at most 1, and not traced. The margins are rounded down.

    >>> central_crop(jnp.array([[1, 2, 3, 4]]), 0.5).tolist()
    [[2, 3]]
    """
    image = get_image(x)
    amount("central_fraction", central_fraction, within=Limits(1e-9, 1, "above 0 and at most 1"))
    fraction = known(central_fraction)
    if fraction is None:
        raise BadType("central_fraction sets a shape, so it cannot be traced. Pass a Python float.")
    top, left = (int((side - side * fraction) / 2) for side in image.shape[:2])
    return window(x, image, top, left, (image.shape[0] - 2 * top, image.shape[1] - 2 * left))


@op
def crop_to_bounding_box(
    x: Example, offset_height: Offset, offset_width: Offset, target_height: int, target_width: int
) -> Example:
    """Cuts out a window given in pixels, which must lie inside the image.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        offset_height, offset_width: Its top left pixel. If traced, it is moved until it fits.
        target_height, target_width: Its size.

    >>> crop_to_bounding_box(jnp.array([[1, 2, 3], [4, 5, 6]]), 1, 1, 1, 2).tolist()
    [[5, 6]]
    """
    image, size = get_image(x), target_size(target_height, target_width)
    top, left = _place(offset_height, offset_width, size, image.shape[:2], "a crop", "an image")
    return window(x, image, top, left, size)


@op
def pad(
    x: Example, padding: Padding, *, mode: Mode = "constant", fill: Fill = 0, mask_fill: float = 0
) -> Example:
    """Adds pixels around the image.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        padding: Pixels on every side; or (rows, columns); or ((top, bottom), (left, right)).
        mode: "constant", "reflect" or "edge", as in `numpy.pad`. Reflected objects get no boxes.
        fill: The constant: a scalar, or one for each channel. For an integer image, a fraction of
            full scale.
        mask_fill: The constant for the mask, such as a label that the loss ignores.

    >>> pad(jnp.array([[1, 2, 3]]), (0, 2), mode="reflect").tolist()
    [[3, 2, 1, 2, 3, 2, 1]]
    """
    image = get_image(x)
    above, before, size = _margins(padding, image)
    edges = borders(image, mode, fill, mask_fill)
    return window(x, image, -above, -before, size, edges, keeps_frame=True)


@op
def pad_to_bounding_box(
    x: Example,
    offset_height: Offset,
    offset_width: Offset,
    target_height: int,
    target_width: int,
    *,
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Places the image on a larger canvas.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        offset_height, offset_width: Where its top left pixel goes. If traced, it is moved until
            the image fits.
        target_height, target_width: The size of the canvas.
        fill, mask_fill: As in `pad`.

    >>> pad_to_bounding_box(jnp.array([[7]]), 0, 1, 2, 2).tolist()
    [[0, 7], [0, 0]]
    """
    image, size = get_image(x), target_size(target_height, target_width)
    top, left = _place(offset_height, offset_width, image.shape[:2], size, "an image", "a target")
    edges = borders(image, "constant", fill, mask_fill)
    return window(x, image, -top, -left, size, edges, keeps_frame=True)


@op
def resize_with_crop_or_pad(
    x: Example, target_height: int, target_width: int, *, fill: Fill = 0, mask_fill: float = 0
) -> Example:
    """Crops or pads each side evenly to the target. An odd pixel is at the bottom or the right.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        target_height, target_width: The size of the result.
        fill, mask_fill: As in `pad`.

    >>> resize_with_crop_or_pad(jnp.array([[1, 2, 3, 4]]), 2, 2).tolist()
    [[2, 3], [0, 0]]
    """
    image, size = get_image(x), target_size(target_height, target_width)
    spare = image.shape[0] - size[0], image.shape[1] - size[1]
    edges = borders(image, "constant", fill, mask_fill)
    top, left = int(spare[0] / 2), int(spare[1] / 2)
    return window(x, image, top, left, size, edges if min(spare) < 0 else None)


def _margins(padding: Padding, image: jax.Array) -> tuple[int, int, tuple[int, int]]:
    """The rows above, the columns before, and the padded size."""
    shape = as_numbers("padding", padding).shape
    if shape not in ((), (2,), (2, 2)):
        raise BadValue(
            "padding must be one integer, (rows, columns) or ((top, bottom), (left, right)), but "
            f"is {describe(padding)}."
        )
    sides = [whole_number("padding", side, 0) for side in as_numbers("padding", padding).ravel()]
    above, below, before, after = np.repeat(sides, 4 // len(sides)).tolist()
    return above, before, (image.shape[0] + above + below, image.shape[1] + before + after)


def _place(
    top: Offset, left: Offset, inner: Sequence[int], outer: Sequence[int], what: str, where: str
) -> tuple[Offset, Offset]:
    """Offsets at which the size `inner` fits in the size `outer`."""
    offsets = traced_or_whole("offset_height", top, 0), traced_or_whole("offset_width", left, 0)
    spare = outer[0] - inner[0], outer[1] - inner[1]
    least = tuple(offset if isinstance(offset, int) else 0 for offset in offsets)
    if least[0] > spare[0] or least[1] > spare[1]:
        raise BadValue(
            f"{what} of size {tuple(inner)} at offset {least} does not fit in {where} of size "
            f"{tuple(outer)}. Change the offset or the target, or use resize_with_crop_or_pad."
        )
    top, left = (
        offset if isinstance(offset, int) else jnp.clip(offset, 0, room)
        for offset, room in zip(offsets, spare, strict=True)
    )
    return top, left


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

    def cut(pixels: jax.Array, mask: Annotation | None) -> jax.Array:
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
