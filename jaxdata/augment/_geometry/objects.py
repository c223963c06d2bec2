"""Ops that go by an image's boxes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._image_fields import replaced
from jaxdata.augment import _random
from jaxdata.augment._arguments import (
    NOT_NEGATIVE,
    POSITIVE,
    UNIT,
    Limits,
    Numbers,
    ResizeMethod,
    amount,
    amounts,
    as_numbers,
    height_and_width,
    known,
    shaped,
    span,
)
from jaxdata.augment._exact import unfused
from jaxdata.augment._geometry.resize import zoom
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._op import Array, BadValue, op

# torchvision tries this many windows for each overlap that it draws, and draws until one fits.
_WINDOWS, _ROUNDS = 40, 8
_SIDE = Limits(1e-3, 1, "shares of a side, above 0 and at most 1")


def boxes_of(x: Example, rank: int = 2) -> tuple[jax.Array, jax.Array]:
    """The boxes (..., N, 4), and a bool for each."""
    if not isinstance(x, Mapping) or "boxes" not in x:
        raise BadValue("expected a dict with 'image' and 'boxes'.")
    boxes = jnp.asarray(as_numbers("'boxes'", x["boxes"]), jnp.float32)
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
        x: A dict with "image" and "boxes".
        min_size: The least height and width, in pixels of the image as it is now.
        min_share: The least share of its area that is still in view. That is "boxes_share", which
            the readers of annotations give, and every crop and warp lowers.

    >>> x = {"image": jnp.zeros((10, 10)), "boxes": jnp.array([[0, 0, 0.1, 1], [0, 0, 1, 1]])}
    >>> clear_boxes(x)["boxes_valid"].tolist()
    [False, True]
    """
    (boxes, valid), frame = boxes_of(x), np.array(get_image(x).shape[:2], np.float32)
    sides = (boxes[..., 2:] - boxes[..., :2]) * frame.reshape(*[1] * valid.ndim, 2)
    valid &= (sides >= amount("min_size", min_size, within=NOT_NEGATIVE) - 1e-3).all(-1)
    least = amount("min_share", min_share, within=UNIT)
    if "boxes_share" in x:
        valid &= jnp.asarray(x["boxes_share"]) >= least
    elif known(min_share) != 0:
        raise BadValue(
            "min_share needs 'boxes_share'. Before any crop, add that field with 1.0 for each box."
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
        key: One JAX key.
        x: A dict with "image" and "boxes".
        size: The result's (height, width).
        scale: The range of the window's share of each side.
        ratio: The range of its width over its height.
        overlaps: One is drawn, and some box with its centre in the window must have that
            intersection over union with it. 1 stands for the whole image.
        method: As in `resize`.

    >>> x = {"image": jnp.zeros((20, 30)), "boxes": jnp.array([[0.2, 0.2, 0.8, 0.8]])}
    >>> random_iou_crop(jax.random.key(0), x, (8, 8))["boxes_valid"].tolist()
    [True]
    """
    image, (boxes, valid) = get_image(x), boxes_of(x)
    size, frame = height_and_width(size, image), image.shape[:2]
    count = max(amounts("overlaps", overlaps).size, 1)
    overlaps = shaped("overlaps", overlaps, None, (count,), "a list of numbers", UNIT)
    ranges = span("scale", scale, image, _SIDE), span("ratio", ratio, image, POSITIVE)
    _random.check_key(key)
    pixels = unfused(boxes * jnp.array(frame * 2, np.float32).reshape(*[1] * valid.ndim, 4))
    start, extent = _window(key, pixels.reshape(-1, 4), valid.ravel(), frame, *ranges, overlaps)
    x = flagged(x, valid & _holds_centres(start, extent, pixels))
    return zoom(x, image, start, extent, size, method, True)


def _holds_centres(start: jax.Array, extent: jax.Array, boxes: jax.Array) -> jax.Array:
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    start, end = (jax.lax.broadcast_to_rank(each, boxes.ndim) for each in (start, start + extent))
    return ((centres > start) & (centres < end)).all(-1)


@functools.partial(jax.jit, static_argnames="frame")
def _window(
    key: jax.Array,
    boxes: jax.Array,
    valid: jax.Array,
    frame: tuple[int, int],
    scales: tuple[jax.Array, jax.Array],
    ratios: tuple[jax.Array, jax.Array],
    overlaps: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The first that fits, or the whole frame. All is in pixels."""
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

    found = jax.vmap(fits)(starts, extents, least)
    first = jnp.argmax(found)
    crops = found[first] & (least[first] < 1)
    return jnp.where(crops, starts[first], 0), jnp.where(crops, extents[first], sides[0])


@op
def undo_letterbox(coordinates: Any, image_size: Any, size: Sequence[int]) -> Array:
    """Takes boxes or keypoints on a letterboxed image back to fractions of the original.

    It undoes `decode_image(size, fit="pad")`, and `resize_with_pad` to within a pixel. A plain
    resize changes no fraction, so it needs nothing. `boxes_to_coco` then gives pixels.

    Args:
        coordinates: Boxes (..., 4), which are clipped, or keypoints (..., 2). NumPy gives NumPy.
        image_size: The original (height, width). For a batch, one for each row: (batch, 2).
        size: The letterbox's (height, width).

    >>> undo_letterbox([[0.25, 0, 0.5, 0.5]], (50, 100), (64, 64)).tolist()
    [[0.0, 0.0, 0.5, 0.5]]
    """
    given, frame = as_numbers("coordinates", coordinates), as_numbers("image_size", image_size)
    lead = frame.shape[:-1]
    if given.shape[-1:] not in ((2,), (4,)) or frame.shape != (*given.shape[: len(lead)], 2):
        raise BadValue(
            "expected coordinates of shape (..., 4) or (..., 2), and an image_size (height, width) "
            f"for all or for each row. Their shapes are {given.shape} and {frame.shape}."
        )
    xp = jnp if isinstance(given, jax.Array) or isinstance(frame, jax.Array) else np
    frame = frame.reshape(*lead, *[1] * (given.ndim - len(lead) - 1), 2)
    plane: Any = np.empty((1, 1))
    box = np.array(height_and_width(size, plane), ndmin=given.ndim)
    inner = xp.maximum(xp.round(frame / (frame / box).max(-1, keepdims=True)), 1)
    box, inner = (xp.concatenate([each] * (given.shape[-1] // 2), -1) for each in (box, inner))
    result = ((given * box - (box - inner) // 2) / inner).astype(np.float32)
    return result.clip(0, 1) if given.shape[-1] == 4 else result
