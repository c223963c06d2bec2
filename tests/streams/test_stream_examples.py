import json
import os
import pathlib
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.slow

nnx = pytest.importorskip("flax.nnx")
EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def killed_and_resumed(run, tmp_path, script, *arguments):
    """The losses of an unbroken run, whose weights a killed one must reach."""
    arguments += ("--steps=40", "--save-every=10", "--length=48")
    unbroken = run(script, tmp_path / "unbroken", *arguments)
    command = [sys.executable, EXAMPLES / script, tmp_path / "killed", *arguments, "--steps=9999"]
    alike = os.environ | {"JAX_NUM_CPU_DEVICES": str(jax.device_count())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=alike) as process:
        assert any(line.startswith("step 10:") for line in process.stdout)
        process.kill()
    resumed = run(script, tmp_path / "killed", *arguments)
    assert re.match("starting after step [123]0\n", resumed)
    assert resumed.split()[-2:] == ["weights", unbroken.split()[-1]]
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", unbroken)]


def test_pretraining_and_fine_tuning_learn_and_survive_a_kill(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    for name, text in ("web", "the cat sat on mat"), ("books", "a dog ate log"):
        (tmp_path / f"{name}.txt").write_text("".join(f"{text} {n % 3}\n" for n in range(90)))
    corpora = [f"--{name}={tmp_path / name}.txt" for name in ("web", "books")]
    losses = killed_and_resumed(run, tmp_path / "pre", "language_model.py", *corpora, "--change=25")
    assert losses[0] > 5 > 1 > losses[-1]

    # The questions cannot be learnt, so the loss falls only if they are masked.
    questions = np.random.default_rng(0).integers(10**8, size=400)
    turns = ([("user", f"{n}"[: 2 + n % 7]), ("assistant", "cat")] for n in questions)
    chats = ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    arguments = tmp_path / "chats.jsonl", f"--start={tmp_path / 'pre/unbroken'}"
    tuned = killed_and_resumed(run, tmp_path / "fine", "finetune_chats.py", *arguments)
    assert losses[0] > tuned[0] > 0.1 > tuned[-1]


def test_the_language_model_does_not_look_across_documents():
    model = runpy.run_path(str(EXAMPLES / "language_model.py"))["Transformer"](9, 4, nnx.Rngs(0))
    tokens = np.array([[1, 2, 3, 4], [5, 2, 3, 4]])
    rest = {"segment_ids": np.array([[1, 1, 2, 2]] * 2), "positions": np.array([[0, 1, 0, 1]] * 2)}
    logits = np.asarray(nnx.jit(type(model).__call__)(model, {"tokens": tokens, **rest}))
    assert np.isclose(*logits, atol=1e-5).all(axis=-1).tolist() == [False, False, True, True]


def test_the_tabular_model_learns_from_numbers_and_categories(run, tmp_path):
    rng = np.random.default_rng(0)
    sizes, colours = rng.uniform(0, 100, 400).round(2), rng.choice(["red", "blue"], 400)
    sold = np.where((sizes > 50) == (colours == "red"), "yes", "no")
    rows = map(
        ",".join, zip(map(str, sizes), colours, rng.choice(["", "1"], 400), sold, strict=True)
    )
    (tmp_path / "table.csv").write_text("\n".join(["size,colour,noise,sold", *rows]))
    printed = run("tabular.py", tmp_path / "table.csv", "sold")
    assert float(re.fullmatch(r"accuracy ([\d.]+)% on 80 test rows\n", printed)[1]) > 88
