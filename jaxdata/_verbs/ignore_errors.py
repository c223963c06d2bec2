"""`ignore_errors`."""

import dataclasses
import threading
import warnings
from collections.abc import Iterator

from jaxdata._elements.trees import Tree
from jaxdata._storage import faults
from jaxdata._threads import pool
from jaxdata._verbs.blocks import Block, Context, Mark
from jaxdata._verbs.stage import Sequential, Specs, Stage, Unary

_MOST_WARNINGS = 5
_REST = "all or the rest of a file or an inner Dataset, an unknown number of elements"
_HOPELESS_ERRORS = 1000


class _Streak:
    """The errors since the last sound element.

    Threads that read ahead report errors long before the sound elements between them arrive. So an
    error counts only until its own thread has found one.
    """

    def __init__(self) -> None:
        self._ends: list[threading.Event] = []
        self._lock = threading.Lock()

    def grows_to(self, length: int) -> bool:
        """Counts one more error, on the thread that met it."""
        with self._lock:
            self._ends.append(pool.next_item())
            if len(self._ends) >= length:
                self._ends = [end for end in self._ends if not end.is_set()]
            return len(self._ends) >= length

    def end(self) -> None:
        with self._lock:
            self._ends = []


class IgnoreErrors(Sequential, Unary):
    selects = distinct = True
    looks_ahead = False

    def describe(self) -> str:
        return "ignore_errors()"

    def signature(self) -> str:
        return "ignore_errors"

    def spec(self, specs: Specs) -> Tree:
        return specs.probe(self)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        errors, rests, worked = 0, 0, mark is not None
        last: Exception | None = None
        streak, endless = _Streak(), self.endless

        def hopeless(count: int) -> RuntimeError:
            return RuntimeError(
                f"All {count} elements {'in a row ' * worked}before ignore_errors failed. "
                f"The last: {last!r}"
            )

        def report(error: Exception) -> None:
            nonlocal errors, rests, last
            if not faults.is_damage(error):
                raise faults.noted(error)
            rest = faults.loses_rest(error)
            errors, rests, last = errors + 1, rests + rest, error
            context.stats.add("ignored_errors", 1)
            context.stats.add("ignored_rests", rest)
            if (rests if rest else errors - rests) <= _MOST_WARNINGS:
                told = " ".join([repr(error), *getattr(error, "__notes__", [])])
                what = _REST if rest else "an element"
                warnings.warn(f"ignore_errors left out {what}: {told}", stacklevel=1)
            if endless and streak.grows_to(_HOPELESS_ERRORS):
                raise hopeless(_HOPELESS_ERRORS) from error

        for block in dataclasses.replace(context, report=report).blocks(self.parent, mark):
            worked = True
            streak.end()
            yield block
        if errors and not worked:
            raise hopeless(errors) from last
        if errors > _MOST_WARNINGS:
            more = f", and {rests} times {_REST}" if rests else ""
            message = f"ignore_errors left out {errors - rests} elements in this pass{more}."
            warnings.warn(message, stacklevel=1)

    def only(self, field: str) -> Stage:
        return self  # An element is left out if any of its fields fails.

    def guesses(self, specs: Specs) -> bool:
        return True

    def reach(self, above: float) -> float:
        return above
