"""Makes the pixels that a layout asks for, from as little of the file as will do."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxdata.io import _resize
from jaxdata.io._exif import TURNS, Turn
from jaxdata.io._picture import Picture, to_8_bits
from jaxdata.io._window import Layout, Size, Window

_AS_STORED = TURNS[1]


def upright_frame(picture: Picture, turn: Turn) -> Size:
    height, width = picture.frame
    return (width, height) if turn.swap else (height, width)


def image(picture: Picture, turn: Turn, layout: Layout) -> np.ndarray:
    """uint8 (H, W, C), resized bilinearly with antialiasing."""
    return _render(picture, turn, layout, _smooth)


def mask(picture: Picture, turn: Turn, layout: Layout) -> np.ndarray:
    """(H, W, C) of the picture's dtype, each pixel taken from under its centre."""
    return _render(picture, turn, layout, _nearest)


def _render(
    picture: Picture,
    turn: Turn,
    layout: Layout,
    resample: Callable[[Picture, Window, Size, Turn], np.ndarray],
) -> np.ndarray:
    pixels = resample(picture, layout.window, layout.inner, turn)
    if layout.inner == layout.size:
        return pixels
    padded = np.zeros((*layout.size, pixels.shape[2]), pixels.dtype)
    top, left = layout.corner
    padded[top : top + layout.inner[0], left : left + layout.inner[1]] = pixels
    return padded


def _nearest(picture: Picture, window: Window, size: Size, turn: Turn) -> np.ndarray:
    pixels = turn.apply(picture.pixels())
    rows, columns = (
        np.minimum(start + (np.arange(count) + 0.5) * extent / count, side - 1).astype(np.intp)
        for start, extent, count, side in zip(
            window[:2], window[2:], size, pixels.shape, strict=False
        )
    )
    return pixels[rows][:, columns]


def _smooth(picture: Picture, window: Window, size: Size, turn: Turn) -> np.ndarray:
    if turn != _AS_STORED:  # Turning the result is cheaper than turning the photograph.
        window = window.turned(turn.inverse(), upright_frame(picture, turn))
        stored = (size[1], size[0]) if turn.swap else size
        return turn.apply(_smooth(picture, window, stored, _AS_STORED))
    if size == picture.frame == window[2:]:
        return to_8_bits(picture.pixels())
    shrink, rows, columns, inside = _cut(
        window, size, picture.frame, picture.shrinks, picture.coarseness
    )
    pixels = picture.pixels(shrink, rows.stop)[rows, columns]
    return _resize.bilinear(to_8_bits(pixels), inside, size)


@functools.lru_cache(maxsize=256)  # Most photographs in a set have one of a few sizes.
def _cut(
    window: Window, size: Size, frame: Size, shrinks: tuple[int, ...], coarseness: int
) -> tuple[int, slice, slice, Window]:
    """The factor to decode at, the rows and columns needed then, and the window within those."""
    most = min(window.height / size[0], window.width / size[1]) / coarseness
    # On a tiny image several factors give one size, and the decoder would pick its own.
    most = min(most, frame[0] / 8, frame[1] / 8)
    shrink = max(factor for factor in shrinks if factor <= most or factor == 1)
    rows, top, height = _reach(window.top, window.height, size[0], frame[0], shrink)
    columns, left, width = _reach(window.left, window.width, size[1], frame[1], shrink)
    return shrink, rows, columns, Window(top, left, height, width)


def _reach(
    start: float, extent: float, count: int, side: int, shrink: int
) -> tuple[slice, float, float]:
    """The shrunk pixels along one axis that the filter touches, and the window among them."""
    start, extent = max(start, 0) / shrink, extent / shrink
    margin = max(extent / count, 1) / 2 + 1
    first = max(math.floor(start - margin), 0)
    stop = min(math.ceil(start + extent + margin), math.ceil(side / shrink))
    # Rounding must not carry the window over the edge, which the resizer refuses.
    room = math.nextafter(stop - start, 0) if start % 1 else stop - start
    return slice(first, stop), start - first, min(extent, room)
