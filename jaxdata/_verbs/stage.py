"""A recipe is a tree of stages, and each verb adds one. This is all that the engine knows of them.

A verb says what it takes (`Elementwise`, any other `Unary`, or `Join`) and how it works (`Reorder`,
`HostWork`, `Sequential`, or with a `route` of its own, in the compiled program).

The abstract methods have no safe default, so a verb that lacks one does not load. Everything else
has a default that is safe, though it may be slow or refuse too much.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, dataclass_transform

import numpy as np

from jaxdata._adapters.stream import EVERY_RECORD, FileStream, LaneTurn
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads.concurrency import Width
from jaxdata._threads.memo import Memo, cached_property
from jaxdata._threads.stats import Stats
from jaxdata._verbs.blocks import Block, Context, Mark
from jaxdata._verbs.executor import Request
from jaxdata._verbs.route import Expr, Fetch, Route, Rows


class Rounds(NamedTuple):
    """Where repetitions fall: position p lies in repetition `(offset + p * step) // period`."""

    period: int
    offset: int = 0
    step: int = 1

    def number(self, position: Any) -> Any:
        return (self.offset + position * self.step) // self.period

    def start(self, number: Any) -> np.ndarray:
        return np.maximum(-((self.offset - number * self.period) // self.step), 0)


@dataclasses.dataclass(eq=False)
class Randomness:
    """The only part of a recipe that changes. Datasets derived from a stage share it."""

    seed: int
    given: bool
    next_epoch: int = 0

    def __str__(self) -> str:
        return f"seed={self.seed}" if self.given else "no seed"


class FenceError(Exception):
    """A stage was asked for an element at or after its `fence`, which is the argument."""


class Specs(Protocol):
    """What a stage's `spec` may ask. Each answer is one element, as a tree of `Spec`."""

    short: bool
    """Whether each `batch` stands for its short last batch."""

    def of(self, stage: "Stage") -> Tree: ...

    def of_any(self, stage: "Stage") -> Tree:
        """With None for each size in which a short batch differs."""

    def probe(self, stage: "Stage", least: bool = False) -> Tree:
        """Makes a few elements, or with `least` as few as will do."""

    def trace(self, stage: "Stage", element: Tree) -> Tree:
        """What a device map makes of `element`."""


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True, eq=False)
class Stage(abc.ABC):
    """One step of a recipe. Each subclass is a frozen dataclass, which is equal only to itself.

    A cache is stale when a field's value differs. One that decides no element has `compare=False`.
    """

    turn: LaneTurn = dataclasses.field(default=EVERY_RECORD, compare=False, kw_only=True)
    """Which lane this copy of the stage runs in, and of how many."""

    on_host = False
    """The host makes its elements, so that no program reaches above it."""
    in_order = False
    """It takes its parent's rows in order, so over a stream it works as over indexed data."""
    selects = False
    """It only chooses and reorders elements."""
    keeps_order = False
    """Its elements come in the order of its parents' rows. That follows from `in_order`."""
    keeps_all = False
    """In every repetition it gives the same elements: one for each of its parent's."""
    transforms = False
    """It runs a function on its elements' values."""
    distinct = False
    """No row of a parent goes into two of its elements. That follows from `in_order`."""
    regroups = False
    """It cuts its parent's rows into new elements, of which the last may be short or padded."""
    nests = False
    """Its elements are those of recipes that its `inner_recipe` makes while it runs."""
    places = False
    """It puts elements on the devices of its `sharding`, and has a wish for `resident`."""
    axes = 0
    """How many axes of batches it adds."""

    def __init_subclass__(cls, kind: bool = False) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        members = ((name, getattr(cls, name, None)) for name in dir(cls))
        missing = [name for name, each in members if getattr(each, "__isabstractmethod__", False)]
        if missing and not kind:
            raise TypeError(f"The verb {cls.__name__} does not define {', '.join(missing)}.")

    # What every verb must say.

    @abc.abstractmethod
    def describe(self) -> str:
        """The call, for `explain` and for errors."""

    @abc.abstractmethod
    def signature(self) -> str | None:
        """Its line in a saved state, with all that decides the order apart from its seed.

        None if it decides nothing. A line that was released must never change.
        """

    @abc.abstractmethod
    def count_elements(self) -> int | None:
        """The length of indexed data, or None if it never ends."""

    @abc.abstractmethod
    def spec(self, specs: Specs) -> Tree:
        """One element, in its host dtypes."""

    @abc.abstractmethod
    def route(self, rows: Rows, route: Route) -> Expr:
        """How indexed elements are made. What the host must supply is fed to `route`."""

    def fetch(self, request: Request) -> Future:
        """The columns of a `Fetch` that it fed to a route."""
        raise NotImplementedError

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """The elements of a stream from a mark on, unless it is `in_order`."""
        raise ValueError(f"{self.describe()} needs indexed data. Call it after cache().")

    @cached_property
    def memo(self) -> Memo:
        """For what is large, or slow to make. It is not sent to workers."""
        return Memo()

    # The shape of the recipe.

    @property
    def parents(self) -> tuple["Stage", ...]:
        return ()

    @property
    def made_from(self) -> tuple["Stage", ...]:
        """Its parents, or the recipe that made its records."""
        return self.parents

    def with_parents(self, parents: tuple["Stage", ...], /, **fields: Any) -> "Stage":
        """A copy with these parents and fields, or the stage itself if nothing differs."""
        return dataclasses.replace(self, **fields) if fields else self

    def walk(self) -> Iterator["Stage"]:
        """Every stage of the recipe, sources first."""
        for parent in self.parents:
            yield from parent.walk()
        yield self

    def lineage(self) -> Iterator["Stage"]:
        """Like `walk`, but also through what has been cached or already pulled from a stream."""
        for above in self.made_from:
            yield from above.lineage()
        yield self

    def above(self, rows: Rows) -> Iterator[tuple["Stage", Rows]]:
        """Each parent that these rows are made from, with its own rows."""
        return ((parent, rows) for parent in self.parents)

    def only(self, field: str) -> "Stage":
        """The same elements, of which no other field than this has to be made."""
        return self

    # Length and order.

    @cached_property
    def length(self) -> int | None:
        """The number of elements, or None if they never end or come from a stream."""
        return None if self.is_stream else self.count_elements()

    @cached_property
    def is_stream(self) -> bool:
        """Whether elements can only be made in order."""
        return any(parent.is_stream for parent in self.parents)

    @property
    def endless(self) -> bool:
        return self.never_ends() if self.is_stream or self.has_files else self.length is None

    def never_ends(self) -> bool:
        """Whether a stream is known to have no end."""
        return any(parent.endless for parent in self.parents)

    @property
    def looks_ahead(self) -> bool:
        """Whether its early elements can depend on where its parent ends."""
        return not self.in_order

    @property
    def rounds(self) -> Rounds | None:
        """Set downstream of a `repeat`, and always where the elements never end."""
        return None

    @property
    def randomness(self) -> Randomness | None:
        return getattr(self, "random", None)

    @property
    def redraws(self) -> bool:
        """Whether it draws anew in each epoch."""
        return self.randomness is not None and getattr(self, "reshuffle", True)

    def uses(self, count: int) -> Sequence[float]:
        """For each parent, how many of its first elements are enough for `count` of these."""
        return [math.inf] * len(self.parents)

    def common_start(self, line: str, epoch: int) -> int | None:
        """If `line` is its signature under another schedule: how many first elements are the same.

        Such a stage has a field `fence`, a position from which it raises `FenceError`.
        """
        return None

    # What `stats()` counts.

    @property
    def counters(self) -> Sequence[Hashable]:
        """Each is a name, or a pair of something that the stage's copies share and a name."""
        return ()

    def tally(self, rows: Rows) -> Mapping[Any, int]:
        """What some indexed elements add to its `counters`."""
        return {}

    def tally_stream(self, stats: Stats, start: int, stop: int, epoch: int) -> Mapping[Any, int]:
        """The same for a stretch of a stream that has been made, if its positions tell."""
        return {}

    @cached_property
    def tallies(self) -> bool:
        return any(step.counters for step in self.walk())

    # Batches.

    @property
    def batch_sizes(self) -> range | None:
        """The sizes that its batches may have, if it makes any."""
        return None

    @property
    def batch_size(self) -> int | None:
        """Set if it makes batches of one size, apart from the last."""
        return None

    @property
    def short(self) -> int:
        """The size of the last batch if it is delivered short, else 0."""
        return 0

    @property
    def short_sizes(self) -> set[int]:
        """Those of any other short batches, for which its spec leaves the first size open."""
        return set()

    def kinds(self, rows: Rows) -> np.ndarray:
        """A number for each of these batches. Those with one number have the same shapes."""
        return np.zeros_like(rows.positions)

    @cached_property
    def is_padded(self) -> bool:
        """Whether its elements carry the field `valid` of `pad_remainder`."""
        return any(above.is_padded for above in self.made_from)

    def is_cut(self, rows: Rows) -> bool:
        """Whether one of these elements is short or padded, as its parent ended within it."""
        return False

    # Lanes.

    def by_file(self) -> Sequence[FileStream] | None:
        """The files of a reader that lanes can deal."""
        return None

    def dealt(self) -> "Stage | None":
        """The verb as each lane runs it, on its own share of its parents' elements, as streams.

        None if it needs all the elements, or their positions.
        """
        return self if self.in_order or type(self).blocks is not Stage.blocks else None

    def in_one_lane(self) -> dict[str, Any]:
        """The fields with which it gives elements of the same spec, from as little as will do."""
        return {}

    @property
    def lane_count(self) -> int:
        """How many copies of its parent it runs, as inner recipes. Its `lane(j)` makes one."""
        return 0

    @cached_property
    def has_files(self) -> bool:
        """Whether lanes would deal files for it. Until it runs, nothing may ask for its length."""
        if not self.parents:
            return self.by_file() is not None
        return any(parent.has_files for parent in self.parents) and self.dealt() is not None

    # What the engine plans by. None of it changes an element.

    @cached_property
    def compiles(self) -> bool:
        """Whether its recipe has a device map."""
        return any(parent.compiles for parent in self.parents)

    @property
    def width(self) -> Width | None:
        """How many threads work on it, if that work may take long."""
        return None

    @property
    def instant(self) -> bool:
        """Whether its own work cannot block, so that many elements may be made together."""
        return self.width is None and (self.in_order or not (self.is_stream and self.needs_values))

    @property
    def needs_values(self) -> bool:
        """Whether the host looks at its parents' values. If not, they may stay on the device."""
        return self.on_host or (self.is_stream and not self.in_order)

    def can_gather(self, rows: Callable[[], Tree]) -> bool:
        """Whether it can leave the `rows()` of a resident source on the device."""
        return True

    @property
    def fetched_from(self) -> tuple["Stage", ...]:
        """The parents whose elements are made for it."""
        return self.parents

    @property
    def ahead(self) -> int | None:
        """How many elements it asks to have ready."""
        return None

    @property
    def remote_requests(self) -> int | None:
        """How many requests keep its workers busy, if it has any."""
        return None

    def placement(self, above: list[Tree]) -> Tree:
        """The shardings that its fields are to get, given those of what it is made from."""
        return next((each for each in above if each is not None), None)

    def guesses(self, specs: Specs) -> bool:
        """Whether its `spec` is learnt from a few elements, given that none above is."""
        return False

    @property
    def mixes_dtypes(self) -> bool:
        """Whether a field's dtype could differ between its elements."""
        return False

    # For `explain`, and for the checks against leaks.

    def role(self) -> str | None:
        """Where it runs. None leaves it out of `explain`."""
        if self.on_host:
            return "on the host, a batch at a time"
        work = "chooses indices" if self.selects else "changes the structure"
        return f"{work}, and moves no data"

    def replay(self) -> str | None:
        """What a restore has to read again."""
        return None

    def copies(self) -> str | None:
        """What to call it, if it can put one example into several elements."""
        safe = self.in_order or self.distinct or not self.parents
        return None if safe else self.describe().partition("(")[0]

    def reach(self, above: float) -> float:
        """With how many of its next elements a window may share rows, given its parents' number."""
        return above if self.in_order or self.keeps_order else math.inf


