"""Imports tfds, and asks what only its code and its builders can answer.

The patches here and in `prepare` rest on private names, so pyproject.toml bounds tfds' version.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from google.protobuf import json_format

from jaxdata._elements.trees import Tree
from jaxdata._sources.tfds import features

# A data directory that cannot exist, for builders that must describe themselves from code alone.
_NOWHERE = os.path.join(os.devnull, "nowhere")
# A patch holds for the whole process, and tfds' builders are not thread-safe.
_lock = threading.RLock()


@contextlib.contextmanager
def patched(dataset: str) -> Iterator[Any]:
    """Yields tfds, made to work without TensorFlow. A missing package is blamed on `dataset`."""
    with _lock, contextlib.ExitStack() as undo:
        # tfds logs through absl, which configures the root logger if that has no handler.
        logging.root.addHandler(placeholder := logging.NullHandler())
        undo.callback(logging.root.removeHandler, placeholder)
        try:
            import tensorflow_datasets as tfds

            lazy_tensorflow = tfds.core.utils.lazy_imports_utils.tensorflow
        except (ImportError, AttributeError) as error:  # It swallows its own import errors.
            raise ImportError(
                "Every dataset but 'fashion_mnist_sample' needs tfds: pip install "
                "tensorflow-datasets. If it is installed but broken, this tells why: "
                "python -c 'import tensorflow_datasets'"
            ) from error
        from jaxdata._sources.tfds import tensorflow_shim  # It imports parts of tfds.

        with (
            # Without it no builder can extract an archive, encode an image or write a TFRecord.
            mock.patch.dict(vars(lazy_tensorflow), _module=tensorflow_shim.tensorflow),
            # Each new builder would leave a temporary folder behind, even under `mock_data`. Some
            # builds of tfds would also ask Google's bucket about data that is here already.
            mock.patch.object(tfds.core.DatasetInfo, "initialize_from_bucket", return_value=None),
        ):
            try:
                yield tfds
            except ImportError as error:
                raise ImportError(f"The builder of {dataset} {_lack(error)}") from error


def _lack(error: ImportError) -> str:
    """Advice on the first failed import. tfds wraps errors in copies that lose its name."""
    cause: Any = error
    while cause and not (isinstance(cause, ModuleNotFoundError) and cause.name):
        cause = cause.__cause__ or cause.__context__
    if not cause:
        return f"cannot be loaded: {error}"
    if (package := cause.name.partition(".")[0]) == "tensorflow":
        return (
            f"needs TensorFlow itself ({cause}). Prepare it once where tensorflow-cpu is "
            "installed; reading the prepared data_dir needs no TensorFlow."
        )
    return f"needs the module {package!r}. Install it, and try again."


def builder_class(dataset: str) -> Any:
    """The registered builder of that name, or None."""
    with patched(dataset) as tfds, contextlib.suppress(tfds.core.registered.DatasetNotFoundError):
        return tfds.core.registered.imported_builder_cls(dataset)


def new_builder(cls: Any, config: Any, version: Any, root: str = _NOWHERE) -> Any:
    """A None is left for the builder to choose. Not every one takes both arguments."""
    choices = {"config": config, "version": version, "data_dir": root}
    with patched(cls.name):
        return cls(**{key: value for key, value in choices.items() if value is not None})


def declared_features(info: Any) -> Tree:
    """The tree of `Leaf` that a builder's `DatasetInfo` declares."""
    with patched(info.name):
        return features.parse(json_format.MessageToDict(info.features.to_proto()))


def declared_names(info: Any, leaf: features.Leaf) -> tuple[str, ...] | None:
    """The class names that a builder's `DatasetInfo`, if there is one, gives to a field."""
    try:
        feature = leaf.of(info.features)
        return tuple(feature.names) if feature.num_classes else None
    except (KeyError, AttributeError, TypeError):  # The code may have changed since it was run.
        return None
