"""Moves boxes and keypoints with their image, by the rules of `jaxdata.augment`."""

import numpy as np

from jaxdata import _image_fields
from jaxdata._image_fields import EDGE, Field, Kind
from jaxdata.io._exif import Turn
from jaxdata.io._window import Layout, Size


def moved(field: Field, frame: Size, turn: Turn, layout: Layout) -> dict[str, np.ndarray]:
    """The new values of a field and of its flags. `frame` is the upright image's."""
    name, columns = field.name, 4 if field.kind is Kind.BOXES else 2
    given, flags = np.asarray(field.value), field.holder.get(f"{field.key}_valid")
    rows, valid = _image_fields.coordinates(
        field, given, None if flags is None else np.asarray(flags)
    )
    _image_fields.check_fractions(name, rows, valid)
    points = rows.astype(np.float64).reshape(*rows.shape[:-1], columns // 2, 2)
    points = np.where(turn[:2], 1 - points, points)[..., :: -1 if turn.swap else 1]
    window = layout.window
    within = (points * frame - window[:2]) / window[2:]
    if columns == 4:
        within = np.sort(within, axis=-2)
        inside = ((within[..., 0, :] < 1 - EDGE) & (within[..., 1, :] > EDGE)).all(-1)
        within = within.clip(0, 1)
    else:
        inside = ((within >= -EDGE) & (within <= 1 + EDGE)).all((-1, -2))
    placed = (within * layout.inner + layout.corner) / layout.size
    dtype = given.dtype if given.dtype.kind == "f" else np.float32
    changes = {name: placed.astype(dtype).reshape(given.shape)}
    if layout.crops:
        changes[f"{name}_valid"] = np.where(inside, valid, np.zeros_like(valid))
    return changes
