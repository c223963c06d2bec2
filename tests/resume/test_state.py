import json
import pathlib
import subprocess
import sys
import time
import warnings

import hypothesis
import jax
import numpy as np
import pytest
import resume_recipes
from hypothesis import strategies as st
from resume_recipes import RECIPES, D, documents, drawn, generated, keyed, plain, resumed

STORED = json.loads(pathlib.Path(__file__).with_name("version_1.json").read_text())


def record(it):
    """The elements, and the state before each and after the last, as JSON gives it back."""
    elements, states = [], [it.get_state()]
    for element in it:
        elements += plain([element])
        states.append(it.get_state())
    return elements, json.loads(json.dumps(states))


def after(ds, count):
    it = iter(ds)
    for _ in range(count):
        next(it)
    return it.get_state()


@pytest.mark.slow
def test_every_position_restores_in_a_new_process():
    saved, expected = [], []
    for name, recipe in RECIPES.items():
        elements, states = record(recipe().iterator(epoch=2))
        saved += [(name, state) for state in states]
        expected += [elements[position:] for position in range(len(states))]
    command = [sys.executable, resume_recipes.__file__]
    result = subprocess.run(command, input=json.dumps(saved), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == expected


@pytest.mark.parametrize("name", RECIPES)
def test_stored_states_of_version_1_still_restore(name):
    assert resumed(RECIPES[name](), STORED[name]["state"]) == STORED[name]["rest"]


def first_number(*element):
    return int(np.ravel(jax.tree.leaves(element)[0])[0])


def stirred(rng, *element):
    return first_number(*element) * 3 % 101 + int(rng.integers(5))


SOURCES = {
    "range": D.range,
    "arrays": lambda n: D.from_tensor_slices(np.arange(n)),
    "generator": generated,
    "packed": lambda n: documents().take(n).shuffle().pack(4).map(first_number, host=True),
}
VERBS = {
    "shuffle": lambda ds, n: ds.shuffle(n + 1),
    "shuffle_once": lambda ds, n: ds.shuffle(n, seed=n, reshuffle_each_iteration=False),
    "repeat": lambda ds, n: ds.repeat(2),
    "endless": lambda ds, n: ds.concatenate(D.range(1)).repeat().take(4 * n),
    "skip": lambda ds, n: ds.skip(n - 1, allow_overlap=True),
    "shard": lambda ds, n: ds.shard(2, n % 2, allow_overlap=True),
    "draw": lambda ds, n: ds.random_map(stirred, host=True),
    "batch": lambda ds, n: ds.batch(n).map(np.sum, host=True),
    "unbatch": lambda ds, n: ds.batch(n).unbatch(),
    "filter": lambda ds, n: ds.filter(lambda x: x % (n + 1) > 0, host=True),
    "concatenate": lambda ds, n: ds.concatenate(D.range(n).shuffle()),
    "zip": lambda ds, n: D.zip(ds, D.range(99).shuffle()).map(np.add, host=True),
    "mix": lambda ds, n: D.sample_from_datasets([ds, D.range(50, 50 + n)]),
    "interleave": lambda ds, n: ds.take(4).interleave(lambda x: D.range(x % 4).shuffle(), n, 1),
}
ENDINGS = {
    "none": lambda ds: ds,
    "short": lambda ds: ds.batch(3),
    "dropped": lambda ds: ds.batch(3, drop_remainder=True),
    "padded": lambda ds: ds.random_map(drawn, host=True).batch(3, pad_remainder=True),
    "nested": lambda ds: ds.batch(2, drop_remainder=True).batch(2).enumerate(),
}
CHAINS = st.lists(st.tuples(st.sampled_from(list(VERBS)), st.integers(1, 4)), max_size=3)
PROPERTY = hypothesis.settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)


def chained(ds, chain):
    for verb, number in chain:
        ds = VERBS[verb](ds, number)
    return ds


def resumed_in_numpy(ds, state):
    it = ds.as_numpy_iterator()
    it.set_state(state)
    return record(it)


