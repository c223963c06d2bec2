"""Checks the arguments of verbs, and brings each to one form."""

import operator
import secrets
from typing import Any

import jax
import numpy as np

from jaxdata._elements import libraries, trees
from jaxdata._verbs import hashing
from jaxdata._verbs.stage import Randomness, Stage

AUTOTUNE = -1
# Positions are int64, with room for the arithmetic of `batch` and `shard`.
MOST_ELEMENTS = 2**62
DEFAULT_PREFETCH = 2
_MOST_THREADS = 1024


def integer(value: Any, name: str, least: int | None = None) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer. Got {value!r}.") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}. Got {number}.")
    if abs(number) > MOST_ELEMENTS:
        raise ValueError(f"{name} must be at most 2**62. Got {number}.")
    return number


def count(value: Any, name: str) -> int | None:
    """None for all, which tf.data also writes as -1."""
    if value is None or integer(value, name, -1) == -1:
        return None
    return operator.index(value)


def remainder(drop: Any, pad: Any) -> tuple[bool, bool]:
    drop, pad = flag(drop, "drop_remainder"), flag(pad, "pad_remainder")
    if drop and pad:
        raise ValueError("Pass drop_remainder=True or pad_remainder=True, not both.")
    return drop, pad


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False. Got {value!r}.")
    return bool(value)


def threads(num_parallel_calls: Any) -> int | None:
    number = count(num_parallel_calls, "num_parallel_calls")
    if number is not None and not 1 <= number <= _MOST_THREADS:
        raise ValueError(
            f"num_parallel_calls must be from 1 to {_MOST_THREADS}, or AUTOTUNE. Got {number}."
        )
    return None if num_parallel_calls is None else number or AUTOTUNE


def function(fn: Any, verb: str) -> Any:
    if not callable(fn):
        raise TypeError(
            f"{verb} takes a function. Got {type(fn).__name__}. Pass the function itself, "
            "and bind its other arguments with a lambda or functools.partial."
        )
    return fn


def randomness(seed: Any) -> Randomness:
    if seed is None:
        return Randomness(secrets.randbits(64), given=False)
    return Randomness(_seed(seed), given=True)


def _seed(seed: Any) -> int:
    if isinstance(seed, jax.Array) and trees.is_key(seed.dtype) and not seed.shape:
        seed = jax.random.key_data(seed)
    if getattr(seed, "dtype", None) == np.uint32 and seed.shape in ((2,), (4,)):
        words = [int(word) for word in np.asarray(seed)]
        # For threefry, this makes key(42) the same seed as 42.
        return words[0] << 32 | words[1] if len(words) == 2 else int(hashing.fold(*words)[0])
    try:
        if isinstance(seed, bool):
            raise TypeError
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"A seed is an integer or one JAX key. Got {seed!r}.") from None
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"A seed must fit in 64 bits. Got {number}.")
    return number % 2**64


def indexed(stage: Stage, verb: str) -> Stage:
    if stage.is_stream:
        raise ValueError(
            f"{verb} needs indexed data, and a stream can only go forward. "
            "Call it earlier in the chain, or after cache()."
        )
    return stage


def finite(stage: Stage, verb: str) -> int:
    indexed(stage, verb)
    if stage.length is None:
        raise ValueError(f"{verb} needs a dataset that ends. Call it before repeat(), or take(n).")
    return stage.length


def indices(values: Any, length: int | None) -> np.ndarray:
    """A private int64 copy of indices or of a mask, counted from the start."""
    array = np.array(libraries.unmasked(values, "indices"))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise TypeError(
            "select takes a sequence of integers, or a mask of bools. "
            f"Got shape {array.shape} and dtype {array.dtype}."
        )
    if array.dtype == bool:
        if len(array) != length:
            raise ValueError(f"The mask has {len(array)} items, and the dataset {length}.")
        return np.flatnonzero(array)
    low, high = (0, MOST_ELEMENTS) if length is None else (-length, length)
    outside = array[(array < low) | (array >= high)]
    if outside.size:
        size = "a dataset with no length" if length is None else f"a dataset of {length} elements"
        raise IndexError(f"Index {outside[0]} is out of range for {size}.")
    array = array.astype(np.int64)
    return np.where(array < 0, array + high, array)


def weights(values: Any, count: int, of: str) -> np.ndarray:
    """A private float64 copy, scaled so that the largest is 1."""
    array = np.array(libraries.unmasked(values, "weights"))
    if array.shape != (count,) or array.dtype.kind not in "iufb":
        raise ValueError(
            f"weights must be {count} numbers, one for each {of}. "
            f"Got shape {array.shape} and dtype {array.dtype}."
        )
    array = array.astype(np.float64)
    if (bad := np.flatnonzero(~np.isfinite(array) | (array < 0))).size:
        raise ValueError(f"Weight {bad[0]} is {array[bad[0]]}. It must be finite, and 0 or more.")
    if not array.any():
        raise ValueError("The weights are all zero, so nothing could be drawn.")
    return array / array.max()
