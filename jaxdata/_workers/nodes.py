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

import psutil

from jaxdata._threads import machine
from jaxdata._workers import addresses

REAL_HOME = "JAXDATA_HOME"
_START_SECONDS = 90
_STOP_SECONDS = 10
_MOST_STORE_BYTES = 1 << 32
_LEAST_STORE_BYTES = 1 << 27


class RayNode:
    """A head on `host`, or a member of the cluster at `join`. It ends with this process."""

    def __init__(
        self, cpus: int | None, *, host: str = addresses.LOOPBACK, port: int = 0, join: str = ""
    ) -> None:
        head, head_port = addresses.split(join) if join else (host, port)
        self.auth_mode = addresses.auth_mode(head)
        self.host = addresses.reach(join) if join else host
        self.folder = tempfile.mkdtemp(prefix="jd")  # Short, since Ray puts Unix sockets in it.
        options = {
            "host": self.host,
            "join": join and f"{head}:{head_port}",
            "cpus": machine.cores() if cpus is None else cpus,
            "store_bytes": _store_bytes(),
            "folder": self.folder,
        }
        script = pathlib.Path(__file__).with_name("node_main.py")
        with pathlib.Path(self.folder, "node.log").open("w+") as log:
            self.process: subprocess.Popen = subprocess.Popen(
                [sys.executable, "-P", script, json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment(head, port),
                start_new_session=True,  # Ctrl-C is for the parent, which then closes the pipe.
            )
            atexit.register(self.close)
            assert self.process.stdout is not None
            with self.process.stdout as answer:
                spoke = select.select([answer], [], [], _START_SECONDS)[0]
                self.address = answer.readline().decode().strip() if spoke else ""
            if not self.address:
                self.close()
                log.seek(0)
                raise _failure(log.read(), join or host)

    def _environment(self, head: str, port: int) -> dict[str, str]:
        # Ray asks three cloud metadata addresses about the machine, unless its home has this file.
        pathlib.Path(self.folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        if self.auth_mode == "token" and not environment.get("RAY_AUTH_TOKEN"):
            token = environment.get("RAY_AUTH_TOKEN_PATH") or addresses.TOKEN_FILE
            environment["RAY_AUTH_TOKEN_PATH"] = os.path.expanduser(token)
        if addresses.is_loopback(head):
            # Or Ray finds its own address by pointing a socket at a public DNS server.
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        return environment | {
            REAL_HOME: os.path.expanduser("~"),
            "HOME": self.folder,
            "PYTHONUSERBASE": site.getuserbase(),
            "JAX_PLATFORMS": "cpu",
            "CUDA_VISIBLE_DEVICES": "",
            "RAY_AUTH_MODE": self.auth_mode,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": self.folder,
            "RAY_GCS_SERVER_PORT": str(port),
            # A worker takes seconds to start, so idle ones are kept while a trainer pauses.
            "RAY_num_workers_soft_limit": "256",
            "RAY_raylet_start_wait_time_s": str(_START_SECONDS),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
        }

    def close(self) -> None:
        atexit.unregister(self.close)
        assert self.process.stdin is not None
        self.process.stdin.close()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _failure(log: str, where: str) -> Exception:
    if re.search("AuthenticationError|UNAUTHENTICATED|InvalidAuthToken", log):
        return PermissionError(
            f"The service at {where} refused this machine's token, or needs one. "
            "Set $RAY_AUTH_TOKEN to the one that it was started with."
        )
    if mismatch := re.search(r"Version mismatch.*", log, re.DOTALL):
        told = " ".join(mismatch[0].split())[:400]
        return ConnectionError(f"Install the same Ray and Python as at {where}. {told}")
    said = "\n".join(log.strip().splitlines()[-5:]) or f"nothing in {_START_SECONDS} seconds"
    return ConnectionError(f"Ray did not start for {where}. It said:\n{said}")


def _store_bytes() -> int:
    shared = psutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else _MOST_STORE_BYTES
    return max(min(machine.host_budget(), shared // 2, _MOST_STORE_BYTES), _LEAST_STORE_BYTES)
