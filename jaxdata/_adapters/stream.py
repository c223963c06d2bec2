"""The lesser kind of source, which can only go forward."""

import abc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdata._adapters.base import Span
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import cached_property


class Piece(NamedTuple):
    """Some neighbouring records of a stream, with a mark for each, and about what they weigh."""

    rows: Columns
    marks: Sequence[Any]
    nbytes: int


class Stream(abc.ABC):
    name: str

    replay: str | None = "from its start"
    """What a restore reads again, in words for `explain()`. None if it goes straight there."""

    @abc.abstractmethod
    def pieces(self, mark: Any, report: Callable[[Exception], None]) -> Iterator[Piece]:
        """The records from `mark` or None on, as soon as any are ready.

        A mark is an integer or a tuple of them, from which its record comes first. Marks are part
        of saved states, and tuples come back as lists. Errors that concern one record go to
        `report`, which raises them unless `ignore_errors` follows.
        """

    def spec(self) -> Tree | None:
        """One element as a tree of `Spec`. None takes all but the sizes from the first record."""
        return None

    def identity(self) -> Any:
        """JSON-able facts that decide the order, such as the sizes of files, but no path."""
        return None

    def fingerprint(self) -> Any:
        """As for a `Source`."""
        return None

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """As for a `BuiltinSource`."""
        return (Span(self.name, 0, sys.maxsize),)
