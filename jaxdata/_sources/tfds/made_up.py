"""The examples that `jaxdata.testing.mock_data` serves. Each depends on its split and index."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import splits
from jaxdata._sources.splits import Part
from jaxdata._sources.tfds import catalogue, features, fields
from jaxdata._sources.tfds.features import Leaf
from jaxdata.io import _png
from jaxdata.source import Source


class Mock(NamedTuple):
    sizes: int | Mapping[str, int]
    seed: int


IN_FORCE: list[Mock] = []
"""The innermost is last. It holds for all threads."""


class MadeUp:
    """The `Store` of a builder that has no data. A builder's code does not name its splits."""

    def __init__(self, name: str, builder: Any, mock: Mock) -> None:
        self._name, self._builder, self._mock = name, builder, mock
        self._leaves = features.parse(catalogue.describe_features(builder.info))
        sizes = mock.sizes
        named = sizes if isinstance(sizes, Mapping) else dict.fromkeys(("train", "test"), sizes)
        self.splits = {split: (size,) for split, size in named.items()}

    def select(self, spec: Any) -> list[Part]:
        if isinstance(self._mock.sizes, int) and isinstance(spec, str):
            asked = set(re.findall(r"(?:^|\+)\s*([\w-]+)", spec)) - {"all"}
            self.splits = self.splits | dict.fromkeys(sorted(asked), (self._mock.sizes,))
        return splits.resolve(spec, self.splits, self._name)

    def source(self, name: str, parts: Sequence[Part], *, supervised: bool, decode: bool) -> Source:
        info = self._builder.info
        keys = info.supervised_keys
        leaves = fields.choose(self._name, self._leaves, keys, supervised=supervised, decode=True)
        source = _Examples(parts, leaves, decode, self._mock.seed)
        source.name = f"made-up {name}"  # A cache of these must never pass for the real one.
        if label := fields.main_label(self._leaves, keys):
            source.class_names = fields.class_names(label, catalogue.declared_names(info, label))
        return source

    def info(self) -> Any:
        sizes = {name: sum(lengths) for name, lengths in self.splits.items()}
        return catalogue.with_splits(self._builder.info, sizes)


class _Examples(Source):
    def __init__(self, parts: Sequence[Part], leaves: Tree, decode: bool, seed: int) -> None:
        self._parts, self._leaves, self._decode, self._seed = parts, leaves, decode, seed
        self._starts = np.cumsum([0, *(part.stop - part.start for part in parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def spec(self) -> Tree:
        leaves = self._leaves if self._decode else jax.tree.map(Leaf.undecoded, self._leaves)
        return jax.tree.map(Leaf.spec, leaves)

    def fingerprint(self) -> Any:
        return self._seed, list(map(tuple, self._parts)), repr(self.spec())

    def read(self, indices: np.ndarray) -> Columns:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        seeds = [
            (self._seed, _hash(self._parts[o].split), self._parts[o].start + i - self._starts[o])
            for o, i in zip(owners, indices, strict=True)
        ]
        return jax.tree.map(
            lambda leaf: columns.stack_rows([self._field(leaf, seed) for seed in seeds]),
            self._leaves,
        )

    def columns(self) -> Columns:
        return self.read(np.arange(len(self)))

    def _field(self, leaf: Leaf, seed: tuple[int, ...]) -> np.ndarray:
        rng = np.random.default_rng([*seed, _hash(leaf.key)])
        # An example's fields agree on sizes that vary: a label for each box, a mask for the image.
        count, height, width = np.random.default_rng(seed).integers([1, 48, 48], [6, 97, 97])

        def nested(lengths: Sequence[int | None], depth: int) -> np.ndarray:
            if not lengths:
                sides = (height, width, 3) if leaf.encoding == "image" else (8 * count,) * 32
                shape = [size or side for size, side in zip(leaf.shape, sides, strict=False)]
                return self._item(leaf, rng, tuple(shape))
            items = [nested(lengths[1:], depth + 1) for _ in range(lengths[0] or count)]
            return columns.objects(items) if depth < leaf.ragged_axes else np.stack(items)

        return nested(leaf.lengths, 0)

    def _item(self, leaf: Leaf, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        if leaf.dtype.hasobject:
            texts = [b"%s %d" % (leaf.key.encode(), n) for n in rng.integers(1000, size=shape).flat]
            return columns.objects(texts).reshape(shape)
        values: np.ndarray
        if leaf.dtype.kind == "f":
            values = rng.random(shape)
            if shape == (4,):  # As a box needs: each minimum is below its maximum.
                values = np.sort(values.reshape(2, 2), axis=0).ravel()
        else:
            top = 2 if leaf.dtype == bool else 256 if leaf.dtype.kind == "u" else 100
            values = rng.integers(leaf.num_classes or top, size=shape)
        values = np.asarray(values, leaf.dtype)
        if leaf.encoding == "image" and not self._decode:
            # tfds stores the four bytes of a float as the channels of a pixel.
            stored = values.view(np.uint8) if leaf.dtype == np.float32 else values
            return np.array(_png.encode(stored), object)
        return values


def _hash(text: str) -> int:
    return zlib.crc32(text.encode())
