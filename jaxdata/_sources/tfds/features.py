"""tfds' description of an example, reduced to a tree of plain leaves."""

import dataclasses
import functools
import json
import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, top_field
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import messages
from jaxdata._storage.faults import Refused

Shape = tuple[int | None, ...]
_TEXT = np.dtype(object)

_KINDS = ["featuresDict", "sequence", "tensor", "text", "classLabel", "translation"]
_KINDS += ["image", "video", "audio", "boundingBox"]
# Older files name a feature by its class alone.
_CLASSES = {kind[0].upper() + kind[1:]: kind for kind in _KINDS} | {
    "BBoxFeature": "boundingBox",
    "Dataset": "sequence",
    "LabeledImage": "image",
    "Scalar": "tensor",
    "TranslationVariableLanguages": "translation",
}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One field of an example."""

    path: tuple[str, ...]
    lengths: Shape
    """The length of each sequence around the field, outermost first. None varies."""

    shape: Shape
    """The shape of one item of those sequences."""

    dtype: np.dtype
    encoding: str = "none"
    """`none` for a list of values. With `bytes`, `zlib` or `image`, an item is one string."""

    optional: bool = False
    num_classes: int | None = None
    upright: bool = False
    """Whether an image is turned as its EXIF says."""

    @property
    def ragged_axes(self) -> int:
        """The sequences outside the innermost one of varying length, which are object arrays."""
        return max((axis for axis, size in enumerate(self.lengths) if size is None), default=0)

    @property
    def key(self) -> str:
        return "/".join(self.path)

    def of(self, example: Any) -> Any:
        return functools.reduce(operator.getitem, self.path, example)

    def spec(self) -> Spec:
        if self.ragged_axes:
            return Spec(self.lengths[:1], _TEXT)
        return Spec(self.lengths + self.shape, self.dtype)

    def undecoded(self) -> "Leaf":
        """The same field with its images left as bytes."""
        if self.encoding != "image":
            return self
        return dataclasses.replace(self, shape=(), dtype=_TEXT, encoding="none")


class LeafSource(BuiltinSource):
    """Gives the fields `leaves` of each example, with images as bytes."""

    leaves: Tree

    def spec(self) -> Tree:
        return jax.tree.map(lambda leaf: leaf.undecoded().spec(), self.leaves)

    def only(self, field: str) -> BuiltinSource:
        return self.narrowed(leaves=leaves) if (leaves := only(self.leaves, field)) else self


def chosen(dataset: str, leaves: Tree, keys: Tree | None, supervised: bool) -> Tree:
    """All the leaves, or those of `as_supervised`, in the structure of the dataset's `keys`."""
    if not supervised:
        return leaves
    known = leaves if isinstance(leaves, dict) else {}
    if keys is None or not set(jax.tree.leaves(keys)) <= set(known):
        raise ValueError(
            f"{dataset} declares no (input, label) pair among its fields "
            f"{messages.listing(map(repr, known))}. Call load without as_supervised, and pick "
            "them with .map(lambda example: (example[...], example[...]))."
        )
    return jax.tree.map(known.__getitem__, keys)


def is_nested(leaves: Tree) -> bool:
    """Whether an object array may hold arrays, and not text alone."""
    return any(x.ragged_axes or (x.lengths and None in x.shape) for x in jax.tree.leaves(leaves))


def only(leaves: Tree, field: str) -> dict[str, Tree]:
    """The top-level field that is or contains `field`. It is empty if there is none."""
    top = top_field(field, leaves) if isinstance(leaves, dict) else None
    return {} if top is None else {top: leaves[top]}


