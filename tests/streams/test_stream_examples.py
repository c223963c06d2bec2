import pathlib
import re
import runpy
import sys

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


def test_the_language_model_learns(run, tmp_path):
    (tmp_path / "a.txt").write_text("the cat sat on the mat\n\na dog ate the log\n" * 9)
    printed = run("language_model.py", tmp_path / "a.txt", "--steps=30", "--length=32")
    first, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert first > 5 > 1 > last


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
