"""Makes the pixels that a layout asks for, from as little of the file as will do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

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
    most = min(window.height / size[0], window.width / size[1]) / picture.coarseness
    # On a tiny image several factors give one size, and the decoder would pick its own.
    most = min(most, min(picture.frame) / 8)
    shrink = next((factor for factor in picture.shrinks if factor <= most), 1)
    top, left, height, width = (side / shrink for side in window)
    first_row, stop_row = _reach(top, height, size[0])
    first_column, stop_column = _reach(left, width, size[1])
    pixels = picture.pixels(shrink, stop_row)[first_row:stop_row, first_column:stop_column]
    inside = Window(max(top - first_row, 0), max(left - first_column, 0), height, width)
    return _resize(to_8_bits(pixels), inside, size)


def _reach(start: float, extent: float, count: int) -> tuple[int, int]:
    """The pixels along one axis that the filter touches."""
    margin = max(extent / count, 1) / 2 + 1
    return max(math.floor(start - margin), 0), math.ceil(start + extent + margin)


def _resize(pixels: np.ndarray, window: Window, size: Size) -> np.ndarray:
    library, bilinear, kinds = _resizer()
    rows, columns, channels = pixels.shape
    height, width = (
        _within(window.top, window.height, rows),
        _within(window.left, window.width, columns),
    )
    options = bilinear.copy()
    options.crop_box = library.CropBox(window.left, window.top, width, height)
    source = library.ImageData(columns, rows, kinds[channels], pixels.tobytes())
    target = library.ImageData(size[1], size[0], kinds[channels])
    library.Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, channels)


def _within(start: float, extent: float, side: int) -> float:
    """Rounding must not carry a window over the edge, which the resizer refuses."""
    room = side - start
    return min(extent, math.nextafter(room, 0) if start % 1 else room)


@functools.cache
def _resizer() -> tuple[Any, Any, dict[int, Any]]:
    import cykooz_resizer as library

    kind = library.PixelType
    bilinear = library.ResizeAlg.convolution(library.FilterType.bilinear)
    kinds = {1: kind.U8, 2: kind.U8x2, 3: kind.U8x3, 4: kind.U8x4}
    return library, library.ResizeOptions(bilinear), kinds
