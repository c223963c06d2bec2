"""Imports tfds, and holds every patch to it. Each lasts for one `with` block of ours.

They rest on private names, which is why pyproject.toml bounds tfds' version.
"""

import contextlib
import logging
import pathlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

# A patch holds for the whole process, and tfds' builders are not thread-safe.
_lock = threading.RLock()


@contextlib.contextmanager
def patched(dataset: str) -> Iterator[Any]:
    """Yields tfds, made to work without TensorFlow. A missing package is blamed on `dataset`."""
    with _lock, contextlib.ExitStack() as undo:
        # tfds logs through absl, which configures the root logger if that has no handler.
        logging.root.addHandler(placeholder := logging.NullHandler())
        undo.callback(logging.root.removeHandler, placeholder)
        tfds = _import()
        from jaxdata._sources.tfds import tensorflow_shim  # It imports parts of tfds.

        lazy_tensorflow = tfds.core.utils.lazy_imports_utils.tensorflow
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
                raise _missing_package(dataset, error) from error


def download_and_prepare(builder: Any, manager: Any, unfinished: pathlib.Path) -> None:
    """Runs a builder with this download manager. It writes to `unfinished`, then renames that."""
    with (
        patched(builder.name) as tfds,
        # tfds draws the folder's name from the user's `random`. A seeded program would give other
        # results on its first run, and hosts that share a seed would write into one folder.
        mock.patch.object(
            tfds.core.utils.file_utils, "_get_incomplete_dir", return_value=str(unfinished)
        ),
    ):
        # No argument takes a manager, and tfds' own can hang. This builder is ours alone.
        builder._make_download_manager = lambda **_: manager
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        # `tfds.load` cannot read the other formats.
        builder.download_and_prepare(download_config=config, file_format="tfrecord")


def _import() -> Any:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise ImportError(
            "Every dataset but 'fashion_mnist_sample' needs tfds: pip install tensorflow-datasets."
        ) from error
    if not hasattr(tensorflow_datasets, "core"):  # It swallows its own import errors.
        raise ImportError(
            "tensorflow-datasets is installed but broken. To see why, run: "
            "python -c 'import tensorflow_datasets'"
        )
    return tensorflow_datasets


def _missing_package(dataset: str, error: ImportError) -> ImportError:
    """Advice on the first failed import. tfds wraps errors in copies that lose its name."""
    cause: BaseException | None = error
    while cause and not (isinstance(cause, ModuleNotFoundError) and cause.name):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ModuleNotFoundError):
        return ImportError(f"The builder of {dataset} cannot be loaded: {error}")
    package = str(cause.name).partition(".")[0]
    if package == "tensorflow":
        return ImportError(
            f"The builder of {dataset} needs TensorFlow itself ({cause}). Prepare it once where "
            "tensorflow-cpu is installed; reading the prepared data_dir needs no TensorFlow."
        )
    return ImportError(
        f"The builder of {dataset} needs the module {package!r}. Install it, and try again."
    )