class Unary(Stage, kind=True):
    """A stage with one parent."""

    parent: Stage

    @property
    def parents(self) -> tuple[Stage, ...]:
        return (self.parent,)

    def with_parents(self, parents: tuple[Stage, ...], /, **fields: Any) -> Stage:
        changed = {} if parents == self.parents else {"parent": parents[0]}
        return super().with_parents(parents, **fields, **changed)

    @property
    def rounds(self) -> Rounds | None:
        return self.parent.rounds

    def locate(self, rows: Rows) -> Rows:
        """The rows of the parent that these rows are made from."""
        return rows

    def above(self, rows: Rows) -> Iterator[tuple[Stage, Rows]]:
        yield self.parent, self.locate(rows)

    def span(self, first: int, last: int) -> tuple[int, int]:
        """If it is `in_order`: the first and last of the parent's rows for these elements."""
        return first, last

    def uses(self, count: int) -> Sequence[float]:
        if self.in_order:
            return [self.span(0, count - 1)[1] + 1]
        if self.keeps_all and self.distinct and not self.is_stream and (rounds := self.rounds):
            return [int(rounds.start(rounds.number(count - 1) + 1))]  # It stays within these.
        return super().uses(count)

    def only(self, field: str) -> Stage:
        return self.with_parents((self.parent.only(field),)) if self.selects else self


