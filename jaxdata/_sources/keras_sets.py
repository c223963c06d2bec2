"""The three sets that only Keras hosts, with its arguments, its results and its order."""

import hashlib
import io
import math
import numbers
import os
import pathlib
import tempfile
import zipfile
from typing import Any

import numpy as np

from jaxdata._sources import messages
from jaxdata._sources.download import download
from jaxdata._sources.formats import pickles
from jaxdata._storage import compression, limits
from jaxdata._verbs import checks

Folder = str | os.PathLike[str] | None
Pair = tuple[np.ndarray, np.ndarray]

ORIGIN = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
SHA256 = {
    "boston_housing": "f553886a1f8d56431e820c5b82552d9d95cfcb96d1e678153f8839538947dff5",
    "imdb": "69664113be75683a8fe16e3ed0ab59fda8886cb3cd7ada244f7d9544e4676b9f",
    "reuters": "d6586e694ee56d7a4e65172e12b3e987c03096cb01eab99753921ef915959916",
}
_WORDS = {"num_words": None, "skip_top": 0, "maxlen": None}
_WORDS |= {"start_char": 1, "oov_char": 2, "index_from": 3}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "boston_housing": {"path": None, "seed": 113, "test_split": 0.2},
    "imdb": {"path": None, "seed": 113, **_WORDS},
    "reuters": {"path": None, "seed": 113, "test_split": 0.2, **_WORDS},
}


def load(
    name: str, given: dict[str, Any], data_dir: Folder, may_download: bool, manual_dir: Folder
) -> tuple[Pair, Pair]:
    options = _check(name, given)
    path = _find(name, options.pop("path"), data_dir, may_download, manual_dir)
    rng = np.random.RandomState(options.pop("seed"))
    test_split = options.pop("test_split", None)
    keys = ["x_train", "y_train", "x_test", "y_test"] if name == "imdb" else ["x", "y"]
    stored = _read(path, keys)
    parts: list[Any] = []
    for x, y in zip(stored[::2], stored[1::2], strict=True):
        if not (x.ndim and y.ndim) or len(x) != len(y):
            raise ValueError(f"{path} has inputs of shape {x.shape}, but labels of {y.shape}.")
        order = rng.permutation(len(x))
        parts.append((x[order], y[order]))
    if name != "boston_housing":
        parts = _encode(path, parts, options)
    if test_split is not None:
        ((x, y),) = parts
        cut = int(len(x) * (1 - test_split))
        parts = [(x[:cut], y[:cut]), (x[cut:], y[cut:])]
    # As in Keras, sequences that happen to be of one length make a table.
    train, test = ((np.array(x, object if isinstance(x, list) else None), y) for x, y in parts)
    return train, test


def _check(name: str, given: dict[str, Any]) -> dict[str, Any]:
    for key in given.keys() - _DEFAULTS[name].keys():
        raise TypeError(messages.unknown("argument", key, name, _DEFAULTS[name]))
    options = _DEFAULTS[name] | given
    for key, value in given.items():
        if key == "test_split":
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1):
                raise ValueError(f"test_split must be at least 0 and below 1. Got {value!r}.")
        elif key != "path" and (value is not None or key in ("skip_top", "index_from")):
            whole = isinstance(value, float) and value.is_integer()  # As in num_words=1e4.
            least = 0 if key in ("seed", "num_words", "maxlen") else None
            options[key] = checks.integer(int(value) if whole else value, key, least)
    return options


def _encode(path: pathlib.Path, parts: list[Pair], options: dict[str, Any]) -> list[Any]:
    """Each input as a list of word numbers."""
    maxlen, start, unknown = options["maxlen"], options["start_char"], options["oov_char"]
    lead, shift, shifted = [] if start is None else [start], options["index_from"], []
    for x, y in parts:
        try:
            rows = [lead + (np.fromiter(words, np.int64) + shift).tolist() for words in x]
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{path} does not hold sequences of word numbers.") from None
        short = [n for n, row in enumerate(rows) if not maxlen or len(row) < maxlen]
        if maxlen and not short:
            raise ValueError(f"No sequence is shorter than maxlen={maxlen}. Raise maxlen.")
        shifted.append(([rows[n] for n in short], y[short]))
    # Keras takes the largest number as the bound, so that this one word counts as unknown.
    bound = options["num_words"] or max([0, *(max(row) for x, _ in shifted for row in x if row)])
    least = options["skip_top"]

    def known(row: list[int]) -> list[int]:
        if unknown is None:
            return [word for word in row if least <= word < bound]
        return [word if least <= word < bound else unknown for word in row]

    return [(list(map(known, x)), y) for x, y in shifted]


def _find(
    name: str, file: Folder, data_dir: Folder, may_download: bool, manual: Folder
) -> pathlib.Path:
    """A file that is already there is used whatever its checksum, and is never replaced."""
    home = pathlib.Path(os.environ.get("KERAS_HOME") or "~/.keras") / "datasets"
    folders = [pathlib.Path(folder).expanduser() for folder in (manual, data_dir, home) if folder]
    named, file = bool(file), pathlib.Path(file or f"{name}.npz").expanduser()
    if manual and not folders[0].is_dir():
        raise NotADirectoryError(
            f"manual_dir must be the folder that holds {file.name}, and {manual} is no folder."
        )
    for folder in [*folders, *([pathlib.Path()] if named else [])]:
        if (folder / file).is_file():
            return folder / file
    target = pathlib.Path(data_dir or home).expanduser() / file
    if not may_download:
        raise FileNotFoundError(
            f"{target} does not exist, and download=False. Pass download=True, or as data_dir the "
            f"folder that holds {file.name}."
        )
    url, fix = f"{ORIGIN}{name}.npz", f"save that file as {target}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        try:
            fetched, found = download(url, pathlib.Path(scratch))
        except ConnectionError as error:
            raise ConnectionError(f"Cannot download {url}: {error}. Try again, or {fix}.") from None
        if found != SHA256[name]:
            raise ValueError(
                f"The download of {url} fails its checksum: expected SHA-256 {SHA256[name]}, got "
                f"{found}. Nothing was kept. Try again, or {fix}."
            )
        return fetched.replace(target)


def _read(path: pathlib.Path, keys: list[str]) -> list[np.ndarray]:
    """As `np.load` would, but without running the pickles that hold the sequences."""
    data = path.read_bytes()
    trusted = hashlib.sha256(data).hexdigest() in SHA256.values()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [archive.getinfo(f"{key}.npy") for key in keys]
            limits.check_expansion(str(path), len(data), sum(info.file_size for info in members))
            return [_array(archive.read(member), trusted) for member in members]
    except limits.Refused:
        raise
    except (*compression.ZIP_ERRORS, KeyError, OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path}: {str(error).strip('.')}. Delete it, to download it again."
        ) from None


def _array(data: bytes, trusted: bool) -> np.ndarray:
    stream = io.BytesIO(data)
    first = np.lib.format.read_magic(stream) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = header(stream)
    if not dtype.hasobject:
        flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if fortran else "C")
    array = pickles.array(pickles.load(stream.read(), trusted=trusted))
    if not isinstance(array, np.ndarray):
        raise ValueError("it holds a pickle that is no array")
    return np.fromiter(map(pickles.array, array), object, len(array)) if array.ndim == 1 else array
