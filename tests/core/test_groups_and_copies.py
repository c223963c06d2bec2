"""`batch_by` and `repeat_each`."""

import collections
import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata as jd


def listed(ds):
    return [jax.tree.map(lambda leaf: leaf.tolist(), x) for x in ds.as_numpy_iterator()]


def in_buckets(order, groups, size):
    """The full batches in order, and the others."""
    waiting, full = collections.defaultdict(list), []
    for record in order:
        waiting[groups[record]].append(record)
        if len(waiting[groups[record]]) == size:
            full.append(waiting.pop(groups[record]))
    return full, sorted(waiting.values())


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(-1, 3), min_size=3, max_size=30), st.integers(1, 5), st.integers(1, 2))
def test_batches_are_those_of_buckets_in_every_repetition(groups, size, copies):
    def rows():  # Anew each time, since a pass moves a Dataset on to its next epoch.
        return jd.Dataset.range(len(groups)).skip(1).shuffle(seed=0).repeat_each(copies)

    def batched(**options):
        return rows().batch_by(groups, size, **options)

    order, count, batches = listed(rows().repeat(2)), len(rows()), len(batched())
    found = listed(batched().repeat(2))
    assert len(found) == 2 * batches
    for n in range(2):
        full, rest = in_buckets(order[n * count :][:count], groups, size)
        own = found[n * batches :][:batches]
        assert [batch for batch in own if len(batch) == size] == full
        assert sorted(batch for batch in own if len(batch) < size) == rest
    dropped, padded = (
        listed(batched(**{f"{x}_remainder": True}).repeat(2)) for x in ("drop", "pad")
    )
    assert dropped == [batch for batch in found if len(batch) == size]
    assert [[*itertools.compress(*pair)] for pair in padded] == found
    negated = listed(batched().map(np.negative, host=True).repeat(2))
    assert negated == [[-n for n in batch] for batch in found]


class Recordings(jd.Source):
    def __init__(self, lengths):
        self.lengths, self.asked = lengths, []

    def __len__(self):
        return len(self.lengths)

    def read(self, indices):
        self.asked += indices.tolist()
        return {"audio": [np.ones(n, np.float32) for n in self.lengths[indices]], "row": indices}


def speech(source, seed=None):
    bands = np.digitize(source.lengths, [4, 8], right=True)
    shapes = [{"audio": [n]} for n in (4, 8, 12)]
    rows = jd.Dataset.from_source(source).shuffle(seed=seed)
    return rows.batch_by(bands, 4, pad_remainder=True, padded_shapes=shapes, padding_values=0)


@pytest.mark.slow
def test_bands_of_lengths_compile_once_each_on_a_mesh(programs):
    source = Recordings(np.arange(50) % 12 + 1)
    ds = speech(source, 0)
    assert ds.element_spec["audio"].shape == (4, None)
    ds = ds.map(lambda x: x | {"sum": x["audio"].sum(1)})
    batches = list(ds.prefetch_to_device(jax.sharding.Mesh(jax.devices()[:2], "data")))
    assert (len(batches), len(programs)) == (len(ds), 3)
    for x in batches:
        assert x["sum"].tolist() == source.lengths[x["row"]].tolist()
        assert x["audio"].shape[1] - 4 < x["sum"].min()
    assert sorted(np.concatenate([x["row"][x["valid"]] for x in batches])) == list(range(50))


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.map(lambda x: x + 1).repeat()])
def test_a_short_batch_that_a_mesh_cannot_divide_is_refused_at_the_start(after):
    def started(groups, **options):
        ds = jd.Dataset.range(12).shuffle(seed=0).batch_by(groups, 4, **options)
        with iter(after(ds).prefetch_to_device(jax.sharding.Mesh(jax.devices()[:2], "x"))) as it:
            return next(it)

    with pytest.raises(ValueError, match=r"size [13], which 2 devices cannot divide"):
        started(np.arange(12) < 3)
    assert len(started(np.arange(12) < 3, drop_remainder=True)) == 4
    assert len(started(np.arange(12) < 2)) == 4


