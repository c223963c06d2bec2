"""Orders and keys as pure functions of seeds, epochs and positions.

Users' runs depend on every bit here, and tests/test_promises.py pins them. Only wrapping 64-bit
arithmetic is used, so no NumPy or JAX release can change a result.
"""

import hashlib
import math

import numpy as np

# Tags keep the uses of one seed unrelated.
SHUFFLE, SPLIT, KEY, REPEAT, SAMPLE, MIX, BUFFER, INNER, CROP = range(1, 10)
LANE, DEAL = 32, 33

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ODD_A = np.uint64(0xBF58476D1CE4E5B9)
_ODD_B = np.uint64(0x94D049BB133111EB)
_ROUNDS = 6
# A Feistel network on few items favours some orders, so short data is sorted by hash instead.
_SORT_UP_TO = 1024


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: a bijection in which every bit depends on every other."""
    x = (x ^ (x >> 30)) * _ODD_A
    x = (x ^ (x >> 27)) * _ODD_B
    return x ^ (x >> 31)


def fold(*words: int | np.ndarray) -> np.ndarray:
    """Hashes words in order, elementwise, to a uint64 array with at least one axis."""
    state = np.zeros(1, np.uint64)
    for word in words:
        state = _mix((state + _GOLDEN) ^ np.asarray(word).astype(np.uint64))
    return state


def fractions(*words: int | np.ndarray) -> np.ndarray:
    """Like `fold`, but spread evenly from 0 up to 1."""
    return (fold(*words) >> 11) * 2.0**-53


def collapse(words: np.ndarray) -> np.ndarray:
    """One word in place of many equal ones, which saves hashing each."""
    first = words.flat[:1]
    return first if (words == first).all() else words


def key_data(bits: np.ndarray) -> np.ndarray:
    """uint64 bits as the data of threefry keys: uint32, with a last axis of two."""
    return np.stack([bits >> 32, bits], axis=-1, dtype=np.uint32, casting="unsafe")


def permute(positions: np.ndarray, length: int, keys: np.ndarray) -> np.ndarray:
    """Where each position falls in the permutation of `range(length)` that its key selects.

    `keys` holds one key, or one for each position. No table of the permutation is made.
    """
    flat, keys = positions.ravel(), keys.ravel()
    if length <= _SORT_UP_TO:
        distinct, which = np.unique(keys, return_inverse=True)
        orders = np.argsort(fold(distinct[:, None], np.arange(length)), axis=1, kind="stable")
        return orders[which, flat].reshape(positions.shape)
    # The network permutes a rectangle a little larger than the data. What lands outside goes
    # through it again, which keeps the whole a bijection.
    indices = _feistel(flat.astype(np.uint64), length, keys)
    while (outside := np.flatnonzero(indices >= length)).size:
        indices[outside] = _feistel(
            indices[outside], length, keys if keys.size == 1 else keys[outside]
        )
    return indices.astype(np.int64).reshape(positions.shape)


def _feistel(values: np.ndarray, length: int, keys: np.ndarray) -> np.ndarray:
    width = math.isqrt(length - 1) + 1
    height = -(-length // width)
    left = values // width
    right = values - left * width
    # For many values under one key, a table of every step is sooner made than all the steps.
    tabled = keys.size == 1 and values.size > 4 * width
    if tabled:
        narrow = np.min_scalar_type(2 * width)
        left, right = left.astype(narrow), right.astype(narrow)
    for _ in range(_ROUNDS):
        keys = _mix(keys + _GOLDEN)
        step = (np.arange(width, dtype=np.uint64) if tabled else right) ^ keys
        step *= _ODD_A
        step ^= step >> 32
        step *= _ODD_B
        step >>= 32
        step *= height
        step >>= 32
        if tabled:
            step = step.astype(narrow).take(right)
        step += left
        # Unsigned subtraction wraps, so the minimum is the sum modulo the height.
        left, right = right, np.minimum(step, step - height)
        height, width = width, height
    return left.astype(np.uint64, copy=False) * width + right


def repetition_epochs(epochs: np.ndarray, repetitions: np.ndarray) -> np.ndarray:
    return fold(REPEAT, collapse(epochs), collapse(repetitions))


def digest(array: np.ndarray) -> str:
    """What stands for an array in a saved state."""
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]
