"""tfds' description of an example, reduced to a tree of plain leaves."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import top_field
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import messages

Shape = tuple[int | None, ...]
_TEXT = np.dtype(object)

# Older files name a feature by its class alone.
_KINDS = {
    "Audio": "audio",
    "BBoxFeature": "boundingBox",
    "ClassLabel": "classLabel",
    "Dataset": "sequence",
    "FeaturesDict": "featuresDict",
    "Image": "image",
    "LabeledImage": "image",
    "Scalar": "tensor",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Text": "text",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
    "Video": "video",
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
    def key(self) -> str:
        """Its name in a `tf.Example`."""
        return "/".join(self.path)

    @property
    def ragged_axes(self) -> int:
        """How many sequences lie outside the innermost one of varying length.

        These become an object array, each item of which is an array.
        """
        return max((axis for axis, size in enumerate(self.lengths) if size is None), default=0)

    def spec(self) -> Spec:
        if self.ragged_axes:
            return Spec(self.lengths[:1], _TEXT)
        return Spec(self.lengths + self.shape, self.dtype)

    def undecoded(self) -> "Leaf":
        """The same field with its images left as bytes."""
        if self.encoding != "image":
            return self
        return dataclasses.replace(self, shape=(), dtype=_TEXT, encoding="none")


def supervised(dataset: str, leaves: Tree, keys: Tree | None) -> Tree:
    """The leaves that `as_supervised` delivers, in the structure of the dataset's `keys`."""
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


class UnknownFeatureError(ValueError):
    """A feature that only its own Python class can interpret."""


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
    shape = _shape(body.get("shape") or {})
    if kind in ("image", "video"):
        if kind == "video":
            lengths, shape = (*lengths, shape[0]), shape[1:]
        height, width, channels = shape
        dtype = _dtype(body.get("dtype", "uint8"))
        classes = _classes(body.get("label", {}))
        shape = (height, width, channels or None)
        return Leaf(path, lengths, shape, dtype, "image", num_classes=classes)
    encoding = body.get("encoding", "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise ValueError(f"{'/'.join(path)!r} has the unknown encoding {encoding!r}")
    return Leaf(path, lengths, shape, _dtype(body["dtype"]), encoding, bool(body.get("optional")))


def _unwrap(node: dict[str, Any], path: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """A node's kind, and its settings as the current form of the file spells them."""
    for kind in _KINDS.values():
        if kind in node:
            return kind, node[kind]
    if "jsonFeature" in node:
        owner, body = node["pythonClassName"], node["jsonFeature"]["json"]
    else:
        owner, body = node["type"], node["content"]
    name = owner.rpartition(".")[2]
    if name not in _KINDS:
        raise UnknownFeatureError(
            f"The feature {'/'.join(path)!r} is a {owner}, which only its own TensorFlow code "
            "can decode. Read this dataset with tfds.load, or rebuild it with standard features."
        )
    body = json.loads(body) if isinstance(body, str) else body
    if name == "FeaturesDict" and not node.get("proto_cls"):
        return _KINDS[name], {"features": body}
    body = {_camel_case(key): value for key, value in body.items()}
    body["variableLanguagesPerExample"] = name == "TranslationVariableLanguages"
    return _KINDS[name], body


def _camel_case(key: str) -> str:
    first, *rest = key.split("_")
    return first + "".join(word.title() for word in rest)


def _size(value: str | int | None) -> int | None:
    return None if value is None or int(value) == -1 else int(value)


def _shape(value: dict[str, Any] | list[int | None]) -> Shape:
    return tuple(map(_size, value.get("dimensions", []) if isinstance(value, dict) else value))


def _classes(body: dict[str, Any]) -> int | None:
    return int(body.get("numClasses") or 0) or None


def _dtype(name: str) -> np.dtype:
    dtype = _TEXT if name == "string" else np.dtype(name)
    return _TEXT if dtype.kind in "SU" else dtype