class Elementwise(Unary, kind=True):
    """Makes one element of each of its parent's, and so decides nothing of the order."""

    in_order = True

    def signature(self) -> str | None:
        return None

    def count_elements(self) -> int | None:
        return self.parent.length


class Join(Stage, kind=True):
    """A stage with several parents."""

    parts: tuple[Stage, ...]

    @property
    def parents(self) -> tuple[Stage, ...]:
        return self.parts

    def with_parents(self, parents: tuple[Stage, ...], /, **fields: Any) -> Stage:
        changed = {} if parents == self.parents else {"parts": parents}
        return super().with_parents(parents, **fields, **changed)


class Reorder(Unary, kind=True):
    """Chooses and reorders indexed elements. It only changes which rows are fetched."""

    selects = True

    @abc.abstractmethod
    def locate(self, rows: Rows) -> Rows: ...

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    def route(self, rows: Rows, route: Route) -> Expr:
        return self.parent.route(self.locate(rows), route)


class HostWork(Stage, kind=True):
    """Makes indexed elements on the host, many at a time."""

    on_host = True

    @abc.abstractmethod
    def fetch(self, request: Request) -> Future: ...

    def route(self, rows: Rows, route: Route) -> Expr:
        return route.feed(Fetch(self, rows))


class Columnwise(HostWork, Elementwise, kind=True):
    """Changes its parent's columns on the host, by a function that cannot block."""

    @abc.abstractmethod
    def apply(self, rows: Columns) -> Columns: ...

    def fetch(self, request: Request) -> Future:
        above = request.ask(self.parent, request.rows)
        return request.finish(request.timed("host_map_seconds", self.apply), [above])


class Sequential(Stage, kind=True):
    """Makes a stream: elements that can only be made in order."""

    is_stream = True

    @abc.abstractmethod
    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]: ...

    def count_elements(self) -> None:
        return None

    def route(self, rows: Rows, route: Route) -> Expr:
        raise NotImplementedError

    def role(self) -> str | None:
        return "a stream: on the host, in order"
