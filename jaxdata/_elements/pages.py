"""Columns of images that stay where they are, on the host or a device, behind a `LazyGather`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Column, LazyGather, Ragged
from jaxdata._elements.trees import Spec

MOST_PAGE_ITEMS = 1 << 30
_LEAST_PAGE_ITEMS = 1 << 24
# What is left over at the end of a page is less than one image in this many.
_FEWEST_IMAGES = 16

CORNER = np.dtype([("image", np.int64), ("origin", np.int64, 2)])
"""An index of `Canvases`: which image, and the row and column of it at which a canvas begins."""


class ImageRows:
    """Images that belong to a source. Indexing copies them."""

    def __init__(self, rows: np.ndarray, spec: Spec) -> None:
        self.rows, self.shape, self.dtype = rows, (len(rows), *spec.shape), spec.dtype

    def __getitem__(self, indices: np.ndarray) -> Column:
        return columns.take(Ragged(self.rows), indices)


class _OneRead(ImageRows):
    """The images of one read. They are views, so pieces of a read are joined with no copy."""

    def joined(self, pieces: list[LazyGather]) -> LazyGather:
        images = [view for piece in pieces for view in views(piece.column, piece.indices.ravel())]
        spec = Spec(self.shape[1:], self.dtype)
        return columns.fold(lazily(images, spec), (-1, *pieces[0].indices.shape[1:]))


def lazily(images: Sequence[np.ndarray], spec: Spec) -> LazyGather:
    return LazyGather(_OneRead(columns.objects(images), spec), np.arange(len(images)), None)


class Pages(ImageRows):
    """(H, W, C) images of unequal size. As an array, they lie end to end in rows of one length.

    A device's indices have 32 bits. With one for the page and one within it, any total will do.
    """

    def __init__(self, ragged: Ragged) -> None:
        super().__init__(ragged.rows, columns.spec_of(ragged, 1))
        channels = self.rows[0].shape[2]
        self.frames = np.array([row.shape[:2] for row in self.rows], np.int64)
        self.distinct = frozenset(map(tuple, np.unique(self.frames, axis=0).tolist()))
        sizes = self.frames.prod(axis=1) * channels
        wanted = np.clip(_FEWEST_IMAGES * sizes.max(), _LEAST_PAGE_ITEMS, MOST_PAGE_ITEMS // 2)
        offsets, total = sizes.cumsum() - sizes, sizes.sum()
        self.page, self.start = np.divmod(offsets, -(-total // math.ceil(total / wanted)))
        # A canvas may be wider than the page's last image.
        length = (self.start + sizes).max() + self.frames[:, 1].max() * channels
        self.table_shape = int(self.page[-1]) + 1, int(length)

    @staticmethod
    def can_hold(ragged: Ragged) -> bool:
        sizes = (0 < row.size <= MOST_PAGE_ITEMS // 2 for row in ragged.rows)
        return is_image(columns.spec_of(ragged, 1)) and all(sizes)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        table = buffers.empty(self.table_shape, self.dtype)
        for row, page, start in zip(self.rows, self.page, self.start, strict=True):
            table[page, start : start + row.size] = row.ravel()
        return table


def is_image(spec: Spec) -> bool:
    return len(spec.shape) == 3 and spec.shape[2] in (1, 3) and spec.dtype in (np.uint8, np.uint16)


Images = np.ndarray | Pages
"""In the table of an (N, H, W, C) array, each image is a page."""


def views(images: Any, indices: np.ndarray) -> list[Any]:
    """The rows of a `LazyGather`'s column, with no copy. Nobody may write to them."""
    rows = images.rows if isinstance(images, ImageRows | Ragged) else images
    return [rows[index] for index in indices.tolist()]


def frames(images: Images, indices: np.ndarray) -> np.ndarray:
    """The height and width of each."""
    if isinstance(images, Pages):
        return images.frames[indices]
    return np.broadcast_to(images.shape[1:3], (*indices.shape, 2))


def distinct_frames(images: Images) -> frozenset[Any]:
    return images.distinct if isinstance(images, Pages) else frozenset([images.shape[1:3]])


@dataclasses.dataclass(frozen=True, eq=False)
class Canvases:
    """Rectangles of one size, anywhere in some images. What lies outside an image is arbitrary.

    None is wider than the widest image, and one overhangs only an image that is narrower.
    """

    images: Images
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[Any, ...]:
        """It begins with the size of the table, which a program depends on too."""
        stored = self.images.table_shape if isinstance(self.images, Pages) else self.images.shape
        return math.prod(stored), *self.size, self.images.shape[3]

    @property
    def dtype(self) -> np.dtype:
        return self.images.dtype

    def addresses(self, corners: np.ndarray) -> np.ndarray:
        """(..., 3): the page of each canvas, its start there, and the distance between its rows."""
        images, numbers, origins = self.images, corners["image"], corners["origin"]
        widths, channels = frames(images, numbers)[..., 1], images.shape[3]
        page, start = numbers, (origins[..., 0] * widths + origins[..., 1]) * channels
        if isinstance(images, Pages):
            page, start = images.page[numbers], start + images.start[numbers]
        return np.stack([page, start, widths * channels], axis=-1)

    def __getitem__(self, corners: Any) -> Any:
        flat = corners.ravel()
        out = np.zeros((len(flat), *self.shape[1:]), self.dtype)
        images = views(self.images, flat["image"])
        for canvas, image, (top, left) in zip(out, images, flat["origin"], strict=True):
            part = image[top : top + self.size[0], left : left + self.size[1]]
            canvas[: part.shape[0], : part.shape[1]] = part
        return columns.fold(out, corners.shape)