@PROPERTY
@hypothesis.given(
    st.sampled_from(list(SOURCES)), st.integers(3, 8), CHAINS, st.sampled_from(list(ENDINGS))
)
def test_random_recipes_restore_at_every_position(source, length, chain, ending):
    def build():
        return ENDINGS[ending](chained(SOURCES[source](length), chain))

    with warnings.catch_warnings(action="ignore"):
        first, second = build(), build()
        first.as_numpy_iterator()
        elements, states = record(first.as_numpy_iterator())
        for position, state in enumerate(states):
            rest, later = resumed_in_numpy(second, state)
            assert rest == elements[position:]
            assert resumed_in_numpy(second, later[len(later) // 2])[0] == rest[len(later) // 2 :]


@PROPERTY
@hypothesis.given(
    st.sampled_from(["range", "generator"]),
    st.integers(3, 7),
    CHAINS.map(lambda chain: chain[:2]),
    st.sampled_from(list(ENDINGS)),
)
def test_a_changed_repeat_count_goes_on_rightly_or_is_refused(source, length, chain, ending):
    def build(count):
        return ENDINGS[ending](chained(SOURCES[source](length).shuffle(3).repeat(count), chain))

    with warnings.catch_warnings(action="ignore"):
        elements, states = record(build(2).as_numpy_iterator())
        assert resumed_in_numpy(build(2), states[0])[0] == elements
        for position, state in enumerate(states):
            longer = build(3)
            it = longer.as_numpy_iterator()
            try:
                it.set_state(state)
            except ValueError:
                continue
            whole, _ = resumed_in_numpy(longer, states[0])
            assert elements[:position] + plain(it) == whole


@pytest.mark.parametrize(
    "build",
    [
        lambda n: D.range(7).shuffle(seed=0).repeat(n).random_map(keyed, seed=0).batch(3),
        lambda n: D.range(7).repeat(n).shuffle(seed=0).batch(3, pad_remainder=True),
        lambda n: D.range(8).repeat(n).filter(lambda x: x > 0, host=True).batch(3),
        lambda n: generated(7).shuffle(3, seed=0).repeat(n).batch(3),
        lambda n: documents().repeat(n).pack(15),
    ],
)
def test_the_outermost_repeat_count_may_change_until_a_short_batch(build):
    _, states = record(iter(build(2)))
    assert resumed(build(3), states[4]) == plain(build(3))[4:]
    assert resumed(build(1), states[1]) == plain(build(1))[1:]
    it = iter(build(None))
    it.set_state(states[4])
    assert plain([next(it)]) == plain([build(None)[4]])
    with pytest.raises(ValueError, match=r"short or padded last batch of repeat\(2\)"):
        resumed(build(3), states[5])
    with pytest.raises(ValueError, match=r"only 3 elements|ends before the place"):
        resumed(build(1), states[4])


def test_the_state_counts_what_was_delivered_and_not_what_was_prefetched():
    ds = D.from_source(list(range(40))).batch(2).prefetch(8)
    it = iter(ds)
    for _ in range(3):
        next(it)
    while it.stats()["ready"] < 8:
        time.sleep(0.01)
    assert resumed(ds, it.get_state())[0] == [[6, 7]]


def test_a_plain_epoch_loop_goes_on_with_the_next_epoch():
    def build():
        return D.range(12).shuffle().random_map(keyed).batch(4)

    ds, restarted = build(), build()
    for _ in range(3):
        iter(ds)
    it = iter(ds)
    next(it)
    assert it.get_state()["epoch"] == 3
    assert resumed(restarted, it.get_state()) == plain(it)
    assert plain(restarted) == plain(ds) == plain(ds.iterator(epoch=4))


def test_restoring_reads_nothing_before_its_position():
    read = []
    ds = D.range(10**10).map(lambda x: read.append(int(x)) or x % 7, host=True).batch(2)
    it = iter(ds)
    it.set_state(ds.iterator(start=10**9).get_state())
    next(it)
    assert min(read) == 2 * 10**9
    assert len(json.dumps(it.get_state())) < 300


def test_functions_storage_and_placement_may_change():
    state = after(D.range(32).shuffle(seed=0).map(abs, host=True).batch(8), 1)
    ds = D.from_tensor_slices(np.arange(32)).shuffle(seed=0).map(lambda x: -x).batch(8)
    ds = ds.prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data"))
    assert resumed(ds, state) == plain(ds.iterator())[1:]


def test_a_running_iterator_can_go_back_and_leaves_others_alone():
    ds = D.range(20).shuffle()
    it, other = iter(ds), iter(ds)
    elements, states = record(it)
    expected = plain(ds.iterator(epoch=1))
    it.set_state(states[5])
    assert plain(it) == elements[5:]
    it.set_state(after(D.range(20).shuffle(), 0))
    assert plain(other) == expected


def base(length=20, seed=0):
    return D.range(length).shuffle(seed=seed)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (base(21).batch(4), "a source of 21 records where this Dataset has a source of 20"),
        (base(seed=1).batch(4), "seed=1 where this Dataset has seed=0"),
        (base().batch(5), r"batch\(5.*batch\(4"),
        (base().batch(4, drop_remainder=True), "drop_remainder=True.*drop_remainder=False"),
        (D.range(20).batch(4), r"batch\(4.*shuffle"),
        (base().random_map(keyed).batch(4), "random_map"),
        (base().batch(4).take(3), r"take\[0:3:1\].*nothing more"),
        (generated(20).batch(4), "a stream"),
    ],
)
def test_a_state_of_another_recipe_is_refused_and_the_iterator_goes_on(saved, message):
    it = iter(base().batch(4))
    next(it)
    with pytest.raises(ValueError, match=message):
        it.set_state(iter(saved).get_state())
    assert plain(it) == plain(base().batch(4))[1:]


def test_two_drawn_seeds_do_not_restore_into_one():
    shared = D.range(9).shuffle()
    with pytest.raises(ValueError, match="two seeds"):
        resumed(D.zip(shared, shared), after(D.zip(D.range(9).shuffle(), shared), 1))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda s: s | {"position": 3}, ValueError, "checksum"),
        (lambda s: s | {"epoch": -1}, ValueError, "checksum"),
        (lambda s: s | {"seeds": [object()]}, ValueError, "not JSON"),
        (lambda s: s | {"step": 3}, ValueError, r"unknown fields \['step'\]"),
        (lambda s: {k: v for k, v in s.items() if k != "epoch"}, ValueError, r"lacks \['epoch'\]"),
        (lambda s: {}, ValueError, "lacks"),
        (lambda s: {"version": 3}, ValueError, "version 3.*up to 2"),
        (json.dumps, TypeError, "json.loads"),
        (lambda s: None, TypeError, "NoneType"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, error, message):
    ds = base(seed=None)
    it, expected = iter(ds), plain(ds.iterator()) + plain(ds.iterator(epoch=1))
    with pytest.raises(error, match=message):
        it.set_state(damage(after(base(seed=None), 1)))
    assert plain(it) + plain(ds) == expected
