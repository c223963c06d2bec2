"""The benchmark command, with no data and no peers. Nothing here depends on a speed."""

import contextlib
import json
import pathlib
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

from benchmarks.compare import sameness, targets
from benchmarks.compare.__main__ import main
from benchmarks.compare.job import Job
from benchmarks.compare.process import Failed, Process
from benchmarks.compare.workloads import WORKLOADS


def compare(*arguments):
    command = [sys.executable, "-m", "benchmarks.compare", *map(str, arguments)]
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_with_no_data_it_runs_mnist_and_says_what_the_rest_need(tmp_path, monkeypatch):
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\necho 'ImportError: no such peer' >&2\nexit 1\n")
    broken.chmod(0o755)
    compare(
        *("--workloads", "mnist", "cifar", "jpeg", "tfds", "--loaders", "jaxdata", "grain"),
        *("--python", f"grain={broken}", "--no-install", "--cache", tmp_path / "cache"),
        *("--rounds", 2, "--seconds", 0.01, "--out", tmp_path / "first"),
    )
    results = json.loads((tmp_path / "first/results.json").read_text())
    assert list(results["workloads"]) == ["mnist"]
    for workload, need in [("cifar", "cifar10/"), ("jpeg", "photos/"), ("tfds", "fashion_mnist/")]:
        assert need in results["not_run"][workload]
    ours, peer = results["workloads"]["mnist"]["loaders"].values()
    assert "ImportError: no such peer" in peer["error"]
    assert len(ours["turns"]["rate"]) == len(ours["turns"]["cpu_us"]) == 2
    assert ours["peak_mb"] > 47  # The pixels alone.
    assert ours["sample"]["fields"]["image"] == "float32[128, 28, 28, 1]"
    assert ours["sample"]["strangers"] == 0
    table = (tmp_path / "first/results.md").read_text()
    assert "| jaxdata |" in table
    assert "Grain failed" in table
    with Image.open(tmp_path / "first/chart.png") as chart:
        assert np.asarray(chart).std() > 0

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--redraw", "first/results.json", "--out", "second"])
    main()
    for name in ("results.json", "results.md", "chart.png"):
        assert (tmp_path / "second" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()


@pytest.mark.slow
def test_a_baseline_runs_the_jaxdata_that_is_installed_and_not_the_checkout(tmp_path):
    (tmp_path / "jaxdata").mkdir()
    (tmp_path / "jaxdata/__init__.py").write_text("")
    root = pathlib.Path(__file__).parents[2]
    load = {"side": "ours", "workload": "mnist", "folder": "", "options": {}, "gpu": False}
    for path, message in [(tmp_path, "cannot import name"), (root, "is this checkout")]:
        process = Process(sys.executable, environment={"PYTHONPATH": str(path)}, own_jaxdata=True)
        with contextlib.closing(process), pytest.raises(Failed, match=message):
            process.ask("load", **load)


@pytest.mark.slow
def test_a_loader_is_stopped_between_questions():
    before = set(psutil.Process().children())
    process = Process(sys.executable)
    try:
        (child,) = set(psutil.Process().children()) - before
        for _ in range(2):
            assert process.ask("memory")["peak_mb"] > 1
            assert any(child.status() == psutil.STATUS_STOPPED for _ in range(1_000_000))
    finally:
        process.close()
    assert not child.is_running()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda image, label: (image.transpose(0, 3, 1, 2), label), ["float32[128, 1, 28, 28]"]),
        (lambda image, label: (image.astype(np.float16), label), ["image is float16"]),
        (lambda image, label: (image / 2, label), ["not in the data", "mean", "devi", "rough"]),
        (lambda image, label: (image, np.roll(label, 1, 1)), ["not in the data", "labels"]),
        (lambda image, label: (image, label), []),
    ],
)
def test_other_work_is_noticed(tmp_path, change, words):
    rng, labels = np.random.default_rng(0), np.arange(200) % 10
    bands = rng.integers(0, 200, (10, 4, 1, 1))[labels].repeat(7, 1)
    images = (bands + rng.integers(0, 50, (200, 28, 28, 1))).astype(np.uint8)
    np.savez(tmp_path / "mnist.npz", image=images, label=labels)
    job = Job(WORKLOADS["mnist"], tmp_path, {}, gpu=False)

    def sample(change):
        one_hot = np.eye(10, dtype=np.float32)[labels]
        pairs = (change(images[rows] / np.float32(255), one_hot[rows]) for rows in job.indices())
        return sameness.summarize(job, ({"image": x, "label": y} for x, y in pairs))

    found = sameness.compare(sample(change), sample(lambda *pair: pair))["differences"]
    assert all(word in note for word, note in zip(words, found, strict=True))


def test_targets_are_against_the_fastest_peer_and_the_leanest_tf_data():
    def row(role, rates, peak_mb):
        return {"role": role, "turns": {"rate": rates}, "peak_mb": peak_mb}

    loaders = {
        "jaxdata": row("ours", [40, 90, 60], 300),
        "baseline": row("baseline", [80, 90, 75], 300),
        "tf.data": row("peer", [1, 1, 50], 200),
        "tf.data, vectorised": row("peer", [10, 10, 20], 600),
        "DALI": {"role": "peer", "error": "it failed"},
        "by hand": row("reference", [20, 30, 30], 100),
    }
    found = targets.verdicts({"cifar": {"consumer": "idle", "loaders": loaders}})
    assert [(v["against"], v["ratio"], v["met"]) for v in found] == [
        ("baseline", 0.8, False),
        ("tf.data, vectorised", 4, False),
        ("by hand", 2, True),
        ("tf.data", 1.5, False),
    ]
