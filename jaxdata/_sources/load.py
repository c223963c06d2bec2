"""`load` and `load_arrays`: datasets by name."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._dataset import Dataset
from jaxdata._elements.columns import Column, Ragged
from jaxdata._sources import messages, sample
from jaxdata._sources.splits import Part
from jaxdata._sources.store import Store
from jaxdata._storage.paths import Options
from jaxdata._verbs import checks
from jaxdata._verbs.read import Read

Folder = str | os.PathLike[str] | None
_KERAS_SETS = ("boston_housing", "imdb", "reuters")


def load(
    name: str,
    split: Any = None,
    *,
    data_dir: Folder = None,
    download: bool = True,
    batch_size: int | None = None,
    as_supervised: bool = False,
    with_info: bool = False,
    decode: bool = True,
    manual_dir: Folder = None,
    storage_options: Options = None,
) -> Any:
    """Loads a tensorflow-datasets dataset, as `tfds.load` does, but without TensorFlow.

    >>> train, test = load("fashion_mnist_sample", ["train[:80%]", "test"])
    >>> len(train), test.class_names[1]
    (4000, 'Trouser')

    Args:
        name: `dataset[/config][:version]`. `"fashion_mnist_sample"` ships with jaxdata.
            `"huggingface:owner/name[@revision][/config]"` reads Parquet from the Hub, on demand.
        split: A string such as `"train[:80%]+test"`, or a tfds split, gives one Dataset. A list,
            tuple or dict of them gives a Dataset for each. None gives a dict of every split.
        data_dir: Where datasets are kept: by default `$TFDS_DATA_DIR` or `~/tensorflow_datasets`.
            From a URL such as `s3://bucket/tfds`, what is prepared there is read on demand.
        download: Whether to download and prepare a dataset that is not there yet.
        batch_size: Applies `.batch(batch_size)`. With -1, each split comes whole, as NumPy arrays
            in which rows that differ in shape are padded with zeros.
        as_supervised: Gives `(input, label)` tuples in place of dicts.
        with_info: Returns `(data, info)`, where `info` describes the features and splits.
        decode: With False, images stay encoded, as bytes.
        manual_dir: A folder with raw files that you fetched yourself.
        storage_options: Arguments for the fsspec file system of `data_dir`, or of the Hub.
    """
    if batch_size is not None and checks.integer(batch_size, "batch_size", -1) == 0:
        raise ValueError("batch_size must be positive, or -1 for the whole split. Got 0.")
    store = _open(name, data_dir, download, manual_dir, storage_options)

    def one(spec: Any, parts: list[Part] | None = None) -> Any:
        # `jax.tree.map` would sort a dict, and pass over None, which is to be refused.
        if isinstance(spec, Mapping):
            return {key: one(value) for key, value in spec.items()}
        if isinstance(spec, list | tuple):
            return getattr(spec, "_make", type(spec))(map(one, spec))
        source = _source(store, spec, as_supervised, decode, parts)
        if batch_size == -1:
            return jax.tree.map(_padded, source.columns())
        dataset = Dataset(Read(source))
        return dataset if batch_size is None else dataset.batch(batch_size)

    every = store.every_split()
    data = {name: one(name, every[name]) for name in every} if split is None else one(split)
    return (data, store.info()) if with_info else data


def load_arrays(
    name: str,
    split: Any = None,
    *,
    data_dir: Folder = None,
    download: bool = True,
    manual_dir: Folder = None,
    storage_options: Options = None,
    **keras_arguments: Any,
) -> Any:
    """Returns `(x, y), (x_test, y_test)` as NumPy arrays, like `keras.datasets`.

    Grey images are (N, H, W), colour images (N, H, W, C), and labels (N,). Rows that differ in
    shape come as an object array of arrays. The arrays are the caller's own.

    >>> (x, y), (x_test, y_test) = load_arrays("fashion_mnist_sample")
    >>> x.shape, y.shape
    ((5000, 28, 28), (5000,))

    `split` is a pair of splits: by default `train` and `test`, or `validation` where there is no
    `test` with labels. The other arguments are those of `load`.

    `boston_housing`, `imdb` and `reuters` come from Keras' own files, by default in its folder.
    They take no `split`, but Keras' arguments (`num_words`, `test_split`, `seed` and the rest), and
    give its results: a sequence of words is a list.
    """
    if name in _KERAS_SETS:
        from jaxdata._sources import keras_sets  # Keeps requests out of `import jaxdata`.

        given = keras_arguments if split is None else {"split": split}
        return keras_sets.load(name, given, data_dir, download, manual_dir)
    if keras_arguments:
        raise TypeError(
            f"load_arrays({name!r}) takes no argument {next(iter(keras_arguments))!r}. Keras' "
            f"arguments are for {messages.listing(_KERAS_SETS)}. For other fields, use load."
        )
    store = _open(name, data_dir, download, manual_dir, storage_options)
    if split is None:
        split = ("train", "test" if _has_labelled_test(store) else "validation")
        if not set(split) <= set(store.splits):
            first = next(iter(store.splits))
            raise ValueError(
                f"load_arrays needs a train and a test split with labels, and {name} has "
                f"{messages.listing(map(repr, store.splits))}. Choose two, as in "
                f"split=('{first}[:80%]', '{first}[80%:]')."
            )
    if not isinstance(split, list | tuple) or len(split) != 2:
        raise ValueError(
            f"load_arrays takes a pair of splits, such as ('train', 'test'). Got {split!r}. "
            "For one split, use load(name, split, batch_size=-1, as_supervised=True)."
        )
    return tuple(_like_keras(_source(store, spec, True, True)) for spec in split)


def _has_labelled_test(store: Store) -> bool:
    """A benchmark may keep the labels of its test split secret, and tfds then stores -1."""
    if "test" not in store.every_split():
        return False
    source = _source(store, "test", True, False)
    some = np.linspace(0, len(source) - 1, 16).astype(np.int64)
    labels = jax.tree.leaves(source.read(some)[1:2]) if source.class_names else []
    return not labels or not all(np.array_equal(x, np.full(len(some), -1)) for x in labels)


def _open(
    name: str, data_dir: Folder, download: bool, manual_dir: Folder, options: Options
) -> Store:
    if not isinstance(name, str):
        raise TypeError(f"A dataset's name is a string, such as 'mnist'. Got {name!r}.")
    if name in (sample.NAME, f"{sample.NAME}:{sample.VERSION}"):
        return sample.SampleStore(name)
    # Imported here to keep Pillow and protobuf out of `import jaxdata`.
    from jaxdata._sources.tfds import locate

    return locate.find_or_prepare(name, data_dir, download, manual_dir, options)


def _source(
    store: Store, spec: Any, supervised: bool, decode: bool, parts: list[Part] | None = None
) -> BuiltinSource:
    parts = parts or store.select(spec)
    ranges = "+".join(f"{split}[{start}:{stop}]" for split, start, stop in parts)
    name = f"load({store.name!r}, {str(spec) if isinstance(spec, str) else ranges!r})"
    return store.source(name, parts, supervised, decode)


def _padded(column: Column) -> np.ndarray:
    if not isinstance(column, Ragged):
        return column
    rows = column.rows
    if len({row.dtype for row in rows}) > 1:  # Some rows are ragged within, so none can be padded.
        return rows
    shape = (len(rows), *np.max([row.shape for row in rows], axis=0))
    padded = np.zeros(shape, rows[0].dtype)
    if padded.dtype == object:
        item = next((row.flat[0] for row in rows if row.size), b"")
        padded.fill(item[:0])  # Empty text, or an empty inner sequence.
    for target, row in zip(padded, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return padded


def _like_keras(source: BuiltinSource) -> Any:
    def convert(spec: Any, column: Column) -> np.ndarray:
        # Grey images and labels lose their last axis of one.
        squeeze = len(spec.shape) in (1, 3) and spec.shape[-1] == 1
        if not isinstance(column, Ragged):
            return column[..., 0] if squeeze else column
        return np.fromiter((row[..., 0] if squeeze else row for row in column.rows), object)

    return jax.tree.map(convert, source.spec(), source.columns())
