"""Configs that would otherwise seem to work."""

import json
import pathlib

import pytest
from click.testing import CliRunner

import jaxdata as jd
from jaxdata._cli.main import main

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


def test_check_lists_every_failure_after_a_filter_and_before_a_repeat(cli, config):
    own = "def keep(x): return x > 0\ndef f(x): return 1 // int(x not in (30, 40))"
    steps = "filter: {fn: own.keep, host: true}", "map: {fn: own.f, host: true}"
    name = config("range: 50", *steps, "batch: 8", "repeat", own=own)
    assert cli("check", name, "--json", code=1)["bad"] == 2
    assert cli("check", name, "train.range=30", "--json")["bad"] == 0


@pytest.mark.parametrize(("part", "examples"), [(0, 40), (1, 10)])
def test_statistics_follow_a_split_below_a_map(cli, config, part, examples):
    split = f"split: {{fractions: [0.8, 0.2], seed: 0, part: {part}}}"
    name = config("range: 50", "map: jax.numpy:negative", split, "batch: 5")
    stats = cli("inspect", name, "--stats", "--json")["datasets"]["train"]["stats"]
    assert stats["examples"] == examples
    assert stats["fields"]["element"]["mean"][0] > 0


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("decode_image: {size: [8, 8], fit: corp}", "Did you mean 'crop'?"),
        ("decode_image: {channels: 7}", "channels must be"),
        ("decode_image: {fit: pad}", "needs a size"),
        ("own.py:paint: {colours: [red, bleu]}", "'red' or 'blue'. Got ['red', 'bleu']"),
        ("own.py:paint: {coats: 3}", "1 or 2 or null. Got 3."),
        ("rotate: {degrees: 5, mode: reflct}", "Did you mean 'reflect'?"),
    ],
)
def test_a_wrong_choice_is_found_before_the_source_is_opened(cli, config, op, message):
    own = """
        from typing import Literal
        def paint(x, colours: list[Literal["red", "blue"]] = (), coats: Literal[1, 2] = None): ...
    """
    name = config("read_image_folder: absent", f"map: {{host: true, fn: {{{op}}}}}", own=own)
    text = cli("run", name, code=2)
    assert "c.yaml:4: " in text
    assert message in text


@pytest.mark.parametrize(
    "source", ["range: 10", "own.py:rows", "from_generator: own.py:numbers"], ids=str
)
def test_run_does_not_count_padding(cli, config, source):
    own = "def rows(): return [{'x': 1}] * 10\ndef numbers(): yield from range(10)"
    name = config(source, "batch: {batch_size: 4, pad_remainder: true}", own=own)
    assert cli("run", name, "--json")["examples"] == 10


def test_a_saved_config_repeats_the_seeds_drawn_inside_flat_map(config):
    own = "import jaxdata as jd\ndef inner(i): return jd.Dataset.range(20).shuffle()"
    name = config("range: 2", "flat_map: own.py:inner", "batch: 40", own=own)
    datasets = jd.from_config(name)
    datasets.save("saved.yaml")
    first, again, other = (
        next(iter(each["train"])).tolist()
        for each in (datasets, jd.from_config("saved.yaml"), jd.from_config(name))
    )
    assert first == again != other


@pytest.mark.parametrize(("command", "code"), [("run", 2), ("preview", 2), ("check", 1)])
def test_boxes_in_pixels_are_refused_unless_a_map_converts_them(cli, config, command, code):
    own = """
        import numpy as np
        def rows():
            return [{"image": np.zeros((8, 8, 3), "u1"), "boxes": np.float32([[1, 1, 6, 6]])}] * 2
        def divide(x):
            x["boxes"] /= 8
            return x
    """
    name = config("own.py:rows", "map: to_float", "map: flip_up_down", own=own)
    assert "seems to be in pixels" in cli(command, name, code=code)
    cli(command, name, "train.1.fn=own.py:divide")
