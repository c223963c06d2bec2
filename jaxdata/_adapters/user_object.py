"""What the adapters of users' objects share: few are thread-safe, and any may change."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads import user_lock


class _Turns:
    """Admits so many threads at once. One alone also takes the lock of all users' code."""

    def __init__(self, readers: int | None) -> None:
        self._readers = readers
        self.limit = threading.Semaphore(readers or sys.maxsize)
        self.step = user_lock.Step() if readers == 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Turns, (self._readers,)


# By the id of an object, so that all the Datasets that are made from it take turns.
_TURNS: "weakref.WeakValueDictionary[tuple[int, int | None], _Turns]" = (
    weakref.WeakValueDictionary()
)


class UserObject(BuiltinSource):
    def __init__(self, given: Any, name: str, readers: int | None) -> None:
        self.name, self.max_readers = name, readers
        self._given, self._length = given, len(given)
        self._turns = _TURNS.setdefault((id(given), readers), _Turns(readers))
        self._mapped = MappedFiles([given])
        self.spans = (Span(self._turns, 0, self._length),)

    def __len__(self) -> int:
        return self._length

    @contextlib.contextmanager
    def _turn(self) -> Iterator[user_lock.Turn]:
        """Every call into the object is made within one, and so is the copy of its result."""
        self._mapped.check()
        with self._turns.limit, user_lock.Turn(self._turns.step) as turn:
            if (length := len(self._given)) != self._length:
                raise RuntimeError(
                    f"{self.name} had {self._length} items and now has {length}. "
                    "Build the Dataset again after you change the object."
                )
            yield turn
        self._mapped.check()

    def _placed(self, error: Exception, where: str) -> Exception:
        """What to raise for an error of the object's own."""
        if isinstance(error, StopIteration):
            message = f"{self.name} raised StopIteration, which would cut the epoch short."
            error, error.__cause__ = RuntimeError(message), error
        error.add_note(f"Raised by {self.name} at {where}.")
        return error
