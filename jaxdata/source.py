"""What a recipe needs from the data at its root."""

import abc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree


class Skipped(NamedTuple):
    """A file or record that `skip_bad=True` left out."""

    where: str
    reason: str


class Span(NamedTuple):
    """Records `start` up to `stop` of something stored."""

    of: Hashable
    start: int
    stop: int


class Source(abc.ABC):
    """A length, and a read of many records at once."""

    name: str
    """How `explain()` and errors refer to it, such as `load('mnist', 'train')`."""

    class_names: tuple[str, ...] | None = None

    in_class_order: bool = False

    spans: tuple[Span, ...] = ()
    """What it joins end to end, if it is a selection. `split` finds copies by these."""

    skipped: tuple[Skipped, ...] = ()

    max_readers: int | None = None
    """How many reads may run at once. With 1 they also run in order. None sets no limit."""

    instant: bool = False
    """Reads never block or fail, so many batches may be read in one go."""

    is_mapped: bool = False
    """It reads a user's memmap, so holding it takes a copy."""

    columnar: bool = False
    """A read of a few records costs nearly as much as one of many, so only a slow one is cut."""

    _files: Sequence[str] = ()

    @property
    def can_be_held(self) -> bool:
        """Whether `columns()` works, if the user asks for the whole source in memory."""
        return self.nbytes() is not None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Columns:
        """The records at `indices`: int64, one axis, in range, not empty, in any order.

        The caller owns the result and may write to it.
        """

    def spec(self) -> Tree | None:
        """One element as a tree of `Spec`, or None to have it inferred from the first record."""
        return None

    def locate(self, index: int) -> str:
        """Where a record is, for people: a path, with a line or an offset."""
        return f"record {index} of {self.name}"

    def fingerprint(self) -> Any:
        """A value that changes when the records do, so that a stale cache is noticed.

        It is made of numbers, text, arrays, tuples, lists and dicts, and is the same in every
        process. For files: the reader's options, and each file's name, size and time of change
        as they are now. None has the first and last records stand for all.
        """
        return None

    def files(self) -> Sequence[str]:
        """The files whose sizes and times of change are in the fingerprint."""
        return self._files

    def sample(self, indices: np.ndarray) -> Columns:
        """What stands for a few records in a saved state: the same at any path, on any machine."""
        return self.read(indices)

    def only(self, field: str) -> "Source":
        """A source of the same records, whose reads need give no other field than this."""
        return self

    def reseeded(self, origin: Any) -> "Source":
        """For a cache: the one that this copy of its recipe, with other drawn seeds, makes."""
        raise NotImplementedError

    def sequences(self) -> Tree | None:
        """Each field as `Sequences`, if every record's length is known without reading it."""
        return None

    def nbytes(self) -> int | None:
        """The size of `columns()`, known without reading. None if that is not known."""
        return None

    def columns(self) -> Columns:
        """Every record, in memory. The first call may be slow; all return the same arrays.

        Nobody writes to them. Allocate them with `aligned_empty`, so that a CPU device shares them.
        """
        raise NotImplementedError


class Piece(NamedTuple):
    """Some neighbouring records of a stream, with a mark for each, and about what they weigh."""

    rows: Columns
    marks: Sequence[Any]
    nbytes: int


class Stream(abc.ABC):
    """The lesser kind of source: it can only go forward."""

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
