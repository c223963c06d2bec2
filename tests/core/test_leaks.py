"""Parts and shards share no example, in any epoch or copy of a program, or they are refused."""

import functools
import itertools
import random

import jax
import numpy as np
import pytest

import jaxdata as jd
from jaxdata import Dataset as D

N = 24
pytestmark = pytest.mark.filterwarnings("ignore:.*(frozen|run out)")


def ids(ds, epoch=0):
    """The examples in one epoch. Each is a number, which windows and batches hold many of."""
    for stage in ds._stage.walk():
        if stage.randomness:
            stage.randomness.next_epoch = epoch
    return [int(n) for element in jd.as_numpy(ds) for n in np.ravel(element)]


def data():
    return D.from_tensor_slices(np.arange(N))


def windows(size=4, stride=1, rows=60):
    return D.from_windows(np.arange(rows), size, stride)


def windows_of(rows):
    return D.from_windows(rows, 4)


def kept(ds):
    return ds.filter(lambda _: True, host=True)


def mixed(ds, seed=0):
    return D.sample_from_datasets([ds.take(9), ds.skip(9)], seed=seed)


def one(x):
    return D.from_tensors(x)


def coin(ds, seed=0):
    tossed = ds.random_map(lambda rng, x: (x, rng.random()), seed=seed, host=True)
    return tossed.filter(lambda _, p: p < 0.7, host=True).map(lambda x, _: x, host=True)


def noisy():
    return data().random_map(lambda key, x: {"id": x, "noise": jax.random.uniform(key)}, seed=0)


def halved(x):
    return {"id": x["id"], "half": x["noise"] / 2}


DRIFTING = {
    "shuffle": lambda: data().shuffle(seed=0),
    "no seed": lambda: data().shuffle(reshuffle_each_iteration=False),
    "no seed, cached": lambda: data().shuffle().cache(),
    "far above": lambda: data().shuffle(seed=0).take(20).map(abs).batch(2).prefetch(),
    "repeat(1)": lambda: data().shuffle(seed=0).repeat(1),
    "sample": lambda: data().sample(np.ones(N), seed=0),
    "mixture": lambda: mixed(data()),
    "zip": lambda: D.zip(D.range(N), data().shuffle(seed=0)),
    "concatenate": lambda: data().concatenate(data().shuffle(seed=0)),
    "buffer": lambda: D.from_generator(lambda: range(N)).shuffle(8, seed=0),
    "random filter": lambda: coin(data()),
    "traced random filter": lambda: noisy().filter(lambda x: x["noise"] < 0.7),
    "computed from a draw": lambda: noisy().map(halved).take(20).filter(lambda x: x["half"] < 0.3),
    "the first of two filters": lambda: (
        noisy().filter(lambda x: x["noise"] < 0.7).filter(lambda x: x["id"] > 0)
    ),
    "inner shuffle": lambda: D.range(2).flat_map(lambda _: data().shuffle(seed=0)),
    "inner, cached": lambda: D.range(2).flat_map(lambda _: data().shuffle()).cache(),
    "loaded": lambda: jd.load("fashion_mnist_sample", "test[:10%]").shuffle(seed=0),
}


@pytest.mark.parametrize("name", DRIFTING)
def test_an_order_that_changes_is_not_divided(name):
    ds = DRIFTING[name]()
    cuts = [functools.partial(ds.shard, 2, 0), functools.partial(ds.skip, 3)]
    if ds.cardinality() >= 0:
        cuts.append(functools.partial(ds.select, [0, 1]))
    for cut in cuts:
        with pytest.raises(ValueError, match="overlap"):
            cut()
        cut(allow_overlap=True)
    ds.take(3).skip(0).shard(1, 0)


