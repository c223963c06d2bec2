"""One budget for each device, and one for the host, which all data that is kept whole shares."""

import collections
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from jaxdata._threads import machine

HOST = None
# For a device whose allocator tells nothing. If it is smaller, the upload fails and is given up.
_ASSUMED_DEVICE_BYTES = 8 << 30
_LOCK = threading.RLock()
_CLAIMS: "dict[Any, weakref.WeakKeyDictionary[Any, int]]" = collections.defaultdict(
    weakref.WeakKeyDictionary
)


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
        whole = free = machine.host_budget()
    else:
        stats = place.memory_stats() or {}
        limit = stats.get("bytes_limit") or _ASSUMED_DEVICE_BYTES
        # A step's activations are gone between steps, and still need their room.
        used = max(stats.get("bytes_in_use", 0), stats.get("peak_bytes_in_use", 0))
        whole, free = limit // 10, (limit - used) // 2
    claims = _CLAIMS[place]
    own = claims.get(owner, 0)
    return min(own + max(min(whole - sum(claims.values()), free), 0), whole)
