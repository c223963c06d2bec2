"""Values that are worked out once, and kept."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class Memo:
    """Results that are built once, however many threads ask. A copy starts empty."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        try:
            return self._results[key]
        except KeyError:
            pass
        with self._lock:
            if key not in self._results:
                self._results[key] = build()
            return self._results[key]

    def values(self) -> list[Any]:
        return list(self._results.values())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()


class cached_property(functools.cached_property[T]):
    """That of `functools`, without the lock that all instances share in Python 3.11.

    A length may wait for threads that ask for other lengths, which that lock turns into a deadlock.
    """

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
