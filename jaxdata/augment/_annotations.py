"""Moves masks, boxes and keypoints with their image. Every geometric op ends in `move`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment._arguments import Array, as_numbers, known
from jaxdata.augment._image import Example, replaced
from jaxdata.augment._op import BadValue
from jaxdata.augment._outline import trace_outline, visible_hull
from jaxdata.augment._pixels import work_dtype

# Maps (y, x), as fractions of the old frame, to fractions of the new one, element by element.
PointMap = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

# Real annotations overshoot the frame a little, but not by its whole size.
PLAINLY_PIXELS = 2.0
# What lies this near an edge is on it, whichever way the arithmetic rounded.
_EDGE = 1e-5
_FORMS = {4: "(ymin, xmin, ymax, xmax)", 2: "(y, x)"}


class InPixels(BadValue):
    """Coordinates that are not fractions of the frame. A pipeline finds it in `__context__`."""


def move(
    x: Example,
    image: jax.Array,
    move_mask: Callable[[jax.Array], jax.Array],
    move_points: PointMap,
    *,
    keeps_frame: bool,
    outline: int = 0,
) -> Example:
    """`x` with `image`, already moved, in place of its own, and its annotations moved to match.

    Args:
        x: The op's input.
        image: The op's result for the image.
        move_mask: Does the same to an (H, W) or (H, W, C) array, without blending values.
        move_points: Does the same to coordinates.
        keeps_frame: Whether all that was in the frame stays in it. If not, what leaves is cleared
            in its `_valid` field, which is added if `x` has none.
        outline: How many points on each side of a box it takes to follow that side: none if boxes
            stay upright, 1 if lines stay straight, and more if they bend.
    """
    if not isinstance(x, Mapping):
        return image
    changes: dict[str, Any] = {"image": image}
    if x.get("mask") is not None:
        changes["mask"] = move_mask(_get_mask(x))
    for name, columns in (("boxes", 4), ("keypoints", 2)):
        if x.get(name) is not None:
            changes |= _move_field(x, name, columns, move_points, keeps_frame, outline)
    if _has_objects(x):
        moved = _move_field(x["objects"], "bbox", 4, move_points, keeps_frame, outline)
        changes["objects"] = replaced(x["objects"], moved)
    return replaced(x, changes)


def annotations(x: Example) -> list[str]:
    """The names of the fields of `x` that geometry would move, other than the image."""
    if not isinstance(x, Mapping):
        return []
    names = [name for name in ("mask", "boxes", "keypoints") if x.get(name) is not None]
    return [*names, "objects"] if _has_objects(x) else names


def _has_objects(x: Mapping[str, Any]) -> bool:
    return isinstance(x.get("objects"), Mapping) and x["objects"].get("bbox") is not None


def _get_mask(x: Mapping[str, Any]) -> jax.Array:
    mask, frame = as_numbers("'mask'", x["mask"]), as_numbers("the image", x["image"]).shape[:2]
    if mask.shape[:2] != frame or mask.ndim > 3:
        raise BadValue(
            f"'mask' must have the image's height and width, as {frame} or {(*frame, 1)}, but has "
            f"shape {mask.shape}. Resize or transpose it, or rename it to leave it as it is."
        )
    return jnp.asarray(mask)


def _move_field(
    fields: Mapping[str, Any],
    name: str,
    columns: int,
    move_points: PointMap,
    keeps_frame: bool,
    outline: int,
) -> dict[str, jax.Array]:
    """The new values of a field of boxes or keypoints, and of its flags."""
    given = as_numbers(repr(name), fields[name])
    rows = given.reshape(0, columns) if given.shape == (0,) else given
    if rows.shape[-1:] != (columns,):
        raise BadValue(
            f"{name!r} must have shape (N, {columns}), each row {_FORMS[columns]}, but has shape "
            f"{rows.shape}. Keep any other columns in a field of their own."
        )
    flag = f"{name}_valid"
    valid: Array = np.ones(rows.shape[:-1], bool)
    if fields.get(flag) is not None:
        valid = as_numbers(repr(flag), fields[flag])
    if rows.ndim == 3 and valid.shape == rows.shape[:1]:  # One for each person, from `pad_to`.
        valid = valid[:, None].repeat(rows.shape[1], axis=1)
    if valid.shape != rows.shape[:-1]:
        raise BadValue(
            f"{flag!r} must have one flag for each row of {name!r}, in shape {rows.shape[:-1]}, "
            f"but has shape {valid.shape}."
        )
    _check_fractions(name, rows, valid)

    rows = jnp.asarray(rows)
    dtype = rows.dtype if jnp.issubdtype(rows.dtype, jnp.floating) else work_dtype(rows)
    rows = rows.astype(work_dtype(rows))
    if columns == 4:
        rows, inside = _move_boxes(rows, move_points, outline)
    else:
        rows, inside = _move_keypoints(rows, move_points)
    changes = {name: rows.astype(dtype).reshape(given.shape)}
    if not keeps_frame:
        changes[flag] = jnp.where(inside, valid, jnp.zeros_like(valid))
    return changes


def _check_fractions(name: str, rows: Array, valid: Array) -> None:
    values, flags = known(rows), known(valid)
    if values is None:
        found = f"has dtype {rows.dtype}"
        in_pixels = rows.size > 0 and jnp.issubdtype(rows.dtype, jnp.integer)
    else:
        # Padding may hold anything, and a keypoint that a crop cleared may lie far outside.
        values = np.empty(0) if flags is None else values[flags != 0]
        largest = values.max(initial=0, where=np.isfinite(values))
        found, in_pixels = f"reaches {largest:g}", largest > PLAINLY_PIXELS
    if in_pixels:
        columns = rows.shape[-1]
        sides = ", ".join(["height, width"] * (columns // 2))
        converters = ", or use boxes_from_coco or boxes_from_voc" if columns == 4 else ""
        raise InPixels(
            f"{name!r} must be {_FORMS[columns]} from 0 to 1, but {found}, so it seems to be in "
            f"pixels. Put it in that order and divide it by [{sides}]{converters}."
        )


def _move_boxes(
    boxes: jax.Array, move_points: PointMap, outline: int
) -> tuple[jax.Array, jax.Array]:
    """The upright hull of what is left in the frame of each moved box; and whether any is."""
    if outline:
        hull = visible_hull(*move_points(*trace_outline(boxes, outline)))
    else:
        y, x = move_points(boxes[..., 0::2], boxes[..., 1::2])
        hull = jnp.stack([y.min(-1), x.min(-1), y.max(-1), x.max(-1)], axis=-1)
    inside = ((hull[..., :2] < 1 - _EDGE) & (hull[..., 2:] > _EDGE)).all(-1)
    return jnp.clip(hull, 0, 1), inside


def _move_keypoints(points: jax.Array, move_points: PointMap) -> tuple[jax.Array, jax.Array]:
    """Keypoints are not clipped, since a point on the edge would pass for a real one."""
    points = jnp.stack(move_points(points[..., 0], points[..., 1]), axis=-1)
    return points, ((points >= -_EDGE) & (points <= 1 + _EDGE)).all(-1)
