"""Memory for batches on the host. It is used again once no array refers to it.

An allocator gives large blocks back to the system, and faulting new pages in costs more than
filling them. That halves the rate of a plain gather.
"""

import math
from typing import Any, ClassVar

import numpy as np

_ALIGNMENT = 64
_LEAST_KEPT_BYTES, _MOST_KEPT_BYTES = 1 << 17, 1 << 25
_MOST_SPARE_BYTES = 1 << 26


class _Lease:
    """The base of every array over one block. No lock is held, as it may be dropped anywhere."""

    spare: ClassVar[dict[int, np.ndarray]] = {}
    """The free blocks by their ids, from the oldest."""

    def __init__(self, block: np.ndarray) -> None:
        self._block, self.__array_interface__ = block, block.__array_interface__

    def __del__(self) -> None:
        self.spare[id(self._block)] = self._block
        self.trim()

    @classmethod
    def trim(cls, most: int = _MOST_SPARE_BYTES) -> None:
        for key, block in reversed(cls.spare.copy().items()):
            if (most := most - len(block)) < 0:
                cls.spare.pop(key, None)


def _block(nbytes: int) -> np.ndarray:
    nbytes += -nbytes % (1 << nbytes.bit_length() - 3)  # Batches of near sizes share blocks.
    for key, block in reversed(_Lease.spare.copy().items()):
        if len(block) == nbytes and _Lease.spare.pop(key, None) is not None:
            return block
    _Lease.trim(_MOST_SPARE_BYTES // 4)  # They are of little use if sizes keep changing.
    return np.empty(nbytes, np.uint8)


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised numeric array, aligned so that a CPU device can use it without a copy."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if _LEAST_KEPT_BYTES <= nbytes <= _MOST_KEPT_BYTES:
        raw = np.asarray(_Lease(_block(nbytes + _ALIGNMENT)))
    else:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def rows(count: int, spec: Any) -> np.ndarray:
    """Room for so many rows of any dtype."""
    make: Any = np.empty if spec.dtype.kind in "OMm" else empty
    return make((count, *spec.shape), spec.dtype)


def copy(array: Any) -> np.ndarray:
    out = empty(array.shape, array.dtype)
    out[...] = array
    return out
