"""`ignore_errors`."""

import dataclasses
import warnings
from collections.abc import Iterator

from jaxdata._elements.trees import Tree
from jaxdata._storage import faults
from jaxdata._verbs.blocks import Block, Context, Mark, Streak
from jaxdata._verbs.stage import Sequential, Specs, Stage, Unary

_MOST_WARNINGS = 5
_REST = "all or the rest of a file or an inner Dataset, an unknown number of elements"
_HOPELESS_ERRORS = 1000


class IgnoreErrors(Sequential, Unary):
    selects = distinct = keeps_order = True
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
        endless, most = self.endless, 1 if self.turn.of > 1 else _MOST_WARNINGS

        def hopeless(count: int) -> RuntimeError:
            return RuntimeError(
                f"All {count} elements {'in a row ' * worked}before ignore_errors failed. "
                f"The last: {last!r}"
            )

        def report(error: Exception, in_a_row: int) -> None:
            nonlocal errors, rests, last
            if not faults.is_damage(error):
                raise faults.noted(error)
            rest = faults.loses_rest(error)
            errors, rests, last = errors + 1, rests + rest, error
            context.stats.add("ignored_errors", 1)
            context.stats.add("ignored_rests", rest)
            if (rests if rest else errors - rests) <= most:
                told = " ".join([repr(error), *getattr(error, "__notes__", [])])
                what = _REST if rest else "an element"
                warnings.warn(f"ignore_errors left out {what}: {told}", stacklevel=1)
            if endless and in_a_row >= _HOPELESS_ERRORS:
                raise hopeless(_HOPELESS_ERRORS) from error

        for block in dataclasses.replace(context, report=Streak(report)).blocks(self.parent, mark):
            worked = True
            yield block
        if self.turn.of > 1:
            return  # One lane of many may be dealt only damage, and its count is not the pass's.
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
