"""Use of tfds that needs no TensorFlow, and leaves tfds and the process as they were."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

# What is replaced is shared by the whole process, and tfds' builders are not thread-safe.
_lock = threading.RLock()
_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, and restores even its absence."""
    original = vars(owner).get(name, _ABSENT)
    # A lazy module would forward `setattr` to the module that it stands for.
    setter: Any = type if isinstance(owner, type) else object
    setter.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            setter.__delattr__(owner, name)
        else:
            setter.__setattr__(owner, name, original)


@contextlib.contextmanager
def tfds(subject: str) -> Iterator[Any]:
    """Yields the `tensorflow_datasets` module. `subject` is whom a missing package is blamed on."""
    with _lock, _root_logger_kept():
        module = _import_tfds()
        from jaxdata._sources.tfds import stand_in  # It imports parts of tfds.

        lazy_tf = module.core.utils.lazy_imports_utils.tensorflow
        # The look-up in Google's bucket leaves a temporary folder behind, even when it is off.
        no_look_up = replaced(module.core.DatasetInfo, "initialize_from_bucket", lambda self: None)
        with replaced(lazy_tf, "_module", stand_in.tensorflow), no_look_up:
            try:
                yield module
            except ImportError as error:
                missing = _missing_package(error)
                if missing is None:
                    raise
                raise ImportError(_advice(subject, missing)) from error


def _import_tfds() -> Any:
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


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """tfds logs through absl, which configures the root logger if that has no handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def _missing_package(error: BaseException | None) -> ModuleNotFoundError | None:
    """The first failed import. tfds wraps errors in copies that lose the module's name."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return error
        error = error.__cause__ or error.__context__
    return None


def _advice(subject: str, missing: ModuleNotFoundError) -> str:
    package = str(missing.name).partition(".")[0]
    if package == "tensorflow":
        return (
            f"The builder of {subject} needs TensorFlow itself ({missing}). Prepare it once where "
            "tensorflow-cpu is installed; reading the prepared data_dir needs no TensorFlow."
        )
    return f"The builder of {subject} needs the module {package!r}. Install it, and try again."
