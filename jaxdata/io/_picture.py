"""An opened image: its size, how it lies, and its pixels, which may not be decoded yet."""

import contextlib
import struct
from typing import Any, NamedTuple

import numpy as np

Size = tuple[int, int]
Window = tuple[float, float, float, float]
"""Top, left, height and width."""

# 16,384 squared, which is above a phone's 200 megapixels. In RGB it takes 768 MiB.
MOST_PIXELS = 1 << 28
EXIF_PREFIX = b"Exif\0\0"
ORIENTATION_TAG = 0x0112
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I"}


class Unreadable(ValueError):
    """Why some bytes cannot be decoded, as a clause. The caller knows whose bytes they are."""


class Orientation(NamedTuple):
    """What makes stored pixels upright: flips, and then a swap of the axes."""

    flip_y: bool = False
    flip_x: bool = False
    swap: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """A view of an (H, W, ...) array."""
        flipped = pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]
        return flipped.swapaxes(0, 1) if self.swap else flipped

    def undo(self, pixels: np.ndarray) -> np.ndarray:
        return (Orientation(self.flip_x, self.flip_y, True) if self.swap else self).apply(pixels)

    def points(self, points: np.ndarray) -> np.ndarray:
        """`apply` for (..., 2) of (y, x), from 0 to 1."""
        return np.where(self[:2], 1 - points, points)[..., :: -1 if self.swap else 1]

    def size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.swap else size

    def stored(self, window: Window, frame: Size) -> Window:
        """Where an upright window lies among stored pixels of size `frame`."""
        top, left, height, width = window
        if self.swap:
            top, left, height, width = left, top, width, height
        top = max(frame[0] - top - height, 0) if self.flip_y else top
        left = max(frame[1] - left - width, 0) if self.flip_x else left
        return top, left, height, width


AS_STORED = Orientation()
ORIENTATIONS = {
    1: AS_STORED,
    2: Orientation(flip_x=True),
    3: Orientation(flip_y=True, flip_x=True),
    4: Orientation(flip_y=True),
    5: Orientation(swap=True),
    6: Orientation(flip_y=True, swap=True),
    7: Orientation(flip_y=True, flip_x=True, swap=True),
    8: Orientation(flip_x=True, swap=True),
}


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block. As in viewers, it is 1 if absent or unreadable.

    Pillow's reader takes longer than decoding a thumbnail, and warns about tags that we ignore.
    """
    exif = exif.removeprefix(EXIF_PREFIX)
    with contextlib.suppress(KeyError, struct.error):
        order = {b"II": "<", b"MM": ">"}[exif[:2]]
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == ORIENTATION_TAG and kind in _INTEGER_TYPES:
                (value,) = struct.unpack_from(order + _INTEGER_TYPES[kind], exif, entry + 8)
                return value if value in ORIENTATIONS else 1
    return 1


class Picture:
    """Pixels that are decoded already. `Jpeg` is the kind that waits to be told what is needed."""

    orientation = AS_STORED
    most_shrink = 1
    """By how much `pixels` can shrink the image as it decodes: any power of two up to this."""
    coarseness = 1
    """How many pixels share a colour when it has been shrunk so."""

    def __init__(self, pixels: np.ndarray, orientation: Orientation = AS_STORED) -> None:
        self._pixels, self.orientation, self.nbytes = pixels, orientation, pixels.nbytes
        self.frame: Size = pixels.shape[0], pixels.shape[1]
        self.channels: int = pixels.shape[2]

    def pixels(self, shrink: int = 1, rows: int | None = None, rgbx: Any = None) -> np.ndarray:
        """The (H, W, C) image as stored, with each side divided by `shrink` and rounded up.

        With `rows`, the result may end anywhere after that many of its own. RGB may be decoded into
        the buffer `rgbx`, with a fourth byte to each pixel that means nothing.
        """
        return self._pixels

    def plain_jpeg(self) -> bytes | None:
        """Its file, if that is a flawless JPEG of the kind on which all decoders agree."""
        return None


def check_frame(height: int, width: int) -> None:
    """Refuses a size before anything is allocated for it."""
    if height < 1 or width < 1:
        raise Unreadable(f"it has no pixels (height {height}, width {width})")
    if height * width > MOST_PIXELS:
        raise Unreadable(
            f"it is {height:,} pixels high and {width:,} wide, above the limit of "
            f"{MOST_PIXELS:,} pixels, and would have to be cut into tiles"
        )


def to_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """An integer (H, W, C) image as grey or RGB, with or without alpha. Alpha is not blended."""
    stored = pixels.shape[-1]
    if channels in (None, stored):
        return pixels
    colour = pixels[..., : 3 if stored > 2 else 1]
    if channels in (3, 4):
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif stored > 2:
        colour = np.rint(colour @ [[0.299], [0.587], [0.114]]).astype(pixels.dtype)
    if channels in (1, 3):
        return np.array(colour, order="C")
    last = pixels[..., -1:]
    return np.dstack([colour, ~np.zeros_like(last) if stored % 2 else last])


def to_depth(pixels: np.ndarray, dtype: Any) -> np.ndarray:
    """uint8 or uint16 from either, with white still white."""
    if pixels.dtype == dtype:
        return pixels
    return (pixels >> 8).astype(np.uint8) if dtype == np.uint8 else pixels.astype(np.uint16) * 257
