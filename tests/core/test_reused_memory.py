"""Memory is reused for speed, and a delivered batch still never changes."""

import gc
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recipes import mesh, numbers

from jaxdata import Dataset
from jaxdata._device import cpu
from jaxdata._threads import pool as threads
from jaxdata._threads.pool import Limiter

SIDE = 64
PIXELS = np.arange(96, dtype=np.uint8)[:, None, None] + np.zeros((SIDE, SIDE), np.uint8)


@pytest.fixture(autouse=True)
def small_batches_count_as_large(monkeypatch):
    monkeypatch.setattr(cpu, "_LEAST_RECYCLED_BYTES", 1 << 14)


def batches(fn=lambda x: x + 0.5):
    return Dataset.from_tensor_slices(PIXELS).map(lambda x: x, host=True).map(fn).batch(4)


def expected(step):
    return PIXELS[4 * step : 4 * step + 4] + 0.5


def test_dropped_batches_are_written_again(monkeypatch):
    fresh = []
    empty = cpu.buffers.empty
    monkeypatch.setattr(cpu.buffers, "empty", lambda *a: fresh.append(a[1]) or empty(*a))
    for step, batch in enumerate(batches().repeat(4)):
        assert (np.asarray(batch) == expected(step % 24)).all()
    assert 0 < fresh.count(np.float32) < 48


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        np.asarray,
        lambda x: np.asarray(x)[:],
        jax.device_put,
        lambda x: x.addressable_shards[0].data,
        lambda x: jax.device_put(x, jax.sharding.NamedSharding(mesh(1), jax.P())),
        jax.jit(lambda x: x),
        jax.jit(lambda x: x * 1.0 + 0, donate_argnums=0),
    ],
)
def test_whatever_holds_a_batch_keeps_its_values(hold):
    held = [(step, hold(batch)) for step, batch in enumerate(batches()) if step % 3 == 0]
    gc.collect()
    assert all((np.asarray(batch) == expected(step)).all() for step, batch in held)


def test_a_step_that_is_still_running_keeps_its_batch():
    @jax.jit
    def slow(batch):
        idle = jax.lax.fori_loop(0, 200_000, lambda _, x: jnp.sin(x), batch[0, 0, 0])
        return jax.lax.optimization_barrier((idle, batch))[1] + 0 * idle

    results = [slow(batch) for batch in batches()]
    assert all((np.asarray(x) == expected(step)).all() for step, x in enumerate(results))


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("sharding", [None, jax.devices()[3], mesh(1)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int32, bool])
def test_fields_keep_their_dtype_and_place(sharding, dtype):
    def fields(x):
        image = (x % 3).astype(dtype)
        return {"a": image, "b": image, "c": (x % 2).astype(dtype), "n": 1}

    ds = batches(fields).prefetch_to_device(sharding)
    (small,) = Dataset.range(4).batch(4).prefetch_to_device(sharding)
    for step, batch in enumerate(ds):
        wanted = jax.vmap(fields)(PIXELS[4 * step : 4 * step + 4])
        for name, value in batch.items():
            assert (value.sharding, value.committed) == (small.sharding, small.committed)
            assert value.dtype == wanted[name].dtype
            assert np.array_equal(value, wanted[name])


def test_a_large_field_may_go_to_more_devices_than_make_it():
    wanted = (jax.devices()[0], jax.sharding.NamedSharding(mesh(2), jax.P()))
    ds = batches(lambda x: (jnp.tile(x + 0.5, 2), x + 0.5)).prefetch_to_device(wanted)
    for step, (_, copied) in enumerate(ds):
        assert copied.sharding == wanted[1]
        assert all((shard.data == expected(step)).all() for shard in copied.addressable_shards)


def test_numpy_batches_may_be_kept_and_written_to():
    kept = []
    for step, batch in enumerate(batches().repeat(3).as_numpy_iterator()):
        batch += 1
        kept += [(step % 24, batch)] * (step % 5 == 0)
    assert all((batch == expected(step) + 1).all() for step, batch in kept)


def test_spare_memory_goes_with_the_iterator():
    def large():
        gc.collect()
        return sum(x.shape == (4, SIDE, SIDE) for x in jax.live_arrays())

    before, ds = large(), batches().repeat()
    with iter(ds) as iterator:
        for _ in range(30):
            next(iterator)
    jax.device_put(0)  # JAX lets go of NumPy's arrays at its next call.
    assert large() == before


def test_fields_share_one_budget_of_spare_memory(monkeypatch):
    monkeypatch.setattr(cpu, "_MOST_SPARE_BYTES", 12 * PIXELS[:4].size * 4)

    def large():
        gc.collect()
        jax.device_put(0)
        return sum(x.shape == (4, SIDE, SIDE) and x.dtype == "f4" for x in jax.live_arrays())

    before = large()
    with iter(batches(lambda x: (x + 0.5, x + 1.5, x + 2.5, x + 3.5))) as iterator:
        held = [next(iterator) for _ in range(24)]
        del held[:-1]
        assert large() - before <= 12 + 2 * 4


def test_large_batches_of_host_data_are_not_views_of_one_chunk():
    ds = Dataset.from_tensor_slices(np.ones((8, 1 << 18), np.float32)).repeat().batch(4)
    assert ", 1 at a time" in ds.prefetch_to_device(resident=False).explain()
    assert ", 1 at a time" not in ds.explain()


def test_a_host_map_may_reuse_one_buffer_for_rows_of_any_shape():
    buffers = threading.local()

    def fill(i):
        buffer = vars(buffers).setdefault("buffer", np.empty(4096, np.int32))
        buffer[:] = i
        return {"same": buffer, "ragged": buffer[: 1024 + 512 * (i % 3 == 1)]}

    ds = numbers(10).map(fill, host=True).pad_to({"ragged": 1536}).batch(4, pad_remainder=True)
    made = list(ds.as_numpy_iterator())
    rows = {name: np.concatenate([batch[name] for batch in made])[:10] for name in made[0]}
    assert (rows["same"] == np.arange(10)[:, None]).all()
    assert (rows["ragged"] == np.arange(10)[:, None] * rows["ragged_valid"]).all()
    assert rows["ragged_valid"].sum(1).tolist() == [1024, 1536, 1024] * 3 + [1024]


def test_large_results_of_two_dtypes_are_an_error():
    ds = numbers(4).map(lambda i: np.zeros(4096, np.float32 if i else np.uint8), host=True)
    with pytest.raises(TypeError, match="mix float32 and uint8"):
        list(ds.batch(4))


def test_tasks_do_not_wait_for_a_slow_one_while_the_limit_has_room():
    pool, limiter = threads.Pool(4, threads.Settings.current()), Limiter(lambda: 2)
    release, running, most = threading.Event(), [], []

    def quick():
        running.append(1)
        time.sleep(0.001)
        most.append(len(running))
        running.pop()

    slow = pool.submit(0, release.wait, limiter=limiter)
    for future in [pool.submit(i, quick, limiter=limiter) for i in range(1, 9)]:
        future.result(timeout=60)
    assert max(most) == 1
    assert not slow.done()
    release.set()
    threads.shut_down([pool])


def test_deleting_every_other_array_leaves_a_batch_whole():
    known = jax.live_arrays()
    with iter(batches().take(1)) as iterator:
        batch = next(iterator)
    hidden = [x for x in jax.live_arrays() if not any(x is y for y in [batch, *known])]
    for array in hidden:
        array.delete()
    litter = [jnp.zeros(batch.shape) for _ in range(20)]
    assert hidden
    assert (np.asarray(batch) == expected(0)).all()
    assert not np.any(litter)
