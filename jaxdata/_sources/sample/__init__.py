"""The sample of Fashion-MNIST that ships in the package. It needs neither tfds nor a network."""

import importlib.resources
from typing import Any

import numpy as np

from jaxdata._adapters.arrays import Arrays
from jaxdata._adapters.base import Span
from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store, describe, feature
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

    def source(self, name: str, parts: list[Part], supervised: bool, decode: bool) -> Arrays:
        file = importlib.resources.files(__name__) / f"{NAME}.npz"
        with file.open("rb") as stream, np.load(stream) as arrays:
            image = _join([arrays[f"{s}_image"][start:stop] for s, start, stop in parts], np.uint8)
            label = _join([arrays[f"{s}_label"][start:stop] for s, start, stop in parts], np.int64)
        if not decode:
            image = columns.objects([_png.encode(row) for row in image])
        whole = (image, label) if supervised else {"image": image, "label": label}
        return _SampleRecords(whole, name, self.spans(parts))

    def info(self) -> Any:
        image = feature(Spec((28, 28, 1), np.dtype(np.uint8)))
        label = feature(Spec((), np.dtype(np.int64)), _CLASS_NAMES)
        return describe(
            self,
            name=NAME,
            version=VERSION,
            full_name=f"{NAME}/{VERSION}",
            description="The first 500 training and 100 test images of each Fashion-MNIST class.",
            homepage="https://github.com/zalandoresearch/fashion-mnist",
            citation="Han Xiao, Kashif Rasul and Roland Vollgraf. Fashion-MNIST: a Novel Image "
            "Dataset for Benchmarking Machine Learning Algorithms. arXiv:1708.07747, 2017.",
            supervised_keys=("image", "label"),
            features={"image": image, "label": label},
        )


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
