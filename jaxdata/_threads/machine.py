"""How many cores and how much memory this process may use."""

import contextlib
import functools
import math
import os
import pathlib

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def host_budget() -> int:
    """The most bytes that sources keep in RAM: a tenth of the machine's, or the container's."""
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
            total = min(total, int(pathlib.Path(path).read_text()))
    return total // 10


def readable_bytes(nbytes: int) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
