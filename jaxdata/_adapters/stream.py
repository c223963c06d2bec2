"""The lesser kind of source, which can only go forward."""

import abc
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import cached_property


class Span(NamedTuple):
    """Records `start` up to `stop` of something stored."""

    of: Hashable
    start: int
    stop: int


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

    def by_file(self) -> "Sequence[FileStream] | None":
        """As for a `BuiltinSource`."""
        return None

    def dealt_paths(self) -> Sequence[str] | None:
        """If lanes deal its files: those whose names must be the same on every host."""
        return None

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """As for a `BuiltinSource`."""
        return (Span(self.name, 0, sys.maxsize),)


class LaneTurn(NamedTuple):
    """One of `of` lanes that share a file. It takes the records numbered `first` modulo `of`."""

    first: int = 0
    of: int = 1

    def among(self, start: int) -> slice:
        """Its own among neighbouring records, of which the first has the number `start`."""
        return slice((self.first - start) % self.of, None, self.of)


EVERY_RECORD = LaneTurn()


class FileStream(Stream):
    """The records of one file, front to back and with no index. Making one opens nothing.

    Its `identity` is known from the listing, as a size is. Many threads may read it at once.
    """

    replay: str | None = "the file that it was in"

    def count(self) -> int | None:
        """How many records of an indexed source it stands for. This may take the file's index."""
        return None

    @abc.abstractmethod
    def pieces(
        self, mark: Any, report: Callable[[Exception], None], turn: LaneTurn = EVERY_RECORD
    ) -> Iterator[Piece]:
        """Only the records of `turn`, which alone are parsed. Damaged ones are numbered too.

        A mark comes back with the same turn. Damage to the rest of the file is reported, whatever
        the turn, and ends it.
        """
