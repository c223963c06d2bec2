"""How many cores and how much memory this process may use."""

import contextlib
import functools
import os
import pathlib

import numpy as np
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


@functools.cache
def reuse_freed_memory() -> None:
    """Has glibc keep freed batches for reuse, as new pages cost more to fault in than to fill.

    glibc returns blocks to the system above a size that grows to that of the largest block freed
    so far, up to 32 MB. This block is never touched, and no setting of the user's is overridden.
    """
    np.empty(31 << 20, np.uint8)
