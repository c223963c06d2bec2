"""An opened image, whose pixels may not have been decoded yet."""

import abc

import numpy as np

# 16,384 squared, which is above a phone's 200 megapixels. In RGB it takes 768 MiB.
MOST_PIXELS = 1 << 28


class Unreadable(ValueError):
    """Why some bytes give no image, as a clause. The caller knows whose bytes they are."""


class Picture(abc.ABC):
    frame: tuple[int, int]
    """The height and width as stored."""

    orientation: int = 1
    """How the stored pixels lie, in EXIF's numbering."""

    shrinks: tuple[int, ...] = (1,)
    """The factors by which `pixels` can shrink the image as it decodes, from the largest."""

    coarseness: int = 1
    """How many pixels share a colour when it has been shrunk so."""

    @abc.abstractmethod
    def pixels(self, shrink: int = 1, rows: int | None = None) -> np.ndarray:
        """The (H, W, C) image as stored, with each side divided by `shrink` and rounded up.

        With `rows`, the result may end anywhere after that many of its own.
        """


class Decoded(Picture):
    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        self.frame = pixels.shape[0], pixels.shape[1]
        self.orientation = orientation
        self._pixels = pixels

    def pixels(self, shrink: int = 1, rows: int | None = None) -> np.ndarray:
        return self._pixels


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
    if stored % 2 == 0:
        return np.concatenate([colour, pixels[..., -1:]], axis=-1)
    opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
    return np.concatenate([colour, opaque], axis=-1)


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """uint8 from uint8 or uint16."""
    return pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)
