"""`on_workers` on real Ray, on loopback.

With more kills than the usual 2, the lost service is also started again:

    WORKER_KILLS=20 pytest tests/service -k survives
"""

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
from service_scenarios import served, write_pictures

import jaxdata as jd
from jaxdata._cli.main import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra ray"),
]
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
def service():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        with served("--port", "0") as (process, address):
            patch.undo()
            yield process, address


@pytest.fixture(scope="module")
def alone(service, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return start(folder, "alone", service[1], folder, RAY_AUTH_TOKEN=TOKEN)()


FACTS = {
    "the local bytes": True,
    "requests": 10,
    "a worker is Ray's, sees no GPU and has our home": [True, "", True],
    "memmap": [3009, 6009, 9009],
    "a stream of the user's class": [[True, [1]], [True, [2, 2]], [True, [3, 3, 3]]],
    "other tasks do not get our workers' folder": True,
    "a source that is changed in place": [[1, 2, 3], [1, 9, 3]],
    "calls overlap with 4 threads, and then not with 1": [True, False],
    "variables of Ray's in the environment": [],
}
ERRORS = {
    "path": "at the same path",
    "elsewhere": "cannot also use",
    "version": "The trainer has jaxdata 0.0.0",
    "deadly": "2 workers in a row died on positions 4 to 7",
}


@pytest.mark.parametrize("fact", FACTS)
def test_one_trainer(alone, fact):
    assert alone[fact] == FACTS[fact]


@pytest.mark.parametrize("cause", ERRORS)
def test_an_error_names_its_cause(alone, cause):
    assert ERRORS[cause] in alone[cause]


def test_a_wrong_token_is_refused(service, tmp_path):
    assert service[1].startswith("127.0.0.1:")
    assert "token" in start(tmp_path, "refused", service[1], RAY_AUTH_TOKEN="another")()


def test_hosts_ask_for_their_own_rows_and_trainers_share_equal_work(service, tmp_path):
    write_pictures(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    arguments = tmp_path, "host", service[1], tmp_path, port
    running = [start(*arguments, index, RAY_AUTH_TOKEN=TOKEN) for index in range(2)]
    hosts = [finish() for finish in running]
    for index, seen in enumerate(hosts):
        assert seen["own rows"] == [x for x in range(60) if x // 3 % 2 == index]
        assert seen["shared"] == list(range(60))
        assert seen["other recipe"] == list(range(index, index + 6))
        assert seen["own folder"] == [index]
    assert [len((tmp_path / name).read_text()) for name in ("hosts", "sweep")] == [60, 60]
    assert sum(seen["shared pictures"] for seen in hosts) == 1


def test_a_run_survives_the_loss_of_workers_and_of_a_node(service, tmp_path):
    (process, address), kills = service, os.environ.get("WORKER_KILLS", 2)
    seen = start(tmp_path, "survivor", address, process.pid, kills, RAY_AUTH_TOKEN=TOKEN)()
    assert set(seen["same"]) == {True}
    assert seen["passes differ"]
    assert [node["cores"] for node in seen["nodes"]] == [1, 1]
    assert 0.5 < seen["cache"] < 1
    assert "was lost" in seen["lost"]
    assert seen["waited"] < 60  # Else Ray would have ended the trainer.
    assert "No service answers" in seen["still lost"]


def test_ctrl_c_ends_a_service_and_all_its_processes():
    with served("--port", "0") as (service, _):
        family = psutil.Process(service.pid).children(recursive=True)
        service.send_signal(signal.SIGINT)
        assert service.wait(30) == 130
    assert len(family) > 3
    assert not any(process.is_running() for process in family)


def test_an_unreachable_service_is_an_error():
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
    monkeypatch.setattr("jaxdata._workers.nodes.is_loopback", lambda _: False)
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


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r"\[ray\]"):
        jd.Dataset.range(3).on_workers("127.0.0.1:1")
