import json
import pathlib
import textwrap

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from jaxdata._cli.main import main


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs a command in this process. With `--json` it gives the report, and else all the text."""

    def run(*words, code=0):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in words else result.output

    return run


@pytest.fixture
def config():
    """Writes a config of one dataset, and any functions for it in own.py."""

    def write(*steps, own=""):
        pathlib.Path("own.py").write_text(textwrap.dedent(own))
        lines = "".join(f"    - {step}\n" for step in steps)
        pathlib.Path("c.yaml").write_text(f"datasets:\n  train:\n{lines}")
        return "c.yaml"

    return write


@pytest.fixture
def pets():
    """Twelve images in two classes. Image i is all of the colour (20 i, 0, 255)."""
    for i in range(12):
        folder = pathlib.Path("pets", "cat" if i < 4 else "dog")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.full((8, 8, 3), (20 * i, 0, 255), np.uint8)
        Image.fromarray(pixels).save(folder / f"{i:02}.png")
    return pathlib.Path("pets")
