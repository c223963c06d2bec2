"""Files that release 0.1 wrote, which every later release must open. They are never written again.

States and caches have their samples beside their own tests; CONTRIBUTING.md lists all.
"""

import json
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


def test_an_orbax_item_of_version_2_knows_its_data():
    orbax = pytest.importorskip("orbax.checkpoint.experimental.v1")
    batches, other = (iter(jd.Dataset.range(n, n + 12).batch(4)) for n in (0, 1))
    orbax.load_checkpointables(HERE / "orbax_v2", {"batches": batches})
    assert [batch.tolist() for batch in batches] == [[4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.raises(ValueError, match="data has changed"):
        orbax.load_checkpointables(HERE / "orbax_v2", {"batches": other})


@pytest.mark.parametrize("name", ["config_v1.yaml", "resolved_v1.yaml", "resolved_v2.yaml"])
def test_a_config_gives_the_same_batches(name):
    datasets = jd.from_config(HERE / name)
    found = {key: [batch.tolist() for batch in ds] for key, ds in datasets.items()}
    assert found == {
        "train": [[-14, -3, -4, -1, -7, -13, -8, -16], [-2, -15, -12, -17, -9, -11, -19, -10]],
        "test": [[0, 6, 5], [18]],
    }
    assert dict(datasets.mesh.shape) == {"data": 8}


def test_a_saved_run_whose_parts_overlap_gives_the_same_batches_and_says_so():
    path = HERE / "resolved_overlapping_v1.yaml"
    with pytest.warns(UserWarning, match="version: 1.*overlap") as caught:
        datasets = jd.from_config(path)
    assert len(caught) == 3
    for opened in datasets, jd.from_config(datasets.resolved()):
        assert {key: [x.tolist() for x in ds] for key, ds in opened.items()} == {
            "train": [1, 3, 4, 7, 5, 6],
            "joined": [0, 0, 5, 2],
            "windows": [[4, 5], [5, 6], [6, 7], [7, 8]],
        }
    config = yaml.safe_load(path.read_text())
    del config["version"]
    with pytest.raises(ValueError, match=r"datasets\.train\.1.*overlap"):
        jd.from_config(config)


def test_a_saved_run_that_cut_boxes_still_does():
    path = HERE / "resolved_cutting_v1.yaml"
    datasets = jd.from_config(path)
    for opened in datasets, jd.from_config(datasets.resolved()):
        assert opened["boxes"][0]["boxes"].tolist() == [[0, 0, 1, 1]]
    with pytest.raises(ValueError, match="cut=True"):
        jd.from_config(yaml.safe_load(path.read_text()) | {"version": 2})["boxes"][0]


def test_version_1_allows_only_the_overlaps_that_it_has():
    chain = [{"range": 4}, {"skip": 1}, {"shuffle": {"seed": 0}}, {"skip": 1}]
    config = {"version": 1, "vars": {"chain": chain}, "datasets": {"a": "${vars.chain}"}}
    with pytest.warns(UserWarning, match="version: 1"):
        steps = jd.from_config(config).resolved()["datasets"]["a"]
    assert steps[1::2] == [{"skip": {"count": 1}}, {"skip": {"count": 1, "allow_overlap": True}}]


def test_allow_overlap_restores_the_states_of_chains_that_are_now_refused():
    numbers, allow = jd.Dataset.range(12), {"allow_overlap": True}
    stream = jd.Dataset.from_generator(lambda: range(12))
    recipes = {
        "shard": numbers.shuffle().shard(2, 1, **allow),
        "skip": numbers.shuffle(seed=0).skip(6, **allow),
        "select": numbers.shuffle(seed=0).select([1, 3, 5, 7], **allow),
        "split": numbers.shuffle().split(0.5, 0.5, **allow)[1],
        "windows": jd.Dataset.from_windows(np.arange(12), 3).split(0.5, 0.5, **allow)[1],
        "stream": stream.shuffle(4, seed=0).shard(2, 0, **allow),
    }
    for name, saved in json.loads((HERE / "overlapping_states_v1.json").read_text()).items():
        elements = recipes[name].as_numpy_iterator()
        elements.set_state(saved["state"])
        assert [x.tolist() for x in elements] == saved["rest"]


def test_a_config_of_a_later_format_is_refused():
    config = yaml.safe_load((HERE / "resolved_v1.yaml").read_text())
    with pytest.raises(ValueError, match="version"):
        jd.from_config(config | {"version": 3})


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


def test_a_cache_of_one_field_from_version_1(tmp_path):
    folder = shutil.copytree(HERE / "cache_v1_one_field", tmp_path / "c")
    labels = jd.load("fashion_mnist_sample", "test[:40]")["label"]
    assert list(jd.as_numpy(labels.cache(folder))) == list(jd.as_numpy(labels))
    [manifest] = folder.rglob("manifest.json")
    assert json.loads(manifest.read_text())["version"] == 1
