"""Converters between our boxes, (ymin, xmin, ymax, xmax) from 0 to 1, and other forms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._image_fields import PLAINLY_PIXELS
from jaxdata.augment._arguments import Numbers, amounts, as_numbers, known
from jaxdata.augment._op import Array, BadValue, op

_OURS = "(ymin, xmin, ymax, xmax)"
_YOLO = "(centre x, centre y, width, height)"


@op
def boxes_from_coco(boxes: Any, size: Numbers) -> Array:
    """From COCO's (left, top, width, height) in pixels, to float32 (float64 stays).

    Args:
        boxes: (..., 4). NumPy or a list gives NumPy, so that a host map compiles nothing.
        size: The image's (height, width), or its whole shape.

    >>> boxes_from_coco([[10, 0, 20, 5]], (10, 40)).tolist()
    [[0.0, 0.25, 0.5, 0.75]]
    """
    (left, top, across, down), (height, width) = _columns(boxes), _sides(size)
    return _ordered([top / height, left / width, (top + down) / height, (left + across) / width])


@op
def boxes_to_coco(boxes: Any, size: Numbers) -> Array:
    """The inverse of `boxes_from_coco`.

    >>> boxes_to_coco([[0, 0.25, 0.5, 0.75]], (10, 40)).tolist()
    [[10.0, 0.0, 20.0, 5.0]]
    """
    (top, left, bottom, right), (height, width) = _columns(boxes, _OURS), _sides(size)
    return _rows([left * width, top * height, (right - left) * width, (bottom - top) * height])


@op
def boxes_from_voc(boxes: Any, size: Numbers) -> Array:
    """From Pascal VOC's (xmin, ymin, xmax, ymax) in pixels, to float32 (float64 stays).

    The numbers are taken as edges, as tfds and torchvision do. VOC's own files count pixels from 1
    and include the last: to be exact with those, subtract 1 from xmin and ymin first.

    Args:
        boxes: (..., 4). NumPy or a list gives NumPy, so that a host map compiles nothing.
        size: The image's (height, width), or its whole shape.

    >>> boxes_from_voc([[10, 0, 30, 5]], (10, 40)).tolist()
    [[0.0, 0.25, 0.5, 0.75]]
    """
    (left, top, right, bottom), (height, width) = _columns(boxes), _sides(size)
    return _ordered([top / height, left / width, bottom / height, right / width])


@op
def boxes_to_voc(boxes: Any, size: Numbers) -> Array:
    """The inverse of `boxes_from_voc`.

    >>> boxes_to_voc([[0, 0.25, 0.5, 0.75]], (10, 40)).tolist()
    [[10.0, 0.0, 30.0, 5.0]]
    """
    (top, left, bottom, right), (height, width) = _columns(boxes, _OURS), _sides(size)
    return _rows([left * width, top * height, right * width, bottom * height])


@op
def boxes_from_yolo(boxes: Any) -> Array:
    """From YOLO's (centre x, centre y, width, height) from 0 to 1, to float32 (float64 stays).

    Args:
        boxes: (..., 4), without the class that begins each row of a YOLO file.

    >>> boxes_from_yolo([[0.5, 0.25, 0.5, 0.5]]).tolist()
    [[0.0, 0.25, 0.5, 0.75]]
    """
    x, y, across, down = _columns(boxes, _YOLO)
    return _ordered([y - down / 2, x - across / 2, y + down / 2, x + across / 2])


@op
def boxes_to_yolo(boxes: Any) -> Array:
    """The inverse of `boxes_from_yolo`.

    >>> boxes_to_yolo([[0, 0.25, 0.5, 0.75]]).tolist()
    [[0.5, 0.25, 0.5, 0.5]]
    """
    top, left, bottom, right = _columns(boxes, _OURS)
    return _rows([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])


def _columns(boxes: Any, fractions: str | None = None) -> list[Array]:
    """The four columns as floats. `fractions` names the form, if it runs from 0 to 1."""
    rows = as_numbers("boxes", boxes)
    rows = rows.reshape(0, 4) if rows.shape == (0,) else rows
    if rows.shape[-1:] != (4,):
        raise BadValue(
            f"boxes must have shape (N, 4), but have shape {rows.shape}. Keep any class or score "
            "in a field of its own."
        )
    values = known(rows)
    if fractions and values is not None and (values > PLAINLY_PIXELS).any():
        raise BadValue(
            f"boxes must be {fractions} from 0 to 1, but reach {np.nanmax(values):g}, so they seem "
            "to be in pixels. Use boxes_from_coco or boxes_from_voc, or divide by the image's size."
        )
    wide = getattr(boxes, "dtype", None) == np.float64
    return [rows[..., i].astype(np.float64 if wide else np.float32) for i in range(4)]


def _sides(size: Numbers) -> list[Any]:
    sides = amounts("size", size)
    values = known(sides)
    if sides.shape not in ((2,), (3,)) or (values is not None and (values <= 0).any()):
        raise BadValue(f"size must be the image's (height, width), above 0, but is {size}.")
    if values is not None and len(values) == 3 and values[0] <= 4 < values[2]:
        raise BadValue(f"size is {size}, which has its channels first. Pass (height, width).")
    return list(sides[:2].astype(np.float32)) if values is None else values[:2].tolist()


def _rows(columns: list[Array]) -> Array:
    on_device = any(isinstance(column, jax.Array) for column in columns)
    return jnp.stack(columns, axis=-1) if on_device else np.stack(columns, axis=-1)


def _ordered(columns: list[Array]) -> Array:
    boxes = _rows(columns)
    values = known(boxes)
    if values is not None and (values[..., :2] > values[..., 2:]).any():
        raise BadValue(
            "a box has a negative height or width, so the boxes seem to be in another form. COCO's "
            f"is (left, top, width, height), VOC's (xmin, ymin, xmax, ymax) and YOLO's {_YOLO}."
        )
    return boxes
