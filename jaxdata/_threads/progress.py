"""Progress bars that stay silent for short work."""

import threading
import time
from typing import Any

import tqdm

_QUIET_SECONDS = 2.0


class Bar(tqdm.tqdm):
    """A bar on stderr that appears after a while and clears itself when done."""

    monitor_interval = 0  # tqdm's monitor is a thread that never ends.
    _lock = threading.RLock()  # Its default lock sets up multiprocessing.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        super().__init__(*args, **kwargs | {"delay": _QUIET_SECONDS, "leave": False})

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        # tfds calls this directly, which would bypass `delay`.
        if time.monotonic() >= self._due:
            super().refresh(*args, **kwargs)
