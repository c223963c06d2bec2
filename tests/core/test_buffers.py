"""Memory on the host is used again, but never while a batch can still be seen in it."""

import tracemalloc

import jax
import numpy as np
import pytest

from jaxdata import Dataset
from jaxdata._elements import buffers

ROWS = np.random.default_rng(0).integers(0, 1 << 30, (64, 1 << 14), np.int32)


@pytest.mark.parametrize(
    "keep", [lambda x: x[1:, ::2], memoryview, jax.device_put, np.from_dlpack, lambda x: x.T]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_what_is_kept_of_a_batch_is_not_written_over(keep, mapped):
    ds = Dataset.from_tensor_slices(ROWS).shuffle(seed=0).repeat(40)
    ds = (ds.map(lambda x: x + 1) if mapped else ds).batch(16)
    kept = [(keep(x), x.copy()) for i, x in enumerate(ds.as_numpy_iterator()) if i % 40 == 0]
    assert len(kept) == 4
    for view, copy in kept:
        np.testing.assert_array_equal(view, keep(copy))


def test_a_block_serves_again_once_its_last_view_is_dropped():
    view = buffers.empty((1 << 20,), np.uint8)[:1]
    address = view.ctypes.data
    other = buffers.empty((1 << 20,), np.uint8)
    del view
    between = np.empty((1 << 20) + 64, np.uint8)
    assert buffers.empty((1 << 18,), np.float32).ctypes.data == address
    assert address not in (other.ctypes.data, between.ctypes.data)


def test_spare_memory_is_bounded():
    tracemalloc.start()
    try:
        arrays = [buffers.empty((n << 20,), np.uint8) for n in range(1, 31)]
        arrays.clear()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 65 << 20 < 300 << 20 < peak
