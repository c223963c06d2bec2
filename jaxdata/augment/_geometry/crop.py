"""Crops, padding, flips and quarter turns. No pixel is blended."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdata.augment import _check, _random
from jaxdata.augment._backends import fastest, settled
from jaxdata.augment._check import BadValue, Fill, Mode
from jaxdata.augment._geometry.annotations import Points, move
from jaxdata.augment._geometry.sampling import Canvas, Sampling, canvas, locate
from jaxdata.augment._op import Example, get_image, op
from jaxdata.augment._pixels import along_rows, as_rows, channel_count, take

Padding = int | Sequence[int] | Sequence[Sequence[int]]
Offset = int | jax.Array
# Pixels ((above, below), (before, after)).
Reach = tuple[tuple[int, int], tuple[int, int]]

# From this size on, a CPU copies an image's rows faster than it gathers its pixels.
_LARGE = 20_000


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
    """Cuts out a window of `size`, at any place where it fits with equal chance, after `pad`.

    >>> random_crop(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), (24, 24)).shape
    (24, 24, 3)
    """
    source = canvas(x, "nearest", mode, fill, mask_fill)
    size, (reach, padded) = _check.size(size, source.image), _margins(padding, source.image)
    if size[0] > padded[0] or size[1] > padded[1]:
        raise BadValue(
            f"a crop of size {size} does not fit in an image of height and width {padded}. Ask for "
            "a smaller size, or pad or resize the image first."
        )
    top = _random.integer(key, "crop top", padded[0] - size[0] + 1).astype(jnp.int32)
    left = _random.integer(key, "crop left", padded[1] - size[1] + 1).astype(jnp.int32)
    return window(source, top - reach[0][0], left - reach[1][0], size, reach)


@op
def central_crop(x: Example, central_fraction: float) -> Example:
    """Keeps a fraction of each side, above 0 and at most 1. The margins are rounded down.

    >>> central_crop(jnp.array([[1, 2, 3, 4]]), 0.5).tolist()
    [[2, 3]]
    """
    image, limits = get_image(x), _check.Limits(1e-9, 1, "above 0 and at most 1")
    fraction = _check.untraced("central_fraction", central_fraction, limits)
    height, width = image.shape[:2]
    top, left = (int((side - side * fraction) / 2) for side in (height, width))
    return window(Canvas(x, image), top, left, (height - 2 * top, width - 2 * left))


@op
def crop_to_bounding_box(
    x: Example, offset_height: Offset, offset_width: Offset, target_height: int, target_width: int
) -> Example:
    """Cuts out a window in pixels, which must fit in the image. A traced one is moved to fit.

    >>> crop_to_bounding_box(jnp.array([[1, 2, 3], [4, 5, 6]]), 1, 1, 1, 2).tolist()
    [[5, 6]]
    """
    image, size = get_image(x), _check.target(target_height, target_width)
    top, left = _place(offset_height, offset_width, size, image.shape[:2])
    return window(Canvas(x, image), top, left, size)


@op
def pad(
    x: Example, padding: Padding, *, mode: Mode = "constant", fill: Fill = 0, mask_fill: float = 0
) -> Example:
    """Adds pixels on every side; or by (rows, columns); or by ((top, bottom), (left, right)).

    >>> pad(jnp.array([[1, 2, 3]]), (0, 2), mode="reflect").tolist()
    [[3, 2, 1, 2, 3, 2, 1]]
    """
    source = canvas(x, "nearest", mode, fill, mask_fill)
    reach, size = _margins(padding, source.image)
    return window(source, -reach[0][0], -reach[1][0], size, keeps_frame=True)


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
    """Places the image at an offset on a larger canvas. A traced one is moved until it fits.

    >>> pad_to_bounding_box(jnp.array([[7]]), 0, 1, 2, 2).tolist()
    [[0, 7], [0, 0]]
    """
    source = canvas(x, "nearest", "constant", fill, mask_fill)
    frame, size = source.image.shape[:2], _check.target(target_height, target_width)
    top, left = _place(offset_height, offset_width, frame, size)
    rows, columns = size[0] - frame[0], size[1] - frame[1]
    return window(source, -top, -left, size, ((rows, rows), (columns, columns)), keeps_frame=True)


@op
def resize_with_crop_or_pad(
    x: Example, target_height: int, target_width: int, *, fill: Fill = 0, mask_fill: float = 0
) -> Example:
    """Crops or pads each side evenly to the target. An odd pixel is at the bottom or the right.

    >>> resize_with_crop_or_pad(jnp.array([[1, 2, 3, 4]]), 2, 2).tolist()
    [[2, 3], [0, 0]]
    """
    source = canvas(x, "nearest", "constant", fill, mask_fill)
    size = _check.target(target_height, target_width)
    top, left = (int((source.image.shape[i] - size[i]) / 2) for i in range(2))
    return window(source, top, left, size)


def _margins(padding: Padding, image: jax.Array) -> tuple[Reach, tuple[int, int]]:
    """The margins, and the padded size."""
    if (given := _check.numbers("padding", padding)).shape not in ((), (2,), (2, 2)):
        forms = "one integer, (rows, columns) or ((top, bottom), (left, right))"
        raise BadValue(f"padding must be {forms}, but is {_check.describe(padding)}.")
    sides = [_check.whole("padding", side, 0) for side in given.ravel()]
    above, below, before, after = np.repeat(sides, 4 // len(sides)).tolist()
    padded = image.shape[0] + above + below, image.shape[1] + before + after
    return ((above, below), (before, after)), padded


def _place(top: Offset, left: Offset, inner: Sequence[int], outer: Sequence[int]) -> list[Offset]:
    """Offsets at which the size `inner` fits in the size `outer`."""
    placed: list[Offset] = []
    for axis, (name, given) in enumerate([("offset_height", top), ("offset_width", left)]):
        offset, room = _check.traced_or_whole(name, given, 0), outer[axis] - inner[axis]
        if (least := offset if isinstance(offset, int) else 0) > room:
            raise BadValue(
                f"at an {name} of {least}, a size of {inner} does not fit in one of {outer}. "
                "Change the offset or the target, or use resize_with_crop_or_pad."
            )
        placed.append(offset if isinstance(offset, int) else jnp.clip(offset, 0, room))
    return placed


def window(
    source: Canvas,
    top: Offset,
    left: Offset,
    size: tuple[int, int],
    reach: Reach = ((0, 0), (0, 0)),
    keeps_frame: bool = False,
) -> Example:
    """The part of `size` from (top, left) on. If those are traced, it may overhang by `reach`."""
    height, width = source.image.shape[:2]
    if isinstance(top, int) and isinstance(left, int):
        below, after = top + size[0] - height, left + size[1] - width
        reach = (max(-top, 0), max(below, 0)), (max(-left, 0), max(after, 0))

    def move_points(y: jax.Array, x: jax.Array) -> Points:
        down, across = jnp.asarray(top, y.dtype) / size[0], jnp.asarray(left, x.dtype) / size[1]
        return y * (height / size[0]) - down, x * (width / size[1]) - across

    def cut(pixels: jax.Array, mask: Any) -> jax.Array:
        if not np.any(reach):
            return _inner(pixels, top, left, size)
        how = source.sampling(pixels, mask)
        if how.mode == "constant" and pixels.size >= _LARGE:
            framed = _framed(pixels, how.fill, reach)
            return _inner(framed, top + reach[0][0], left + reach[1][0], size)
        return _overhanging(pixels, top, left, how, size, reach if _check.is_traced(top) else None)

    return move(source.x, source.image, cut, move_points, keeps_frame=keeps_frame)


@functools.partial(jax.jit, static_argnames="size")
def _inner(pixels: jax.Array, top: jax.Array, left: jax.Array, size: tuple[int, int]) -> jax.Array:
    channels = channel_count(pixels)
    start = top.astype(jnp.uint32), left.astype(jnp.uint32) * np.uint32(channels)
    rows = lax.dynamic_slice(as_rows(pixels), start, (size[0], size[1] * channels))
    return rows.reshape(*size, *pixels.shape[2:])


@functools.partial(jax.jit, static_argnames=("size", "reach"))
def _overhanging(pixels: Any, top: Any, left: Any, how: Sampling, size: Any, reach: Any) -> Any:
    """XLA:CPU may fuse a pad and a slice with other ops into a much slower loop than these."""

    def gather(pixels: jax.Array, top: jax.Array, left: jax.Array, fill: jax.Array) -> jax.Array:
        rows, columns = (jnp.arange(side, dtype=jnp.int32) for side in size)
        places, inside = locate(pixels, (rows + top)[:, None], (columns + left)[None], how.mode)
        found = take(pixels.reshape(-1, len(fill)), places, 0)
        return jnp.where(inside[..., None], found, fill[None, None]) if constant else found

    def copy(pixels: jax.Array, top: jax.Array, left: jax.Array, fill: jax.Array) -> jax.Array:
        """Copies the rows onto a larger canvas, on which the window is always at (y, x)."""
        y, x = (max(pixels.shape[i] + reach[i][1] - size[i], 0) for i in range(2))
        height = y + max(reach[0][0] + pixels.shape[0], size[0])
        width = x + max(reach[1][0] + pixels.shape[1], size[1])
        blank = jnp.broadcast_to(along_rows(fill, width), (height, width * len(fill)))
        start = jnp.uint32([y - top, (x - left) * len(fill)])
        placed = settled(lax.dynamic_update_slice(blank, as_rows(pixels), start))
        return placed.reshape(height, width, -1)[y : y + size[0], x : x + size[1]]

    args, constant = (pixels, top, left, how.fill), how.mode == "constant"
    single = copy if constant and reach else gather
    found = fastest(*args, single=single, cpu=gather, default=gather)
    return found.reshape(*size, *pixels.shape[2:])


@functools.partial(jax.jit, static_argnames="reach")
def _framed(pixels: jax.Array, fill: jax.Array, reach: Reach) -> jax.Array:
    def block(height: int, width: int) -> jax.Array:
        return jnp.broadcast_to(along_rows(fill, width), (height, width * len(fill)))

    (above, below), (before, after) = reach
    height, width = len(pixels), before + pixels.shape[1] + after
    middle = jnp.hstack([block(height, before), as_rows(pixels), block(height, after)])
    rows = settled(jnp.vstack([block(above, width), middle, block(below, width)]))
    return rows.reshape(len(rows), width, *pixels.shape[2:])


@op
def flip_left_right(x: Example) -> Example:
    """Reverses the columns. Keypoints need the `flip_pairs` of `with_fields`, as in any mirror.

    >>> flip_left_right(jnp.array([[1, 2], [3, 4]])).tolist()
    [[2, 1], [4, 3]]
    """
    return _reorient(x, columns=True)


@op
def flip_up_down(x: Example) -> Example:
    """Reverses the rows.

    >>> flip_up_down(jnp.array([[1, 2], [3, 4]])).tolist()
    [[3, 4], [1, 2]]
    """
    return _reorient(x, rows=True)


@op
def random_flip_left_right(key: jax.Array, x: Example) -> Example:
    """Applies `flip_left_right` half the time.

    >>> random_flip_left_right(jax.random.key(0), jnp.array([[1, 2, 3]]))[0, 0].item() in (1, 3)
    True
    """
    return _reorient(x, columns=_random.coin(key, "flip left right"))


@op
def random_flip_up_down(key: jax.Array, x: Example) -> Example:
    """Applies `flip_up_down` half the time.

    >>> random_flip_up_down(jax.random.key(0), jnp.array([[1], [2], [3]]))[0, 0].item() in (1, 3)
    True
    """
    return _reorient(x, rows=_random.coin(key, "flip up down"))


@op
def rot90(x: Example, k: int | jax.Array = 1) -> Example:
    """Turns counter-clockwise by `k` quarter turns, which may be traced if the image is square.

    >>> rot90(jnp.array([[1, 2], [3, 4]])).tolist()
    [[2, 4], [1, 3]]
    """
    return _turn(x, _check.traced_or_whole("k", k) % 4)


@op
def random_rot90(key: jax.Array, x: Example) -> Example:
    """Applies 0, 1, 2 or 3 quarter turns to a square image, with equal chance.

    >>> int(random_rot90(jax.random.key(0), jnp.array([[1, 2], [3, 4]])).trace())
    5
    """
    return _turn(x, _random.integer(key, "quarter turns", 4))


@op
def transpose(x: Example) -> Example:
    """Swaps rows and columns.

    >>> transpose(jnp.array([[1, 2]])).tolist()
    [[1], [2]]
    """
    return _reorient(x, swap=True)


@op
def random_transpose(key: jax.Array, x: Example) -> Example:
    """Applies `transpose` to a square image half the time.

    >>> random_transpose(jax.random.key(0), jnp.array([[1, 2], [3, 4]])).diagonal().tolist()
    [1, 4]
    """
    return _reorient(x, swap=_random.coin(key, "transpose"))


def _turn(x: Example, k: int | jax.Array) -> Example:
    return _reorient(x, k >= 2, (k == 1) | (k == 2), k % 2 == 1, is_turn=True)


def _reorient(
    x: Example, rows: Any = False, columns: Any = False, swap: Any = False, is_turn: bool = False
) -> Example:
    """Reverses the rows and the columns, and then swaps them, each if its bool is true."""
    image = get_image(x)
    if not isinstance(swap, bool) and image.shape[0] != image.shape[1]:
        raise BadValue(
            "the image must be square, since a shape cannot depend on a draw or a traced value, "
            f"but its height and width are {image.shape[:2]}. Crop or pad it first, or use flips."
        )

    def move_pixels(pixels: jax.Array, _: object) -> jax.Array:
        for axis, chosen in enumerate((rows, columns)):
            if chosen is True:
                pixels = jnp.flip(pixels, axis)
            elif chosen is not False:
                pixels = _reverse_if(chosen, pixels, axis)
        if isinstance(swap, bool):
            return pixels.swapaxes(0, 1) if swap else pixels
        return _swap_if(swap, pixels)

    def move_points(y: jax.Array, x: jax.Array) -> Points:
        y, x = jnp.where(rows, 1 - y, y), jnp.where(columns, 1 - x, x)
        return jnp.where(swap, x, y), jnp.where(swap, y, x)

    mirrored = not is_turn and rows | columns | swap
    return move(x, image, move_pixels, move_points, keeps_frame=True, mirrored=mirrored)


@functools.partial(jax.jit, static_argnames="axis")
def _reverse_if(chosen: jax.Array, pixels: jax.Array, axis: int) -> jax.Array:
    """`where(chosen, flip(pixels, axis), pixels)`, in the form that is fast where it runs.

    XLA:CPU may fuse a select with a crop before it and arithmetic after it into a loop ten times
    slower. So one image is written to memory, and a batch of small ones gets a gather.
    """

    def select(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
        return jnp.where(chosen, jnp.flip(pixels, axis), pixels)

    def gather(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
        order = jnp.arange(pixels.shape[axis], dtype=jnp.uint32)
        return jnp.take(pixels, jnp.where(chosen, order[::-1], order), axis, mode="clip")

    def written(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
        return settled(select(chosen, pixels))

    cpu = gather if pixels.size < _LARGE else None
    return fastest(chosen, pixels, single=written, cpu=cpu, default=select)


@jax.jit
def _swap_if(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
    return lax.cond(chosen, lambda: pixels.swapaxes(0, 1), lambda: pixels)
