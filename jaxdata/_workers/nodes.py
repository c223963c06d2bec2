"""Starts Ray nodes that contact nothing but the addresses they are given.

Whoever reaches Ray's port can run code, so only loopback goes without a token.
"""

import atexit
import contextlib
import importlib.util
import ipaddress
import json
import os
import pathlib
import re
import select
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from jaxdata._threads import machine

LOOPBACK = "127.0.0.1"
REAL_HOME = "JAXDATA_HOME"
TOKEN_FILE = "~/.ray/auth_token"
_REACH_SECONDS, _START_SECONDS, _STOP_SECONDS = 5, 90, 10
_LEAST_STORE_BYTES, _MOST_STORE_BYTES = 1 << 27, 1 << 32


def check_installed() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ImportError("A service runs on Ray. Install jaxdata with its extra, as in '.[ray]'.")


def split(address: Any) -> tuple[str, int]:
    if not isinstance(address, str):
        hint = f" For the number of workers, pass workers={address}." * isinstance(address, int)
        raise TypeError(f"An address is text, such as '10.0.0.5:6379'. Got {address!r}.{hint}")
    if "@" in address or "?" in address:  # It may hold a secret, so it is not shown.
        raise ValueError("An address is host:port alone. Put the token in $RAY_AUTH_TOKEN.")
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(
            f"An address is host:port, as `jaxdata serve` prints it. Got {address!r}. "
            "For an existing Ray cluster, give its head's address and not a ray:// one."
        )
    host = host.strip("[]")
    return (LOOPBACK if host == "localhost" else host), int(port)


def resolve(address: str) -> tuple[str, int]:
    host, port = split(address)
    return host if ":" in host else socket.gethostbyname(host), port


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def auth_mode(host: str) -> str:
    """`$RAY_AUTH_MODE` for a cluster at `host`. Raises if it needs a token, and there is none."""
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    wanted = not is_loopback(host) or os.environ.get("RAY_AUTH_MODE") == "token"
    if wanted and not (given or os.path.isfile(os.path.expanduser(TOKEN_FILE))):
        raise PermissionError(
            f"Whoever reaches Ray at {host} can run code there, so it needs a token. Set "
            "$RAY_AUTH_TOKEN to the same secret on every machine, such as the output of "
            "`python -c 'import secrets; print(secrets.token_hex(32))'`."
        )
    return "token" if wanted or given else "disabled"


@contextlib.contextmanager
def authenticating(mode: str) -> Iterator[None]:
    """Ray takes its mode only from the environment, as it is imported and as it connects."""
    before, os.environ["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE"), mode
    try:
        yield
    finally:
        del os.environ["RAY_AUTH_MODE"]
        os.environ.update({} if before is None else {"RAY_AUTH_MODE": before})


def import_ray(address: str | None) -> None:
    """For the cluster at `address`. It comes before our modules that import Ray."""
    check_installed()
    if "ray" not in sys.modules:
        with authenticating(auth_mode(split(address)[0] if address else LOOPBACK)):
            importlib.import_module("ray")


def reach(address: str) -> str:
    """This machine's address, as the service sees it. Raises within five seconds."""
    try:
        with socket.create_connection(split(address), _REACH_SECONDS) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise ConnectionError(
            f"No service answers at {address}: {error.strerror or error}. "
            "Start one with `jaxdata serve`, and use the address that it prints."
        ) from None


class RayNode:
    """A head on `host`, or a member of the cluster at `join`. It ends with this process."""

    def __init__(
        self, cpus: int | None, *, host: str = LOOPBACK, port: int = 0, join: str = ""
    ) -> None:
        check_installed()
        head, head_port = split(join) if join else (LOOPBACK if host == "localhost" else host, port)
        if not join and head in ("0.0.0.0", "::", ""):
            raise ValueError("Give the address by which others know this machine, not a wildcard.")
        self.auth_mode = auth_mode(head)
        self.host = reach(join) if join else _if_free(head, port)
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
            token = environment.get("RAY_AUTH_TOKEN_PATH") or TOKEN_FILE
            environment["RAY_AUTH_TOKEN_PATH"] = os.path.expanduser(token)
        if is_loopback(head):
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


def _if_free(host: str, port: int) -> str:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Use an address of this machine, "
            "and a free port or --port 0."
        ) from None
    return host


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
