"""Moves masks, boxes, keypoints and further images with their image, by the rules of `augment`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdata import _image_fields
from jaxdata._image_fields import EDGE, Annotation, Kind, is_file
from jaxdata._storage import urls
from jaxdata.io import _open, _resize
from jaxdata.io._decoder import DecodeError, Decoder, Placement, failure
from jaxdata.io._layout import Layout
from jaxdata.io._picture import AS_STORED, Orientation, Size, Unreadable

_SCALARS = (str, bytes, int, float)


def may_move(example: Mapping[str, Any]) -> bool:
    """A quick test, which is False for an image with labels. It takes values or their specs."""
    for name, value in example.items():
        shape = () if isinstance(value, _SCALARS) else getattr(value, "shape", None)
        if name != "image" and not (shape is not None and len(shape) < 2 and _is_plain_name(name)):
            return True
    return bool(_image_fields.DECLARED.get().kinds)


@functools.lru_cache(maxsize=256)
def _is_plain_name(name: Any) -> bool:
    return not (_image_fields.USUAL.get(name) or _image_fields.coordinates_by_name(str(name), (4,)))


def moved(example: Mapping[str, Any], placed: Placement, decoder: Decoder) -> dict[str, Any]:
    """The new values of the fields that describe `example["image"]`, by their names."""
    frame, orientation, layout = placed
    changes: dict[str, Any] = {}
    if not may_move(example):
        return changes
    moves = layout.moves(frame)
    # `_SameLayout` judges sizes, since a mask may be a file or describe the stored pixels.
    for field in _image_fields.find(example, frame, strict=moves, sized=False):
        own = orientation if field.name in _image_fields.FROM_TFDS else None
        if field.kind in (Kind.BOXES, Kind.KEYPOINTS):
            changes |= _coordinates(field, frame, own or AS_STORED, layout)
        elif moves or own not in (None, AS_STORED) or field.name == "mask" or is_file(field.value):
            view: Any = _SameLayout(layout.size, field.name, placed, example["image"])
            fill = decoder.mask_fill if field.holds_labels else 0
            try:
                changes[field.name] = _pixels(
                    field, decoder._replace(views=(view,), mask_fill=fill), own
                )
            except (DecodeError, TypeError) as error:
                error.add_note(f"It is in the field {field.name!r}.")
                raise
    return changes


def decode_mask(
    given: Any, decoder: Decoder, orientation: Orientation | None = None, name: str = "The mask"
) -> np.ndarray:
    """The stored numbers, laid out by the decoder's view. `orientation` overrides the file's."""
    value = _open.normalize(given, name)
    try:
        picture = _open.open_mask(value)
    except Unreadable as error:
        raise failure(value, error) from None
    orientation = orientation or (picture.orientation if decoder.upright else AS_STORED)
    layout = decoder.views[0].layout(orientation.size(picture.frame), None)
    values, fill = orientation.apply(picture.pixels()), decoder.mask_fill
    with np.errstate(invalid="ignore"):
        if fill and values.dtype.kind != "f" and np.array(fill).astype(values.dtype) != fill:
            raise ValueError(
                f"mask_fill is {fill}, which a mask of dtype {values.dtype} cannot hold. Choose "
                "another value, or widen the mask."
            )
    values = _resize.nearest(values, layout, fill)
    return values if isinstance(value, np.ndarray) and value.ndim == 3 else values[..., 0]


class _SameLayout(NamedTuple):
    """A view that gives the field `name` the layout of its image."""

    size: Size
    name: str
    placed: Placement
    image: Any

    def layout(self, frame: Size, random: None) -> Layout:
        name, expected = self.name, self.placed.frame
        if frame == expected:
            return self.placed.layout
        fix = f"Resize it, or leave it as it is with augment.with_fields(fn, keep=[{name!r}])."
        if frame == expected[::-1]:
            fix = "If it was drawn on pixels that EXIF turns, pass upright=False."
        image = _open.normalize(self.image, "The image")
        path = urls.redacted(image) if isinstance(image, str) else "its image"
        raise ValueError(
            f"{name!r} must have the height and width of {path}, {expected}, but has {frame}. {fix}"
        )


def _pixels(field: Annotation, decoder: Decoder, orientation: Orientation | None) -> Any:
    """A further image or mask, or a stack of them."""

    def one(given: Any) -> np.ndarray:
        if field.name in _image_fields.IN_COLOUR and is_file(given):
            given = Decoder(upright=False).one(given)
        if field.kind is Kind.MASK:
            return decode_mask(given, decoder, orientation, repr(field.name))
        value = _open.normalize(given, repr(field.name))
        if not isinstance(value, np.ndarray):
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
    size: Any = decoder.views[0].size
    return np.stack(rows) if rows else np.zeros((0, *size, *array.shape[3:]), array.dtype)


def _coordinates(
    field: Annotation, frame: Size, orientation: Orientation, layout: Layout
) -> dict[str, np.ndarray]:
    """The new values of boxes or keypoints, and of their flags."""
    name, columns = field.name, 4 if field.kind is Kind.BOXES else 2
    given, flags = np.asarray(field.value), field.flags
    rows, valid = _image_fields.coordinates(
        field, given, None if flags is None else np.asarray(flags)
    )
    _image_fields.check_fractions(name, rows, valid)
    points = rows.astype(np.float64).reshape(*rows.shape[:-1], columns // 2, 2)
    window, changes = layout.window, {}
    within = (orientation.points(points) * frame - window[:2]) / window[2:]
    if columns == 4:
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
