"""Decodes a batch of images. Every reader, verb and function that decodes goes through here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.io import _open, _png, _resize
from jaxdata.io._layout import Fit, KnownSize, Layout, Random, View, Window
from jaxdata.io._picture import AS_STORED, Orientation, Picture, Size, Unreadable, to_depth

Images = np.ndarray | list[np.ndarray]
"""One (N, H, W, C) array if the shape is known beforehand, or else an array for each image."""

# Python runs several times faster while a decode has not emptied the processor's caches. So this
# many bytes of files are opened and planned together, and then decoded together.
_GROUP_BYTES = 1 << 21


class DecodeError(ValueError):
    """An image cannot be decoded. `reason` is a clause that says why."""

    reason: str


def failure(value: _open.Input, error: Unreadable) -> DecodeError:
    """The error for the user, which says whose bytes they were."""
    if isinstance(value, str):
        fix = "Replace the file, or leave it out with ds.ignore_errors()."
        failed = DecodeError(f"Cannot decode {value}: {error}. {fix}")
    else:
        what = f"these {len(value):,} bytes" if isinstance(value, bytes) else "this array"
        failed = DecodeError(f"Cannot decode {what} as an image: {error}.")
    failed.reason = str(error)
    return failed


class Placement(NamedTuple):
    """How an image became its result. `frame` is its size when upright."""

    frame: Size
    orientation: Orientation
    layout: Layout


class _Resampling(NamedTuple):
    """The factor to decode at, and the size, the rows needed and the window at that scale."""

    shrink: int
    frame: Size
    rows: int
    window: Window
    rgbx: np.ndarray | None


class Decoder(NamedTuple):
    """What to make of each image. `_arguments` makes one from what a user passes."""

    view: View = Fit()
    channels: int | None = 3
    upright: bool = True
    dtype: np.dtype = np.dtype(np.uint8)
    strict: bool = True
    """Whether a JPEG is refused if libjpeg would paint over a part of it."""

    @classmethod
    def as_stored(cls, shape: Sequence[int | None], dtype: Any = np.uint8) -> "Decoder":
        """For a published dataset that declares (H, W, C), any of which may be None.

        As in TensorFlow, nothing is turned, and the flawed JPEGs that such sets hold are read.
        """
        height, width, channels = shape
        view = KnownSize((height, width)) if height and width else Fit()
        return cls(view, channels, upright=False, dtype=np.dtype(dtype), strict=False)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """Of each result, with None where that depends on the file."""
        return (*(self.view.size or (None, None)), self.channels)

    def settings(self) -> dict[str, Any]:
        """All that decides the result, as plain values."""
        return self._asdict() | {"view": self.view._asdict(), "dtype": self.dtype.name}

    def one(self, value: Any) -> np.ndarray:
        return self.decode([value])[0][0]

    def decode(
        self,
        values: Sequence[Any],
        randoms: Sequence[Random] | None = None,
        empty: Callable[..., np.ndarray] = np.empty,
    ) -> tuple[Images, list[Placement]]:
        """The images of some paths, files' bytes or arrays, which the caller may write to.

        A random view draws from the image's own of `randoms`. `empty` allocates the batch.
        """
        value: _open.Input = b""
        count, shape = len(values), self.shape
        images: Any = [None] * count if None in shape else empty((count, *shape), self.dtype)
        if isinstance(self.view, KnownSize) and self.channels and _png.decode_small(values, images):
            size = self.view.size
            return images, [Placement(size, AS_STORED, self.view.layout(size))] * count
        placements: list[Placement] = []
        try:
            while len(placements) < count:
                group, nbytes = [], 0
                while (row := len(placements)) < count and nbytes < _GROUP_BYTES:
                    value = _open.normalize(values[row], "The image")
                    picture = _open.open_image(value, self.channels, self.strict)
                    placements.append(placed := self._place(picture, randoms and randoms[row]))
                    group.append((row, value, picture, placed, self._plan(picture, placed)))
                    nbytes += picture.nbytes
                for row, value, picture, placed, plan in group:
                    if None not in shape:
                        self._draw(picture, placed, plan, images[row])
                    else:
                        images[row] = self._draw_new(picture, placed, plan, value)
        except Unreadable as error:
            raise failure(value, error) from None
        return images, placements

    def _place(self, picture: Picture, random: Any) -> Placement:
        orientation = picture.orientation if self.upright else AS_STORED
        frame = orientation.size(picture.frame)
        return Placement(frame, orientation, self.view.layout(frame, random))

    def _plan(self, picture: Picture, placed: Placement) -> _Resampling | None:
        """How to decode as little as will do. None if the pixels are wanted as they are."""
        frame, orientation, layout = placed
        if layout.inner == frame == layout.window[2:]:
            return None
        (rows, columns), size = picture.frame, orientation.size(layout.inner)
        top, left, height, width = layout.stored_window(orientation, picture.frame)
        most = min(height / size[0], width / size[1]) / picture.coarseness
        # On a tiny image several factors give one size, and the decoder would pick its own.
        most = min(most, rows / 8, columns / 8)
        for shrink in picture.shrinks:
            if shrink <= most:
                break
        shrunk = -(-rows // shrink), -(-columns // shrink)
        window = top / shrink, left / shrink, height / shrink, width / shrink
        resizer = _resize.resizer()
        rgbx = resizer.buffer(shrunk, size)
        return _Resampling(shrink, shrunk, resizer.rows(window, size), window, rgbx)

    def _draw(
        self, picture: Picture, placed: Placement, plan: _Resampling | None, out: np.ndarray
    ) -> None:
        _, orientation, layout = placed
        if layout.inner != layout.size:
            out[...] = 0
            out = layout.inside(out)
        if orientation is not AS_STORED:  # Turning the result is cheaper than turning the source.
            out = orientation.inverse().apply(out)
        if plan is None:
            out[...] = to_depth(picture.pixels(), self.dtype)
        else:
            pixels = to_depth(picture.pixels(plan.shrink, plan.rows, plan.rgbx), self.dtype)
            _resize.resizer().resize(pixels, plan.frame, plan.window, out)

    def _draw_new(
        self, picture: Picture, placed: Placement, plan: _Resampling | None, value: _open.Input
    ) -> np.ndarray:
        frame, orientation, layout = placed
        if orientation is AS_STORED and not (layout.moves(frame) or isinstance(value, np.ndarray)):
            return np.ascontiguousarray(to_depth(picture.pixels(), self.dtype))
        out = np.empty((*layout.size, picture.channels), self.dtype)
        self._draw(picture, placed, plan, out)
        return out
