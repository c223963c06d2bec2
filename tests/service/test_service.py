"""`on_workers` on real Ray, on loopback."""

import contextlib
import importlib.util
import itertools
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import jaxdata as jd
from jaxdata._cli.main import main

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra ray")
SCENARIOS = pathlib.Path(__file__).with_name("service_scenarios.py")
TOKEN = "a-token-for-this-test-alone"
NUMBERS = itertools.count()


def start(folder, *arguments, **environment):
    result = folder / f"result-{next(NUMBERS)}.json"
    process = subprocess.Popen(
        [sys.executable, SCENARIOS, *map(str, arguments)],
        env=os.environ | environment | {"RESULT": str(result)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    def finish():
        printed = process.communicate(timeout=900)[0]
        assert process.returncode == 0, printed
        assert TOKEN not in printed + result.read_text()
        return json.loads(result.read_text())

    return finish


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    return start(folder, "private", folder)()


def test_a_private_cluster_gives_the_local_bytes_and_leaves_no_process(private):
    assert [private[name] for name in ("same 1", "same 2", "same 4", "resumed")] == [True] * 4
    assert private["looked"] == ["<Dataset: 10 elements of uint8[?, 64, 64, 3]>", 0]
    assert private["stats"]["worker_requests"] == 10
    assert private["stats"]["host_map_seconds"] > 0
    assert private["worker"] == [True, "", True]
    assert private["closures"] == [5, 6]
    assert private["memmap"] == [3009, 6009, 9009]
    assert private["cache"] == [True, True]
    assert private["processes"]
    assert not any(map(psutil.pid_exists, private["processes"]))

    numbers, explained = private["stream"]
    assert numbers == [0, 7, 14]
    assert "filter" in next(
        line for line in explained.splitlines() if "on workers" in line and "host=" in line
    )
    assert "cannot be spread" in next(line for line in explained.splitlines() if "map(int" in line)

    first, raised = private["raises"]
    assert first == 0
    assert "KeyError: 4" in raised
    assert raised.count("at position 1") == 1
    assert "service_scenarios.py" in raised.partition("On a worker")[2]
    assert "at the same path" in private["path"]
    assert "cannot be sent to workers" in private["lock"]
    assert "cannot also use" in private["elsewhere"]
    assert "died on positions 4 to 7" in private["deadly"]


@contextlib.contextmanager
def served(*arguments):
    command = [sys.executable, "-m", "jaxdata", "serve", "--cores", "1", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


def test_a_service_of_two_nodes_shares_work_and_survives_losses(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    with served("--port", "0") as (service, address), served("--join", address) as (member, _):
        assert address.startswith("127.0.0.1:")
        assert "token" in start(tmp_path, "refused", address, RAY_AUTH_TOKEN="another")()

        trainers = [start(tmp_path, "sharer", address, tmp_path) for _ in range(2)]
        assert [finish() for finish in trainers] == [list(range(60))] * 2
        assert len((tmp_path / "calls").read_text()) == 60

        command = [sys.executable, "-m", "jaxdata", "status", address, "--json"]
        status = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert [node["cores"] for node in status["nodes"]] == [1, 1]
        assert [job["elements"] for job in status["jobs"]] == [60, 60]
        assert sum(job["shared"] for job in status["jobs"]) == 60

        seen = start(tmp_path, "survivor", address, service.pid, member.pid, 2)()
        assert set(seen["same"]) == {True}
        assert "was lost" in seen["lost"]


def test_ctrl_c_ends_a_service_and_all_its_processes():
    with served("--port", "0") as (service, _):
        family = psutil.Process(service.pid).children(recursive=True)
        service.send_signal(signal.SIGINT)
        assert service.wait(30) == 130
    assert len(family) > 3
    assert not any(process.is_running() for process in family)


def test_an_unreachable_service_is_an_error(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = CliRunner().invoke(main, ["status", f"127.0.0.1:{unused.getsockname()[1]}"])
    assert result.exit_code == 1
    assert "No service answers" in result.output


def test_any_address_but_loopback_needs_a_token(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    # Only loopback is ever tried: it is passed off as another machine's address.
    monkeypatch.setattr("jaxdata._runtime.service.addresses.is_loopback", lambda _: False)
    with pytest.raises(PermissionError, match="RAY_AUTH_TOKEN"):
        list(jd.Dataset.range(3).map(int, host=True).on_workers("127.0.0.1:1"))
    assert "needs a token" in CliRunner().invoke(main, ["serve", "--port", "0"]).output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": 4}, "workers=4"),
        ({"address": "127.0.0.1"}, "host:port"),
        ({"address": "ray://127.0.0.1:1"}, "not a ray://"),
        ({"address": f"{TOKEN}@127.0.0.1:1"}, "RAY_AUTH_TOKEN"),
        ({"workers": 0}, "from 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        jd.Dataset.range(3).map(int, host=True).on_workers(**arguments)
    assert TOKEN not in str(caught.value)


def test_nothing_to_spread_warns_and_a_missing_extra_is_named(monkeypatch):
    with pytest.warns(UserWarning, match="nothing to spread"):
        jd.Dataset.range(3).on_workers()
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r"\[ray\]"):
        jd.Dataset.range(3).on_workers()
