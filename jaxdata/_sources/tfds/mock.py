"""The made-up examples that `load` serves under `jd.testing.mock_data`, or tfds' own mock."""

import re
import sys
import zlib
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, features
from jaxdata._sources.tfds.features import Leaf
from jaxdata.io import _png

ACTIVE: list[tuple[Any, Any]] = []
"""The sizes and seed of each open `mock_data`, the innermost last. It holds for all threads."""


def is_active() -> bool:
    """Whether our mock is open, or that of tfds, which replaces this method of its builders."""
    tfds: Any = sys.modules.get("tensorflow_datasets")
    prepare = tfds.core.DatasetBuilder.download_and_prepare if hasattr(tfds, "core") else None
    return bool(ACTIVE) or getattr(prepare, "__module__", "").endswith(".testing.mocking")


class MockStore(Store):
    """A builder that has no data. Its code does not name its splits, so any name will do."""

    def __init__(self, name: str, builder: Any) -> None:
        self.name, self._builder, self.identity = name, builder, builder.info.full_name
        options: Any = ACTIVE[-1] if ACTIVE else (None, None)  # None is for the mock of tfds.
        self._sizes, self._seed = options
        self._leaves, sizes = catalogue.declared_features(builder.info), self._sizes
        if sizes is None:
            sizes = {s: len(self._from_tfds(s)) for s in builder.info.splits or ["train", "test"]}
        elif isinstance(sizes, int):
            sizes = {"train": sizes, "test": sizes}
        self.splits = {split: (size,) for split, size in sizes.items()}

    def select(self, spec: Any) -> list[Part]:
        if self._sizes is None:  # In tfds' mock, every slice holds all the examples.
            return [Part(spec, 0, len(self._from_tfds(spec)))]
        if isinstance(self._sizes, int) and isinstance(spec, str):
            asked = set(re.findall(r"(?:^|\+)\s*([\w-]+)", spec)) - {"all"}
            self.splits = {**self.splits, **dict.fromkeys(sorted(asked), (self._sizes,))}
        return super().select(spec)

    def source(self, name: str, parts: list[Part], supervised: bool, decode: bool) -> BuiltinSource:
        info = self._builder.info
        leaves = features.chosen(self.name, self._leaves, info.supervised_keys, supervised)
        origin = self._from_tfds(parts[0].split) if self._sizes is None else self._seed
        records = _MockRecords(parts, leaves, decode, origin)
        records.class_names = features.class_names(
            self._leaves, info.supervised_keys, lambda leaf: catalogue.declared_names(info, leaf)
        )
        # A cache of these must never pass for real.
        records.name, records.spans = f"made-up {name}", self.spans(parts)
        return records

    def info(self) -> Any:
        if self._sizes is not None:
            with catalogue.patched(self.name) as tfds:
                splits = [tfds.core.SplitInfo(name, list(n), 0) for name, n in self.splits.items()]
                self._builder.info.set_splits(tfds.core.SplitDict(splits))
        return self._builder.info

    def _from_tfds(self, split: Any) -> Any:
        with catalogue.patched(self.name):
            return self._builder.as_data_source(split=split)


class _MockRecords(features.LeafSource):
    """`origin` is the seed to make examples up from, or the examples that tfds has made up."""

    def __init__(self, parts: list[Part], leaves: Tree, decode: bool, origin: Any) -> None:
        self._parts, self.leaves, self._decode, self._origin = parts, leaves, decode, origin
        self._starts = np.cumsum([0, *(part.size for part in parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def spec(self) -> Tree:
        return jax.tree.map(Leaf.spec, self.leaves) if self._decode else super().spec()

    def fingerprint(self) -> Any:
        own = self._origin, list(map(tuple, self._parts)), repr(self.spec())
        return own if isinstance(self._origin, int) else None

    def read(self, indices: np.ndarray) -> Columns:
        make = _random_field if isinstance(self._origin, int) else _tfds_field
        examples = list(map(self._example, indices.tolist()))
        return jax.tree.map(
            lambda leaf: columns.stack_rows([make(leaf, x, self._decode) for x in examples]),
            self.leaves,
        )

    def _example(self, index: int) -> Any:
        """An example of tfds, or the seed of one of ours."""
        if not isinstance(self._origin, int):
            return self._origin[index]
        owner = int(np.searchsorted(self._starts, index, side="right")) - 1
        split, start, _ = self._parts[owner]
        return self._origin, zlib.crc32(split.encode()), start + index - self._starts[owner]


def _tfds_field(leaf: Leaf, example: Any, decode: bool) -> np.ndarray:
    value = np.array(leaf.of(example), leaf.dtype)
    if leaf.dtype.hasobject:
        texts = [text.encode() if isinstance(text, str) else text for text in value.flat]
        return columns.objects(texts).reshape(value.shape)
    return value if decode else _encoded(leaf, value)


def _random_field(leaf: Leaf, seed: tuple[int, ...], decode: bool) -> np.ndarray:
    rng = np.random.default_rng([*seed, zlib.crc32(leaf.key.encode())])
    # An example's fields agree on sizes that vary: a label for each box, a mask for the image.
    count, height, width = np.random.default_rng(seed).integers([1, 48, 48], [6, 97, 97])
    sides = (height, width, 3) if leaf.encoding == "image" else (8 * count,) * 32
    shape = tuple(size or side for size, side in zip(leaf.shape, sides, strict=False))

    def nested(depth: int) -> np.ndarray:
        if depth == len(leaf.lengths):
            item = _random_item(leaf, rng, shape)
            return item if decode else _encoded(leaf, item)
        items = [nested(depth + 1) for _ in range(leaf.lengths[depth] or count)]
        return columns.objects(items) if depth < leaf.ragged_axes else np.stack(items)

    return nested(0)


def _random_item(leaf: Leaf, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    if leaf.dtype.hasobject:
        texts = [b"%s %d" % (leaf.key.encode(), n) for n in rng.integers(1000, size=shape).flat]
        return columns.objects(texts).reshape(shape)
    if leaf.dtype.kind != "f":
        top = 2 if leaf.dtype == bool else 256 if leaf.dtype.kind == "u" else 100
        return np.asarray(rng.integers(leaf.num_classes or top, size=shape), leaf.dtype)
    values = rng.random(shape)
    if shape == (4,):  # As a box needs: each minimum is below its maximum.
        values = np.sort(values.reshape(2, 2), axis=0).ravel()
    return np.asarray(values, leaf.dtype)


def _encoded(leaf: Leaf, value: np.ndarray) -> np.ndarray:
    """Images as PNG files, and anything else as it is."""
    if leaf.encoding != "image":
        return value
    images = value.reshape(-1, *value.shape[-3:])
    # tfds stores the four bytes of a float as the channels of a pixel.
    images = images.view(np.uint8) if leaf.dtype == np.float32 else images
    return columns.objects(list(map(_png.encode, images))).reshape(value.shape[:-3])
