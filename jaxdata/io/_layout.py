"""Which part of an image goes where in the result. All of it is in pixels, rows first.

A *view* is a rule that gives a `Layout` for an upright image of any size.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxdata.io._picture import Orientation, Size, Unreadable, check_frame

Window = tuple[float, float, float, float]
"""Top, left, height and width."""

Random = Callable[[], float]
"""Gives the next of some numbers that lie evenly from 0 to 1."""

_TRIES = 10
MOST_DRAWS = 2 + 2 * _TRIES
"""How many random numbers a layout may take."""


class Layout(NamedTuple):
    """`window` of the upright image is resized to `inner`, and centred in a result of `size`."""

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

    def moves(self, frame: Size) -> bool:
        return self.size != frame or self.window != (0, 0, *frame)

    def stored(self, orientation: Orientation, frame: Size) -> tuple[Window, Size]:
        """`window` and `inner` as the pixels are stored, in an image of size `frame`."""
        top, left, height, width = self.window
        if orientation.swap:
            top, left, height, width = left, top, width, height
        top = frame[0] - top - height if orientation.flip_y else top
        left = frame[1] - left - width if orientation.flip_x else left
        return (max(top, 0), max(left, 0), height, width), orientation.size(self.inner)


class Fit(NamedTuple):
    """The whole image or its centre, as `decode_image` describes it."""

    size: Size | None = None
    fit: str = "stretch"
    crop_fraction: float = 1.0
    short_side: int | None = None

    def layout(self, frame: Size, random: Random | None = None) -> Layout:
        if self.short_side:
            return self._by_short_side(frame, self.short_side)
        size = self.size or frame
        if self.fit == "stretch":
            return Layout((0, 0, *frame), size, size)
        step_y, step_x = frame[0] / size[0], frame[1] / size[1]
        if self.fit == "pad":
            step = max(step_y, step_x)
            inner = max(round(frame[0] / step), 1), max(round(frame[1] / step), 1)
            return Layout((0, 0, *frame), inner, size)
        step = min(step_y, step_x) * self.crop_fraction
        height, width = min(size[0] * step, frame[0]), min(size[1] * step, frame[1])
        top, left = (frame[0] - height) / 2, (frame[1] - width) / 2
        if step == 1:  # Half a pixel would blur an image that needs no resizing.
            top, left = math.floor(top), math.floor(left)
        return Layout((top, left, height, width), size, size, crops=True)

    def _by_short_side(self, frame: Size, side: int) -> Layout:
        """torchvision's Resize and then its CenterCrop, with their ways of rounding."""
        rows, columns = scaled = side * frame[0] // min(frame), side * frame[1] // min(frame)
        if self.size is None:
            check_frame(rows, columns)
            return Layout((0, 0, *frame), scaled, scaled)
        (height, width), down, across = self.size, frame[0] / rows, frame[1] / columns
        top, left = round((rows - height) / 2), round((columns - width) / 2)
        window = top * down, left * across, height * down, width * across
        return Layout(window, self.size, self.size, crops=True)


class RandomCrop(NamedTuple):
    """Inception's crop, with the distribution of torchvision's RandomResizedCrop."""

    size: Size
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def layout(self, frame: Size, random: Random | None) -> Layout:
        assert random is not None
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
        return Layout((top, left, height, width), size, size, crops=True)


class ScaleJitter(NamedTuple):
    """The image at a random multiple of the size that fits, and then cropped or padded to it."""

    size: Size
    scale: tuple[float, float]

    def layout(self, frame: Size, random: Random | None) -> Layout:
        assert random is not None
        zoom = self.scale[0] + random() * (self.scale[1] - self.scale[0])
        zoom *= min(self.size[0] / frame[0], self.size[1] / frame[1])
        axes = []
        for side, room in zip(frame, self.size, strict=True):
            scaled = max(round(side * zoom), 1)
            inner, step = min(scaled, room), side / scaled
            start = int(random() * (scaled - inner + 1)) * step
            axes.append((start, min(inner * step, side - start), inner))
        (top, height, rows), (left, width, columns) = axes
        return Layout((top, left, height, width), (rows, columns), self.size, crops=True)


class KnownSize(NamedTuple):
    """The whole image, whose size a dataset has declared."""

    size: Size

    def layout(self, frame: Size, random: Random | None = None) -> Layout:
        if frame != self.size:
            raise Unreadable(f"its height and width are {frame}, not the declared {self.size}")
        return Layout((0, 0, *frame), frame, frame)


View = Fit | RandomCrop | ScaleJitter | KnownSize
