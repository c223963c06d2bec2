"""Which fields are images and class labels. The card may say so, and each file's footer."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources.tfds.features import Leaf

Path = tuple[str, ...]
Feature = dict[str, Any]

_CHANNELS = {"1": 1, "L": 1, "I;16": 1, "RGBA": 4}
_HOLDERS = ("dtype", "struct", "list", "large_list", "sequence")


def declared(card: list[Any], footer: dict[bytes, bytes] | None) -> dict[Path, Feature]:
    stored = json.loads((footer or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    return dict(_from_footer(stored or {}, ())) | dict(_from_card(card, ()))


def _from_footer(node: Any, path: Path) -> Iterator[tuple[Path, Feature]]:
    if isinstance(node, list):
        yield from _from_footer(node[0], path)
    elif not isinstance(node.get("_type"), str):
        for name, child in node.items():
            yield from _from_footer(child, (*path, name))
    elif "feature" in node:
        yield from _from_footer(node["feature"], path)
    else:
        yield path, node


def _from_card(node: Any, path: Path) -> Iterator[tuple[Path, Feature]]:
    if isinstance(node, list):
        for child in node:
            yield from _from_card(child, (*path, child["name"]))
    elif node == "image":
        yield path, {"_type": "Image"}
    elif isinstance(node, str):
        return
    elif holder := next((key for key in _HOLDERS if key in node), None):
        yield from _from_card(node[holder], path)
    elif "image" in node:
        yield path, {"_type": "Image", **node["image"]}
    elif "class_label" in node:
        names = node["class_label"]["names"]
        names = names if isinstance(names, list) else [names[n] for n in sorted(names, key=int)]
        yield path, {"_type": "ClassLabel", "names": names}


def leaves(spec: Tree, features: dict[Path, Feature], path: Path = ()) -> Tree:
    """A `Leaf` for each field. An image is stored as a struct, and is one leaf."""
    feature = features.get(path, {})
    if feature.get("_type") == "Image" and isinstance(spec, dict) and "bytes" in spec:
        mode = feature.get("mode")
        dtype = np.dtype(np.uint16 if mode == "I;16" else np.uint8)
        shape = (None, None, _CHANNELS.get(mode or "", 3))
        return Leaf(path, spec["bytes"].shape, shape, dtype, "image", upright=True)
    if isinstance(spec, Spec):
        return Leaf(path, (), spec.shape, spec.dtype, num_classes=len(feature.get("names", ())))
    return {name: leaves(child, features, (*path, name)) for name, child in spec.items()}


def supervised_keys(fields: dict[str, Tree]) -> tuple[str, str] | None:
    """The Hub names no pair. One label is evidently that of the one image, or one other field."""
    flat = {name: leaf for name, leaf in fields.items() if isinstance(leaf, Leaf)}
    labels = [name for name, leaf in flat.items() if leaf.num_classes]
    inputs = [name for name, leaf in flat.items() if leaf.encoding == "image"]
    inputs = inputs or [name for name in fields if name not in labels]
    return (inputs[0], labels[0]) if len(inputs) == len(labels) == 1 else None
