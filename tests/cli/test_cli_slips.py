"""Configs that would otherwise seem to work."""

import json
import pathlib

import pytest
from click.testing import CliRunner

import jaxdata as jd
from jaxdata._cli.main import main
from jaxdata._tools import damage, summary

QUICKSTART = pathlib.Path(__file__).parents[2] / "configs" / "quickstart.yaml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"extends: {json.dumps(str(QUICKSTART))}\nvars: {{batchsize: 256}}", "changes nothing"),
        ("datasets: {a: [range: 3, cache: false]}", "no path"),
        (
            "mesh: {d: -1}\ndatasets: {a: [range: 3, prefetch_to_device: {sharding: [d, d]}]}",
            "named twice",
        ),
    ],
)
def test_they_are_refused_with_their_place(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    result = CliRunner().invoke(main, ["run", str(tmp_path / "c.yaml")])
    assert (result.exit_code, "c.yaml" in result.output) == (2, True)
    assert message in result.output


def test_check_lists_every_failure_after_a_filter_and_before_a_repeat():
    ds = jd.Dataset.range(500).filter(lambda x: x > 0, host=True)
    ds = ds.map(lambda x: 1 // int(x not in (300, 400)), host=True).batch(8).repeat()
    scan = damage.Scan()
    scan.dataset("train", ds)
    assert len(scan.problems) == 2


def test_statistics_follow_a_split_below_a_map():
    parts = jd.Dataset.range(50).map(lambda x: x + 1).split(0.8, 0.2, seed=0)
    assert [summary.stored(part.batch(5)._stage).length for part in parts] == [40, 10]
