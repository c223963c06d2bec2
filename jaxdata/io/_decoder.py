"""Decodes a batch of images. Every reader, verb and function that decodes goes through here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._storage import urls
from jaxdata.io import _open, _png, _resize
from jaxdata.io._layout import Fit, KnownSize, Layout, Random, View, Window
from jaxdata.io._picture import AS_STORED, Orientation, Picture, Size, Unreadable, to_depth

Images = np.ndarray | list[Any]
"""One (N, H, W, C) array if the shape is known beforehand, or else an array for each image."""

# Python runs several times faster while a decode has not emptied the processor's caches. So this
# many bytes of files are opened and planned together, and then decoded together.
_GROUP_BYTES = 1 << 21


class DecodeError(ValueError):
    """An image cannot be decoded. `reason` is a clause that says why."""

    reason: str
    path: str | None
    row: int
    """Which of the given images it is."""


def failure(value: _open.Input, error: Unreadable, row: int = 0) -> DecodeError:
    """The error for the user, which says whose bytes they were."""
    if isinstance(value, str):
        value = urls.redacted(value) if urls.is_url(value) else value
        fix = "Replace the file, or leave it out with ds.ignore_errors()."
        failed = DecodeError(f"Cannot decode {value}: {error}. {fix}")
    else:
        what = f"these {len(value):,} bytes" if isinstance(value, bytes) else "this array"
        failed = DecodeError(f"Cannot decode {what} as an image: {error}.")
    failed.reason, failed.row = str(error), row
    failed.path = value if isinstance(value, str) else None
    return failed


class Placement(NamedTuple):
    """How an image became its result. `frame` is its size when upright."""

    frame: Size
    orientation: Orientation
    layout: Layout


class Plan(NamedTuple):
    """The factor to decode at; and at that scale the size, the rows needed and each window."""

    shrink: int
    frame: Size
    rows: int
    windows: list[Window]
    largest: int
    """The pixels in the largest result."""


class Decoder(NamedTuple):
    """What to make of each image. `_arguments` makes one from what a user passes."""

    views: tuple[View, ...] = (Fit(),)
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
        view = KnownSize((height, width)) if height and width else Fit()
        return cls((view,), channels, upright=False, dtype=np.dtype(dtype), strict=False)

    @property
    def shapes(self) -> list[tuple[Any, ...]]:
        """Of each view's results, with None where that depends on the file."""
        return [(*(view.size or (None, None)), self.channels) for view in self.views]

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as plain values."""
        views = [view._asdict() for view in self.views]
        return self._asdict() | {"views": views, "dtype": self.dtype.name}

    def allocate(self, count: int, empty: Callable[..., np.ndarray] = np.empty) -> list[Images]:
        """Room for a batch in each view."""
        return [
            [None] * count if None in shape else empty((count, *shape), self.dtype)
            for shape in self.shapes
        ]

    def one(self, value: Any) -> np.ndarray:
        self.decode([value], batch := self.allocate(1))
        return batch[0][0]

    def decode(
        self,
        values: Sequence[Any],
        batch: list[Images],
        randoms: Sequence[Sequence[Random]] | None = None,
        start: int = 0,
    ) -> list[list[Placement]]:
        """Writes the images of some paths, files' bytes or arrays into `batch`, from row `start`.

        `randoms`, which random views need, and the result have an item for each view of each image.
        """
        value: _open.Input = b""
        count, view = len(values), self.views[0]
        if isinstance(view, KnownSize) and _png.decode_small(values, batch[0][start:][:count]):
            return [[Placement(view.size, AS_STORED, view.layout(view.size))]] * count
        placements: list[list[Placement]] = []
        try:
            while len(placements) < count:
                group, nbytes = [], 0
                while (row := len(placements)) < count and nbytes < _GROUP_BYTES:
                    value = _open.normalize(values[row], "The image")
                    picture = _open.open_image(value, self.channels, self.strict)
                    placed = self.place(
                        picture.frame, picture.orientation, randoms and randoms[row]
                    )
                    placements.append(placed)
                    group.append((row, value, picture, placed, self._plan(picture, placed)))
                    nbytes += picture.nbytes
                for row, value, picture, placed, plan in group:
                    is_callers = isinstance(value, np.ndarray)
                    self.draw(picture, placed, plan, batch, start + row, is_callers)
        except Unreadable as error:
            raise failure(value, error, row) from None
        return placements

    def place(self, stored: Size, orientation: Orientation, randoms: Any) -> list[Placement]:
        orientation = orientation if self.upright else AS_STORED
        frame = orientation.size(stored)
        return [
            Placement(frame, orientation, view.layout(frame, randoms and randoms[number]))
            for number, view in enumerate(self.views)
        ]

    def _plan(self, picture: Picture, placed: list[Placement]) -> Plan | None:
        """How to decode as little as will do. None if the pixels are wanted as they are."""
        frame, orientation, layout = placed[0]
        if len(placed) == 1 and layout.inner == frame == layout.window[2:]:
            return None
        rows, columns = picture.frame
        # On a tiny image several factors give one size, and the decoder would pick its own.
        most, wanted = min(rows, columns) / 8 if self.may_shrink else 1, []
        for _, _, layout in placed:
            window, size = layout.stored(orientation, picture.frame)
            most = min(most, min(window[2] / size[0], window[3] / size[1]) / picture.coarseness)
            wanted.append((window, size))
        for shrink in picture.shrinks:
            if shrink <= most:
                break
        resizer, windows, needed, largest = _resize.resizer(self.method), [], 0, 0
        for (top, left, height, width), size in wanted:
            windows.append(window := (top / shrink, left / shrink, height / shrink, width / shrink))
            needed = max(needed, resizer.rows(window, size))
            largest = max(largest, size[0] * size[1])
        shrunk = -(-rows // shrink), -(-columns // shrink)
        return Plan(shrink, shrunk, needed, windows, largest)

    def draw(
        self,
        picture: Picture,
        placed: list[Placement],
        plan: Plan | None,
        batch: list[Images],
        row: int,
        is_callers: bool,
    ) -> None:
        if plan:
            resizer = _resize.resizer(self.method)
            in_place = picture.takes_rgbx and self.dtype.itemsize == 1
            rgbx = resizer.buffer(plan.frame, plan.largest) if in_place else None
            pixels = to_depth(picture.pixels(plan.shrink, plan.rows, rgbx), self.dtype)
        else:
            pixels = to_depth(picture.pixels(), self.dtype)
        for number, (_, orientation, layout) in enumerate(placed):
            images, pads = batch[number], layout.inner != layout.size
            if isinstance(images, list):
                if not (plan or pads or is_callers) and orientation is AS_STORED:
                    images[row] = np.ascontiguousarray(pixels)
                    return
                images[row] = np.empty((*layout.size, picture.channels), self.dtype)
            out = self._padded(images[row], layout) if pads else images[row]
            if orientation is not AS_STORED:  # Turning the result is the cheaper way.
                out = orientation.inverse().apply(out)
            if plan:
                resizer.resize(pixels, plan.frame, plan.windows[number], out)
            else:
                out[...] = pixels

    def _padded(self, out: np.ndarray, layout: Layout) -> np.ndarray:
        """Fills `out`, and gives the part of it that the image is to cover."""
        if len(self.fill) not in (1, out.shape[2]):
            raise ValueError(
                f"fill must be one number, or one for each of an image's {out.shape[2]} channels. "
                f"Got {self.fill}."
            )
        out[0] = np.rint(np.multiply(self.fill, np.iinfo(out.dtype).max))
        out[1:] = out[0]
        return layout.inside(out)
