"""Moves masks, boxes, keypoints and further images with their image, by the rules of `augment`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata import _image_fields
from jaxdata._image_fields import EDGE, Annotation, Kind, is_file
from jaxdata._storage import urls
from jaxdata.io import _open
from jaxdata.io._decoder import Decoder
from jaxdata.io._layout import Layout
from jaxdata.io._picture import AS_STORED, Orientation, Size, Unreadable


def may_move(example: Mapping[str, Any]) -> bool:
    """A quick test, which is False for an image with labels. It takes values or their specs."""
    for name, value in example.items():
        shape = () if isinstance(value, (str, bytes, int, float)) else getattr(value, "shape", None)
        if name != "image" and (shape is None or len(shape) > 1 or _is_telling(name)):
            return True
    return bool(_image_fields.DECLARED.get().kinds)


@functools.lru_cache(maxsize=256)
def _is_telling(name: Any) -> bool:
    return bool(_image_fields.USUAL.get(name) or _image_fields.coordinates_by_name(str(name), (4,)))


def moved(x: Mapping[str, Any], turn: Orientation, layout: Layout, decoder: Decoder) -> dict:
    """The new values of the fields that describe `x["image"]`, by their names."""
    changes: dict[str, Any] = {}
    moves = layout.size != layout.frame or layout.window != (0, 0, *layout.frame)
    # `_SameLayout` judges sizes, since a mask may be a file or describe the stored pixels.
    fields = _image_fields.find(x, layout.frame, strict=moves, sized=False) if may_move(x) else ()
    for field in fields:
        own = turn if field.name in _image_fields.FROM_TFDS else None
        if field.kind in (Kind.BOXES, Kind.KEYPOINTS):
            changes |= _coordinates(field, own or AS_STORED, layout)
        elif moves or own not in (None, AS_STORED) or field.name == "mask" or is_file(field.value):
            view = _SameLayout(layout.size, field.name, layout, x["image"])
            fill = decoder.mask_fill if field.holds_labels else 0
            try:
                same = decoder._replace(views=(view,), mask_fill=fill)
                changes[field.name] = _pixels(field, same, own)
            except (_open.DecodeError, TypeError) as error:
                error.add_note(f"It is in the field {field.name!r}.")
                raise
    return changes


def decode_mask(given: Any, decoder: Decoder, turn: Orientation | None = None) -> np.ndarray:
    """The stored numbers, each from under a new pixel's centre. `turn` overrides the file's."""
    value, fill = _open.normalize(given, "A mask"), decoder.mask_fill
    try:
        picture = _open.open_mask(value)
    except Unreadable as error:
        raise _open.DecodeError.of(value, error) from None
    turn = turn or (picture.orientation if decoder.upright else AS_STORED)
    layout, values = decoder.views[0].layout(turn.size(picture.frame)), turn.apply(picture.pixels())
    with np.errstate(invalid="ignore"):
        if fill and values.dtype.kind != "f" and np.array(fill).astype(values.dtype) != fill:
            raise ValueError(f"mask_fill is {fill}, which a mask of {values.dtype} cannot hold.")
    for axis, count in enumerate(layout.inner):
        start, extent = layout.window[axis::2]
        centres = start + (np.arange(count) + 0.5) * extent / count
        values = values.take(centres.astype(np.intp), axis, mode="clip")
    result = np.full((*layout.size, values.shape[2]), fill, values.dtype)
    layout.inside(result)[...] = values
    return result if isinstance(value, np.ndarray) and value.ndim == 3 else result[..., 0]


class _SameLayout(NamedTuple):
    """A view that gives the field `name` the layout of its image."""

    size: Size
    name: str
    expected: Layout
    image: Any

    def layout(self, frame: Size, random: None = None) -> Layout:
        name, expected = self.name, self.expected.frame
        if frame == expected:
            return self.expected
        fix = f"Resize it, or leave it as it is with augment.with_fields(fn, keep=[{name!r}])."
        if frame == expected[::-1]:
            fix = "If it was drawn on pixels that EXIF turns, pass upright=False."
        image = _open.normalize(self.image)
        path = urls.redacted(image) if isinstance(image, str) else "its image"
        raise ValueError(
            f"{name!r} must have the height and width of {path}, {expected}, but has {frame}. {fix}"
        )


def _pixels(field: Annotation, decoder: Decoder, turn: Orientation | None) -> Any:
    """A further image or mask, or a stack of them."""

    def one(given: Any) -> np.ndarray:
        if field.name in _image_fields.IN_COLOUR and is_file(given):
            given = Decoder(upright=False).one(given)
        if field.kind is Kind.MASK:
            return decode_mask(given, decoder, turn)
        if not isinstance(value := _open.normalize(given), np.ndarray):
            return decoder.one(value)
        # As in `augment`, an array keeps its depth, and a further channel need not be alpha.
        own = decoder._replace(channels=None, dtype=value.dtype)
        if value.ndim == 2:
            return own.one(value)[..., 0]
        if value.shape[2] in (3, decoder.channels):
            return own.one(value)
        return np.dstack([own.one(plane) for plane in np.moveaxis(value, 2, 0)])

    if is_file(field.value):
        return one(field.value)
    array = np.asarray(field.value)
    if not field.stacked and array.dtype.kind not in "OSUT":
        return one(array)
    rows = [one(row) for row in (field.value if isinstance(field.value, list) else array)]
    size = decoder.views[0].size
    return np.stack(rows) if rows else np.zeros((0, *size, *array.shape[3:]), array.dtype)


def _coordinates(field: Annotation, turn: Orientation, layout: Layout) -> dict[str, np.ndarray]:
    """The new values of boxes or keypoints, and of their flags."""
    name, given, window, changes = field.name, np.asarray(field.value), layout.window, {}
    flags = None if field.flags is None else np.asarray(field.flags)
    rows, valid = _image_fields.coordinates(field, given, flags)
    _image_fields.check_fractions(name, rows, valid)
    points = rows.astype(np.float64).reshape(*rows.shape[:-1], rows.shape[-1] // 2, 2)
    within = (turn.points(points) * layout.frame - window[:2]) / window[2:]
    if field.kind is Kind.BOXES:
        within = np.sort(within, axis=-2)
        inside = ((within[..., 0, :] < 1 - EDGE) & (within[..., 1, :] > EDGE)).all(-1)
        whole, within = np.ptp(within, -2).prod(-1), within.clip(0, 1)
        if layout.crops and field.shares is not None:
            left = np.ptp(within, -2).prod(-1) / np.where(whole > 0, whole, 1)
            changes[f"{name}_share"] = (field.shares * left).astype(np.float32)
    else:
        inside = ((within >= -EDGE) & (within <= 1 + EDGE)).all((-1, -2))
    placed = (within * layout.inner + layout.corner) / layout.size
    dtype = given.dtype if given.dtype.kind == "f" else np.float32
    changes[name] = placed.astype(dtype).reshape(given.shape)
    if layout.crops:
        changes[f"{name}_valid"] = np.where(inside, valid, np.zeros_like(valid))
    return changes
