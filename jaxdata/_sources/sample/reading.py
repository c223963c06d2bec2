"""Reads the sample's arrays out of the package."""

import importlib.resources
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._sources import splits
from jaxdata._sources.sample import info
from jaxdata._sources.splits import Part
from jaxdata.io import _png
from jaxdata.source import Source


class Sample:
    """The `Store` of `fashion_mnist_sample`."""

    splits = info.SPLITS

    def select(self, spec: Any) -> list[Part]:
        return splits.resolve(spec, info.SPLITS, info.NAME)

    def source(self, name: str, parts: Sequence[Part], *, supervised: bool, decode: bool) -> Source:
        file = importlib.resources.files("jaxdata._sources.sample") / f"{info.NAME}.npz"
        with file.open("rb") as stream, np.load(stream) as arrays:
            image = _join([arrays[f"{s}_image"][start:stop] for s, start, stop in parts], np.uint8)
            label = _join([arrays[f"{s}_label"][start:stop] for s, start, stop in parts], np.int64)
        if not decode:
            image = columns.objects([_png.encode(row) for row in image])
        return _Arrays(name, (image, label) if supervised else {"image": image, "label": label})

    def info(self) -> info.SampleInfo:
        return info.SampleInfo()


def _join(pieces: list[np.ndarray], dtype: type[np.generic]) -> np.ndarray:
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    return np.concatenate(pieces, out=columns.aligned_empty(shape, dtype))


class _Arrays(Source):
    class_names = info.CLASS_NAMES
    instant = True

    def __init__(self, name: str, arrays: Columns) -> None:
        self.name = name
        self._arrays = arrays

    def __len__(self) -> int:
        return len(jax.tree.leaves(self._arrays)[0])

    def read(self, indices: np.ndarray) -> Columns:
        return jax.tree.map(lambda column: columns.take(column, indices), self._arrays)

    def spec(self) -> Tree:
        return jax.tree.map(lambda column: Spec(column.shape[1:], column.dtype), self._arrays)

    def fingerprint(self) -> Any:
        return info.VERSION, self.name, repr(self.spec())

    def nbytes(self) -> int:
        return sum(column.nbytes for column in jax.tree.leaves(self._arrays))

    def columns(self) -> Columns:
        return self._arrays
