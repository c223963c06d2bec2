"""A fast, reproducible data loader for JAX, with augmentation on the accelerator."""

import ast as _ast
import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

# The one list of public names. Type checkers read it as it stands. At run time each is imported
# when it is first used, so that `jaxdata --help` need not wait for JAX.
if _typing.TYPE_CHECKING:
    from jaxdata import audio as audio
    from jaxdata import augment as augment
    from jaxdata import io as io
    from jaxdata import testing as testing
    from jaxdata._config.build import from_config as from_config
    from jaxdata._consuming import as_numpy as as_numpy
    from jaxdata._consuming import scan as scan
    from jaxdata._dataset import INFINITE_CARDINALITY as INFINITE_CARDINALITY
    from jaxdata._dataset import UNKNOWN_CARDINALITY as UNKNOWN_CARDINALITY
    from jaxdata._dataset import Dataset as Dataset
    from jaxdata._elements.trees import Spec as Spec
    from jaxdata._inspect.keras_input import as_keras as as_keras
    from jaxdata._inspect.preview import show_examples as show_examples
    from jaxdata._iterator.iterator import Iterator as Iterator
    from jaxdata._sources.cifar import read_cifar as read_cifar
    from jaxdata._sources.csv.source import read_csv as read_csv
    from jaxdata._sources.detection.coco import read_coco as read_coco
    from jaxdata._sources.detection.voc import read_voc as read_voc
    from jaxdata._sources.detection.yolo import read_yolo as read_yolo
    from jaxdata._sources.fixed_length import read_fixed_length_records as read_fixed_length_records
    from jaxdata._sources.idx import read_idx as read_idx
    from jaxdata._sources.image_folder import read_audio_folder as read_audio_folder
    from jaxdata._sources.image_folder import read_image_folder as read_image_folder
    from jaxdata._sources.json_lines import read_json_lines as read_json_lines
    from jaxdata._sources.load import load as load
    from jaxdata._sources.load import load_arrays as load_arrays
    from jaxdata._sources.parquet.source import read_parquet as read_parquet
    from jaxdata._sources.record_files import read_array_records as read_array_records
    from jaxdata._sources.record_files import read_tfrecords as read_tfrecords
    from jaxdata._sources.text_lines import read_text_lines as read_text_lines
    from jaxdata._sources.tokens import read_tokens as read_tokens
    from jaxdata._sources.webdataset import read_webdataset as read_webdataset
    from jaxdata._verbs.checks import AUTOTUNE as AUTOTUNE
    from jaxdata.source import Source as Source
else:
    _MODULES = {
        alias.name: statement.module
        for statement in _ast.walk(_ast.parse(__spec__.loader.get_source(__name__)))
        if isinstance(statement, _ast.ImportFrom)
        for alias in statement.names
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _MODULES[name] == __name__:
            return _importlib.import_module(f"{__name__}.{name}")
        globals()[name] = getattr(_importlib.import_module(_MODULES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
