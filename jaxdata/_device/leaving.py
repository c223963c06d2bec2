"""Ends a failed process promptly, when other processes are waiting for its part of a batch.

JAX's exit waits minutes for the others, and they wait for this one in a collective. So after a
failure the exit gets a deadline. Processes that all leave together meet it, and exit as usual.
"""

import atexit
import contextlib
import faulthandler
import functools
import os
import sys

_SECONDS_AFTER_UNCAUGHT = 1.0
# A program that caught the error may be leaving in good order.
_SECONDS_AFTER_CAUGHT = 10.0
_failed = False


def note(*, failed: bool) -> None:
    """Records whether this process's latest attempt at a shared batch failed."""
    global _failed
    _failed = failed


@functools.cache
def watch() -> None:
    """Exit handlers run latest first, so this one comes before JAX's."""
    atexit.register(_set_deadline)


def _set_deadline() -> None:
    # Test runners and prompts set `last_traceback` too, and then go on.
    traceback = None if hasattr(sys, "ps1") else getattr(sys, "last_traceback", None)
    uncaught = traceback is not None and traceback.tb_frame.f_back is None
    if not (uncaught or _failed):
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # No Python thread may start now, but this timer is in C. It exits with status 1.
    seconds = _SECONDS_AFTER_UNCAUGHT if uncaught else _SECONDS_AFTER_CAUGHT
    faulthandler.dump_traceback_later(seconds, file=os.open(os.devnull, os.O_WRONLY), exit=True)
