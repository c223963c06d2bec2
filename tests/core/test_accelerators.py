"""What matters on a real card: its memory, JAX's settings, and the time to compile."""

import gc
import logging
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recipes import mesh, values

import jaxdata as jd
from jaxdata._device import compiling
from jaxdata._iterator import prefetch
from jaxdata._threads import concurrency, machine

D = jd.Dataset


class Card:
    platform = "gpu"

    def __init__(self, **stats):
        self.stats = stats

    def memory_stats(self):
        return self.stats or None


class Owner:
    pass


def test_sources_share_a_tenth_of_a_device_for_as_long_as_they_live():
    card, owners = Card(bytes_limit=1000), [Owner() for _ in range(12)]
    assert [machine.claim(each, 40, [card]) for each in owners] == [True] * 2 + [False] * 10
    assert machine.claim(owners[0], 40, [card])
    del owners[0]
    assert machine.claim(owners[-1], 40, [card])


@pytest.mark.parametrize("used", ["bytes_in_use", "peak_bytes_in_use"])
def test_memory_in_use_on_any_of_the_devices_counts(used):
    empty, full = Card(bytes_limit=1000), Card(bytes_limit=1000, **{used: 900})
    refused, small, other = Owner(), Owner(), Owner()
    assert not machine.claim(refused, 80, [empty, full])
    assert machine.claim(small, 40, [empty, full])
    assert machine.claim(other, 60, [empty])
    full.stats[used] = 1000
    assert machine.claim(small, 40, [empty, full])


def test_a_device_with_no_statistics_still_holds_small_data():
    assert machine.claim(Owner(), 200_000_000, [Card()])
    assert not machine.claim(Owner(), 20_000_000_000, [Card()])


def test_a_zip_keeps_only_what_fits_in_all(monkeypatch):
    monkeypatch.setattr(machine, "_CLAIMS", type(machine._CLAIMS)(machine._CLAIMS.default_factory))
    monkeypatch.setattr(machine, "host_budget", lambda: 3500)
    parts = [D.from_tensor_slices(np.full((10, 100), n, np.uint8)) for n in range(12)]
    ds = D.zip(*parts).batch(5)
    assert ds.explain().count("resident on the device") == 3
    assert [[int(x.max()) for x in batch] for batch in ds] == [list(range(12))] * 2


