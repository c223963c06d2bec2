"""A fast, reproducible data loader for JAX, with augmentation on the accelerator."""

from jaxdata import augment, io
from jaxdata._dataset import (
    AUTOTUNE,
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Dataset,
    as_numpy,
    scan,
)
from jaxdata._sources.image_folder.reading import read_image_folder
from jaxdata._sources.loading import load, load_arrays
from jaxdata._sources.records.reading import (
    read_array_records,
    read_cifar,
    read_fixed_length_records,
    read_idx,
    read_tfrecords,
)
from jaxdata._sources.tables.reading import read_csv, read_parquet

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
    "read_array_records",
    "read_cifar",
    "read_csv",
    "read_fixed_length_records",
    "read_idx",
    "read_image_folder",
    "read_parquet",
    "read_tfrecords",
    "scan",
]
