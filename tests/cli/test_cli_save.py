import pytest

import jaxdata as jd


def test_save_writes_what_a_config_then_loads(cli, config):
    made = config("range: 5", "map: {fn: own.py:square}", own="square = lambda x: x * x")
    assert cli("save", made, "-o", "out", "--json")["elements"] == 5
    ds = jd.from_config(config("Dataset.load: out", "batch: 5"))["train"]
    assert ds[0].tolist() == [0, 1, 4, 9, 16]


def test_save_is_a_step_that_prepare_runs(cli, config):
    cli("prepare", config("range: 5", "save: {path: out, version: 2}", "batch: 2"))
    assert len(jd.Dataset.load("out")) == 5


@pytest.mark.parametrize("options", ["{key: hunter2", "hunter2"])
def test_bad_options_are_not_quoted(options, cli, config):
    words = ["save", config("range: 5"), "-o", "memory://x", "--storage-options", options]
    assert "hunter2" not in cli(*words, code=1 + ("{" in options))
