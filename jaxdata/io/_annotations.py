"""Moves boxes and keypoints with their image, by the rules of `jaxdata.augment`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata.io._exif import Turn
from jaxdata.io._window import Layout, Size

# Real annotations overshoot the frame a little, but not by its whole size.
_PLAINLY_PIXELS = 2.0
# What lies this near an edge is on it, whichever way the arithmetic rounded.
_EDGE = 1e-5
_FORMS = {4: "(ymin, xmin, ymax, xmax)", 2: "(y, x)"}


def moved(example: Mapping[str, Any], frame: Size, turn: Turn, layout: Layout) -> dict[str, Any]:
    """The new values of the fields that hold coordinates. `frame` is the upright image's."""
    changes: dict[str, Any] = {}
    for name, columns in (("boxes", 4), ("keypoints", 2)):
        if example.get(name) is not None:
            changes |= _move(example, name, columns, frame, Turn(), layout)
    objects = example.get("objects")
    if isinstance(objects, Mapping) and objects.get("bbox") is not None:
        # tfds describes the pixels as stored, where labelling tools describe what they show.
        changes["objects"] = {**objects, **_move(objects, "bbox", 4, frame, turn, layout)}
    return changes


def _move(
    fields: Mapping[str, Any], name: str, columns: int, frame: Size, turn: Turn, layout: Layout
) -> dict[str, np.ndarray]:
    given = np.asarray(fields[name])
    rows, valid = _checked(given, fields.get(f"{name}_valid"), name, columns)
    points = rows.astype(np.float64).reshape(*rows.shape[:-1], columns // 2, 2)
    points = np.where(turn[:2], 1 - points, points)[..., :: -1 if turn.swap else 1]
    window = layout.window
    within = (points * frame - window[:2]) / window[2:]
    if columns == 4:
        within = np.sort(within, axis=-2)
        inside = ((within[..., 0, :] < 1 - _EDGE) & (within[..., 1, :] > _EDGE)).all(-1)
        within = within.clip(0, 1)
    else:
        inside = ((within >= -_EDGE) & (within <= 1 + _EDGE)).all((-1, -2))
    placed = (within * layout.inner + layout.corner) / layout.size
    dtype = given.dtype if given.dtype.kind == "f" else np.float32
    changes = {name: placed.astype(dtype).reshape(given.shape)}
    if layout.crops:
        changes[f"{name}_valid"] = np.where(inside, valid, np.zeros_like(valid))
    return changes


def _checked(
    given: np.ndarray, flags: Any, name: str, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = given.reshape(0, columns) if given.shape == (0,) else given
    if rows.shape[-1:] != (columns,) or rows.dtype.kind in "OSUT":
        raise ValueError(
            f"{name!r} must be numbers of shape (N, {columns}), each row {_FORMS[columns]}, but is "
            f"{rows.dtype} of shape {rows.shape}. Keep any other columns in a field of their own."
        )
    valid = np.ones(rows.shape[:-1], bool) if flags is None else np.asarray(flags)
    if rows.ndim == 3 and valid.shape == rows.shape[:1]:  # One for each person, from `pad_to`.
        valid = valid[:, None].repeat(rows.shape[1], axis=1)
    if valid.shape != rows.shape[:-1]:
        raise ValueError(
            f"'{name}_valid' must have one flag for each row of {name!r}, in shape "
            f"{rows.shape[:-1]}, but has shape {valid.shape}."
        )
    real = rows[valid != 0]
    largest = real.max(initial=0, where=np.isfinite(real))
    if largest > _PLAINLY_PIXELS:
        raise ValueError(
            f"{name!r} must be {_FORMS[columns]} from 0 to 1, but reaches {largest:g}, so it seems "
            "to be in pixels. Put it in that order and divide it by the height and width."
        )
    return rows, valid
