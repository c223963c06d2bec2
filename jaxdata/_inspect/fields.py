"""Describes an example's fields, and finds the images, label and annotations among them."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata import io
from jaxdata._device import coordinates
from jaxdata._elements import columns, trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import specs, streams
from jaxdata._verbs import recipes
from jaxdata._verbs.map import DeviceMap, Map
from jaxdata._verbs.stage import Stage

_MOST_CHANNELS = 4
_LEAST_SIDE = 5
_LEAST_SHARE = 0.005


class Scene(NamedTuple):
    image: np.ndarray
    """(H, W, C), of any dtype."""
    label: str
    boxes: list[tuple[np.ndarray, int, str]]
    """The corners, class number and class name of each valid box."""
    keypoints: np.ndarray
    mask: np.ndarray | None


class Shown(NamedTuple):
    """One example of a picture. Its `record` is not known in a stream."""

    step: int
    record: int | None
    where: str | None
    is_padding: bool
    before: Scene | None
    after: list[Scene]


def batch_axes(stage: Stage) -> int:
    """How many leading axes the recipe's own batching gives each field."""
    return max(sum(map(batch_axes, stage.made_from[:1])) + stage.axes, 0)


def is_one_to_one(stage: Stage) -> bool:
    """Whether it makes each element from its parent's in the same place."""
    return stage.in_order and not (stage.selects or stage.axes)


def has_cache(stage: Stage) -> bool:
    return any(step.made_from != step.parents for step in stage.walk())


def check_coordinates(*device_maps: Map) -> None:
    """Raises ahead of a run if one of the maps would get boxes or keypoints in pixels."""
    for last in device_maps:
        maps, examples = [last], []
        while isinstance(above := maps[0].parent, DeviceMap):
            maps.insert(0, above)
        is_cheap = not (has_cache(above) or recipes.remotes(above))
        with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
            if is_cheap and coordinates.fields(specs.of(above)):
                with streams.blocks(recipes.head(above, 4)) as blocks:
                    examples = [columns.row(b.columns, i) for b in blocks for i in range(b.size)]
        for example in examples:
            coordinates.check_example([(m.function, m.random is not None) for m in maps], example)


def named(tree: Tree) -> dict[str, Any]:
    """Each leaf under its path, such as `objects/bbox`. A bare array is `element`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") or "element": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def describe(tree: Tree) -> dict[str, dict[str, Any]]:
    """The shape and dtype of each field of a batch or a spec, and a batch's devices."""
    described = {}
    for name, leaf in named(tree).items():
        dtype = str(getattr(leaf, "dtype", "object"))
        shape = list(getattr(leaf, "shape", ()))
        described[name] = {"shape": shape, "dtype": "text" if dtype == "object" else dtype}
        if isinstance(leaf, jax.Array):
            devices: list[Any] = sorted(leaf.sharding.device_set, key=lambda device: device.id)
            described[name]["devices"] = [f"{device.platform}:{device.id}" for device in devices]
            described[name]["shard_shape"] = list(leaf.sharding.shard_shape(leaf.shape))
    return described


def valid_rows(batch: Tree) -> Any:
    """The flags that `pad_remainder` added, or None if a map has put them elsewhere."""
    while isinstance(batch, tuple | dict):
        batch = batch[-1] if isinstance(batch, tuple) else batch.get("valid")
    return batch if getattr(batch, "dtype", None) == np.bool_ else None


def scenes(example: Tree, class_names: Sequence[str] | None) -> list[Scene]:
    """One for each image of an example: those called `image`, or else any that look like one."""
    leaves = {name: _array(leaf) for name, leaf in named(example).items()}
    if "image" not in leaves and np.ndim(leaves.get("video", 0)) == 4:
        leaves["image"] = leaves["video"][0]
    called = [name for name in leaves if "image" in name.split("/")]
    for names in (called, [name for name in leaves if not name.endswith(("mask", "valid"))]):
        images = {name: _image(leaves[name], names is called) for name in names}
        if found := [_scene(n, x, leaves, class_names) for n, x in images.items() if x is not None]:
            return found
    return []