@pytest.mark.slow
def test_a_scan_meets_every_row_once():
    ds = jd.Dataset.range(12).shuffle(seed=0).batch_by(np.arange(12) < 5, 3).repeat(2)
    total, sizes = jd.scan(lambda total, x: (total + (3**x).sum(), len(x)), 0, ds)
    assert (total, sorted(sizes.tolist())) == (3**12 - 1, [1, 1, 2, 2] + [3] * 6)


def test_a_late_resume_reads_only_what_comes_next_and_takes_the_states_seed():
    source = Recordings(np.arange(5000) % 12 + 1)
    with speech(source).repeat().skip(10**9).as_numpy_iterator() as first:
        next(first)
        state, expected = json.dumps(first.get_state()), next(first)
    source.asked.clear()
    with speech(source).repeat().skip(10**9).as_numpy_iterator() as second:
        second.set_state(json.loads(state))
        jax.tree.map(np.testing.assert_array_equal, next(second), expected)
    assert len(source.asked) < 500
    with pytest.raises(ValueError, match="batch_by"):
        iter(speech(Recordings(source.lengths[::-1])).repeat().skip(10**9)).set_state(
            json.loads(state)
        )


def test_aspect_ratios_are_drawn_and_explained():
    images = [np.full((6, 8, 3) if n % 2 else (8, 6, 3), n, np.uint8) for n in range(9)]
    ds = jd.Dataset.from_tensor_slices({"image": images}).shuffle(seed=0)
    ds = ds.random_map(jd.augment.random_flip_left_right, seed=0).batch_by(np.arange(9) % 2, 2)
    assert {x["image"].shape[:3] for x in ds} == {(2, 6, 8), (2, 8, 6), (1, 8, 6)}
    assert "batch_by(2)" in ds.explain()
    assert jd.show_examples(ds, 9).width > 600


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda ds: ds.repeat(), "before repeat"),
        (lambda ds: ds.shuffle(seed=0).take(4), "other records in each epoch"),
        (lambda ds: ds.shuffle(seed=0, reshuffle_each_iteration=False).cache(), "cannot tell"),
        (lambda ds: ds.concatenate(ds), "each of the 12 records"),
        (lambda ds: ds.filter(lambda n: n > 1), "indexed"),
    ],
)
def test_groups_that_would_not_fit_the_rows_are_refused(before, message):
    with pytest.raises((TypeError, ValueError), match=message):
        before(jd.Dataset.range(6)).batch_by([0, 1] * 3, 2)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("stream", [False, True])
def test_copies_have_their_own_keys_and_resume_anywhere(stream):
    ds = jd.Dataset.range(4).shuffle(seed=0).repeat(2)
    ds = (ds.take_while(lambda _: True) if stream else ds).repeat_each(3)
    ds = ds.random_map(lambda rng, n: (n, rng.random()), seed=0, host=True)
    records, draws = zip(*listed(ds), strict=True)
    assert (records[::3], len(set(draws))) == (records[2::3], 24)
    assert sorted(records[12:]) == sorted([*range(4)] * 3)
    with ds.as_numpy_iterator() as first:
        steps = [(json.dumps(first.get_state()), next(first)) for _ in range(24)]
    for number, (state, _) in enumerate(steps):
        with ds.as_numpy_iterator() as resumed:
            resumed.set_state(json.loads(state))
            assert list(resumed) == [element for _, element in steps[number:]]


def test_a_later_shuffle_keeps_copies_within_their_repetition():
    found = listed(jd.Dataset.range(5).repeat().repeat_each(2).shuffle(seed=0).take(30))
    assert all(sorted(found[n : n + 10]) == sorted([*range(5)] * 2) for n in (0, 10, 20))


def test_copies_cannot_be_split_apart():
    with pytest.raises(ValueError, match="repeat_each"):
        jd.Dataset.range(8).repeat_each(2).split(0.5, 0.5, seed=0)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.shuffle(seed=1).repeat()])
def test_the_spec_of_a_map_of_batches_allows_for_a_rare_group(host, after):
    rare = np.arange(200) == 37
    ds = jd.Dataset.from_source(Recordings(np.where(rare, 5, 3)))["audio"]
    ds = after(ds.batch_by(rare, 2, pad_remainder=True))
    spec = ds.map(lambda audio, valid: (audio.T * 2, valid), host=host).element_spec
    assert [field.shape for field in spec] == [(None, 2), (2,)]
