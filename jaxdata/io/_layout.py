"""Which part of an image goes where in the result. All of it is in pixels, rows first.

A *view* is a rule that gives a `Layout` for an upright image of any size.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdata.io._picture import Size, Unreadable, Window, check_frame

Random = Callable[[], float]
"""Gives the next of some numbers that lie evenly from 0 to 1."""

_TRIES = 10
MOST_DRAWS = 2 + 2 * _TRIES
"""How many random numbers a layout may take."""


class Layout(NamedTuple):
    """`window` of an image of size `frame` is resized to `inner`, and centred in `size`."""

    frame: Size
    window: Window
    inner: Size
    size: Size
    crops: bool = False

    @property
    def corner(self) -> Size:
        return (self.size[0] - self.inner[0]) // 2, (self.size[1] - self.inner[1]) // 2

    def inside(self, result: Any) -> Any:
        """The part of an (H, W, ...) result that is not padding."""
        top, left = self.corner
        return result[top : top + self.inner[0], left : left + self.inner[1]]


class Fit(NamedTuple):
    """The whole image or its centre, as `decode_image` describes it, or as it was "declared"."""

    size: Size | None = None
    fit: str = "stretch"
    crop_fraction: float = 1.0
    short_side: int | None = None

    def layout(self, frame: Size, random: Random | None = None) -> Layout:
        size, whole = self.size or frame, (0, 0, *frame)
        if side := self.short_side:  # torchvision's Resize and CenterCrop, with their rounding.
            rows, columns = scaled = side * frame[0] // min(frame), side * frame[1] // min(frame)
            if self.size is None:
                check_frame(rows, columns)
                return Layout(frame, whole, scaled, scaled)
            down, across = frame[0] / rows, frame[1] / columns
            corner = round((rows - size[0]) / 2) * down, round((columns - size[1]) / 2) * across
            return Layout(frame, (*corner, size[0] * down, size[1] * across), size, size, True)
        if self.fit == "declared" and frame != size:
            raise Unreadable(f"its height and width are {frame}, not the declared {size}")
        if self.fit == "pad":
            step = max(frame[0] / size[0], frame[1] / size[1])
            inner = max(round(frame[0] / step), 1), max(round(frame[1] / step), 1)
            return Layout(frame, whole, inner, size)
        if self.fit != "crop":
            return Layout(frame, whole, size, size)
        step = min(frame[0] / size[0], frame[1] / size[1]) * self.crop_fraction
        height, width = min(size[0] * step, frame[0]), min(size[1] * step, frame[1])
        top, left = (frame[0] - height) / 2, (frame[1] - width) / 2
        if step == 1:  # Half a pixel would blur an image that needs no resizing.
            top, left = math.floor(top), math.floor(left)
        return Layout(frame, (top, left, height, width), size, size, crops=True)


class RandomCrop(NamedTuple):
    """Inception's crop, with the distribution of torchvision's RandomResizedCrop."""

    size: Size
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def layout(self, frame: Size, random: Random) -> Layout:
        (rows, columns), (size, scale, ratio) = frame, self
        down, across = random(), random()
        for _ in range(_TRIES):
            area = rows * columns * (scale[0] + random() * (scale[1] - scale[0]))
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** random()
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= rows and 0 < width <= columns:
                top, left = int(down * (rows - height + 1)), int(across * (columns - width + 1))
                break
        else:
            height = min(rows, max(round(columns / ratio[0]), 1))
            width = min(columns, max(round(rows * ratio[1]), 1))
            top, left = (rows - height) // 2, (columns - width) // 2
        return Layout(frame, (top, left, height, width), size, size, True)


class ScaleJitter(NamedTuple):
    """The image at a random multiple of the size that fits, and then cropped or padded to it."""

    size: Size
    scale: tuple[float, float]

    def layout(self, frame: Size, random: Random) -> Layout:
        zoom = self.scale[0] + random() * (self.scale[1] - self.scale[0])
        zoom *= min(self.size[0] / frame[0], self.size[1] / frame[1])
        axes = []
        for side, room in zip(frame, self.size, strict=True):
            scaled = max(round(side * zoom), 1)
            inner, step = min(scaled, room), side / scaled
            start = int(random() * (scaled - inner + 1)) * step
            axes.append((start, min(inner * step, side - start), inner))
        (top, height, rows), (left, width, columns) = axes
        return Layout(frame, (top, left, height, width), (rows, columns), self.size, crops=True)
