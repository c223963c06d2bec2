"""Tells a cache's build which files its local workers read, so that it sees them change."""

import contextlib
import functools
import uuid
import weakref
from typing import Any

from jaxdata._cache import inputs

Event = tuple[Any, ...]
_EVENTS: dict[Event, None] = {}
_NAMES: weakref.WeakKeyDictionary[inputs.Watch, str] = weakref.WeakKeyDictionary()


class Builds:
    """Those that the trainer's thread works for. `names` differ for every build."""

    def __init__(self) -> None:
        self._watches = inputs._watches()
        self.names = [_NAMES.setdefault(watch, uuid.uuid4().hex) for watch in self._watches]

    def tell(self, events: list[Event]) -> None:
        for watch in self._watches:
            for event in events:
                watch.note(*event)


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