def test_a_refusal_shows_the_corrected_line(tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    stream = D.from_generator(lambda: range(N))
    for build, line in [
        (lambda: data().shuffle(seed=7).repeat().shard(4, 1), "ds.shard(4, 1).shuffle(seed=7)"),
        (lambda: stream.shuffle(8).shard(2, 0), "ds.shard(2, 0).shuffle(8)"),
        (lambda: data().shuffle().skip(4), "ds.split(0.8, 0.2, seed=0)"),
        (lambda: data().shuffle().split(0.5, 0.5), "ds.split(0.5, 0.5, seed=0)"),
        (lambda: windows().split(0.5, 0.5, seed=0), "ds.split(0.5, 0.5),"),
        (lambda: D.list_files(tmp_path / "*").shard(2, 0), "shuffle=False).shard(2, 0).shuffle()"),
        (lambda: mixed(data()).shard(2, 0), "[part.shard(2, 0) for part in parts]"),
    ]:
        with pytest.raises(ValueError, match="allow_overlap") as caught:
            build()
        assert line in str(caught.value)


def test_inner_datasets_that_cannot_be_seen_ahead_are_checked_when_they_are_made():
    once = iter(range(2))
    late = D.range(2).flat_map(lambda n: data().shuffle(seed=0) if n else data())
    for ds in late, D.from_generator(lambda: once).flat_map(lambda _: data().shuffle(seed=0)):
        shard = ds.shard(2, 0)
        with pytest.raises(ValueError, match="overlap"):
            list(shard)


def test_right_chains_stay_legal():
    shuffled = data().shuffle(seed=0)
    for repeated in shuffled.repeat(), data().repeat().shuffle(seed=0), kept(shuffled).repeat(3):
        assert ids(repeated.skip(30).take(9)) == ids(repeated.take(39))[30:]
    endless = D.sample_from_datasets([shuffled.repeat(), data().repeat()], seed=0).batch(2)
    assert ids(endless.skip(30).take(9)) == ids(endless.take(39))[60:]
    for fixed in [
        data().shuffle(seed=0, reshuffle_each_iteration=False),
        data().random_map(lambda _, x: x, host=True),
        data().flat_map(lambda x: one(x).shuffle()),
        noisy().filter(lambda x: x["id"] >= 0)["id"],
        noisy().map(halved).filter(lambda x: x["id"] >= 0).filter(lambda x: x["id"] < N)["id"],
        data().split(1.0, seed=3)[0],
    ]:
        assert sorted(ids(fixed.shard(2, 0), 0) + ids(fixed.shard(2, 1), 1)) == list(range(N))
    assert ids(data().repeat(2).shard(5, 0)) == [n % N for n in range(0, 2 * N, 5)]


def test_weights_never_miss_their_elements():
    for ds in data().shuffle(seed=0), data().shuffle(seed=0).repeat(2), mixed(data()):
        with pytest.raises(ValueError, match="Sample first"):
            ds.sample(np.arange(len(ds)))


def joined(*parts):
    return functools.reduce(D.concatenate, parts)


def summed(*parts):
    return D.zip(*parts).map(lambda *xs: np.stack(xs), host=True)


SHARING = {
    "no seed": lambda ds: ds.shuffle(),
    "repeat": lambda ds: ds.repeat(2),
    "cached repeat": lambda ds: ds.repeat(2).cache(),
    "cached stream": lambda ds: kept(ds.repeat(2)).cache(),
    "sample": lambda ds: ds.sample(np.ones(N), seed=0),
    "generated": lambda _: D.from_generator(lambda: range(N)).cache().repeat(2),
    "select": lambda ds: ds.select([*range(N), *range(N)]),
    "with copies": lambda ds: joined(ds, ds.map(abs)),
    "with a rare class": lambda ds: joined(ds, kept(ds).take(5).cache()),
    "with itself, shifted": lambda ds: summed(ds, ds.skip(1)),
    "read twice": lambda _: joined(*(jd.load("fashion_mnist_sample", "test") for _ in "ab")),
    "a split named twice": lambda _: jd.load("fashion_mnist_sample", "test[:9]+test[:9]"),
    "slices that meet": lambda _: joined(
        *jd.load("fashion_mnist_sample", ["test[:9]", "test[1:10]"])
    ),
    "folds of windows": lambda _: joined(*windows().split(0.5, 0.5, allow_overlap=True)[::-1]),
    "inner copies": lambda ds: ds.flat_map(lambda x: one(x).repeat(2)).cache(),
    "generated windows": lambda _: (
        D.from_generator(lambda: [np.arange(9)]).flat_map(windows_of).shuffle(9, 0, False).cache()
    ),
    "shuffled windows": lambda _: windows().shuffle(seed=0),
    "too many to compare": lambda _: D.range(10**12).repeat(2),
}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", SHARING)
def test_a_split_that_could_share_an_example_is_refused(name, seed):
    ds = SHARING[name](data())
    with pytest.raises(ValueError, match="share examples"):
        ds.split(0.5, 0.5, seed=seed)
    assert sum(map(len, ds.split(0.5, 0.5, seed=seed, allow_overlap=True))) == len(ds)


APART = {
    "folds": lambda ds: joined(*ds.split(0.25, 0.5, 0.25, seed=1)[::2]),
    "folds of a stream": lambda ds: joined(*kept(ds).cache().split(0.5, 0.5)[::-1]),
    "views": lambda ds: summed(*[ds.shuffle(seed=0)] * 2),
    "views of a stream": lambda ds: summed(*[kept(ds)] * 2).cache(),
    "two sources": lambda ds: joined(ds, D.from_tensor_slices(np.arange(N) + N)),
    "two ranges": lambda _: joined(D.range(N), D.range(N).map(lambda i: i + N)),
    "cached mixture": lambda ds: mixed(ds).cache(),
    "windows side by side": lambda _: windows(4, 4),
    "windows far apart": lambda _: windows().select([40, 0, 20, 4]),
}


@pytest.mark.parametrize("name", APART)
def test_a_split_that_shares_nothing_is_legal_and_whole(name):
    ds = APART[name](data())
    first, second = ds.split(0.5, 0.5, seed=0)
    assert not set(ids(first, 0)) & set(ids(second, 1))
    assert sorted(ids(first) + ids(second)) == sorted(ids(ds))


def test_loaded_slices_and_huge_folds_are_split():
    halves = jd.load("fashion_mnist_sample", ["test[9:20]", "test[:9]+train[:20]"])
    for ds in joined(*halves), jd.load("fashion_mnist_sample", "test[:10]+test[:10]+test[10:30]"):
        assert [len(part) for part in ds.split(0.5, 0.5)] == [20, 20]
    huge = D.range(10**12)
    folds = huge.split(0.25, 0.5, 0.25, seed=0)
    assert len(joined(folds[0], folds[2]).split(0.5, 0.5, seed=1)[0]) == 25 * 10**10
    assert [ids(part) for part in huge.select([5, 5, 7, 7]).split(0.5, 0.5)] == [[5, 5], [7, 7]]


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (7, 1), (7, 3), (6, 3), (4, 4), (3, 5)])
def test_a_split_of_windows_leaves_the_least_gap(size, stride):
    parts = windows(size, stride, 200).split(0.6, 0, 0.2, 0.2)
    rows = [ids(part) for part in parts if len(part)]
    assert rows[0][0] == 0
    assert rows[-1][-1] == ids(windows(size, stride, 200))[-1]
    assert all(0 < after[0] - before[-1] <= stride for before, after in itertools.pairwise(rows))