def class_names(
    leaves: Tree, supervised_keys: Tree | None, names_of: Callable[[Leaf], tuple[str, ...] | None]
) -> tuple[str, ...] | None:
    """Those of the supervised target, else of the outermost `label`, else of the only label."""
    labels = [leaf for leaf in jax.tree.leaves(leaves) if leaf.num_classes]
    targets = jax.tree.leaves(supervised_keys[1:2] if supervised_keys else ())
    named = [leaf for leaf in labels if leaf.path[-1:] == ("label",)]
    for found in (
        [leaf for leaf in labels if leaf.path and leaf.path[0] in targets],
        [leaf for leaf in named if len(leaf.path) == 1],
        named,
        labels,
    ):
        if len(found) == 1:
            names, count = names_of(found[0]), found[0].num_classes
            # As in tfds, classes whose names are not known go by their numbers.
            return names if names and len(names) == count else tuple(map(str, range(count)))
    return None


def parse(node: dict[str, Any], path: tuple[str, ...] = (), lengths: Shape = ()) -> Tree:
    """A tree of `Leaf` from the contents of `features.json`, in any of the forms it has had."""
    kind, body = _unwrap(node, path)
    if kind == "featuresDict":
        children = sorted(body.get("features", {}).items())
        return {name: parse(child, (*path, name), lengths) for name, child in children}
    if kind == "sequence":
        return parse(body["feature"], path, (*lengths, _size(body.get("length", 0))))
    if kind == "translation":
        if body.get("variableLanguagesPerExample"):
            names, lengths = ["language", "translation"], (*lengths, None)
        else:
            names = sorted(body["languages"])
        return {name: Leaf((*path, name), lengths, (), _TEXT) for name in names}
    if kind == "classLabel":
        return Leaf(path, lengths, (), np.dtype(np.int64), num_classes=_classes(body))
    if kind == "text" and body.get("useEncoder"):
        return Leaf(path, lengths, (None,), np.dtype(np.int64))
    if kind == "text" or body.get("lazyDecode"):
        # The file does not record whether a text is optional.
        return Leaf(path, lengths, (), _TEXT, optional=True)
    if kind == "boundingBox":
        return Leaf(path, lengths, (4,), np.dtype(np.float32))
    sizes = body.get("shape") or {}
    shape = tuple(map(_size, sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes))
    if kind == "video":
        lengths, shape = (*lengths, shape[0]), shape[1:]
    if kind in ("image", "video"):
        (height, width, channels), dtype = shape, _dtype(body.get("dtype", "uint8"))
        shape, classes = (height, width, channels or None), _classes(body.get("label", {}))
        return Leaf(path, lengths, shape, dtype, "image", num_classes=classes)
    encoding = body.get("encoding", "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise ValueError(f"{'/'.join(path)!r} has the unknown encoding {encoding!r}")
    return Leaf(path, lengths, shape, _dtype(body["dtype"]), encoding, bool(body.get("optional")))


def _unwrap(node: dict[str, Any], path: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """A node's kind, and its settings as the current form of the file spells them."""
    if kind := next((kind for kind in _KINDS if kind in node), None):
        return kind, node[kind]
    if "jsonFeature" in node:
        owner, body = node["pythonClassName"], node["jsonFeature"]["json"]
    else:
        owner, body = node["type"], node["content"]
    if (name := owner.rpartition(".")[2]) not in _CLASSES:
        raise Refused(
            f"The feature {'/'.join(path)!r} is a {owner}, which only its own TensorFlow code "
            "can decode. Read this dataset with tfds.load, or rebuild it with standard features."
        )
    body = json.loads(body) if isinstance(body, str) else body
    if name == "FeaturesDict" and not node.get("proto_cls"):
        return _CLASSES[name], {"features": body}
    body = {re.sub("_(.)", lambda m: m[1].upper(), key): value for key, value in body.items()}
    body["variableLanguagesPerExample"] = name == "TranslationVariableLanguages"
    return _CLASSES[name], body


def _size(value: str | int | None) -> int | None:
    return None if value is None or int(value) == -1 else int(value)


def _classes(body: dict[str, Any]) -> int | None:
    return int(body.get("numClasses") or 0) or None


def _dtype(name: str) -> np.dtype:
    return _TEXT if name == "string" or np.dtype(name).kind in "SU" else np.dtype(name)
