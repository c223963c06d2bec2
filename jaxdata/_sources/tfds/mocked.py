"""The made-up examples that `tfds.testing.mock_data` serves in place of every dataset."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.splits import Part
from jaxdata._sources.tfds import borrow, catalogue, features, fields
from jaxdata._sources.tfds.features import Leaf
from jaxdata.io import _png
from jaxdata.source import Source

_MOCKING = "tensorflow_datasets.testing.mocking"


def in_force() -> bool:
    mocking = sys.modules.get(_MOCKING)
    if mocking is None:
        return False
    return mocking.dataset_builder.DatasetBuilder.download_and_prepare.__module__ == _MOCKING


class Mocked:
    """The `Store` of a mocked builder. As in tfds, every split and slice holds all the examples."""

    def __init__(self, name: str, builder: Any) -> None:
        self._name, self._builder = name, builder
        self._leaves = features.parse(catalogue.describe_features(builder.info))
        stored = list(builder.info.splits) or ["train", "test"]
        self.splits = {split: (len(self._examples(split)),) for split in stored}

    def select(self, spec: Any) -> list[Part]:
        return [Part(spec, 0, len(self._examples(spec)))]

    def source(self, name: str, parts: Sequence[Part], *, supervised: bool, decode: bool) -> Source:
        info = self._builder.info
        keys = info.supervised_keys
        leaves = fields.choose(self._name, self._leaves, keys, supervised=supervised, decode=True)
        source = _Examples(self._examples(parts[0].split), leaves, decode)
        source.name = name
        if label := fields.main_label(self._leaves, keys):
            source.class_names = fields.class_names(label, catalogue.declared_names(info, label))
        return source

    def info(self) -> Any:
        return self._builder.info

    def _examples(self, split: Any) -> Any:
        with borrow.tfds(self._name):
            return self._builder.as_data_source(split=split)


class _Examples(Source):
    def __init__(self, examples: Any, leaves: Tree, decode: bool) -> None:
        self._examples, self._leaves, self._decode = examples, leaves, decode

    def __len__(self) -> int:
        return len(self._examples)

    def spec(self) -> Tree:
        leaves = self._leaves if self._decode else jax.tree.map(Leaf.undecoded, self._leaves)
        return jax.tree.map(Leaf.spec, leaves)

    def read(self, indices: np.ndarray) -> Columns:
        examples = [self._examples[index] for index in indices.tolist()]
        return jax.tree.map(
            lambda leaf: columns.stack_rows([self._field(leaf, example) for example in examples]),
            self._leaves,
        )

    def columns(self) -> Columns:
        return self.read(np.arange(len(self)))

    def _field(self, leaf: Leaf, example: Any) -> np.ndarray:
        value = np.array(functools.reduce(operator.getitem, leaf.path, example), leaf.dtype)
        if leaf.encoding == "image" and not self._decode:
            images = value.reshape(-1, *value.shape[-3:])
            # tfds stores the four bytes of a float as the channels of a pixel.
            images = images.view(np.uint8) if leaf.dtype == np.float32 else images
            return columns.objects(list(map(_png.encode, images))).reshape(value.shape[:-3])
        if leaf.dtype.hasobject:
            texts = [text.encode() if isinstance(text, str) else text for text in value.flat]
            return columns.objects(texts).reshape(value.shape)
        return value
