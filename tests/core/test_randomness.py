"""Randomness that repeats, weak shuffles and leaking splits."""

import collections
import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from recipes import numbers, values, with_key

import jaxdata as jd
from jaxdata import Dataset


def drawn(count=20):
    return numbers(count).shuffle(seed=0).random_map(with_key, seed=1).batch(count)


def order(ds, epoch=0):
    return np.concatenate(list(ds.batch(500).iterator(epoch))).tolist()


def test_each_pass_differs_and_a_rerun_repeats_them_all():
    first, second = drawn(), drawn()
    passes = [values(first)[0] for _ in range(3)]
    assert passes == [values(second)[0] for _ in range(3)]
    assert len({tuple(batch["id"]) for batch in passes}) == 3
    assert len({tuple(key) for batch in passes for key in batch["key"]}) == 60
    assert passes == [values(first.iterator(epoch))[0] for epoch in range(3)]


def test_looking_at_a_dataset_leaves_its_epoch_alone():
    ds = drawn()
    len(ds), repr(ds), ds.element_spec, ds[0], ds.explain(), list(ds.iterator(5))
    assert values(ds) == values(drawn())


def test_derived_datasets_share_the_counter():
    shuffled = numbers(20).shuffle(seed=0)
    assert [values(shuffled.batch(20))[0] for _ in range(2)] == [order(shuffled, e) for e in (0, 1)]


def test_zipped_shuffles_with_one_seed_stay_aligned():
    ahead = numbers(50).shuffle(seed=3)
    list(ahead)
    pairs = values(Dataset.zip(ahead, numbers(50).shuffle(seed=3)))
    assert all(a == b for a, b in pairs)


@pytest.mark.parametrize("threads", [1, 7])
def test_identical_examples_get_different_draws_on_any_number_of_threads(threads):
    def noise(threads):
        ds = Dataset.from_tensors(0.0).repeat(64)
        ds = ds.random_map(
            lambda rng, x: rng.random(), seed=0, host=True, num_parallel_calls=threads
        )
        return list(jd.as_numpy(ds))

    assert len(set(noise(threads))) == 64
    assert noise(threads) == noise(2)


def test_two_random_maps_and_two_shards_with_one_seed_draw_apart():
    twice = numbers(8).random_map(with_key, seed=0).random_map(with_key, seed=0)
    assert all(e["key"] != e["id"]["key"] for e in values(twice))
    shards = [values(numbers(8).shard(2, i).random_map(with_key, seed=0)["key"]) for i in (0, 1)]
    assert not set(map(tuple, shards[0])) & set(map(tuple, shards[1]))


def test_seeds_and_epochs_do_not_trade():
    a, b = order(numbers(2000).shuffle(seed=0), 1), order(numbers(2000).shuffle(seed=1), 0)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.1


def test_a_key_is_a_seed_and_no_seed_is_fresh():
    seeds = [42, np.int32(42), jax.random.key(42), jax.random.PRNGKey(42)]
    assert len({tuple(order(numbers(30).shuffle(seed=seed))) for seed in seeds}) == 1
    assert order(numbers(30).shuffle()) != order(numbers(30).shuffle())


@pytest.mark.parametrize("count", [3, None])
def test_a_repetition_does_not_depend_on_the_count(count):
    assert values(drawn().repeat(count).take(2)) == values(drawn().repeat(2))


@pytest.mark.parametrize("length", [10, 1500])
@pytest.mark.parametrize("shuffle_first", [True, False])
def test_each_repetition_is_a_permutation_of_its_own(length, shuffle_first):
    ds = numbers(length)
    ds = ds.shuffle(seed=0).repeat(3) if shuffle_first else ds.repeat(3).shuffle(seed=0)
    rounds = np.reshape(order(ds), (3, length))
    assert (np.sort(rounds) == np.arange(length)).all()
    assert len(set(map(tuple, rounds))) == 3


def test_reshuffling_can_be_turned_off():
    ds = numbers(30).shuffle(seed=0, reshuffle_each_iteration=False)
    assert order(ds, 0) == order(ds, 1) != list(range(30))


def test_numpy_random_in_a_device_map_is_refused():
    with pytest.raises(ValueError, match="random_map"):
        list(numbers(3).map(lambda x: x + np.random.rand()))


def test_a_small_buffer_still_mixes_sorted_classes():
    labels = Dataset.from_tensor_slices(np.repeat(np.arange(10), 1000))
    assert len(set(labels.shuffle(100, seed=0).batch(128)[0].tolist())) == 10


def test_all_orders_of_five_come_evenly():
    ds = numbers(5).shuffle(seed=0).repeat(12_000).batch(5)
    counts = collections.Counter(tuple(row.tolist()) for row in jd.as_numpy(ds))
    assert set(counts) == set(itertools.permutations(range(5)))
    # The 99.9th percentile of chi-square with 119 degrees of freedom.
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 173


def test_long_permutations_put_neighbours_anywhere():
    length, epochs = 1025, 6400
    ds = Dataset.range(length).shuffle(seed=0).take(2).repeat(epochs).batch(2 * epochs)
    pairs = next(ds.as_numpy_iterator()).reshape(epochs, 2) * 8 // length
    counts = np.bincount(pairs @ [8, 1], minlength=64)
    assert ((counts - 100) ** 2 / 100).sum() < 104  # The same, with 63 degrees.


def test_a_billion_numbers_shuffle_with_no_table():
    tracemalloc.start()
    first = next(Dataset.range(10**9).shuffle(seed=0).batch(128).as_numpy_iterator())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(first)) == 128
    assert first.max() > 9 * 10**8
    assert peak < 10**8


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("shuffled", [False, True])
def test_split_never_overlaps_or_changes_members(seed, shuffled):
    ds = numbers(100).shuffle(seed=1) if shuffled else numbers(100)
    train, test = ds.split(0.8, 0.2, seed=seed)
    members = set(order(train))
    assert len(members) == 80
    for epoch in range(3):
        assert set(order(train, epoch)) == members
        assert set(order(test, epoch)) == set(range(100)) - members
    assert (order(train, 0) != order(train, 1)) == shuffled
    assert (members == set(range(80))) == (seed is None and not shuffled)
