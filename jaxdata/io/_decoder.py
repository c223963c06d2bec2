"""Decodes a batch of images. Every reader, verb and function that decodes goes through here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.io import _open, _png, _resize
from jaxdata.io._layout import Fit, Layout, Random
from jaxdata.io._picture import AS_STORED, Orientation, Picture, Size, Unreadable, Window, to_depth

Placed = tuple[Orientation, list[Layout]]
"""How an image became its results: it was turned upright, and then laid out for each view."""

# Python runs several times faster while a decode has not emptied the processor's caches. So this
# many bytes of files are opened and planned together, and then decoded together.
_GROUP_BYTES = 1 << 21


class Plan(NamedTuple):
    """How to decode as little of a picture as will do."""

    picture: Picture
    orientation: Orientation
    layouts: list[Layout]
    shrink: int
    frame: Size
    """This and the rest are as stored, and at the scale of `shrink`."""
    rows: int
    windows: list[Window]
    """There are none if the pixels are wanted as they are."""


class Decoder(NamedTuple):
    """What to make of each image. `_arguments` makes one from what a user passes."""

    views: tuple[Any, ...] = (Fit(),)
    """Each gives a result of its own, and one decode serves them all."""
    channels: int | None = 3
    upright: bool = True
    dtype: np.dtype = np.dtype(np.uint8)
    method: str = "bilinear"
    fill: tuple[float, ...] = (0.0,)
    """The padding's colour in fractions of full scale: one number, or one for each channel."""
    mask_fill: float = 0
    may_shrink: bool = True
    """Whether a JPEG may be decoded at a smaller scale, which is no exact resize."""
    strict: bool = True
    """Whether a JPEG is refused if libjpeg would paint over a part of it."""

    @classmethod
    def as_stored(cls, shape: Sequence[int | None], dtype: Any = np.uint8) -> "Decoder":
        """For a published dataset that declares (H, W, C), any of which may be None.

        As in TensorFlow, nothing is turned, and the flawed JPEGs that such sets hold are read.
        """
        height, width, channels = shape
        view = Fit((height, width) if height and width else None, "declared")
        return cls((view,), channels, upright=False, dtype=np.dtype(dtype), strict=False)

    @property
    def shapes(self) -> list[tuple[Any, ...]]:
        """Of each view's results, with None where that depends on the file."""
        return [(*(view.size or (None, None)), self.channels) for view in self.views]

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as plain values."""
        views = [view._asdict() for view in self.views]
        return self._asdict() | {"views": views, "dtype": self.dtype.name}

    def allocate(self, count: int, empty: Callable[..., np.ndarray] = np.empty) -> list[Any]:
        """Room for a batch in each view: one array, or a list if shapes depend on the files."""
        return [
            [None] * count if None in shape else empty((count, *shape), self.dtype)
            for shape in self.shapes
        ]

    def one(self, value: Any) -> np.ndarray:
        self.decode([value], batch := self.allocate(1))
        return batch[0][0]

    def decode(
        self, values: Sequence[Any], batch: Any, randoms: Any = None, start: int = 0
    ) -> list[Placed]:
        """Writes the images of some paths, files' bytes or arrays into `batch`, from row `start`.

        `randoms`, which random views need, has an item for each image.
        """
        value: _open.Input = b""
        count, view, placed = len(values), self.views[0], list[Placed]()
        if not self.strict and _png.decode_small(values, batch[0][start:][:count]):
            return [(AS_STORED, [view.layout(view.size)])] * count
        try:
            while len(placed) < count:
                group, nbytes = [], 0
                while (row := len(placed)) < count and nbytes < _GROUP_BYTES:
                    value = _open.normalize(values[row])
                    picture = _open.open_image(value, self.channels, self.strict)
                    plan = self._plan(picture, randoms and randoms[row])
                    group.append((row, value, plan))
                    placed.append((plan.orientation, plan.layouts))
                    nbytes += picture.nbytes
                for row, value, plan in group:  # noqa: B007 (the error names the value)
                    self.draw(plan, batch, start + row)
        except Unreadable as error:
            raise _open.DecodeError.of(value, error, row) from None
        return placed

    def layouts(self, frame: Size, randoms: Sequence[Random] | None) -> list[Layout]:
        return [view.layout(frame, randoms and randoms[n]) for n, view in enumerate(self.views)]

    def _plan(self, picture: Picture, randoms: Sequence[Random] | None) -> Plan:
        turn, frame = picture.orientation if self.upright else AS_STORED, picture.frame
        layouts = self.layouts(turn.size(frame), randoms)
        if len(layouts) == 1 and layouts[0].inner == layouts[0].frame == layouts[0].window[2:]:
            return Plan(picture, turn, layouts, 1, frame, frame[0], [])
        shrink, windows, rows = picture.most_shrink if self.may_shrink else 1, [], 0
        for _, (_, _, height, width), inner, _, _ in layouts:
            most = min(height / inner[0], width / inner[1]) / picture.coarseness
            while shrink > 1 and shrink > most:
                shrink //= 2
        for layout in layouts:
            top, left, height, width = turn.stored(layout.window, frame)
            windows.append(window := (top / shrink, left / shrink, height / shrink, width / shrink))
            _, stop = _resize.reach(self.method, window[0], window[2], layout.inner[turn.swap])
            rows = max(rows, stop)
        shrunk = -(-frame[0] // shrink), -(-frame[1] // shrink)
        return Plan(picture, turn, layouts, shrink, shrunk, rows, windows)

    def draw(self, plan: Plan, batch: Any, row: int) -> None:
        picture, turn, layouts, shrink, frame, rows, windows = plan
        resizer = _resize.resizer(self.method) if windows else None
        rgbx = resizer.buffer(frame) if resizer and self.dtype.itemsize == 1 else None
        pixels = to_depth(picture.pixels(shrink, rows, rgbx), self.dtype)
        for number, layout in enumerate(layouts):
            if isinstance(images := batch[number], list):
                images[row] = np.empty((*layout.size, picture.channels), self.dtype)
            out = images[row] if layout.inner == layout.size else self._padded(images[row], layout)
            out = out if turn is AS_STORED else turn.undo(out)  # Turning the result is cheaper.
            if resizer:
                resizer.resize(pixels, frame, windows[number], out)
            else:
                out[...] = pixels

    def _padded(self, out: np.ndarray, layout: Layout) -> np.ndarray:
        """Fills `out`, and gives the part of it that the image is to cover."""
        if len(self.fill) not in (1, out.shape[2]):
            raise ValueError(f"An image has {out.shape[2]} channels, so fill must be one number.")
        out[0] = np.rint(np.multiply(self.fill, np.iinfo(out.dtype).max))
        out[1:] = out[0]
        return layout.inside(out)
