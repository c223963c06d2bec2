"""How streams move: in blocks of rows, each row with a *mark* from which its stage can start again.

A `stage` here is a `Stage`, whose module builds on this one.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._threads.pool import Pool
from jaxdata._threads.stats import Stats

Mark = Any
Marks = Callable[[int], Mark]
"""From a row of a block to its mark. Few are ever asked for. It must keep no rows alive."""
Report = Callable[[Exception], None]
T = TypeVar("T")
BLOCK_ROWS = 1024
BLOCK_BYTES = 1 << 22
_SUSPICIOUS_ROWS = 1_000_000


class Block(NamedTuple):
    columns: Columns
    size: int
    marks: Marks

    def within(self, number: int) -> "Block":
        """The same rows, for a stage that goes through numbered parts."""
        marks = self.marks
        return self._replace(marks=lambda row: (number, marks(row)))


class Where(NamedTuple):
    """A reader's place: the mark of the last row that it read, and how many it has read.

    The next row's mark would not do, as there may be no next row, or none yet.
    """

    mark: Mark = None
    ordinal: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """One element of a stage, in a recipe or in a Dataset that an interleave made `inside` it."""

    inside: "Inner | None"
    stage: Any
    epoch: int
    mark: Mark


@dataclasses.dataclass(frozen=True, eq=False)
class Inner:
    """A Dataset that an interleave made. The mark of its `origin` is where the parent stood."""

    origin: Place
    recipe: Any


def strict(error: Exception) -> None:
    raise error


@dataclasses.dataclass(frozen=True)
class Streak:
    """A `Report` that tells `take` how many errors its stage has met since its last sound element.

    Each stage has its own count, since buffers and threads delay elements and not errors.
    """

    take: Callable[[Exception, int], None]
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    stage: Hashable = None

    def __call__(self, error: Exception) -> None:
        self.counts[self.stage] += 1
        self.take(error, self.counts[self.stage])

    def sound(self, made: T) -> T:
        self.counts[self.stage] = 0
        return made


def _role(inside: Inner | None, stage: Any) -> Hashable:
    """The same for the stages that do one job in each of an interleave's Datasets."""
    if inside is None:
        return stage
    return _role(inside.origin.inside, inside.origin.stage), stage.__class__, len([*stage.walk()])


@dataclasses.dataclass(frozen=True)
class Context:
    """What the stages of one pass share."""

    pool: Pool
    stats: Stats
    epoch: int
    by_position: Callable[["Context", Any, Mark], Iterator[Block]]
    """The engine's blocks of indexed data, and of the stages that treat a stream as such."""
    held: Mapping[BuiltinSource, Any] = dataclasses.field(default_factory=dict)
    """The sources that are wholly in memory."""
    report: Report = strict
    """Takes an error that concerns one element. If it returns, that element is left out."""
    report_hole: Report | None = None
    """If set, the next stage reports here, and gives a row of None in the element's place."""
    inside: Inner | None = None
    on_left_out: Callable[[Place], None] | None = None
    on_inner: Callable[[Inner, Callable[[], Any]], None] | None = None
    """Takes each inner Dataset that is opened, and a function that makes it once more."""
    one_by_one: Callable[[], bool] = bool
    """While it is true, an element is made only when it is asked for, and so in order."""

    def place(self, stage: Any, mark: Mark) -> Place:
        return Place(self.inside, stage, self.epoch, mark)

    def blocks(self, stage: Any, mark: Mark, lazy: bool = False) -> Iterator[Block]:
        """The elements of any stage from a mark on. With `lazy`, a column may be a `LazyGather`."""
        own = self
        if isinstance(self.report, Streak):
            streak = dataclasses.replace(self.report, stage=_role(self.inside, stage))
            own = dataclasses.replace(self, report=streak)
        if stage.in_order or not stage.is_stream:
            blocks = own.ending_streak(self.by_position(own, stage, mark))
        else:
            blocks = own.ending_streak(stage.blocks(own.without_holes(), mark))
        if lazy or not self.held:
            return blocks
        return (block._replace(columns=columns.gathered(block.columns)) for block in blocks)

    def ending_streak(self, made: Iterator[T]) -> Iterator[T]:
        """For what a stage makes, on the thread where it reports."""
        if not isinstance(streak := self.report, Streak):
            return made
        return (streak.sound(each) for each in made)

    def reader(self, stage: Any, where: Any = None, lazy: bool = False) -> "BlockReader":
        open_ = functools.partial(self.blocks, stage, lazy=lazy)
        return BlockReader(open_, Where(*where or ()), stage.describe())

    def at(self, epoch: Any) -> "Context":
        return dataclasses.replace(self, epoch=int(epoch))

    def without_holes(self) -> "Context":
        return dataclasses.replace(self, report_hole=None)


