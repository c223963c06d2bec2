"""Files that release 0.1 wrote, which every later release must open. They are never written again.

States and caches have their samples beside their own tests; docs/contributing.md lists all.
"""

import pathlib
import shutil

import numpy as np
import pytest
import yaml

import jaxdata as jd

HERE = pathlib.Path(__file__).parent


def test_an_orbax_item_restores_with_the_seed_that_was_drawn():
    orbax = pytest.importorskip("orbax.checkpoint.experimental.v1")
    batches = iter(jd.Dataset.range(12).shuffle().batch(4))
    orbax.load_checkpointables(HERE / "orbax_v1", {"batches": batches})
    assert [batch.tolist() for batch in batches] == [[1, 11, 6, 5], [9, 7, 3, 2]]


@pytest.mark.parametrize("name", ["config_v1.yaml", "resolved_v1.yaml"])
def test_a_config_gives_the_same_batches(name):
    datasets = jd.from_config(HERE / name)
    found = {key: [batch.tolist() for batch in ds] for key, ds in datasets.items()}
    assert found == {
        "train": [[-14, -3, -4, -1, -7, -13, -8, -16], [-2, -15, -12, -17, -9, -11, -19, -10]],
        "test": [[0, 6, 5], [18]],
    }
    assert dict(datasets.mesh.shape) == {"data": 8}


def test_a_config_of_a_later_format_is_refused():
    config = yaml.safe_load((HERE / "resolved_v1.yaml").read_text())
    with pytest.raises(ValueError, match="version"):
        jd.from_config(config | {"version": 2})


def test_prepared_data_is_read_without_its_builder(tmp_path):
    copy = shutil.copytree(HERE / "prepared_v1", tmp_path / "data")
    splits = jd.load("kept", data_dir=copy, download=False)
    assert splits["train"].class_names == ["even", "odd"]
    for split, numbers in {"train": [0, 1, 2], "test": [3]}.items():
        rows = sorted(jd.as_numpy(splits[split]), key=lambda row: row["n"])
        for n, row in zip(numbers, rows, strict=True):
            image = np.arange(n, n + 12).reshape(2, 2, 3)
            words = [b"w"] * n
            np.testing.assert_equal(
                {**row, "words": list(row["words"])},
                {"n": n, "label": n % 2, "image": image, "words": words},
            )