def test_the_gap_follows_the_windows_through_a_recipe():
    series = D.from_tensor_slices(np.arange(120).reshape(3, 40))
    for ds in [
        windows().batch(2, drop_remainder=True),
        kept(windows()).cache(),
        series.flat_map(windows_of).cache(),
    ]:
        first, second = ds.split(0.5, 0.5)
        assert 0 < min(ids(second)) - max(ids(first)) < 4
    two = joined(windows(), D.from_windows(np.arange(60, 120), 4))
    assert [len(part) for part in two.split(0.5, 0.5)] == [57, 57]
    long = D.from_windows(np.broadcast_to(0, 10**10 + 9), 10)
    assert [len(part) for part in long.split(0.5, 0.5)] == [5 * 10**9, 5 * 10**9 - 9]
    with pytest.raises(ValueError, match="larger fraction"):
        windows(30).split(0.8, 0.2)


def _links(rng):
    """Steps that keep each element a number or an array of them, which name its examples."""
    seed, n = rng.choice([None, 1, 1, 2]), rng.randint(2, 4)
    return [
        lambda ds: ds.shuffle(8, seed),
        lambda ds: ds.shuffle(8, seed, False),
        lambda ds: ds.shuffle(8, n, False),
        lambda ds: ds.take(7 * n),
        lambda ds: ds.skip(n),
        lambda ds: ds.shard(2, n % 2),
        lambda ds: ds.split(0.8, 0.2, seed=seed)[0],
        lambda ds: ds.repeat(n - 1),
        lambda ds: ds.select(np.arange(len(ds)) * n % len(ds)),
        lambda ds: ds.sample(np.ones(len(ds)), seed=seed),
        lambda ds: ds.batch(2, drop_remainder=True),
        lambda ds: ds.cache(),
        lambda ds: kept(ds).cache(),
        kept,
        lambda ds: coin(ds, seed),
        lambda ds: mixed(ds, seed),
        lambda ds: joined(ds.skip(n), ds.take(n + (seed == 2))),
        lambda ds: summed(ds, ds.skip(n % 2)),
        lambda ds: ds.batch(4).interleave(lambda x: D.from_tensor_slices(x), 2),
        lambda ds: ds.batch(4).flat_map(lambda x: D.from_tensor_slices(x).shuffle(seed=seed)),
    ]