class BlockReader:
    """Reads any number of rows from blocks. The marks of what it gives are `Where`s."""

    def __init__(self, open_: Callable[[Mark], Iterator[Block]], where: Where, name: str) -> None:
        self._open, self._name = open_, name
        self.ordinal = where.ordinal
        self._last: Callable[[], Mark] = lambda: where.mark
        self._blocks: Iterator[Block] | None = None
        self._block = Block(None, 0, int)
        self._used = 0

    @property
    def where(self) -> Where:
        return Where(self._last(), self.ordinal)

    @property
    def available(self) -> int:
        """How many rows can be had without waiting."""
        return self._block.size - self._used

    def wait(self) -> int:
        """Waits for a row, and says how many are available. 0 is the end."""
        owed = False
        if self._blocks is None:
            self._blocks, owed = self._open(self._last()), self.ordinal > 0
        while not self.available:
            block = next(self._blocks, None)
            if block is None:
                if owed:
                    raise shorter_error(self._name)
                return 0
            self._block, self._used, owed = block, int(owed), False
        return self.available

    def places(self) -> Marks:
        """From a number of the available rows to where the reader will be after them."""
        last, marks, used, ordinal = self._last, self._block.marks, self._used, self.ordinal
        return lambda row: Where(marks(used + row - 1) if row else last(), ordinal + row)

    def some(self, most: int | None = None) -> Block:
        """After `wait` has found rows: no more of them than are ready."""
        count, places = min(self.available, most or self.available), self.places()
        rows = self._block.columns
        if count < self._block.size:
            rows = columns.part(rows, self._used, self._used + count)
        self._advance(count)
        return Block(rows, count, places)

    def take(self, wanted: int) -> Block:
        """`wanted` rows, or as many as are left."""
        parts, total = [], 0
        while total < wanted and self.wait():
            parts.append(self.some(wanted - total))
            total += parts[-1].size
        if len(parts) > 1:
            rows = columns.merge([part.columns for part in parts], None, self._name)
            return Block(rows, total, chained([(part.size, part.marks) for part in parts]))
        return parts[0] if parts else Block(None, 0, self.places())

    def last(self) -> list[Columns]:
        """The last row that has come from the blocks, if any has."""
        rows, size, _ = self._block
        return [columns.part(rows, size - 1, size)] if size else []

    def skip_to(self, ordinal: int) -> None:
        while self.ordinal < ordinal and self.wait():
            self._advance(min(self.available, ordinal - self.ordinal))

    def _advance(self, count: int) -> None:
        self._used += count
        self.ordinal += count
        self._last = functools.partial(self._block.marks, self._used - 1)


def chained(parts: Sequence[tuple[int, Marks]]) -> Marks:
    """The marks of blocks of these sizes, end to end."""
    starts = [0, *itertools.accumulate(size for size, _ in parts[:-1])]

    def marks(row: int) -> Mark:
        part = bisect.bisect_right(starts, row) - 1
        return parts[part][1](row - starts[part])

    return marks


def picked(marks: Marks, rows: Any) -> Marks:
    """The marks of some `rows` of a block."""
    return lambda row: marks(int(rows[row]))


def divided(marks: Marks, bounds: Any, starts: Any) -> Marks:
    """For rows that begin at `starts`, within elements that lie end to end at `bounds`.

    Each is the mark of an element, and how much of it has been given.
    """

    def mark(row: int) -> Mark:
        element = bisect.bisect_right(bounds, starts[row]) - 1
        return marks(element), int(starts[row] - bounds[element])

    return mark


def weave(readers: Mapping[int, BlockReader], owners: np.ndarray, origin: str) -> Block:
    """A row from the reader of each owner in turn, for as long as no reader has to wait.

    A mark is a dict of each reader's place.
    """
    for number in np.unique(owners).tolist():
        turns = np.flatnonzero(owners == number)
        if len(turns) > readers[number].available:
            owners = owners[: turns[readers[number].available]]
    places = {number: reader.places() for number, reader in readers.items()}
    counts = zip(*(array.tolist() for array in np.unique(owners, return_counts=True)), strict=True)
    rows, *others = [readers[number].some(count).columns for number, count in counts]
    if others:
        rows = columns.merge([rows, *others], np.argsort(np.argsort(owners, stable=True)), origin)

    def marks(row: int) -> Mark:
        return {n: place(int((owners[:row] == n).sum())) for n, place in places.items()}

    return Block(rows, len(owners), marks)


def shorter_error(name: str) -> ValueError:
    return ValueError(
        f"{name} ends before the place to resume from. A stream must give the same elements "
        "each time it is read."
    )


class EmptyRepeatGuard:
    """Notices a stage that reads an endless repeat and will never give anything.

    It raises where that is certain, and warns where it is only likely.
    """

    def __init__(self, parent: Any, name: str, resumed: bool) -> None:
        self._name, self._rows = name, 0
        self._watching = parent.endless and not resumed
        # After two repetitions, such a parent has shown every element that it will ever give.
        periodic = self._watching and all(step.keeps_all for step in parent.walk())
        self._limit = 2 * parent.rounds.period if periodic else math.inf

    def gave(self) -> None:
        self._watching = False

    def read(self, rows: int) -> None:
        if not self._watching:
            return
        self._rows += rows
        if self._rows > self._limit:
            raise ValueError(f"{self._name} keeps nothing of an endless repeat.")
        if self._rows >= _SUSPICIOUS_ROWS > self._rows - rows:
            message = (
                f"{self._name} has kept nothing of {self._rows:,} elements of an endless stream."
            )
            warnings.warn(message, stacklevel=1)
