"""Keras' arguments and results for its three sets, down to the order of the examples."""

import itertools
import numbers
import pathlib
from typing import Any

import numpy as np

from jaxdata._elements.columns import objects
from jaxdata._sources import wording
from jaxdata._sources.keras_sets import files
from jaxdata._sources.keras_sets.files import Folder
from jaxdata._verbs import checks

Pair = tuple[np.ndarray, np.ndarray]

_WORDS = {"num_words": None, "skip_top": 0, "maxlen": None}
_WORDS |= {"start_char": 1, "oov_char": 2, "index_from": 3}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "boston_housing": {"path": None, "seed": 113, "test_split": 0.2},
    "imdb": {"path": None, "seed": 113, **_WORDS},
    "reuters": {"path": None, "seed": 113, "test_split": 0.2, **_WORDS},
}


def load(
    name: str, given: dict[str, Any], data_dir: Folder, download: bool, manual_dir: Folder
) -> tuple[Pair, Pair]:
    options = _check(name, given)
    path = files.find(name, options.pop("path"), data_dir, download, manual_dir)
    rng = np.random.RandomState(options.pop("seed"))
    test_split = options.pop("test_split", None)
    keys = ["x_train", "y_train", "x_test", "y_test"] if name == "imdb" else ["x", "y"]
    stored = files.read(path, keys)
    parts = []
    for x, y in zip(stored[::2], stored[1::2], strict=True):
        if not (x.ndim and y.ndim) or len(x) != len(y):
            raise ValueError(f"{path} has inputs of shape {x.shape}, but labels of {y.shape}.")
        order = rng.permutation(len(x))
        parts.append((x[order], y[order]))
    if name != "boston_housing":
        parts = _encode(path, parts, **options)
    if test_split is not None:
        x, y = parts[0]
        cut = int(len(x) * (1 - test_split))
        parts = [(x[:cut].copy(), y[:cut].copy()), (x[cut:].copy(), y[cut:].copy())]
    if name != "boston_housing":
        # As in Keras, sequences that happen to be of one length make a table.
        parts = [(np.array(x.tolist(), object), y) for x, y in parts]
    return parts[0], parts[1]


def _check(name: str, given: dict[str, Any]) -> dict[str, Any]:
    for key in given.keys() - _DEFAULTS[name].keys():
        raise TypeError(wording.unknown("argument", key, name, _DEFAULTS[name]))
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


def _encode(
    path: pathlib.Path,
    parts: list[Pair],
    num_words: int | None,
    skip_top: int,
    maxlen: int | None,
    start_char: int | None,
    oov_char: int | None,
    index_from: int,
) -> list[Pair]:
    """Each input as a list of word numbers, in an object array."""
    shifted = []
    for x, y in parts:
        try:
            lengths = np.fromiter(map(len, x), np.int64, len(x))
            words = np.fromiter(itertools.chain.from_iterable(x), np.int64) + index_from
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{path} does not hold sequences of word numbers.") from None
        if start_char is not None:
            words, lengths = np.insert(words, np.cumsum(lengths) - lengths, start_char), lengths + 1
        if maxlen:
            short = lengths < maxlen
            if not short.any():
                raise ValueError(f"No sequence is shorter than maxlen={maxlen}. Raise maxlen.")
            words, lengths, y = words[np.repeat(short, lengths)], lengths[short], y[short]
        shifted.append((words, lengths, y))
    # Keras takes the largest number as the bound, so that this one word counts as unknown.
    bound = num_words or max(words.max(initial=0) for words, _, _ in shifted)
    encoded = []
    for words, lengths, y in shifted:
        known = (skip_top <= words) & (words < bound)
        ends = np.cumsum([0, *lengths])
        if oov_char is None:
            words, ends = words[known], np.concatenate([[0], np.cumsum(known)])[ends]
        else:
            words = np.where(known, words, oov_char)
        flat = words.tolist()
        encoded.append((objects([flat[a:b] for a, b in itertools.pairwise(ends.tolist())]), y))
    return encoded
