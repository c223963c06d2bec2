"""Runs one Ray node until its standard input closes, and then leaves no process behind.

It is run as a script, with the environment that `nodes.py` prepares. The pipe closes however the
parent ends, even by SIGKILL.
"""

import contextlib
import ctypes
import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback
import types
from typing import Any

import psutil
import ray
from ray.scripts import scripts

_PR_SET_CHILD_SUBREAPER = 36
_SIGN_OFF_SECONDS = 3


def head(options: dict[str, Any]) -> str:
    # A head from `ray start` would post a usage report even with reporting turned off.
    ray.init(
        address="local",
        num_cpus=options["cpus"],
        num_gpus=0,
        resources={"TPU": 0},  # Or Ray would ask a metadata server about them.
        object_store_memory=options["store_bytes"],
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address=options["host"],
        _temp_dir=options["folder"],
    )
    return ray.get_runtime_context().gcs_address


def join(options: dict[str, Any]) -> str:
    flags = {
        "address": options["join"],
        "node-ip-address": options["host"],
        "num-cpus": options["cpus"],
        "num-gpus": 0,
        "resources": json.dumps({"TPU": 0}),
        "object-store-memory": options["store_bytes"],
        "temp-dir": options["folder"],
        "min-worker-port": 0,  # Any free ports, so that several nodes can share a machine.
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
        "include-log-monitor": False,
    }
    # The setting that keeps Ray on loopback also makes this command take us for a Mac, and refuse.
    scripts.ray_constants = types.SimpleNamespace(  # type: ignore[assignment]
        **vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    )
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    scripts.start.main(arguments, standalone_mode=False)
    return options["join"]


def main() -> None:
    options, answer = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform == "linux":  # Workers whose raylet dies then stay our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def leave() -> None:
        if options["join"]:
            _sign_off()
        while left := psutil.Process().children(recursive=True):
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
        shutil.rmtree(options["folder"], ignore_errors=True)
        os._exit(0)

    def await_parent() -> None:
        os.read(0, 1)
        leave()

    threading.Thread(target=await_parent, daemon=True).start()
    try:
        print((join if options["join"] else head)(options), file=answer, flush=True)
        vital = [p for p in psutil.Process().children() if p.name() in ("raylet", "gcs_server")]
        while all(process.status() != psutil.STATUS_ZOMBIE for process in vital):
            time.sleep(1)
    except BaseException:
        traceback.print_exc()
    leave()


def _sign_off() -> None:
    """Were the raylet just killed, the cluster would wait for it until its heartbeats ran out."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().children():
            if process.name() == "raylet":
                process.terminate()
                process.wait(_SIGN_OFF_SECONDS)


if __name__ == "__main__":
    main()
