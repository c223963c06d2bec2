"""A fast, reproducible data loader for JAX, with augmentation on the accelerator."""

import importlib as _importlib
import typing as _typing

# Names are imported when they are first used, so that `jaxdata --help` need not wait for JAX.
# A new one goes in three places: the imports for type checkers, `__all__` and `_HOMES`.
if _typing.TYPE_CHECKING:
    from jaxdata import augment, io, testing
    from jaxdata._config.resolved import from_config
    from jaxdata._dataset import (
        AUTOTUNE,
        INFINITE_CARDINALITY,
        UNKNOWN_CARDINALITY,
        Dataset,
        as_numpy,
        scan,
    )
    from jaxdata._inspect.keras_input import as_keras
    from jaxdata._inspect.pictures import show_examples
    from jaxdata._sources.corpora.reading import read_json_lines, read_text_lines, read_webdataset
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
    "as_keras",
    "as_numpy",
    "augment",
    "from_config",
    "io",
    "load",
    "load_arrays",
    "read_array_records",
    "read_cifar",
    "read_csv",
    "read_fixed_length_records",
    "read_idx",
    "read_image_folder",
    "read_json_lines",
    "read_parquet",
    "read_text_lines",
    "read_tfrecords",
    "read_webdataset",
    "scan",
    "show_examples",
    "testing",
]

_HOMES = {
    "from_config": "_config.resolved",
    "AUTOTUNE": "_dataset",
    "INFINITE_CARDINALITY": "_dataset",
    "UNKNOWN_CARDINALITY": "_dataset",
    "Dataset": "_dataset",
    "as_numpy": "_dataset",
    "scan": "_dataset",
    "read_json_lines": "_sources.corpora.reading",
    "read_text_lines": "_sources.corpora.reading",
    "read_webdataset": "_sources.corpora.reading",
    "read_image_folder": "_sources.image_folder.reading",
    "load": "_sources.loading",
    "load_arrays": "_sources.loading",
    "read_array_records": "_sources.records.reading",
    "read_cifar": "_sources.records.reading",
    "read_fixed_length_records": "_sources.records.reading",
    "read_idx": "_sources.records.reading",
    "read_tfrecords": "_sources.records.reading",
    "read_csv": "_sources.tables.reading",
    "read_parquet": "_sources.tables.reading",
    "as_keras": "_inspect.keras_input",
    "show_examples": "_inspect.pictures",
}
"""The module of each name that is not itself a module."""

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
