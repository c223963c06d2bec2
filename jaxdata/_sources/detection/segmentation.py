"""COCO's three forms of a mask: polygons, a list of runs, and runs as text."""

from typing import Any

import numpy as np

from jaxdata.io import _media
from jaxdata.io._picture import Size


def mask(shape: Any, size: Size, frame: Size) -> np.ndarray:
    """The bools of `frame`. Polygons are given in the pixels of `size`."""
    if isinstance(shape, list):
        shape = _from_polygons(shape, size, frame)
    if tuple(shape["size"]) != frame:
        raise ValueError(f"a mask is of size {shape['size']}, and the image of {frame}")
    given = shape["counts"]
    runs = np.array(given, np.int64) if isinstance(given, list) else _from_text(given)
    if runs.sum() != frame[0] * frame[1] or runs.min() < 0:
        raise ValueError("the runs of a mask do not add up to its size")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(frame, order="F")


def box(shape: Any) -> list[float]:
    """The left, top, width and height of what a mask covers."""
    if isinstance(shape, list):
        points = np.concatenate(_polygons(shape) or [np.zeros((1, 2))])
    else:
        size = shape["size"][0], shape["size"][1]
        pixels = np.argwhere(mask(shape, size, size).T)
        points = np.concatenate([pixels, pixels + 1]) if len(pixels) else np.zeros((1, 2))
    return [*map(float, points.min(0)), *map(float, np.ptp(points, 0))]


def _polygons(given: list[Any]) -> list[np.ndarray]:
    """Fewer than three points cover nothing, and the library would take two for a box."""
    several = given if isinstance(given[0], list) else [given]
    return [np.reshape(each, (-1, 2)) for each in several if len(each) > 4]


def _from_polygons(given: list[Any], size: Size, frame: Size) -> dict[str, Any]:
    """Which pixels on an outline count is COCO's own convention, so its library draws them."""
    polygons = [each * np.divide(frame, size)[::-1] for each in _polygons(given)]
    if not all(np.abs(polygon).max() < 100 * max(frame) for polygon in polygons):
        raise ValueError("a polygon lies far outside the image")
    if not polygons:
        return {"size": frame, "counts": [frame[0] * frame[1]]}
    try:
        library = _media.library("pycocotools.mask", "masks")
    except ImportError as error:
        error.add_note("For the boxes alone, pass masks=False.")
        raise
    return library.merge(library.frPyObjects([x.ravel().tolist() for x in polygons], *frame))


def _from_text(text: str | bytes) -> np.ndarray:
    """A character has five bits of a signed number, and a sixth that says that more follow."""
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8) - np.int64(48)
    (ends,) = np.nonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[ends] >> 4) << 5 * lengths)
    # From the fourth on, each is told as its difference from the last run of its colour.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
