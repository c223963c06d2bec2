"""Nothing is damaged between NumPy and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recipes import Counting, mesh, numbers, values

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._elements import buffers

STAMPS = {"time": np.array([1_700_000_000_000, 1_700_000_000_001]), "x": np.array([0.1, 0.2])}
RESIDENCY = pytest.mark.parametrize("resident", [True, False])


@RESIDENCY
@pytest.mark.parametrize("mapped", [False, True])
def test_kept_batches_survive_an_overwritten_source(resident, mapped, tmp_path):
    shape = (64, 4096)
    array = buffers.empty(shape, np.float32)
    if mapped:
        array = np.memmap(tmp_path / "data", np.float32, "w+", shape=shape)
    array[:] = 1
    kept = list(Dataset.from_tensor_slices(array).batch(64).prefetch_to_device(resident=resident))
    array[:] = 2
    assert (kept[0] == 1).all()


@pytest.mark.parametrize("in_source", [False, True])
def test_a_reused_buffer_is_copied(in_source):
    buffer = np.zeros(4096, np.float32)

    class Reusing(Counting):
        def __getitem__(self, index):
            buffer[:] = index
            return buffer

    ds = Dataset.from_source(Reusing(6))
    if not in_source:
        ds = numbers(6).map(Reusing(6).__getitem__, 1, host=True)
    assert [batch[:, 0].tolist() for batch in list(ds.batch(3))] == [[0, 1, 2], [3, 4, 5]]


def test_writing_to_what_was_delivered_changes_no_later_epoch():
    def in_place(row):
        row += 1
        return row

    ds = Dataset.from_tensor_slices(np.zeros((4, 2))).map(in_place, host=True)
    for _ in range(2):
        for row in jd.as_numpy(ds):
            assert row.tolist() == [1, 1]
            row[:] = 9


@RESIDENCY
@pytest.mark.parametrize("sharding", [None, mesh(2)])
def test_batches_can_be_donated(resident, sharding):
    step = jax.jit(lambda batch: jax.tree.map(lambda x: x + 1, batch), donate_argnums=0)
    ds = Dataset.from_tensor_slices(np.ones((8, 64), np.float32)).map(lambda x: (x, x))
    ds = ds.batch(2).prefetch_to_device(sharding, resident=resident)
    results = [step(batch) for _ in range(2) for batch in ds]
    assert all((x == 2).all() for pair in results for x in pair)


@RESIDENCY
def test_an_integer_that_would_wrap_names_its_field(resident):
    ds = Dataset.from_tensor_slices(STAMPS).batch(2)
    with pytest.raises(OverflowError, match="'time' holds 1700000000000"):
        list(ds.prefetch_to_device(resident=resident))
    assert len(list(ds.map(lambda e: e["x"]).prefetch_to_device(resident=resident))) == 1


def test_elements_before_an_oversized_one_still_arrive():
    iterator = iter(Dataset.from_tensor_slices([1, 2, 2**31, 4]))
    assert [int(next(iterator)), int(next(iterator))] == [1, 2]
    with pytest.raises(OverflowError):
        next(iterator)


@pytest.mark.parametrize(
    "ds",
    [
        Dataset.from_tensor_slices(np.array([2**32], np.uint64)),
        Dataset.from_tensor_slices([1e300]),
        Dataset.range(1).enumerate(2**31),
        Dataset.range(1).map(lambda x: -(2**40), host=True),
        Dataset.range(1).map(lambda x: np.int64(2**40)),
    ],
)
def test_other_values_that_do_not_fit_are_refused(ds):
    with pytest.raises(OverflowError, match="does not fit"):
        list(ds)


def test_64_bits_survive_as_numpy_and_x64():
    ds = Dataset.from_tensor_slices(STAMPS).map(lambda e: {**e, "y": e["x"] * 2}).batch(2)
    batch = next(ds.as_numpy_iterator())
    assert batch["time"].tolist() == STAMPS["time"].tolist()
    assert (batch["x"].dtype, batch["y"].dtype) == (np.float64, np.float32)
    with jax.enable_x64():
        assert next(iter(ds))["time"].tolist() == STAMPS["time"].tolist()


@pytest.mark.parametrize("dtype", [">i4", ">f8", "f2", "bool", "c8", jnp.bfloat16])
def test_unusual_dtypes_and_strides_keep_their_values(dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype).T[::-1]
    assert values(Dataset.from_tensor_slices(array).batch(4)) == [array.tolist()]


def test_text_stays_text():
    texts = ["é\0", " 1 ", ""]
    ds = Dataset.from_tensor_slices({"s": texts, "b": [b"a\0", b"", b"\xff"], "n": [1, 2, 3]})
    ds = ds.map(lambda e: {**e, "n": e["n"] + 1}).batch(3)
    assert values(ds) == [{"s": texts, "b": [b"a\0", b"", b"\xff"], "n": [2, 3, 4]}]
    iterator = iter(ds.prefetch_to_device())
    assert jax.jit(lambda batch: batch)(next(iterator)).keys() == {"n"}
    assert iterator.host_fields["s"].tolist() == texts


def test_a_map_may_return_its_key():
    ds = numbers(4).random_map(lambda key, x: key, seed=0).batch(4)
    keys = next(ds.prefetch_to_device(mesh(2)).iterator())
    assert (jax.random.key_data(keys) == next(ds.as_numpy_iterator())).all()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_transfer_guard_lets_batches_through(devices):
    ds = Dataset.range(64).map(lambda x: x + 1).batch(8).prefetch_to_device(mesh(devices))
    start = jax.device_put(0, jax.NamedSharding(mesh(devices), jax.P()))
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        first, batches = ds[0], list(ds)
        total, _ = jd.scan(lambda total, x: (total + x.sum(), None), start, ds)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    assert first.tolist() == batches[0].tolist() == list(range(1, 9))
    assert total == np.sum(batches) == 64 * 65 // 2


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("first", [lambda ds: ds[0], lambda ds: next(iter(ds))])
def test_an_element_can_be_taken_while_tracing(devices, first):
    ds = Dataset.range(64).map(lambda x: x + 1).batch(8).prefetch_to_device(mesh(devices))
    assert jax.eval_shape(lambda: first(ds)).shape == (8,)
    assert jax.jit(lambda: first(ds).sum())() == 36
