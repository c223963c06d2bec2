"""Moves masks, boxes and keypoints with their image. Every geometric op ends in `move`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata import _batch_check, _image_fields
from jaxdata._image_fields import EDGE, Annotation, Kind
from jaxdata.augment._check import BadValue, known, numbers
from jaxdata.augment._op import Example, refuse
from jaxdata.augment._pixels import quotient, work_dtype

Points = tuple[jax.Array, jax.Array]
# Maps (y, x), as fractions of the old frame, to fractions of the new one, element by element.
PointMap = Callable[[jax.Array, jax.Array], Points]
# Moves an (H, W) or (H, W, C) array. It blends no values of a mask, which comes with its field.
PixelMap = Callable[[jax.Array, Annotation | None], jax.Array]


def move(
    x: Example,
    image: jax.Array,
    move_pixels: PixelMap,
    move_points: PointMap,
    *,
    keeps_frame: bool = False,
    outline: int = 0,
    mirrored: jax.Array | bool = False,
    moved: jax.Array | None = None,
) -> Example:
    """`x` with its `image` moved, and its annotations moved to match.

    Args:
        keeps_frame: Whether all that was in the frame stays in it. If not, what leaves is cleared
            in its `_valid` field, which is added if `x` has none.
        outline: How many points on each side of a box it takes to follow that side: none if boxes
            stay upright, 1 if lines stay straight, and more if they bend.
        mirrored: Whether the result is a mirror image, in which left joints are right ones.
        moved: The result for the image, if the op does more to it than move it.
    """
    result = move_pixels(image, None) if moved is None else moved
    if not isinstance(x, Mapping):
        return result
    changes: dict[str, Any] = {"image": result}
    fields = _image_fields.find(x, image.shape[:2])
    for field in fields:
        if field.kind in (Kind.BOXES, Kind.KEYPOINTS):
            changes |= _move_coordinates(field, move_points, keeps_frame, outline)
        else:
            changes[field.name] = _move_pixels(field, move_pixels, result.shape[:2])
    for field in fields:
        if field.kind is Kind.KEYPOINTS and mirrored is not False and changes[field.name].size:
            changes |= _swap_joints(field, changes, mirrored)
    return _image_fields.replaced(x, changes)


def _move_pixels(field: Annotation, move_pixels: PixelMap, size: tuple[int, ...]) -> jax.Array:
    pixels = jnp.asarray(numbers(repr(field.name), field.value))
    mask = field if field.kind is Kind.MASK else None
    if pixels.ndim < 2:
        raise BadValue(f"{field.name!r} must hold pixels, but has shape {pixels.shape}.")
    if not field.stacked:
        return move_pixels(pixels, mask)
    count, rest = len(pixels), pixels.shape[3:]
    if pixels.size == 0:
        return jnp.zeros((count, *size, *rest), pixels.dtype)
    if mask is None:  # A fill is for the channels of one image.
        return jax.vmap(lambda image: move_pixels(image, None))(pixels)
    channels = jnp.moveaxis(pixels, 0, 2).reshape(*pixels.shape[1:3], -1)
    return jnp.moveaxis(move_pixels(channels, mask).reshape(*size, count, *rest), 2, 0)


def _move_coordinates(field: Annotation, move: PointMap, keeps_frame: bool, outline: int) -> dict:
    """The new values of a field of boxes or keypoints, and of its flags."""
    name, given = field.name, numbers(repr(field.name), field.value)
    flags = None if field.flags is None else numbers(f"'{name}_valid'", field.flags)
    rows, valid = _image_fields.coordinates(field, given, flags)
    values, known_flags = known(rows), known(valid)
    if values is None and rows.size and jnp.issubdtype(rows.dtype, jnp.integer):
        raise _image_fields.in_pixels(name, rows.shape[-1], f"has dtype {rows.dtype}")
    if values is not None and known_flags is not None:
        _image_fields.check_fractions(name, values, known_flags)
    elif rows.size and _batch_check.GIVEN.get().shapes:  # Before `batch`, the host looks for these.
        wrong = (rows > _image_fields.PLAINLY_PIXELS) & jnp.isfinite(rows) & (valid != 0)[..., None]
        literal = name.replace("{", "{{").replace("}", "}}")
        refuse(wrong, rows, str(_image_fields.in_pixels(literal, rows.shape[-1], "holds {}")))

    rows, changes = jnp.asarray(rows), {}
    dtype = rows.dtype if jnp.issubdtype(rows.dtype, jnp.floating) else work_dtype(rows)
    rows = rows.astype(work_dtype(rows))
    if field.kind is Kind.BOXES:
        moved, inside = _move_boxes(rows, move, outline)
        if not keeps_frame and field.shares is not None:
            y, x = move(*_trace_outline(rows, max(outline, 1)))
            area = (moved[..., 2:] - moved[..., :2]).prod(-1)
            left = quotient(area, jnp.ptp(y, -1) * jnp.ptp(x, -1))
            changes[f"{name}_share"] = field.shares * jnp.minimum(left, 1)
    else:  # Keypoints are not clipped, since a point on the edge would pass for a real one.
        moved = jnp.stack(move(rows[..., 0], rows[..., 1]), axis=-1)
        inside = ((moved >= -EDGE) & (moved <= 1 + EDGE)).all(-1)
    changes[name] = moved.astype(dtype).reshape(given.shape)
    if not keeps_frame:
        changes[f"{name}_valid"] = jnp.where(inside, valid, jnp.zeros_like(valid))
    return changes


def _move_boxes(boxes: jax.Array, move: PointMap, outline: int) -> tuple[jax.Array, jax.Array]:
    """The upright hull of what is left in the frame of each moved box; and whether any is."""
    if outline:
        hull = _visible_hull(*move(*_trace_outline(boxes, outline)))
    else:
        y, x = move(boxes[..., 0::2], boxes[..., 1::2])
        hull = jnp.stack([y.min(-1), x.min(-1), y.max(-1), x.max(-1)], axis=-1)
    return jnp.clip(hull, 0, 1), ((hull[..., :2] < 1 - EDGE) & (hull[..., 2:] > EDGE)).all(-1)


def _swap_joints(field: Annotation, changes: dict[str, Any], mirrored: Any) -> dict[str, jax.Array]:
    """The keypoints in their new order, and so each `<name>_...` that has a value for each."""
    joints, declared = changes[field.name].shape[:-1], _image_fields.DECLARED.get()
    given = [pairs for name, pairs in declared.flip_pairs if name in (field.name, None)]
    if not given:
        raise BadValue(
            f"in a mirror image a left joint is a right one, so {field.name!r} needs to know which "
            "swap. Write augment.with_fields(fn, flip_pairs=[(1, 2), (3, 4)]) with your own pairs, "
            "or flip_pairs=[] if none do."
        )
    if not given[-1]:
        return {}
    pairs, order = np.array(given[-1]), np.arange(joints[-1] if joints else 1)
    if pairs.max() >= len(order):
        limits = f"those of {field.name!r} run from 0 to {len(order) - 1}"
        raise BadValue(f"flip_pairs has joint {pairs.max()}, but {limits}.")
    order[pairs], swapped = pairs[:, ::-1], {}
    beside = {field.beside(key): value for key, value in field.holder.items() if key == str(key)}
    for name, value in (beside | changes).items():
        own = name.startswith(f"{field.name}_") and name not in dict(declared.kinds)
        if name == field.name or (own and _image_fields.shape_of(value)[: len(joints)] == joints):
            array = jnp.asarray(numbers(repr(name), value))
            swapped[name] = jnp.where(mirrored, jnp.take(array, order, len(joints) - 1), array)
    return swapped


@functools.partial(jax.jit, static_argnames="count")
def _trace_outline(boxes: jax.Array, count: int) -> Points:
    """The y and x of `count` points on each side of boxes (..., 4), in order round each box."""
    rising = np.arange(count) / count
    down = np.concatenate([np.zeros(count), rising, np.ones(count), 1 - rising])
    down = np.array(down, boxes.dtype, ndmin=boxes.ndim)
    across, (top, left, bottom, right) = np.roll(down, -count), jnp.split(boxes, 4, axis=-1)
    return top * (1 - down) + bottom * down, left * (1 - across) + right * across


@jax.jit
def _visible_hull(y: jax.Array, x: jax.Array) -> jax.Array:
    """The upright hull (..., 4) of the part of each polygon (..., P) that lies from 0 to 1.

    Clipping the hull of the whole polygon would be too loose, and would keep a tilted box that has
    passed a corner of the frame. A polygon with no part in the frame gives zeros.
    """
    start = jnp.stack([y, x])
    step = jnp.roll(start, -1, axis=-1) - start
    # Each side is in the frame from `enter` to `leave`, as fractions of its length.
    level = jnp.abs(step) < 1e-12
    to_zero, to_one = quotient(-start, step), quotient(1 - start, step)
    enter = jnp.where(level, 0, jnp.clip(jnp.minimum(to_zero, to_one), 0, 2)).max(0)
    leave = jnp.where(level, 1, jnp.clip(jnp.maximum(to_zero, to_one), -1, 1)).min(0)
    seen = (enter <= leave) & ~(level & ((start < 0) | (start > 1))).any(0)
    ends = start + enter[None] * step, start + leave[None] * step
    low = jnp.where(seen[None], jnp.minimum(*ends), 2).min(-1)
    high = jnp.where(seen[None], jnp.maximum(*ends), -1).max(-1)

    # A corner of the frame is in the polygon if a ray from it to the right crosses an odd number
    # of sides.
    for corner in np.ndindex(2, 2):
        beyond = y > corner[0]
        crossing = x + (to_one if corner[0] else to_zero)[0] * step[1]
        crosses = (beyond != jnp.roll(beyond, -1, axis=-1)) & (crossing > corner[1])
        covered = (crosses.sum(-1) % 2 == 1)[None]
        point = np.array(corner, y.dtype).reshape(2, *[1] * (y.ndim - 1))
        low = jnp.where(covered, jnp.minimum(low, point), low)
        high = jnp.where(covered, jnp.maximum(high, point), high)
    hull = jnp.stack([*low, *high], axis=-1)
    return jnp.where((low[0] < 2)[..., None], hull, 0)