def test_copies_of_memmaps_share_a_tenth_of_ram(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_CLAIMS", type(machine._CLAIMS)(machine._CLAIMS.default_factory))
    monkeypatch.setattr(machine, "host_budget", lambda: 3500)
    np.save(path := tmp_path / "rows.npy", np.ones((10, 100), np.uint8))
    ds = D.zip(*[D.from_tensor_slices(np.load(path, mmap_mode="r")) for _ in range(12)]).batch(5)
    assert ds.explain().count("over its share of a tenth of RAM") == 9
    assert sum(int(x.sum()) for batch in ds for x in batch) == 12_000


def test_a_device_has_one_copy_whatever_the_shardings():
    # In 64 bits, so that no device can share the host's array.
    ds = D.from_tensor_slices(np.arange(7 * 64).reshape(64, 7)).batch(8)
    devices = jax.devices()
    turned = jax.sharding.Mesh(devices[3::-1], "other")
    for sharding in (None, devices[0], mesh(2), mesh(4), turned):
        assert np.concatenate(list(ds.prefetch_to_device(sharding))).sum() == sum(range(448))
    gc.collect()
    tables = [x for x in jax.live_arrays() if x.shape == (64, 7)]
    copies = {
        (s.device, s.data.unsafe_buffer_pointer()) for x in tables for s in x.addressable_shards
    }
    assert len(copies) == 4


def test_read_ahead_counts_this_hosts_copies():
    rows, spread = np.zeros((8, 10), np.uint8), jax.NamedSharding(mesh(4), jax.P("data"))
    assert prefetch.local_bytes(jax.device_put(rows, spread)) == 80
    assert prefetch.local_bytes([rows, jax.device_put(rows, spread.update(spec=jax.P()))]) == 400


def test_large_device_batches_do_not_hold_the_host_back(monkeypatch):
    monkeypatch.setattr(concurrency, "_MOST_BYTES_AHEAD", 100_000)
    monkeypatch.setattr(machine, "cores", lambda: 2)
    ds = D.range(999).map(int, host=True).map(lambda x: jnp.full(10_000, x)).batch(4)
    with iter(ds.prefetch(20)) as iterator:
        for _ in range(5):
            next(iterator)
        assert iterator.stats()["queued"] >= 20
        assert iterator.stats()["ready"] <= 2


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("sharding", [None, mesh(2)])
@pytest.mark.parametrize("host", [False, True])
def test_scan_keeps_one_carry_beside_the_callers(scanned_loops, sharding, host):
    init = {"weights": jnp.zeros(1237), "key": jax.random.key(0), "host": np.zeros(3, "f4")}
    init["twin"] = init["weights"]

    def step(carry, batch):
        return {**carry, "weights": carry["weights"] + 1, "host": carry["host"] + 1}, None

    ds = D.range(4000).map(int, host=True) if host else D.range(4000)
    carry, _ = jd.scan(step, init, ds.batch(4).prefetch_to_device(sharding))
    assert (carry["weights"][0], carry["twin"][0], carry["host"][0]) == (1000, 0, 1000)
    assert not init["weights"].any()
    assert not init["host"].any()
    assert jax.random.key_data(init["key"]).tolist() == [0, 0]
    assert {given["weights"].is_deleted() for given, _ in scanned_loops} == {
        True
    }  # Each was donated.


@pytest.mark.parametrize("peek", [False, True])
def test_a_map_gets_the_matmul_precision_of_the_loop_that_runs_it(peek):
    def precise(x):
        product = jax.make_jaxpr(jnp.dot)(x, x)
        return jnp.asarray("HIGHEST" in str(product))

    ds = D.from_tensor_slices(np.ones((2, 3), np.float32)).map(precise)
    if peek:
        assert ds.element_spec.dtype == bool
    with jax.default_matmul_precision("highest"):
        assert values(ds) == [True, True]
    assert values(ds) == [False, False]


def test_a_map_draws_as_the_loops_own_code_would():
    ds = D.range(2).map(lambda x: jax.random.bits(jax.random.key(x), 4))
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            assert values(ds)[1] == jax.random.bits(jax.random.key(1), 4).tolist()


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_a_long_compile_is_named_while_it_lasts(monkeypatch, caplog, programs):
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0.01)

    def slow(name, result):
        deadline = time.monotonic() + 30
        while not any(name in line for line in said(caplog)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return result

    def distort(x):
        return slow("compiling the map distort", -x)

    def train(carry, x):
        return slow("compiling scan's step train", (carry + x, None))

    def compile_slowly(*arguments, compile_=jax.stages.Lowered.compile):
        return slow("one program for distort", compile_(*arguments))

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_slowly)
    assert values(D.range(3).map(distort)) == [0, -1, -2]
    assert jd.scan(train, 0, D.range(3))[0] == 3


def test_the_name_of_many_views_is_cut_short(caplog):
    compiling.warn_of_many_shapes(f"views({', '.join(['random_crop'] * 100)})", "(1, 2)")
    (line,) = said(caplog)
    assert 0 < line.count("random_crop") < 10


def test_shapes_that_keep_changing_are_pointed_out_once(caplog):
    rows = D.range(1, 13).map(np.ones, host=True)
    assert values(rows.take(3).map(jnp.sum)) == [1, 2, 3]
    assert not [line for line in said(caplog) if "pad_to" in line]
    assert values(rows.map(jnp.sum)) == list(range(1, 13))
    (line,) = [line for line in said(caplog) if "pad_to" in line]
    assert "compiled sum for 8 shapes" in line


@pytest.mark.slow
def test_a_second_start_with_the_persistent_cache_compiles_nothing(tmp_path):
    program = f"""
import jax, jaxdata as jd
from jaxdata import augment
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
ds = jd.load("fashion_mnist_sample", "test").shuffle().random_map(augment.random_flip_left_right)
ds = ds.map(augment.to_float).batch(128)
list(ds), list(ds.prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data")))
jd.scan(lambda total, batch: (total + batch["image"].sum(), None), 0.0, ds)
asked = events.count("compile_requests_use_cache")
print(asked, asked - events.count("cache_hits"))
"""
    command = [sys.executable, "-c", program]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert int(first[1]) >= 4
    assert second == [first[0], "0"]
