"""A dataset on the Hub, as sources. Only a length or a slice has its files counted."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.transformed import Transformed
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import splits
from jaxdata._sources.hub.repository import Repository
from jaxdata._sources.parquet.partitions import ParquetTable
from jaxdata._sources.parquet.rows import RowRange
from jaxdata._sources.parquet.schema import ParquetSchema
from jaxdata._sources.parquet.source import ParquetSource
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store, describe, feature
from jaxdata._sources.tfds import decoding, features
from jaxdata._sources.tfds.features import Leaf
from jaxdata._storage import paths
from jaxdata._storage.files import size_of
from jaxdata._threads.memo import cached_property

_END = sys.maxsize
_CHANNELS = {"1": 1, "L": 1, "I;16": 1, "RGBA": 4}
_HOLDERS = ("dtype", "struct", "list", "large_list", "sequence")
Path = tuple[str, ...]


class HubStore(Store):
    splits: Repository

    def __init__(self, name: str, options: paths.Options) -> None:
        self.name, self.splits = name, Repository(name, options)
        self.identity = self.splits.url.removesuffix("@main"), self.splits.config

    def every_split(self) -> dict[str, list[Part]]:
        return {split: [Part(split, 0, _END)] for split in self.splits}

    def select(self, spec: Any) -> list[Part]:
        names = [term.strip() for term in spec.split("+")] if isinstance(spec, str) else [None]
        names = list(self.splits) if names == ["all"] else names
        if all(name in self.splits for name in names):
            return [Part(str(name), 0, _END) for name in names]
        return super().select(spec)

    def source(self, name: str, parts: list[Part], supervised: bool, decode: bool) -> BuiltinSource:
        records = _HubRecords(self, name, parts)
        records.class_names = features.class_names(records.leaves, records.keys, records.names)
        leaves = features.chosen(self.name, records.leaves, records.keys, supervised)
        source: BuiltinSource = records.narrowed(leaves=leaves)
        if decode and decoding.has_images(leaves):
            source = Transformed(source, decoding.DecodeImageFeatures(leaves))
            source.max_readers = None
        return InMemory(source, sum(map(size_of, records.files())), features.is_nested(leaves))

    def info(self) -> Any:
        first = _HubRecords(self, self.name, next(iter(self.every_split().values())))
        fields = jax.tree.map(lambda leaf: feature(leaf.spec(), first.names(leaf)), first.leaves)
        config = self.splits.config
        return describe(self, features=fields, supervised_keys=first.keys, config_name=config)


class _HubRecords(ParquetSource):
    """Gives the fields `leaves`, with an image as its bytes alone."""

    def __init__(self, store: HubStore, name: str, parts: Sequence[Part]) -> None:
        files, runs = [], list[RowRange]()
        for part in parts:
            files += (own := store.splits.files(part.split))  # All slices get the same dtypes.
            if part.stop == _END:
                runs += map(RowRange, own)
            else:
                runs += (RowRange(own[at], *r) for at, *r in splits.shards(part, store.splits))
        super().__init__(runs, ParquetSchema(ParquetTable(files, {}), None, {}, {}), None)
        self.name, self._store, self._parts = name, store, parts
        # The card may say which fields are images and class labels, and so may each footer.
        noted = json.loads((files[0].schema.metadata or {}).get(b"huggingface", "{}"))
        self._declared = dict(_from_footer(noted.get("info", {}).get("features") or {}, ()))
        self._declared |= _from_card(store.splits.features, ())
        self.leaves = self._leaves(self._schema.spec, ())
        self.keys = _supervised_keys(self.leaves)

    def _leaves(self, spec: Tree, path: Path) -> Tree:
        """An image is stored as a struct, and is one leaf."""
        own = self._declared.get(path, {})
        if own.get("_type") == "Image" and isinstance(spec, dict) and "bytes" in spec:
            dtype = np.dtype(np.uint16 if own.get("mode") == "I;16" else np.uint8)
            shape = (None, None, _CHANNELS.get(own.get("mode"), 3))
            return Leaf(path, spec["bytes"].shape, shape, dtype, "image", upright=True)
        if isinstance(spec, Spec):
            return Leaf(path, (), spec.shape, spec.dtype, num_classes=len(own.get("names", ())))
        return {name: self._leaves(child, (*path, name)) for name, child in spec.items()}

    def names(self, leaf: Leaf) -> tuple[str, ...]:
        return tuple(self._declared.get(leaf.path, {}).get("names", ()))

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        store = self._store
        parts = [p._replace(stop=min(p.stop, sum(store.splits[p.split]))) for p in self._parts]
        return store.spans(parts)

    def fingerprint(self) -> Any:
        return super().fingerprint(), [run[1:3] for run in self._rows.runs], self.leaves

    def spec(self) -> Tree:
        return self._chosen(self._schema.spec)

    def only(self, field: str) -> Any:
        leaves = features.only(self.leaves, field)
        return super().only(field).narrowed(leaves=leaves) if leaves else self

    def _parse(self, rows: Any) -> Columns:
        return self._chosen(super()._parse(rows))

    def _chosen(self, stored: Tree) -> Tree:
        def field(leaf: Leaf) -> Any:
            return leaf.of(stored)["bytes"] if leaf.encoding == "image" else leaf.of(stored)

        return jax.tree.map(field, self.leaves)


def _from_footer(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, list):
        yield from _from_footer(node[0], path)
    elif not isinstance(node.get("_type"), str):
        for name, child in node.items():
            yield from _from_footer(child, (*path, name))
    elif "feature" in node:
        yield from _from_footer(node["feature"], path)
    else:
        yield path, node


def _from_card(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, str):
        node = {node: {}} if node == "image" else {}
    if isinstance(node, list):
        for child in node:
            yield from _from_card(child, (*path, child["name"]))
    elif holder := next((key for key in _HOLDERS if key in node), None):
        yield from _from_card(node[holder], path)
    elif "image" in node:
        yield path, {"_type": "Image", **node["image"]}
    elif "class_label" in node:
        names = node["class_label"]["names"]
        names = names if isinstance(names, list) else [names[n] for n in sorted(names, key=int)]
        yield path, {"_type": "ClassLabel", "names": names}


def _supervised_keys(fields: dict[str, Tree]) -> tuple[str, str] | None:
    """The Hub names no pair. One label is evidently that of the one image, or one other field."""
    flat = {name: leaf for name, leaf in fields.items() if isinstance(leaf, Leaf)}
    labels = [name for name, leaf in flat.items() if leaf.num_classes]
    inputs = [name for name, leaf in flat.items() if leaf.encoding == "image"]
    inputs = inputs or [name for name in fields if name not in labels]
    return (inputs[0], labels[0]) if len(inputs) == len(labels) == 1 else None
