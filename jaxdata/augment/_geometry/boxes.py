"""Ops that go by an image's boxes, and converters between forms of boxes.

The converters take (..., 4), and give float32 (float64 stays). NumPy or a list gives NumPy, so that
a host map compiles nothing.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._image_fields import PLAINLY_PIXELS, replaced
from jaxdata.augment import _check, _random
from jaxdata.augment._check import Array, BadValue, Numbers, Range, ResizeMethod, known
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry.resize import zoom
from jaxdata.augment._op import Example, get_image, op, scoped

_OURS = "(ymin, xmin, ymax, xmax)"
_YOLO = "(centre x, centre y, width, height)"
# torchvision tries this many windows for each overlap that it draws, and draws until one fits.
_WINDOWS, _ROUNDS = 40, 8
_SIDE = _check.Limits(1e-3, 1, "shares of a side, above 0 and at most 1")


def boxes_of(x: Example, rank: int = 2) -> tuple[jax.Array, jax.Array]:
    """The boxes (..., N, 4), and a bool for each."""
    if not isinstance(x, Mapping) or "boxes" not in x:
        raise BadValue("expected a dict with 'image' and 'boxes'.")
    boxes = jnp.asarray(_check.numbers("'boxes'", x["boxes"]), jnp.float32)
    boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
    valid = jnp.asarray(x.get("boxes_valid", np.ones(boxes.shape[:-1], bool))) != 0
    if boxes.shape != (*valid.shape, 4) or boxes.ndim < rank or boxes.ndim > rank > 2:
        raise BadValue(
            f"'boxes' must have shape ({'batch, ' * (rank - 2)}N, 4), with a flag in 'boxes_valid' "
            f"for each, but their shapes are {boxes.shape} and {valid.shape}."
        )
    return boxes, valid


def flagged(x: Mapping[str, Any], valid: jax.Array) -> dict[str, Any]:
    """`x` with these flags for its objects. The joints of one that is not valid are cleared."""
    changes = {"boxes_valid": valid}
    if (joints := np.shape(x.get("keypoints", ()))[:-1])[:-1] == valid.shape:
        flags = jnp.asarray(x.get("keypoints_valid", np.ones(joints, bool))) != 0
        flags = flags.reshape(*valid.shape, -1) if flags.size else flags.reshape(joints)
        changes["keypoints_valid"] = jnp.broadcast_to(flags & valid[..., None], joints)
    return replaced(x, changes)


@op
def clear_boxes(x: Example, min_size: ArrayLike = 2, min_share: ArrayLike = 0) -> Example:
    """Clears in "boxes_valid" the objects that are too small, or nearly cut away.

    That one flag serves an object's label and mask too. Its keypoints are cleared with it.

    Args:
        min_size: The least height and width, in pixels of the image as it is now.
        min_share: The least share of its area that is still in view. That is "boxes_share", which
            the readers of annotations give, and every crop and warp lowers.

    >>> x = {"image": jnp.zeros((10, 10)), "boxes": jnp.array([[0, 0, 0.1, 1], [0, 0, 1, 1]])}
    >>> clear_boxes(x)["boxes_valid"].tolist()
    [False, True]
    """
    (boxes, valid), frame = boxes_of(x), get_image(x).shape[:2]
    sides = (boxes[..., 2:] - boxes[..., :2]) * np.array(frame, np.float32, ndmin=boxes.ndim)
    shortest = _check.amount("min_size", min_size, within=_check.NOT_NEGATIVE)
    valid &= (sides >= shortest - 1e-3).all(-1)
    least = _check.amount("min_share", min_share, within=_check.UNIT)
    if "boxes_share" in x:
        valid &= jnp.asarray(x["boxes_share"]) >= least
    elif known(min_share) != 0:
        raise BadValue(
            "min_share needs 'boxes_share'. Before any crop, add it with 1.0 for each box."
        )
    return flagged(x, valid)


@op
def random_iou_crop(
    key: jax.Array,
    x: Example,
    size: Sequence[int],
    scale: Numbers = (0.3, 1.0),
    ratio: Numbers = (0.5, 2.0),
    overlaps: Numbers = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1),
    method: ResizeMethod = "bilinear",
) -> Example:
    """SSD's crop, drawn as torchvision's RandomIoUCrop does, and resized to `size`.

    A box whose centre is outside the window is cleared. An image with no boxes is kept whole.

    Args:
        scale, ratio: The ranges of the window's share of each side, and its width over its height.
        overlaps: One is drawn, and some box with its centre in the window must have that
            intersection over union with it. 1 stands for the whole image.

    >>> x = {"image": jnp.zeros((20, 30)), "boxes": jnp.array([[0.2, 0.2, 0.8, 0.8]])}
    >>> random_iou_crop(jax.random.key(0), x, (8, 8))["boxes_valid"].tolist()
    [True]
    """
    image, (boxes, valid) = get_image(x), boxes_of(x)
    frame, count = image.shape[:2], max(_check.numbers("overlaps", overlaps).size, 1)
    overlaps = _check.shaped("overlaps", overlaps, (count,), "a list of numbers", None, _check.UNIT)
    scales = _check.span("scale", scale, image, _SIDE)
    ratios = _check.span("ratio", ratio, image, _check.POSITIVE)
    pixels = unfused(boxes * np.array(frame * 2, np.float32, ndmin=boxes.ndim))
    window = _window(key, pixels.reshape(-1, 4), valid.ravel(), frame, scales, ratios, overlaps)
    x = flagged(x, valid & _holds_centres(window[0], window[1], pixels))
    return zoom(x, image, window, size, method, antialias=True)


def _holds_centres(start: jax.Array, extent: jax.Array, boxes: jax.Array) -> jax.Array:
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    start, end = (jax.lax.broadcast_to_rank(each, boxes.ndim) for each in (start, start + extent))
    return ((centres > start) & (centres < end)).all(-1)


@functools.partial(jax.jit, static_argnames="frame")
def _window(
    key: Any, boxes: Any, valid: Any, frame: Any, scales: Range, ratios: Range, overlaps: Any
) -> tuple[jax.Array, jax.Array]:
    """The start and the extent of the first that fits, or of the whole frame. All is in pixels."""
    sides, tries = np.array([frame], np.float32), _ROUNDS * _WINDOWS
    shares, places = _random.fractions(key, "iou crop", (2, tries, 2))
    extents = jnp.maximum(jnp.floor(unfused(_random.between(shares, *scales)) * sides), 1)
    starts = jnp.floor(places * (sides - extents))
    drawn = _random.fractions(key, "iou crop overlap", (_ROUNDS,)) * len(overlaps)
    least = jnp.repeat(overlaps[drawn.astype(jnp.int32)], _WINDOWS)

    def fits(start: jax.Array, extent: jax.Array, least: jax.Array) -> jax.Array:
        ends = jnp.minimum(boxes[:, 2:], (start + extent)[None])
        shared = unfused(jnp.maximum(ends - jnp.maximum(boxes[:, :2], start[None]), 0).prod(1))
        union = unfused((boxes[:, 2:] - boxes[:, :2]).prod(1)) + extent.prod() - shared
        enough = valid & _holds_centres(start, extent, boxes) & (shared >= least * union)
        shaped = (extent[1] >= ratios[0] * extent[0]) & (extent[1] <= ratios[1] * extent[0])
        return (least >= 1) | (shaped & enough.any())

    first = jnp.argmax(found := jax.vmap(fits)(starts, extents, least))
    crops = found[first] & (least[first] < 1)
    return jnp.where(crops, starts[first], 0), jnp.where(crops, extents[first], sides[0])


@scoped
def undo_letterbox(coordinates: Any, image_size: Any, size: Sequence[int]) -> Array:
    """Takes boxes or keypoints on a letterboxed image back to fractions of the original.

    It undoes `decode_image(size, fit="pad")`, and `resize_with_pad` to within a pixel. A plain
    resize changes no fraction, so it needs nothing. `boxes_to_coco` then gives pixels.

    Args:
        coordinates: Boxes (..., 4), which are clipped, or keypoints (..., 2). NumPy gives NumPy.
        image_size: The original (height, width). For a batch, one for each row: (batch, 2).

    >>> undo_letterbox([[0.25, 0, 0.5, 0.5]], (50, 100), (64, 64)).tolist()
    [[0.0, 0.0, 0.5, 0.5]]
    """
    given = _check.numbers("coordinates", coordinates)
    frame = _check.numbers("image_size", image_size)
    lead = frame.shape[:-1]
    if given.shape[-1:] not in ((2,), (4,)) or frame.shape != (*given.shape[: len(lead)], 2):
        raise BadValue(
            "expected coordinates of shape (..., 4) or (..., 2), and an image_size (height, width) "
            f"for all or for each row. Their shapes are {given.shape} and {frame.shape}."
        )
    xp = jnp if isinstance(given, jax.Array) or isinstance(frame, jax.Array) else np
    frame = frame.reshape(*lead, *[1] * (given.ndim - len(lead) - 1), 2)
    box = np.array(_check.size(size, np.empty((1, 1))), ndmin=given.ndim)
    inner = xp.maximum(xp.round(frame / (frame / box).max(-1, keepdims=True)), 1)
    box, inner = (xp.concatenate([each] * (given.shape[-1] // 2), -1) for each in (box, inner))
    result = ((given * box - (box - inner) // 2) / inner).astype(np.float32)
    return result.clip(0, 1) if given.shape[-1] == 4 else result


@scoped
def boxes_from_coco(boxes: Any, size: Numbers) -> Array:
    """From COCO's (left, top, width, height) in pixels. `size` is the image's, or its shape.

    >>> boxes_from_coco([[10, 0, 20, 5]], (10, 40)).tolist()
    [[0.0, 0.25, 0.5, 0.75]]
    """
    (left, top, across, down), (height, width) = _columns(boxes), _sides(size)
    return _ordered([top / height, left / width, (top + down) / height, (left + across) / width])


@scoped
def boxes_to_coco(boxes: Any, size: Numbers) -> Array:
    """The inverse of `boxes_from_coco`.

    >>> boxes_to_coco([[0, 0.25, 0.5, 0.75]], (10, 40)).tolist()
    [[10.0, 0.0, 20.0, 5.0]]
    """
    (top, left, bottom, right), (height, width) = _columns(boxes, _OURS), _sides(size)
    return _rows([left * width, top * height, (right - left) * width, (bottom - top) * height])


@scoped
def boxes_from_voc(boxes: Any, size: Numbers) -> Array:
    """From Pascal VOC's (xmin, ymin, xmax, ymax) in pixels. `size` is the image's, or its shape.

    The numbers are taken as edges, as tfds and torchvision do. VOC's own files count pixels from 1
    and include the last: to be exact with those, subtract 1 from xmin and ymin first.

    >>> boxes_from_voc([[10, 0, 30, 5]], (10, 40)).tolist()
    [[0.0, 0.25, 0.5, 0.75]]
    """
    (left, top, right, bottom), (height, width) = _columns(boxes), _sides(size)
    return _ordered([top / height, left / width, bottom / height, right / width])


@scoped
def boxes_to_voc(boxes: Any, size: Numbers) -> Array:
    """The inverse of `boxes_from_voc`.

    >>> boxes_to_voc([[0, 0.25, 0.5, 0.75]], (10, 40)).tolist()
    [[10.0, 0.0, 30.0, 5.0]]
    """
    (top, left, bottom, right), (height, width) = _columns(boxes, _OURS), _sides(size)
    return _rows([left * width, top * height, right * width, bottom * height])


@scoped
def boxes_from_yolo(boxes: Any) -> Array:
    """From YOLO's (centre x, centre y, width, height) from 0 to 1, without the class before them.

    >>> boxes_from_yolo([[0.5, 0.25, 0.5, 0.5]]).tolist()
    [[0.0, 0.25, 0.5, 0.75]]
    """
    x, y, across, down = _columns(boxes, _YOLO)
    return _ordered([y - down / 2, x - across / 2, y + down / 2, x + across / 2])


@scoped
def boxes_to_yolo(boxes: Any) -> Array:
    """The inverse of `boxes_from_yolo`.

    >>> boxes_to_yolo([[0, 0.25, 0.5, 0.75]]).tolist()
    [[0.5, 0.25, 0.5, 0.5]]
    """
    top, left, bottom, right = _columns(boxes, _OURS)
    return _rows([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])


def _columns(boxes: Any, fractions: str | None = None) -> list[Array]:
    """The four columns as floats. `fractions` names the form, if it runs from 0 to 1."""
    rows = _check.numbers("boxes", boxes)
    rows = rows.reshape(0, 4) if rows.shape == (0,) else rows
    if rows.shape[-1:] != (4,):
        raise BadValue(
            f"boxes must be (N, 4), but are {rows.shape}. Keep any class or score apart."
        )
    if fractions and (values := known(rows)) is not None and (values > PLAINLY_PIXELS).any():
        raise BadValue(
            f"boxes must be {fractions} from 0 to 1, but reach {np.nanmax(values):g}, so they seem "
            "to be in pixels. Use boxes_from_coco or boxes_from_voc, or divide by the image's size."
        )
    wide = getattr(boxes, "dtype", None) == np.float64
    return [rows[..., i].astype(np.float64 if wide else np.float32) for i in range(4)]


def _sides(size: Numbers) -> list[Any]:
    values = known(sides := _check.finite("size", size, _check.POSITIVE))
    if sides.shape not in ((2,), (3,)):
        raise BadValue(f"size must be the image's (height, width), but is {size}.")
    if values is not None and len(values) == 3 and values[0] <= 4 < values[2]:
        raise BadValue(f"size is {size}, which has its channels first. Pass (height, width).")
    return list(sides[:2].astype(np.float32)) if values is None else values[:2].tolist()


def _rows(columns: list[Array]) -> Array:
    on_device = any(isinstance(column, jax.Array) for column in columns)
    return jnp.stack(columns, axis=-1) if on_device else np.stack(columns, axis=-1)


def _ordered(columns: list[Array]) -> Array:
    values = known(boxes := _rows(columns))
    if values is not None and (values[..., :2] > values[..., 2:]).any():
        raise BadValue(
            "a box has a negative height or width, so the boxes seem to be in another form. COCO's "
            f"is (left, top, width, height), VOC's (xmin, ymin, xmax, ymax) and YOLO's {_YOLO}."
        )
    return boxes
