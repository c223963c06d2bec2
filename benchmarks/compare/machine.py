"""Describes the machine, and the JAX of an interpreter."""

import json
import os
import pathlib
import platform
import re
import subprocess
from typing import Any

import psutil

from benchmarks.compare.environments import Unavailable
from benchmarks.compare.job import CORES

_PROBE = """
import json, jax
device = jax.devices()[0]
print(json.dumps(dict(jax=jax.__version__, backend=device.platform, device=device.device_kind)))
"""


def describe() -> dict[str, Any]:
    listing = pathlib.Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": CORES,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
    }


def jax_of(python: str) -> dict[str, str]:
    """Asked of another process, so that this one never holds the GPU."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise Unavailable(f"JAX does not start: {done.stderr.strip().splitlines()[-1:]}")
    return json.loads(done.stdout.splitlines()[-1])
