"""Which part of an image goes where in the result. All of it is in pixels, rows first."""

import math
from typing import NamedTuple

import numpy as np

from jaxdata.io._exif import Turn

Size = tuple[int, int]
_TRIES = 10


class Window(NamedTuple):
    top: float
    left: float
    height: float
    width: float

    def turned(self, turn: Turn, frame: Size) -> "Window":
        """The same pixels once `turn` has been applied to an image of size `frame`."""
        top = frame[0] - self.top - self.height if turn.flip_y else self.top
        left = frame[1] - self.left - self.width if turn.flip_x else self.left
        if turn.swap:
            return Window(left, top, self.width, self.height)
        return Window(top, left, self.height, self.width)


class Layout(NamedTuple):
    """`window` of the upright image is resized to `inner`, and centred in a result of `size`."""

    window: Window
    inner: Size
    size: Size
    crops: bool

    @property
    def corner(self) -> Size:
        return (self.size[0] - self.inner[0]) // 2, (self.size[1] - self.inner[1]) // 2


def fitted(frame: Size, size: Size | None, fit: str, crop_fraction: float = 1.0) -> Layout:
    whole = Window(0, 0, *frame)
    size = size or frame
    if fit == "stretch":
        return Layout(whole, size, size, crops=False)
    step_y, step_x = frame[0] / size[0], frame[1] / size[1]
    if fit == "pad":
        step = max(step_y, step_x)
        inner = max(round(frame[0] / step), 1), max(round(frame[1] / step), 1)
        return Layout(whole, inner, size, crops=False)
    step = min(step_y, step_x) * crop_fraction
    height, width = min(size[0] * step, frame[0]), min(size[1] * step, frame[1])
    top, left = (frame[0] - height) / 2, (frame[1] - width) / 2
    if step == 1:  # Half a pixel would blur an image that needs no resizing.
        top, left = math.floor(top), math.floor(left)
    return Layout(Window(top, left, height, width), size, size, crops=True)


def drawn(
    frame: Size,
    size: Size,
    rng: np.random.Generator,
    scale: tuple[float, float],
    ratio: tuple[float, float],
) -> Layout:
    """Inception's crop, with the distribution of torchvision's RandomResizedCrop."""
    rows, columns = frame
    down, across = rng.random(), rng.random()  # Drawing an array would hand the GIL over.
    for _ in range(_TRIES):
        area = rows * columns * (scale[0] + rng.random() * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** rng.random()
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            top, left = int(down * (rows - height + 1)), int(across * (columns - width + 1))
            break
    else:
        height = min(rows, max(round(columns / ratio[0]), 1))
        width = min(columns, max(round(rows * ratio[1]), 1))
        top, left = (rows - height) // 2, (columns - width) // 2
    return Layout(Window(top, left, height, width), size, size, crops=True)
