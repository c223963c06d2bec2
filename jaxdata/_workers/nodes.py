"""Starts Ray nodes that contact nothing but the addresses they are given."""

import atexit
import json
import os
import pathlib
import re
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from typing import Self

import psutil

from jaxdata._threads import machine
from jaxdata._workers import addresses

REAL_HOME = "JAXDATA_HOME"
START_SECONDS = 90
_STOP_SECONDS = 10
_MOST_STORE_BYTES = 1 << 32
_LEAST_STORE_BYTES = 1 << 27


class Node:
    """A head on `host`, or with `join` a member of another's cluster. It ends with this process."""

    def __init__(
        self, host: str, *, port: int = 0, cpus: int | None = None, join: str | None = None
    ) -> None:
        # Short, since Ray puts Unix sockets in it.
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix="jd"))
        options = {
            "host": host,
            "join": join and ":".join(map(str, addresses.split(join))),
            "cpus": machine.cores() if cpus is None else cpus,
            "store_bytes": _store_bytes(),
            "folder": str(self.folder),
        }
        script = pathlib.Path(__file__).with_name("node_main.py")
        with (self.folder / "node.log").open("w+") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", script, json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(self.folder, addresses.split(join)[0] if join else host, port),
                start_new_session=True,  # Ctrl-C is for the parent, which then closes the pipe.
            )
            atexit.register(self.stop)
            assert self.process.stdout is not None
            with self.process.stdout as answer:
                spoke = select.select([answer], [], [], START_SECONDS)[0]
                self.address = answer.readline().decode().strip() if spoke else ""
            if not self.address:
                log.seek(0)
                said = log.read()
                self.stop()
                raise _failure(said, join or host)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        assert self.process.stdin is not None
        self.process.stdin.close()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _failure(log: str, where: str) -> Exception:
    if re.search("AuthenticationError|UNAUTHENTICATED|InvalidAuthToken", log):
        return PermissionError(
            f"The service at {where} refused this machine's token, or needs one. "
            "Set $RAY_AUTH_TOKEN to the one that it was started with."
        )
    if mismatch := re.search(r"Version mismatch.*", log, re.DOTALL):
        told = " ".join(mismatch[0].split())[:400]
        return ConnectionError(f"Install the same Ray and Python as at {where}. {told}")
    said = "\n".join(log.strip().splitlines()[-5:]) or f"nothing in {START_SECONDS} seconds"
    return ConnectionError(f"Ray did not start for {where}. It said:\n{said}")


def _store_bytes() -> int:
    shared = psutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else _MOST_STORE_BYTES
    return max(min(machine.host_budget(), shared // 2, _MOST_STORE_BYTES), _LEAST_STORE_BYTES)


def _environment(folder: pathlib.Path, host: str, port: int) -> dict[str, str]:
    # Ray asks three cloud metadata addresses about the machine, unless its home has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        **os.environ,
        **addresses.settings(host),
        REAL_HOME: os.path.expanduser("~"),
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "RAY_GCS_SERVER_PORT": str(port),
        # A worker takes seconds to start, so idle ones are kept while a trainer pauses.
        "RAY_num_workers_soft_limit": "256",
        "RAY_raylet_start_wait_time_s": str(START_SECONDS),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
    }
    environment.pop("RAY_ADDRESS", None)
    return environment
