"""What the core's tests share."""

import jax
import numpy as np
from jax.sharding import Mesh

import jaxdata as jd


def plain(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), tree)


def values(elements):
    return [plain(element) for element in elements]


def mesh(count=8):
    return Mesh(np.array(jax.devices()[:count]), "data")


def numbers(count):
    """Like `range`, but stored, so that it can be resident."""
    return jd.Dataset.from_tensor_slices(np.arange(count))


def with_key(key, x):
    return {"id": x, "key": jax.random.key_data(key)}


class Counting:
    """A foreign source that notes what is read."""

    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index
