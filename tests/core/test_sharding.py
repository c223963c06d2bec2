import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from recipes import mesh, numbers, values, with_key

from jaxdata import Dataset, augment

GRID = Mesh(np.array(jax.devices())[[3, 1, 4, 0, 5, 7, 2, 6]].reshape(2, 4), ("model", "data"))
RESIDENCY = pytest.mark.parametrize("resident", [True, False])


def images(count=32):
    pixels = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
    return Dataset.from_tensor_slices({"image": pixels, "label": np.arange(count)})


def distort(key, example):
    example = augment.random_flip_left_right(key, augment.random_crop(key, example, (12, 12)))
    return augment.per_image_standardization(example)


@pytest.mark.slow(keep=8)
@RESIDENCY
@pytest.mark.parametrize("sharding", [None, mesh(1), mesh(8)])
@pytest.mark.parametrize("size", [8, 24, 200])
def test_examples_and_keys_do_not_depend_on_placement_or_batch_size(resident, sharding, size):
    ds = numbers(75).shuffle(seed=0).repeat(2).random_map(with_key, seed=1)
    expected = values(ds.iterator(3))
    ds = ds.batch(size, pad_remainder=True).prefetch_to_device(sharding, resident=resident)
    found = [
        {"id": id_, "key": key}
        for batch in values(ds.iterator(3))
        for id_, key, valid in zip(batch["id"], batch["key"], batch["valid"], strict=True)
        if valid
    ]
    assert found == expected


@pytest.mark.slow(keep=3)
@RESIDENCY
@pytest.mark.parametrize(
    "sharding",
    [
        jax.sharding.make_single_device_sharding(jax.devices()[5]),
        NamedSharding(jax.make_mesh((8,), ("data",)), P("data")),
        NamedSharding(GRID, P("data")),
        NamedSharding(GRID, P(("data", "model"))),
        NamedSharding(GRID, P("data", "model")),
        NamedSharding(GRID, P()),
    ],
)
def test_any_sharding_gets_the_same_pixels(sharding, resident):
    ds = images().random_map(distort, seed=0).batch(16)
    placed = ds.prefetch_to_device(sharding, resident=resident)
    for found, expected in zip(placed.iterator(), ds.iterator(), strict=True):
        assert found["image"].sharding.is_equivalent_to(sharding, 4)
        assert found["label"].devices() == sharding.device_set
        np.testing.assert_allclose(found["image"], expected["image"], atol=1e-5)


@RESIDENCY
def test_a_sharding_for_each_field(resident):
    wanted = {"image": NamedSharding(GRID, P("data")), "label": jax.devices()[2]}
    ds = images(5).batch(8, pad_remainder=True).enumerate()
    step, batch = ds.prefetch_to_device((GRID.devices[0, 0], wanted), resident=resident)[0]
    assert step.devices() == {GRID.devices[0, 0]}
    assert batch["image"].sharding == batch["valid"].sharding == wanted["image"]
    assert batch["label"].devices() == {jax.devices()[2]}


def test_scalars_are_replicated_and_accumulation_splits_the_second_axis():
    sharding = NamedSharding(mesh(), P(None, "data"))
    step, batch = next(iter(numbers(32).batch(8).batch(2).enumerate().prefetch_to_device(sharding)))
    assert step.sharding.is_fully_replicated
    assert batch.addressable_shards[1].data.tolist() == [[1], [9]]


def test_a_map_across_rows_sees_the_whole_batch():
    ds = numbers(32).batch(16).map(lambda x: x[::-1] + x.sum()).prefetch_to_device(mesh())
    assert values(ds) == [(x[::-1] + x.sum()).tolist() for x in np.arange(32).reshape(2, 16)]


def test_it_works_under_a_current_mesh_or_device():
    explicit = jax.make_mesh((8,), ("data",))
    ds = numbers(8).random_map(with_key, seed=0).batch(8)
    with jax.set_mesh(explicit):
        sharded = next(ds.prefetch_to_device(explicit).iterator())
        assert values([ds[0]]) == values([sharded])
    with jax.default_device(jax.devices()[4]):
        assert next(ds.iterator())["id"].devices() == {jax.devices()[4]}


@RESIDENCY
def test_each_device_augments_its_own_rows(resident, programs):
    ds = images(64).random_map(distort, seed=0).batch(64)
    list(ds.prefetch_to_device(mesh(), resident=resident))
    (text,) = programs
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)
    assert "f32[8,12,12,3]" in text
    assert "64,12,12,3]" not in text


def test_a_last_batch_that_devices_cannot_divide_is_refused_at_iter():
    ds = numbers(100).map(jnp.negative).batch(16)
    with pytest.raises(ValueError, match=r"size 4, which 8 devices.*drop_remainder.*pad_remainder"):
        iter(ds.prefetch_to_device(mesh()))
    assert len(list(ds.prefetch_to_device(mesh(4)))) == 7
    assert len(list(ds.take(6).prefetch_to_device(mesh()))) == 6


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        (P("data"), "NamedSharding"),
        (GRID, "which of them"),
        (2, "size=2"),
        (jax.devices(), "Mesh"),
        ({"image": mesh()}, "none for field 'label'"),
        ({"image": mesh(), "labels": mesh()}, "'labels'"),
    ],
)
def test_bad_shardings(sharding, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(images().batch(8).prefetch_to_device(sharding))
