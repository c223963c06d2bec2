"""Lanes in groups of real processes, checked against the same recipes in this one."""

# ruff: noqa: F401, F811  (The groups are fixtures of `test_hosts`.)

import itertools

import lane_scenarios as scenarios
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from lane_files import ListFiles, numbered
from test_hosts import assert_equal, assert_same, field, folder, four, joined, once, two

from jaxdata._device import hosts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def resumed(folder, four):
    (folder / "again").mkdir(exist_ok=True)
    return once(folder / "again", 2, 2, ["lanes:resume"])["lanes:resume"]


def test_a_run_saved_on_four_processes_resumes_on_two_and_on_one(four, resumed, folder):
    saved = four["lanes:save"]
    state, *others = field(saved, "state")
    assert others == [state] * 3
    assert [stats["compiles"] for stats in field(saved, "stats")] == [1] * 4
    unbroken = list(itertools.islice(scenarios.training(int(state["seeds"][0])), scenarios.STEPS))
    before, after = unbroken[: scenarios.SAVED_AT], unbroken[scenarios.SAVED_AT :]
    assert_same(field(saved, "before"), before)
    assert_same(field(saved, "after"), after)
    assert_same(resumed, after)

    restored, loaded = iter(scenarios.training()), iter(scenarios.training())
    restored.set_state(state)
    ocp.load_checkpointables(folder / "lanes", {"batches": loaded})
    for batches in restored, loaded:
        assert_same([scenarios.taken(batches, len(after))], after)


def test_an_evaluation_over_uneven_shards_counts_each_record_once(four):
    results, records = four["lanes:evaluation"], numbered(scenarios.UNEVEN)
    expected = sorted(x + 1 for x in itertools.chain(*records))
    batches = joined(*field(results, "batches"))
    assert sorted(np.concatenate([x[valid > 0] for x, valid in batches])) == expected
    assert field(results, "totals") == [[len(expected), sum(expected)]] * 4
    assert field(results, "opened") == [[0, 1, 8, 9], [2, 3], [4, 5], [6, 7]]

    ds = scenarios.evaluated(ListFiles(records))
    assert_same(field(results, "batches"), ds)
    resumed = iter(ds)
    resumed.set_state(results[0]["state"])
    assert_equal(joined(scenarios.taken(resumed)), batches[50:])
    assert_equal(joined(*field(results, "rest")), batches[50:])


@pytest.mark.parametrize("name", scenarios.LAYOUTS)
def test_the_batches_are_the_same_however_rows_fall_among_hosts(four, name):
    assert_same(field(four["lanes:layouts"], name), scenarios.LAYOUTS[name]())


def test_a_process_that_asks_for_the_state_alone_is_told_why_it_cannot(two):
    first, second = two["lanes:alone"]
    assert "every process must call get_state()" in first["error"]
    assert "process 1 has given none" in first["error"]
    assert hosts.PATIENCE_SECONDS < 60
    assert first["states"] == second["states"] == [first["states"][0]] * 2
    assert first["states"][0]["position"] == 4


def test_a_host_whose_lane_failed_may_try_again(two):
    results = two["lanes:retried"]
    assert field(results, "errors") == [0, 1]
    unbroken = scenarios.evaluated(ListFiles(numbered([2, 3, 1, 30])), 2)
    assert_same(field(results, "batches"), unbroken)


def test_explain_says_what_each_host_reads(two):
    in_lanes, whole = two["lanes:alone"][0]["plans"]
    assert "this host runs 4" in in_lanes
    assert "Hosts:" not in in_lanes
    assert "Hosts: Every host reads the whole stream. With batch(n, lanes=k)" in whole
