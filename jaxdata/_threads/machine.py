"""The cores and the memory that this process may use.

Each device has one budget, as does the host, which all data that is kept whole shares.
"""

import collections
import contextlib
import functools
import math
import os
import pathlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
HOST = None
# For a device whose allocator tells nothing. If it is smaller, the upload fails and is given up.
_ASSUMED_DEVICE_BYTES = 8 << 30
_LOCK = threading.RLock()
_CLAIMS: "dict[Any, weakref.WeakKeyDictionary[Any, int]]" = collections.defaultdict(
    weakref.WeakKeyDictionary
)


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


def claim(owner: Any, nbytes: int, places: Sequence[Any], *, forced: bool = False) -> bool:
    """Sets `nbytes` aside in all of `places` or in none, for as long as `owner` lives."""
    with _LOCK:
        if not (forced or all(nbytes <= _room(owner, place) for place in places)):
            return False
        for place in places:
            _CLAIMS[place][owner] = nbytes
        return True


def leave_devices(owner: Any) -> None:
    with _LOCK:
        for place in _CLAIMS.keys() - {HOST}:
            _CLAIMS[place].pop(owner, None)


def _room(owner: Any, place: Any) -> int:
    """What is left of a tenth of the memory, and at most half of what has never been in use."""
    if place is HOST or place.platform == "cpu":
        whole = free = host_budget()
    else:
        stats = place.memory_stats() or {}
        limit = stats.get("bytes_limit") or _ASSUMED_DEVICE_BYTES
        # A step's activations are gone between steps, and still need their room.
        used = max(stats.get("bytes_in_use", 0), stats.get("peak_bytes_in_use", 0))
        whole, free = limit // 10, (limit - used) // 2
    claims = _CLAIMS[place]
    own = claims.get(owner, 0)
    return min(own + max(min(whole - sum(claims.values()), free), 0), whole)
