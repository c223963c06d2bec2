"""Tells a cache's build which files its local workers read, so that it sees them change."""

import contextlib
import functools
from typing import Any

from jaxdata._cache import inputs

Event = tuple[Any, ...]
_EVENTS: dict[Event, None] = {}


def builds() -> list[inputs.Watch]:
    """Those that the trainer's thread works for."""
    return list(inputs._watches())


class _Log(inputs.Watch):
    def note(self, *event: Any) -> None:  # type: ignore[override]
        _EVENTS[event] = None


@functools.cache
def start() -> contextlib.ExitStack:
    """In a worker. It goes on for as long as the process does."""
    inputs.install_hook()
    watching = contextlib.ExitStack()
    watching.enter_context(_Log().active())
    return watching


def news() -> list[Event]:
    events = list(_EVENTS)
    for event in events:
        del _EVENTS[event]
    return events
