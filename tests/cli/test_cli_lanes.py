import pathlib

import pytest

import jaxdata as jd

STEPS = ["read_json_lines: '*.jsonl'", "shuffle: 4", "repeat", "map: own.py:paint"]
OWN = """
import jax.numpy as jnp

def paint(x):
    return {"image": jnp.full((4, 4, 3), x["n"], "uint8"), "label": x["n"] % 2}

def wrong(x):
    return x["absent"]
"""


@pytest.fixture(autouse=True)
def _files(_own_folders):
    for file in range(3):
        pathlib.Path(f"{file}.jsonl").write_text(
            "".join(f'{{"n": {n}}}\n' for n in range(file + 1))
        )


@pytest.mark.slow
def test_every_command_takes_a_config_with_lanes(cli, config):
    name = config(*STEPS, "batch: {batch_size: 8, lanes: 2}", own=OWN)
    facts = cli("inspect", name, "--stats", "--json")["datasets"]["train"]
    assert facts["stats"]["examples"] == 6
    assert any("3 files, dealt among the lanes" in line for line in facts["plan"])
    assert cli("check", name, "--json")["records"] == 6
    assert "examples" in cli("profile", name, "--seconds", 0.1)
    cli("preview", name, "--out", "lanes.png")
    cli("run", name, "--steps", 2, "--save-config", "saved.yaml")
    first, again = (jd.from_config("saved.yaml")["train"][3]["image"].tolist() for _ in range(2))
    assert first == again


def test_a_mistake_is_blamed_on_its_own_step(cli, config):
    text = cli("inspect", config(*STEPS, "batch: {batch_size: 8, lanes: 3}", own=OWN), code=2)
    assert "c.yaml:7: lanes must divide the batch size" in text
    steps = [*STEPS[:3], "map: {fn: 'builtins:dict', host: true}", "map: own.py:wrong"]
    text = cli("inspect", config(*steps, "batch: {batch_size: 8, lanes: 2}", own=OWN), code=2)
    assert "c.yaml:7: " in text