def _array(leaf: Any) -> np.ndarray:
    return np.array(leaf, object) if isinstance(leaf, str | bytes) else np.asarray(leaf)


def _image(array: np.ndarray, sure: bool) -> np.ndarray | None:
    if array.dtype == object and not array.ndim and (sure or isinstance(array.item(), bytes)):
        with contextlib.suppress(ValueError, OSError, TypeError):  # It is other text.
            return io.decode_image(array.item())
    if not trees.is_numeric(array.dtype) or array.dtype.kind == "c" or array.ndim not in (2, 3):
        return None
    image = array[..., None] if array.ndim == 2 else array
    if image.shape[2] > _MOST_CHANNELS >= image.shape[0]:
        image = np.moveaxis(image, 0, -1)
    large = min(image.shape[:2]) >= (1 if sure else _LEAST_SIDE)
    return image if large and (sure or image.shape[2] <= _MOST_CHANNELS) else None


def _scene(
    name: str, image: np.ndarray, leaves: dict[str, np.ndarray], names: Sequence[str] | None
) -> Scene:
    folder = name.rpartition("image")[0]

    def beside(*options: str) -> Any:
        return next((leaves[folder + key] for key in options if folder + key in leaves), None)

    label = leaves.get(f"{folder}label", leaves.get("label", leaves.get("1")))
    boxes, classes = beside("boxes", "objects/bbox"), beside("objects/label", "classes", "labels")
    drawn = []
    if boxes is not None and boxes.shape[1:] == (4,):
        valid = beside("boxes_valid", "objects/bbox_valid")
        known = classes is not None and classes.shape == boxes.shape[:1]
        for i in range(len(boxes)) if valid is None else np.flatnonzero(valid):
            number = int(classes[i]) if known and classes.dtype.kind in "iu" else 0
            drawn.append((boxes[i], number, label_text(classes[i], names) if known else ""))
    points, seen = beside("keypoints"), beside("keypoints_valid")
    if points is None or points.shape[-1:] != (2,):
        points, seen = np.zeros((0, 2)), None
    mask = beside("mask", "segmentation_mask")
    if mask is not None and mask.shape[:2] != image.shape[:2]:
        mask = None
    masks, valid = beside("masks"), beside("boxes_valid")
    if masks is not None and masks.shape[1:3] == image.shape[:2] and masks.size:
        covered = masks.reshape(*masks.shape[:3], -1).any(-1)
        if valid is not None and valid.shape == masks.shape[:1]:
            covered &= valid.astype(bool)[:, None, None]
        mask = np.where(covered.any(0), covered.argmax(0) + 1, 0)
    points = (points if seen is None else points[seen]).reshape(-1, 2)
    return Scene(image, "" if label is None else label_text(label, names), drawn, points, mask)


def label_text(label: Any, names: Sequence[str] | None) -> str:
    """A class's name; for one-hot or soft labels, the largest shares."""
    array = _array(label)
    if array.size == 1 and array.dtype.kind in "OUS":
        text = array.item()
        return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    if array.size == 1 and array.dtype.kind in "iu":
        number = int(array.item())
        return names[number] if names and 0 <= number < len(names) else str(number)
    if not trees.is_numeric(array.dtype) or array.ndim > 1:
        return ""
    values = array.astype(np.float64)
    if array.size == 1:
        return f"{values.item():.4g}"
    if not (array.size and values.min() >= 0 and abs(values.sum() - 1) < 0.02):
        return " ".join(f"{value:.3g}" for value in values[:8])
    order = [i for i in np.argsort(-values, kind="stable")[:2] if values[i] >= _LEAST_SHARE]
    if len(order) == 1 and values[order[0]] > 1 - _LEAST_SHARE:
        return label_text(order[0], names)
    return "\n".join(f"{values[i]:.0%} {label_text(i, names)}" for i in order)
