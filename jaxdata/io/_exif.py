"""EXIF's eight orientations."""

import struct
from typing import NamedTuple

import numpy as np

TAG = 0x0112
PREFIX = b"Exif\0\0"
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I"}


class Turn(NamedTuple):
    """What makes stored pixels upright: flips, and then a swap of the axes."""

    flip_y: bool = False
    flip_x: bool = False
    swap: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """A view of an (H, W, ...) array."""
        flipped = pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]
        return flipped.swapaxes(0, 1) if self.swap else flipped

    def inverse(self) -> "Turn":
        return Turn(self.flip_x, self.flip_y, True) if self.swap else self


TURNS = {
    1: Turn(),
    2: Turn(flip_x=True),
    3: Turn(flip_y=True, flip_x=True),
    4: Turn(flip_y=True),
    5: Turn(swap=True),
    6: Turn(flip_y=True, swap=True),
    7: Turn(flip_y=True, flip_x=True, swap=True),
    8: Turn(flip_x=True, swap=True),
}


def orientation(block: bytes) -> int:
    """The orientation in an EXIF block. As in viewers, it is 1 if absent or unreadable.

    Pillow's reader takes longer than decoding a thumbnail, and warns about tags that we ignore.
    """
    block = block.removeprefix(PREFIX)
    order = {b"II": "<", b"MM": ">"}.get(block[:2])
    if order is None:
        return 1
    try:
        (start,) = struct.unpack_from(order + "I", block, 4)
        (count,) = struct.unpack_from(order + "H", block, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", block, entry)
            if tag == TAG and kind in _INTEGER_TYPES:
                (value,) = struct.unpack_from(order + _INTEGER_TYPES[kind], block, entry + 8)
                return value if value in TURNS else 1
    except struct.error:
        pass
    return 1
