"""A fast, reproducible data loader for JAX, with augmentation on the accelerator."""

from jaxdata import augment, io
from jaxdata._dataset import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Dataset, as_numpy
from jaxdata._sources.loading import load, load_arrays

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "Dataset",
    "as_numpy",
    "augment",
    "io",
    "load",
    "load_arrays",
]
