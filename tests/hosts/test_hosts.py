"""Groups of real processes, checked against the same recipes in this one.

Starting a group is slow, so each runs many scenarios, and the tests read what they returned.
"""

import json

import filelock
import host_group
import host_recipes as recipes
import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from host_recipes import everywhere, pieces

pytestmark = pytest.mark.slow

LAYOUTS = [
    "data_first",
    "model_first",
    "crossed",
    "both_axes",
    "replicated",
    "explicit",
    "by_field",
    "two_meshes",
]
RESUMED = ["resident", "read", "stream"]
IN_TWO = [
    *(f"recipe:{name}" for name in recipes.RECIPES),
    *(f"layout:{name}" for name in LAYOUTS),
    *(f"save:{name}" for name in RESUMED),
    *[
        "accumulation",
        "evaluation",
        "text",
        "bands",
        "unseeded",
        "unseeded_cache",
        "disagreements",
        "one_host_looks",
    ],
    *["different_speeds", "scanning", "retried", "unlike_memory", "orbax_save"],
    *["lanes:alone", "lanes:retried"],
]
IN_FOUR = [
    *(f"layout:{name}" for name in ["data_first", "model_first", "both_axes"]),
    *(f"resume:{name}" for name in RESUMED),
    *["lanes:save", "lanes:evaluation", "lanes:layouts"],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, worker_id):
    """The same for all of pytest-xdist's workers, so that each group runs once."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "hosts"
    shared.mkdir(exist_ok=True)
    return shared


def once(folder, processes, devices, names):
    file = folder / f"group_{processes}.json"
    with filelock.FileLock(file.with_suffix(".lock")):
        if not file.exists():
            file.write_text("null")
            file.write_text(json.dumps(host_group.run(folder, processes, devices, names)))
    return json.loads(file.read_text()) or pytest.fail("The group failed in an earlier test.")


@pytest.fixture(scope="module")
def two(folder):
    return once(folder, 2, 2, IN_TWO)


@pytest.fixture(scope="module")
def four(folder, two):
    return once(folder, 4, 1, IN_FOUR)


def joined(*by_process):
    """The leaves of each element, whole. Every cell must be held, and its replicas must agree."""
    elements = []
    for element in zip(*by_process, strict=True):
        elements.append([])
        for leaf in zip(*element, strict=True):
            whole = np.full(leaf[0]["shape"], np.nan)
            for bounds, values in (piece for own in leaf for piece in own["pieces"]):
                place = whole[*(slice(*each) for each in bounds), ...]
                assert (np.isnan(place) | (place == values)).all()
                place[...] = values
            assert not np.isnan(whole).any()
            elements[-1].append(whole)
    return elements


def assert_same(by_process, elements):
    assert_equal(joined(*by_process), joined([pieces(element) for element in elements]))


def assert_equal(found, expected):
    assert found
    for ours, theirs in zip(found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            exact = (b == b.round()).all()  # Ids and key bits. Mixed pixels may round otherwise.
            np.testing.assert_allclose(a, b, rtol=0, atol=0 if exact else 1e-4, strict=True)


def field(results, name):
    return [each[name] for each in results]


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_global_batches_equal_those_of_one_process(two, name):
    assert_same(two[f"recipe:{name}"], recipes.RECIPES[name]())


@pytest.mark.parametrize(
    ("group", "name", "records"),
    [
        ("two", "data_first", 12),
        ("two", "model_first", 24),
        ("two", "crossed", 24),
        ("two", "both_axes", 12),
        ("two", "replicated", 24),
        ("two", "explicit", 12),
        ("two", "by_field", 12),
        ("two", "two_meshes", 12),
        ("four", "data_first", 12),
        ("four", "model_first", 12),
        ("four", "both_axes", 6),
    ],
)
def test_rows_come_from_the_sharding_and_only_those_are_read(request, group, name, records):
    results = request.getfixturevalue(group)[f"layout:{name}"]
    ds = recipes.stored(24).shuffle(seed=0).random_map(recipes.keyed, seed=1).batch(8)
    expected = list(ds)
    assert_same(field(results, "read"), expected)
    assert_same(field(results, "resident"), expected)
    assert {len(read) for read in field(results, "records")} == {records}


def test_processes_that_need_unlike_numbers_of_rows(tmp_path):
    results = host_group.run(tmp_path, 3, 2, ["lopsided"])["lopsided"]
    assert_same(field(results, "batches"), recipes.stored(16).batch(8))
    assert [len(read) for read in field(results, "records")] == [16, 8, 8]


def test_gradient_accumulation_reads_half_of_the_second_axis(two):
    assert_same(field(two["accumulation"], "batches"), recipes.stored(32).batch(8).batch(2))
    read = set(two["accumulation"][1]["records"]) - {0}  # The first is read to learn its shape.
    assert read == {n for n in range(32) if n % 8 >= 4}


def test_padded_evaluation_counts_each_example_once(two):
    assert two["evaluation"] == [[8, 1], [8, 1]]


def test_each_host_reads_its_own_rows_of_a_group(two):
    first, second = two["bands"]
    assert (len(first), sorted(first + second)) == (24, list(range(48)))


def test_text_is_there_for_the_local_rows(two):
    assert two["text"][1] == [["id"], [None] * 4 + ["n4", "n5", "n6", "n7"]]


def test_absent_seeds_are_shared(two):
    first, second = field(two["unseeded"], "state")
    assert first == second
    shuffle, keys = map(int, first["seeds"])
    ds = recipes.stored(16).shuffle(seed=shuffle).random_map(recipes.keyed, seed=keys).batch(8)
    assert_same(field(two["unseeded"], "batches"), ds)
    assert sorted(joined(*two["unseeded_cache"])[0][0]) == list(range(16))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seed", "process 0 has seed=0 where process 1 has seed=1"),
        ("one_seed", "process 0 has no seed where process 1 has seed=1"),
        ("shard", "shard[0:None:2] where process 1 has shard[1:None:2]"),
        ("length", "16 records where process 1 has a source of 20"),
        ("repeats", "repeat(2) where process 1 has repeat(3)"),
        ("long_recipe", "take[0:400:1] where process 1 has take[0:401:1]"),
        ("data", "one content in from_tensor_slices where process 1 has another"),
        ("files", "one content in read_text_lines where process 1 has another"),
        ("lanes", "one content in read_text_lines where process 1 has another"),
        ("epoch", "epoch 0 where process 1 has epoch 1"),
        ("position", "position 0 where process 1 has position 1"),
        ("extra_iter", "come to the first next() where process 1 has come to iter()"),
        ("devices", "of the devices [0, 1, "),
        ("shapes", "float64[2] where process 1 has the element as float64[3]"),
        ("ragged", "Examples differ in shape"),
        ("undivided", "drop_remainder=True or pad_remainder=True"),
    ],
)
def test_every_host_says_how_they_differ(two, name, message):
    first, second = field(two["disagreements"], name)
    assert first == second
    assert message in first


def test_data_may_differ_by_a_rounding(two):
    assert field(two["disagreements"], "rounding") == [None, None]


def test_one_host_may_look_at_a_dataset_alone(two):
    for results in zip(*two["one_host_looks"], strict=True):
        indexed, iterated = joined(*results)
        assert_equal([indexed], [iterated])


def stepped(count):
    batches = recipes.training(recipes.stored(count))
    return [float(recipes.weighted_sum(0.0, batch)[1]) for batch in batches]


def test_mixup_and_a_collective_on_hosts_of_different_speeds(two):
    expected = stepped(200)
    assert len(expected) == 50
    for results in two["different_speeds"]:
        np.testing.assert_allclose([results["read"], results["resident"]], [expected] * 2, 1e-5)


def test_scan_across_processes(two):
    expected = stepped(76)
    for results in two["scanning"]:
        np.testing.assert_allclose(results, [[sum(expected), *expected]] * 2, 1e-5)


def test_one_host_may_try_a_failed_read_again(two):
    assert two["retried"] == [np.arange(48).reshape(6, 8).sum(1).tolist()] * 2


def test_data_that_fits_on_one_host_only_is_resident_on_none(two):
    for name in ("small", "full"):
        assert_same(field(two["unlike_memory"], name), recipes.stored(24).batch(8))
    quiet, (warning,) = field(two["unlike_memory"], "warnings")
    assert not quiet
    assert "does not fit" in warning


def unbroken(name, state):
    if name == "stream":
        return recipes.stream()
    return recipes.training(recipes.stored(40), seed=int(state["seeds"][0]))


@pytest.mark.parametrize("name", RESUMED)
def test_saved_on_two_processes_and_resumed_on_one_and_on_four(two, four, name):
    state, other = field(two[f"save:{name}"], "state")
    assert state == other
    rest = list(unbroken(name, state))[state["position"] :]
    assert_same(field(two[f"save:{name}"], "rest"), rest)
    assert_same(four[f"resume:{name}"], rest)
    if name == "stream":
        assert state["stream"] is not None
        it = iter(recipes.stream())
    else:
        it = iter(recipes.training(recipes.read(40), seed=None).prefetch_to_device(everywhere()))
    it.set_state(state)
    assert_same([[pieces(batch) for batch in it]], rest)


def test_an_orbax_checkpoint_of_two_processes_loads_in_one(two, folder):
    it = iter(recipes.training(recipes.stored(40), seed=None))
    weights = jax.ShapeDtypeStruct((8, 2, 2, 1), "float32", sharding=jax.numpy.zeros(()).sharding)
    ocp.load_checkpointables(folder / "orbax", {"model": {"weights": weights}, "shared": it})
    assert_same(two["orbax_save"], it)
    with pytest.raises(ValueError, match="different states for 2 processes"):
        ocp.load_checkpointables(folder / "orbax", {"own": iter(recipes.stored(10))})


@pytest.mark.parametrize("how", ["read", "caught", "loop"])
def test_a_failed_host_runs_its_exit_handlers_and_ends_with_its_cause(tmp_path, how):
    with host_group.started(tmp_path, 2, 1, [f"fail:{how}"]) as group:
        assert group[1].wait(120) != 0
    log = host_group.log(tmp_path, 2, 1)
    assert "the disk is on fire" in log
    assert "The exit handler has finished." in log