def _chain(number):
    """Each call builds the chain afresh, as another process would."""
    rng = random.Random(number)
    ds = rng.choice(
        [
            lambda: D.range(40),
            lambda: D.from_tensor_slices(np.arange(40)),
            lambda: D.from_generator(lambda: range(40)),
            lambda: windows(3, 1 + number % 3, 120),
        ]
    )()
    for _ in range(rng.randint(0, 4)):
        try:
            longer = rng.choice(_links(rng))(ds)
            longer[0]  # Behind a generator, an inner dataset is refused when it is made.
            ds = longer
        except (ValueError, TypeError, IndexError):  # Some steps are refused, or leave nothing.
            continue
    return ds


CUTS = {
    "shard": lambda ds, **options: [ds.shard(2, i, **options) for i in range(2)],
    "skip": lambda ds, **options: [ds.take(5), ds.skip(5, **options)],
    "select": lambda ds, **options: [ds.select(i, **options) for i in ([0, 2], [1, 3])],
    "split": lambda ds, **options: ds.split(0.5, 0.5, **options),
    "random split": lambda ds, **options: ds.split(0.5, 0.5, seed=0, **options),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*empty part")
def test_the_parts_of_random_chains_never_overlap():
    legal = refused = 0
    for number in range(70):
        ds = _chain(number)
        whole = ids(ds)  # After this, the inner datasets of a generator are known too.
        repeated = any("repeat" in stage.describe() for stage in ds._stage.walk())
        for name, cut in CUTS.items():
            if name not in ("shard", "skip") and ds.cardinality() < 4:
                continue
            try:
                here = cut(ds)
            except ValueError as error:
                assert "allow_overlap" in str(error), (number, name)  # noqa: PT017
                refused += 1
                continue
            # Where the recipe itself makes copies, only `split` promises to keep them together.
            copies = len(set(whole)) < len(whole)
            if name == "skip" and repeated and copies:
                continue
            legal += 1
            there = cut(_chain(number))
            first, second = ids(here[0], 0), ids(there[1], 1)
            assert sorted(first) == sorted(ids(there[0], 2)), (number, name)
            assert sorted(second) == sorted(ids(here[1], 0)), (number, name)
            assert (copies and "split" not in name) or not set(first) & set(second), (number, name)
    assert legal > 140
    assert refused > 35
