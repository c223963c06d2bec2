"""The command for a machine with an accelerator, on CPU devices. No test depends on a speed."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import time
import types

import jax
import numpy as np
import psutil
import pytest

from benchmarks.accelerator import plan, report, resnet, schedule
from benchmarks.accelerator.plan import Part, Step
from benchmarks.compare.loaders import LOADERS

COMMAND = [sys.executable, "-m", "benchmarks.accelerator", "--quick", "--limit", "3000"]
ROOT = pathlib.Path(__file__).parents[2]


def run(out, *arguments, hidden=()):
    """Runs the command where the modules in `hidden` cannot be imported."""
    (out / "sitecustomize.py").write_text(
        f"import sys\nsys.modules |= dict.fromkeys({hidden!r})\n", encoding="utf-8"
    )
    done = subprocess.run(
        [*COMMAND, "--out", out, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(out)},
        capture_output=True,
        text=True,
    )
    return done, json.loads((out / "results.json").read_text())


@pytest.mark.slow
def test_quick_runs_every_part_without_tfds_or_peers(tmp_path):
    hidden = ("tensorflow_datasets", "flax", "tensorflow", "torchvision", "grain", "nvidia")
    done, results = run(tmp_path, hidden=hidden)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (results["machine"]["backend"], results["machine"]["devices"]) == ("cpu", 8)
    assert set(results["not_installed"]) == {"tf.data", "torch", "grain", "dali"}
    steps = results["steps"]
    assert [step for step in steps if "error" in step or "seconds" not in step] == []

    rates = {(x["workload"], x["loader"]): x for x in steps if x["question"] == "rate"}
    everyone = ("cifar", "randaugment", "imagenet", "imagenet_policy")
    assert set(rates) == {
        *((name, "jaxdata") for name in (*everyone, "scan", "transfer", "imagenet_cached")),
        *((name, "jaxdata, host=False") for name in ("imagenet", "imagenet_cached")),
        *((name, "by hand") for name in (*everyone, "scan")),
        *((name, "limit") for name in (*everyone, "transfer")),
    }
    assert all(step["rate"] > 0 for step in rates.values())
    for name, pixels in [("cifar", 50_000 * 32**2), ("imagenet_policy", 32 * 256**2)]:
        assert rates[name, "jaxdata"]["device_mb"] >= 3 * pixels / 1e6

    trained = [step for step in steps if step["question"] == "train"]
    assert len(trained) == 3
    assert all(0 < step["waiting"] < 1 and 0 < step["loss"] < np.log(1000) for step in trained)
    cases = {k: v for step in steps for k, v in step.get("cases", {}).items()}
    assert set(cases["cifar_train"]) == {"resident", "not resident", "resumed"}
    assert {form["verdict"] for x in cases.values() for form in x.values()} <= {"same", "close"}

    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert text.strip() == done.stdout.strip()
    assert "| 128 | by hand |" in text
    assert "| pipelines | 4 of 9 |" in text
    assert "H100" not in text


@pytest.mark.slow
def test_a_folder_with_no_photographs_is_named(tmp_path):
    done, results = run(tmp_path, "--photos", tmp_path)
    assert done.returncode == 1
    assert f"{tmp_path} has no .jpg or .jpeg file" in results["steps"][0]["error"]


@pytest.mark.slow
def test_a_run_that_is_stopped_keeps_its_results_and_leaves_no_process(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "--out", tmp_path], cwd=ROOT, **pipes) as command:
        next(line for line in command.stderr if "a second" in line)
        (child,) = psutil.Process(command.pid).children()
        on_disk = json.loads((tmp_path / "results.json").read_text())
        command.send_signal(signal.SIGTERM)
        assert "The run did not get to" in command.stdout.read()
    assert on_disk["steps"][0]["rate"] > 0
    assert not child.is_running()


@pytest.mark.slow
def test_a_step_that_hangs_or_fails_costs_only_its_process(tmp_path):
    os.mkfifo(tmp_path / "cifar.npz")  # Opening it never returns.
    runner = schedule.Runner(True, {"folder": str(tmp_path), "scale": "quick", "gpu": False})
    before = psutil.Process().children()
    arguments = {"batch": 8, "loader": "limit"}
    hung = runner(Step("rate", arguments | {"workload": "cifar"}), time.monotonic() + 2)
    assert hung["out_of_time"]
    failed = runner(Step("rate", arguments | {"workload": "imagenet"}), 3000 + time.monotonic())
    assert "FileNotFoundError" in failed["error"]
    assert not failed["out_of_time"]
    assert psutil.Process().children() == before


@pytest.mark.parametrize("seed", range(20))
def test_every_part_gets_a_turn_and_nothing_runs_past_the_end(monkeypatch, seed):
    rng, clock, ran = np.random.default_rng(seed), [0.0], []
    monkeypatch.setattr(schedule, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    costs = rng.choice([1, 5, 30, np.inf], (4, 6), p=[0.5, 0.3, 0.1, 0.1])
    parts = [
        Part(1, [Step("", {"part": i, "step": j}) for j in range(len(row))])
        for i, row in enumerate(costs)
    ]

    def run(step, deadline):
        ran.append(place := tuple(step.arguments.values()))
        clock[0] = min(clock[0] + costs[place], deadline)

    schedule.run_parts(parts, 480, run)
    assert clock[0] <= 480
    assert {(i, 0) for i in range(4)} <= set(ran)
    assert len(set(ran)) == len(ran)
    assert len(ran) == costs.size or clock[0] == 480


def test_on_a_gpu_the_plan_measures_what_the_targets_need():
    cases = {"pipelines": [], "bytes": [], "floats": []}
    peers = [loader for loader in LOADERS if loader.name == "torch"]
    steps = [s for part in plan.parts(plan.SCALES["accelerator"], cases, peers) for s in part.steps]
    entries = [{"question": s.question, "seconds": 1, **s.arguments} for s in steps]
    for entry in entries:
        entry |= {"rate": 8e6 if entry["loader"] == "limit" else 6e6, "waiting": 0.005}
        entry["cpu_us"] = 250
    largest = {x["workload"] for x in entries if x.get("batch") == 8192}
    assert largest == {"cifar", "scan", "randaugment", "imagenet", "imagenet_policy"}
    lines = list(report.targets({"machine": {"backend": "gpu"}, "nvjpeg": True, "steps": entries}))
    assert [(line[">Here"], line["Met"]) for line in lines] == [
        *(("6 M", "yes"), ("6 M", "**no**"), ("6 M", "yes")),
        *(("75%", "**no**"), ("16,000", "**no**"), ("0.50%", "yes"), ("0.50%", "yes")),
    ]


@pytest.mark.parametrize(
    ("step", "sound"),
    [
        ({"question": "agree", "cases": {"pad": {"resumed": {"verdict": "close"}}}}, True),
        ({"question": "agree", "cases": {"pad": {"resumed": {"verdict": "different"}}}}, False),
        ({"question": "agree", "cases": {"pad": {"error": ""}}}, False),
        ({"question": "rate", "loader": "jaxdata", "error": "", "out_of_time": False}, False),
        ({"question": "rate", "loader": "jaxdata", "error": "", "out_of_time": True}, True),
        ({"question": "rate", "loader": "torch", "error": "", "out_of_time": False}, True),
    ],
)
def test_the_exit_status_is_about_jaxdata_alone(step, sound):
    results = {"scale": "quick", "steps": [step | {"seconds": 1, "group": "ops"}]}
    assert report.is_sound(results) == sound


@pytest.mark.slow
def test_the_network_has_the_size_of_resnet_50():
    weights, _ = resnet.initial_state()
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == 25_557_032
