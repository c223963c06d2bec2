"""The sample of Fashion-MNIST that ships in the package. It needs neither tfds nor a network."""

import dataclasses
import importlib.resources
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._adapters.arrays import Arrays
from jaxdata._adapters.base import Span
from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Columns
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata.io import _png

NAME, VERSION = "fashion_mnist_sample", "1.0.0"
_CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class SampleStore(Store):
    identity = NAME

    def __init__(self, name: str = NAME) -> None:
        self.name, self.splits = name, {"train": (5000,), "test": (1000,)}

    def source(self, name: str, parts: Sequence[Part], supervised: bool, decode: bool) -> Arrays:
        file = importlib.resources.files(__name__) / f"{NAME}.npz"
        with file.open("rb") as stream, np.load(stream) as arrays:
            image = _join([arrays[f"{s}_image"][start:stop] for s, start, stop in parts], np.uint8)
            label = _join([arrays[f"{s}_label"][start:stop] for s, start, stop in parts], np.int64)
        if not decode:
            image = columns.objects([_png.encode(row) for row in image])
        whole = (image, label) if supervised else {"image": image, "label": label}
        return _SampleRecords(whole, name, self.spans(parts))

    def info(self) -> Any:
        """It has the attributes of tfds' `DatasetInfo` that programs use."""
        image = types.SimpleNamespace(shape=(28, 28, 1), dtype=np.uint8, np_dtype=np.uint8)
        label = types.SimpleNamespace(shape=(), dtype=np.int64, np_dtype=np.int64)
        label.names, label.num_classes = list(_CLASS_NAMES), len(_CLASS_NAMES)
        label.int2str, label.str2int = _CLASS_NAMES.__getitem__, _CLASS_NAMES.index
        return types.SimpleNamespace(
            name=NAME,
            version=VERSION,
            full_name=f"{NAME}/{VERSION}",
            description="The first 500 training and 100 test images of each Fashion-MNIST class.",
            homepage="https://github.com/zalandoresearch/fashion-mnist",
            citation="Han Xiao, Kashif Rasul and Roland Vollgraf. Fashion-MNIST: a Novel Image "
            "Dataset for Benchmarking Machine Learning Algorithms. arXiv:1708.07747, 2017.",
            supervised_keys=("image", "label"),
            features={"image": image, "label": label},
            splits=SplitDict({name: SplitInfo(name, *size) for name, size in self.splits.items()}),
        )


@dataclasses.dataclass(frozen=True)
class SplitInfo:
    name: str
    num_examples: int


class SplitDict(dict[str, SplitInfo]):
    """The stored splits. It can also be indexed by a slice, such as `train[:10%]`."""

    def __missing__(self, spec: Any) -> SplitInfo:
        return SplitInfo(str(spec), sum(part.size for part in SampleStore().select(spec)))

    @property
    def total_num_examples(self) -> int:
        return sum(split.num_examples for split in self.values())


def _join(pieces: list[np.ndarray], dtype: type[np.generic]) -> np.ndarray:
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    return np.concatenate(pieces, out=buffers.empty(shape, dtype))


class _SampleRecords(Arrays):
    class_names = _CLASS_NAMES

    def __init__(self, whole: Columns, name: str, spans: tuple[Span, ...]) -> None:
        super().__init__(whole, name)
        self.spans, self._fingerprint = spans, (VERSION, name, repr(self.spec()))

    def fingerprint(self) -> Any:
        return self._fingerprint
