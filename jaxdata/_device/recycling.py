"""Reuses the memory of large batches on a CPU, where new pages cost more to fault in than to fill.

A program writes into an array that is donated to it, and that nobody else ever sees. The consumer
gets a second array over the same memory. JAX holds what backs that one for as long as any alias,
view or running computation needs it, so only then does the memory come back to be donated again.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.trees import Spec
from jaxdata._threads import pool

# The allocator keeps smaller blocks by itself, and a loan costs a dispatch.
_LEAST_BYTES = 1 << 22
_MOST_SPARE_BYTES = 1 << 27

Spare = collections.deque[jax.Array]


def pays(spec: Spec) -> bool:
    dtype = spec.dtype
    plain = not trees.is_key(dtype) and (dtype.kind in "biuf" or dtype == jax.dtypes.bfloat16)
    return plain and spec.nbytes >= _LEAST_BYTES


def most_spares(specs: Iterable[Spec]) -> int:
    """How many elements with these fields may wait to be written again."""
    return max(_MOST_SPARE_BYTES // max(sum(spec.nbytes for spec in specs), 1), 2)


class _Loan:
    """The memory of `array`, as NumPy reads it. It goes back to `spare` when it is dropped."""

    def __init__(self, array: jax.Array, spare: weakref.ref[Spare]) -> None:
        self._array, self._spare = array, spare
        # This view keeps the memory even if `array` is found in `jax.live_arrays` and deleted.
        self._view = np.asarray(array).reshape(-1).view(np.uint8)
        self.__array_interface__ = self._view.__array_interface__

    def __del__(self) -> None:
        del self._view  # No array can be donated while it has one.
        if (spare := self._spare()) is not None:
            spare.append(self._array)


class Recycler:
    """The arrays of one output.

    A program outlives its iterators, so the spare arrays are held only by the iterators' threads
    that launch it, and are freed as those end.
    """

    def __init__(self, spec: Spec, home: Any, wanted: Any, most: int) -> None:
        dtype = narrowing.device_dtype(spec.dtype)
        self.spec = jax.ShapeDtypeStruct(spec.shape, dtype, sharding=home)
        self._wanted, self._most = wanted or home, most
        self._holders = threading.local()
        self._spare: weakref.ref[Spare] = weakref.ref(collections.deque())

    def take(self) -> jax.Array:
        """An array to donate, with any contents. The last one back is the likeliest in cache."""
        spare = self._spare()
        if spare is None:
            spare = collections.deque(maxlen=self._most)
            self._spare = weakref.ref(spare)
        if threading.current_thread().name == pool.NAME:
            self._holders.spare = spare
        with contextlib.suppress(IndexError):
            if not (array := spare.pop()).is_deleted():
                return array
        blank = columns.aligned_empty(self.spec.shape, self.spec.dtype)
        return jax.device_put(blank, self.spec.sharding)

    def lend(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """What to deliver in place of `arrays`, which are ready and are not used again."""
        loans = (np.asarray(_Loan(array, self._spare)) for array in arrays)
        views = [loan.view(self.spec.dtype).reshape(self.spec.shape) for loan in loans]
        return jax.device_put(views, self._wanted)
