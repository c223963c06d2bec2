"""The sample's description, with the attributes of tfds' `DatasetInfo` that programs use."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata._sources import splits

NAME = "fashion_mnist_sample"
VERSION = "1.0.0"
SPLITS = {"train": (5000,), "test": (1000,)}
CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclasses.dataclass(frozen=True)
class Feature:
    shape: tuple[int, ...]
    dtype: type[np.generic]

    @property
    def np_dtype(self) -> type[np.generic]:
        return self.dtype


@dataclasses.dataclass(frozen=True)
class ClassLabel(Feature):
    names: list[str]

    @property
    def num_classes(self) -> int:
        return len(self.names)

    def int2str(self, label: int) -> str:
        return self.names[label]

    def str2int(self, name: str) -> int:
        return self.names.index(name)


@dataclasses.dataclass(frozen=True)
class SplitInfo:
    name: str
    num_examples: int


class SplitDict(dict[str, SplitInfo]):
    """The stored splits. It can also be indexed by a slice, such as `train[:10%]`."""

    def __missing__(self, spec: Any) -> SplitInfo:
        parts = splits.resolve(spec, SPLITS, NAME)
        return SplitInfo(str(spec), sum(part.stop - part.start for part in parts))

    @property
    def total_num_examples(self) -> int:
        return sum(split.num_examples for split in self.values())


@dataclasses.dataclass(frozen=True)
class SampleInfo:
    name: str = NAME
    version: str = VERSION
    full_name: str = f"{NAME}/{VERSION}"
    description: str = "The first 500 training and 100 test images of each Fashion-MNIST class."
    homepage: str = "https://github.com/zalandoresearch/fashion-mnist"
    citation: str = (
        "Han Xiao, Kashif Rasul and Roland Vollgraf. Fashion-MNIST: a Novel Image Dataset for "
        "Benchmarking Machine Learning Algorithms. arXiv:1708.07747, 2017."
    )
    supervised_keys: tuple[str, str] = ("image", "label")
    features: dict[str, Feature] = dataclasses.field(
        default_factory=lambda: {
            "image": Feature((28, 28, 1), np.uint8),
            "label": ClassLabel((), np.int64, list(CLASS_NAMES)),
        }
    )
    splits: SplitDict = dataclasses.field(
        default_factory=lambda: SplitDict(
            {name: SplitInfo(name, sum(lengths)) for name, lengths in SPLITS.items()}
        )
    )
