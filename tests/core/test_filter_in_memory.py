"""A filter over data in memory moves indices, and the rows are still gathered on the device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxdata as jd

COUNT = 3000
ROWS = {
    "id": np.arange(COUNT),
    "image": np.random.default_rng(0).integers(0, 256, (COUNT, 4, 4), np.uint8),
    "name": [f"n{i}" for i in range(COUNT)],
}


def noisy(key, row):
    return row | {"image": row["image"] + jax.random.bits(key, (4, 4), jnp.uint8)}


def wanted(row):
    return row["id"] % 7 != 3


CHAINS = {
    "short last batch": lambda keep, ds: keep(ds).random_map(noisy, seed=1).batch(17),
    "padded": lambda keep, ds: keep(ds).batch(17, pad_remainder=True),
    "repeated after": lambda keep, ds: keep(ds).repeat(2).skip(5).batch(64, drop_remainder=True),
    "map before": lambda keep, ds: keep(ds.random_map(noisy, seed=1)).enumerate().batch(50),
    "twice": lambda keep, ds: keep(keep(ds).map(lambda r: r | {"id": r["id"] + 1})).batch(50),
    "buffer after": lambda keep, ds: keep(ds).shuffle(100, seed=2).batch(50),
    "host map": lambda keep, ds: keep(ds).map(lambda r: r["image"].sum(), host=True).batch(50),
    "zipped": lambda keep, ds: jd.Dataset.zip(keep(ds), ds).batch(50),
}


def source():
    return jd.Dataset.from_tensor_slices(ROWS).shuffle(seed=0)


def as_lists(elements):
    return [jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), each) for each in elements]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", CHAINS)
def test_it_gives_what_a_filter_on_the_host_does_and_resumes(name):
    ds = CHAINS[name](lambda ds: ds.filter(wanted), source())
    on_host = CHAINS[name](lambda ds: ds.filter(wanted, host=True), source())
    expected = as_lists(on_host.iterator())
    assert len(expected) > 30
    assert as_lists(ds.iterator()) == expected
    first, second = ds.iterator(), ds.iterator()
    assert as_lists(itertools.islice(first, 21)) == expected[:21]
    second.set_state(first.get_state())
    assert as_lists(second) == expected[21:]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_the_source_stays_resident_and_a_long_pass_has_one_program(devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "data")
    ds = source().repeat().filter(wanted).random_map(noisy, seed=1).batch(16)
    ds = ds.prefetch_to_device(mesh)
    told = ds.explain()
    assert "resident on the device" in told
    assert "Program: gather + noisy" in told
    with iter(ds) as iterator:
        ids = [batch["id"] for batch in itertools.islice(iterator, 3000)]
        compiles = iterator.stats()["compiles"]
        ids += [batch["id"] for batch in itertools.islice(iterator, 1500)]
        assert iterator.stats()["compiles"] == compiles
    kept = [i for i in range(COUNT) if i % 7 != 3]
    assert sorted(np.concatenate(jax.device_get(ids))[: len(kept)]) == kept


def test_what_is_kept_comes_without_waiting_for_more():
    with iter(jd.Dataset.range(2**30).filter(lambda n: n < 3)) as iterator:
        assert [int(n) for n in itertools.islice(iterator, 3)] == [0, 1, 2]


def test_the_elements_before_an_error_are_delivered():
    def checked(row):
        checkify.check(row["id"] != 1500, "a bad row")
        return row["id"]

    iterator = iter(jd.Dataset.from_tensor_slices(ROWS).filter(wanted).map(checked))
    good = [i for i in range(1500) if i % 7 != 3]
    assert [int(n) for n in itertools.islice(iterator, len(good))] == good
    with pytest.raises(ValueError, match="a bad row"):
        next(iterator)
