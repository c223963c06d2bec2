"""A restore reads again a bounded amount, however late in the run it is."""

import itertools
import json
import random

import numpy as np
import pytest
from stream_chains import plain, run

import jaxdata as jd
from jaxdata import Dataset
from jaxdata._iterator import streams
from jaxdata._verbs import rereading, shuffle

pytestmark = pytest.mark.filterwarnings("ignore:ignore_errors left out", "ignore:.* has run out")


class Counted(jd.Source):
    def __init__(self):
        self.reads = []

    def __len__(self):
        return 10**7

    def read(self, indices):
        self.reads.append(len(indices))
        return indices


def buckets(ds, rare=(3, 900, 2001)):
    ds = ds.bucket_by_sequence_length(lambda x: int(x in rare), [1], [20, 8], no_padding=True)
    return ds.unbatch()


def one_long_inner(ds):
    def inner(row):
        return Dataset.from_tensor_slices(row).repeat(1 if row[0] else None)

    return ds.batch(20).interleave(inner, 2, 20).filter(lambda x: x >= 20, host=True)


def stream(ds):
    return ds.batch(10).unbatch()


RECIPES = {
    "a rare bucket": buckets,
    "a shuffle": lambda ds: stream(ds).shuffle(100, seed=0),
    "a rare bucket of a shuffle": lambda ds: buckets(stream(ds).shuffle(20, seed=0)),
    "a shuffle of a rare bucket": lambda ds: buckets(ds).shuffle(20, seed=0),
    "rare buckets of rare buckets": lambda ds: buckets(buckets(ds), rare=(7, 1500)),
    "a long inner Dataset of a stream": lambda ds: one_long_inner(stream(ds)),
    "a rare filter in a mixture": lambda ds: Dataset.sample_from_datasets(
        [stream(ds), ds.filter(lambda x: x % 50 == 0, host=True)], [1, 2e-3], seed=0
    ),
    "a finished part of a mixture": lambda ds: Dataset.sample_from_datasets(
        [stream(ds), buckets(ds.take(300))], seed=0
    ),
}


def read_by_restore(recipe, position):
    with recipe(Dataset.from_source(Counted())).batch(100).as_numpy_iterator() as unbroken:
        for _ in range(position // 100):
            next(unbroken)
        state, expected = json.dumps(unbroken.get_state()), plain(itertools.islice(unbroken, 2))
    source = Counted()
    with recipe(Dataset.from_source(source)).batch(100).as_numpy_iterator() as resumed:
        resumed.set_state(json.loads(state))
        assert plain(itertools.islice(resumed, 2)) == expected
    return sum(source.reads)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_late_restore_reads_little(name, monkeypatch):
    for module in (rereading, streams):  # So that a short run is long beside what is read ahead.
        monkeypatch.setattr(module, "BLOCK_ROWS", 8)
    assert read_by_restore(RECIPES[name], 8000) < 5000


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(10))
def test_every_gap_may_be_passed_over(seed, monkeypatch):
    """With the least gap at 0. Some starts count as slow, so that a gap is read or read in part."""
    rng = random.Random(seed)
    monkeypatch.setattr(rereading, "BLOCK_ROWS", 0)
    monkeypatch.setattr(shuffle.BufferedShuffle, "rereads", 0)
    monkeypatch.setattr(rereading, "_QUICK_SECONDS", rng.choice([0, 60]))
    ds = Dataset.range(rng.randint(20, 40))
    for _ in range(rng.randint(1, 3)):
        n, drop = rng.randint(4, 9), rng.random() < 0.3
        ds = rng.choice([ds, ds, ds.shuffle(3, seed=seed), ds.repeat(2)])
        if rng.random() < 0.5:
            ds = ds.bucket_by_sequence_length(
                lambda x, n=n: x % n, [1, 2], [4, 3, 2], no_padding=True, drop_remainder=drop
            ).unbatch()
        else:
            ds = ds.interleave(lambda x, n=n: Dataset.range(x, x + (x % 2 if x % n else 7)), 3)
    ds = ds.skip(rng.randint(0, 20), allow_overlap=True).take(25)
    elements, states = run(ds.as_numpy_iterator())
    for position in range(0, len(states), 2):
        iterator = ds.as_numpy_iterator()
        iterator.set_state(json.loads(states[position]))
        assert run(iterator) == (elements[position:], states[position:])


def test_a_restore_runs_a_generator_once(monkeypatch):
    monkeypatch.setattr(rereading, "BLOCK_ROWS", 0)
    calls = []
    ds = Dataset.from_generator(
        lambda: calls.append(0) or range(300), output_signature=np.zeros((), np.int64)
    )
    ds = buckets(ds).batch(10)
    with ds.as_numpy_iterator() as unbroken:
        for _ in range(25):
            next(unbroken)
        state, rest = unbroken.get_state(), plain(unbroken)
    calls.clear()
    resumed = ds.as_numpy_iterator()
    resumed.set_state(state)
    assert plain(resumed) == rest
    assert len(calls) == 1
