"""Starts a group of real processes on loopback, each running functions of `host_scenarios`."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys

SCENARIOS = pathlib.Path(__file__).with_name("host_scenarios.py")
PATIENCE_SECONDS = 600


@contextlib.contextmanager
def started(folder, processes, devices, names):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    group = []
    try:
        for index in range(processes):
            arguments = map(str, [SCENARIOS, port, processes, index, devices, folder, *names])
            with open(folder / f"log_{processes}_{index}", "w") as log:
                command = [sys.executable, *arguments]
                group.append(subprocess.Popen(command, stdout=log, stderr=log, env=env))
        yield group
    finally:
        for process in group:
            process.kill()
            process.wait()


def log(folder, processes, index):
    return (folder / f"log_{processes}_{index}").read_text()


def run(folder, processes, devices, names):
    """For each scenario, what it returned in each process."""
    with started(folder, processes, devices, names) as group:
        codes = [process.wait(PATIENCE_SECONDS) for process in group]
    assert not any(codes), "\n".join(log(folder, processes, i)[-3000:] for i in range(processes))
    files = [folder / f"results_{processes}_{index}.json" for index in range(processes)]
    results = [json.loads(file.read_text()) for file in files]
    return {name: [each[name] for each in results] for name in names}
