"""`batch(n, lanes=k)`: `k` copies of the recipe above it, each of which gives `n / k` rows.

Position `p` above the batch is row `p // k` of lane `p % k`. The maps at the end of the recipe are
taken out of the lanes, and work on those positions as on any others: in one program, and only on
the rows that this host needs.
"""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

import numpy as np

from jaxdata._adapters.stream import LaneTurn
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._threads.pool import Limiter, Pool
from jaxdata._verbs import deal
from jaxdata._verbs.batch import Batch
from jaxdata._verbs.blocks import Block, BlockReader, Context, Inner, Mark, Marks, Where, chained
from jaxdata._verbs.enumerate import Enumerate
from jaxdata._verbs.executor import Request
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.route import Fetch, Rows
from jaxdata._verbs.stage import Elementwise, HostWork, Sequential, Specs, Stage, Unary

_LANES_AT_ONCE = 64
_ROUNDS_AHEAD = 3
# Going round the lanes has a cost, so a round grows to this many rows of each or bytes of all,
# unless it keeps the batch waiting this long.
_ROUND_ROWS = 128
_ROUND_BYTES = 1 << 24
_ROUND_SECONDS = 0.1


def in_lanes(stage: Stage, size: int, drop: bool, pad: bool, lanes: int) -> Stage:
    if size % lanes:
        raise ValueError(
            f"lanes must divide the batch size, and {lanes} does not divide {size}. Each lane "
            "gives the same number of rows."
        )
    parent = stage
    if stage.is_stream or stage.has_files:
        maps, recipe = _hoisted(deal.streamed(stage))
        parent = _LaneRows(Lanes(recipe, lanes, size // lanes))
        for each in maps:
            parent = each.with_parents((parent,))
    if not (pad or parent.endless):
        raise ValueError(
            "Lanes end at different times, so their rows would be lost. To train, call repeat() "
            "before batch. To see each record once, pass pad_remainder=True."
        )
    if pad and stage.is_padded and parent.is_stream:
        raise ValueError("With lanes, pass pad_remainder=True only to the batch that has them.")
    return LanedBatch(parent, size, drop, pad, lanes)


def _hoisted(stage: Stage, last: bool = True) -> tuple[list[Stage], Stage]:
    """The maps that can as well come after the lanes, first to last, and the rest of the recipe.

    They pass a repeat or a shuffle, unless they count their elements.
    """
    if isinstance(stage, Elementwise) and (last or not isinstance(stage, Enumerate)):
        maps, rest = _hoisted(stage.parent, last)
        return [*maps, stage], rest
    shuffles = stage.selects and stage.distinct and stage.randomness
    if isinstance(stage, Repeat) or (shuffles and isinstance(stage, Unary)):
        maps, rest = _hoisted(stage.parent, False)
        return maps, stage.with_parents((rest,))
    return [], stage


class LanedBatch(Batch):
    lanes: int

    def describe(self) -> str:
        return f"{super().describe()[:-1]}, lanes={self.lanes})"

    def signature(self) -> str:
        return f"{super().signature()[:-1]}, lanes={self.lanes})"

    def order(self, size: int) -> np.ndarray:
        return np.arange(size).reshape(-1, self.lanes).T.ravel()

    def valid(self, rows: Rows) -> Fetch | np.ndarray:
        stage = self.parent
        while isinstance(stage, Elementwise) and not isinstance(stage, _LaneRows):
            stage = stage.parent
        if isinstance(stage, _LaneRows):
            return Fetch(_LaneRows(stage.parent, valid=True), rows)
        return rows.live

    def in_one_lane(self) -> dict[str, Any]:
        return {"lanes": 1}


@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """What a host's lanes gave for some batches, from position `first` on.

    Lane `j` has `sizes[j]` of the `rows` from `starts[j]` on, or if that is 0, one to pad with.
    """

    first: int
    rows: Columns
    starts: np.ndarray
    sizes: np.ndarray

    def valid(self, positions: np.ndarray) -> np.ndarray:
        ordinals, lanes = np.divmod(positions - self.first, len(self.sizes))
        return ordinals < self.sizes[lanes]

    def take(self, positions: np.ndarray) -> Columns:
        ordinals, lanes = np.divmod(positions - self.first, len(self.sizes))
        assert (self.starts[lanes] >= 0).all(), "This row is another host's."
        last = np.maximum(self.sizes[lanes] - 1, 0)
        return columns.take_all(self.rows, self.starts[lanes] + np.minimum(ordinals, last))

    def has_rows(self, position: int) -> bool:
        """Whether any of the lanes is still going at the start of this batch."""
        return bool((position - self.first) // len(self.sizes) < self.sizes.max())


class _LaneRows(HostWork, Elementwise):
    """Takes each row, or whether it is `valid`, from the `Round` that stands for it."""

    valid: bool = False

    keeps_all = True

    def describe(self) -> str:
        return self.parent.describe()

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    def fetch(self, request: Request) -> Future:
        rounds = request.ask(self.parent, request.rows)
        return request.finish(functools.partial(self._take, request.rows), [rounds], _LaneRows)

    def _take(self, rows: Rows, rounds: np.ndarray) -> Columns:
        ends = [0, *(np.flatnonzero(rounds[1:] != rounds[:-1]) + 1), len(rounds)]
        take = Round.valid if self.valid else Round.take
        parts = [take(rounds[a], rows.positions[a:b]) for a, b in itertools.pairwise(ends)]
        made = parts[0] if len(parts) == 1 else columns.merge(parts, None, "the lanes")
        return made & rows.live if self.valid else made

    def role(self) -> None:
        return None


class _Taken(NamedTuple):
    """Some rows of one lane: fewer than were asked for if it has ended, or met `error`."""

    parts: list[Columns]
    size: int
    places: Marks
    error: Exception | None


def _take(reader: BlockReader, wanted: int, before: _Taken | None = None) -> _Taken:
    """A lane that has no more rows gives its last one again, to pad with."""
    blocks, size, error = [], 0, before and before.error
    try:
        while size < wanted and not error and reader.wait():
            blocks.append(reader.some(wanted - size))
            size += blocks[-1].size
    except Exception as raised:
        error = raised
    if not blocks:
        return _Taken(reader.last(), 0, reader.places(), error)
    places = chained([(block.size, block.marks) for block in blocks])
    return _Taken([block.columns for block in blocks], size, places, error)


def _rounds(pool: Pool, lanes: list[BlockReader], rows: int) -> Iterator[tuple[int, list[_Taken]]]:
    """A number of batches, and their `rows` from each lane. One that waits holds up no other."""
    limiter, pending = Limiter(lambda: _LANES_AT_ONCE), collections.deque[Any]()
    batches, latest = 1, [list[Future]()] * len(lanes)
    for number in itertools.count():
        while len(pending) < (_ROUNDS_AHEAD if number else 1):
            tasks = (functools.partial(_take, lane, batches * rows) for lane in lanes)
            latest = [
                [pool.submit(number, task, before, limiter=limiter, may_block=True)]
                for task, before in zip(tasks, latest, strict=True)
            ]
            pending.append((batches, latest))
        asked, futures = pending.popleft()
        start = time.perf_counter()
        taken = [future.result() for (future,) in futures]
        is_quick = time.perf_counter() - start < _ROUND_SECONDS * (1 + len(lanes) / _LANES_AT_ONCE)
        fitting = _ROUND_BYTES * asked // max(columns.nbytes([each.parts for each in taken]), 1)
        batches = max(min(batches * (1 + is_quick), _ROUND_ROWS // rows, fitting), 1)
        yield asked, taken


class Lanes(Sequential, Unary):
    """Runs `count` copies of its parent side by side. Each position's value is its `Round`.

    A mark is a position, and the place of each lane at the start of that batch, or False for a
    lane that this host does not run.
    """

    count: int
    rows: int
    """Of each lane in a batch."""
    own: tuple[int, ...] | None = dataclasses.field(default=None, compare=False)
    """The lanes that this host runs, if not all do all. It then pads until it is stopped."""

    nests = distinct = True

    def describe(self) -> str:
        return f"lanes={self.count}"

    def signature(self) -> str:
        return f"lanes({self.count})"

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    @property
    def lane_count(self) -> int:
        return self.count

    def dealt(self) -> None:
        return None

    def in_one_lane(self) -> dict[str, Any]:
        return {"count": 1, "rows": 1, "own": None}

    def lane(self, number: int) -> Stage:
        return deal.for_lane(self.parent, deal.Hand(LaneTurn(number, self.count)))

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        position, places = mark or (0, [None] * self.count)
        own, size = self.own or range(self.count), self.count * self.rows
        first = position - position % size
        context.pool.lanes = max(context.pool.lanes, len(own))
        lanes = [self._open(context, number, places[number]) for number in own]
        spare = functools.cache(functools.partial(self._any_row, context))
        for asked, taken in _rounds(context.pool, lanes, self.rows):
            failed = [each for each in taken if each.error and each.size < asked * self.rows]
            if failed:  # The batches before the error are still due.
                given = min(each.size for each in failed) // self.rows
            else:
                given = asked if self.own else -(-max(each.size for each in taken) // self.rows)
            if given and all(parts := [each.parts or spare() for each in taken]):
                made = self._round(first, own, taken, parts)
                skipped, count = max(position - first, 0), given * size
                where = {n: (each.places, each.size) for n, each in zip(own, taken, strict=True)}
                column = np.broadcast_to(columns.objects([made]), count - skipped)
                marks = functools.partial(self._mark, first, skipped, where)
                yield Block(column, len(column), marks)
                first += count
            elif not failed:
                return
            if failed:
                raise cast(Exception, min(failed, key=lambda each: each.size).error)

    def _open(self, context: Context, number: int, where: Any) -> BlockReader:
        recipe = self.lane(number)
        inside = Inner(context.place(self, Where(None, number)), recipe)
        return dataclasses.replace(context, inside=inside).reader(recipe, where)

    def _any_row(self, context: Context) -> list[Columns]:
        """What pads a lane that has no row at all. It is the same on every host."""
        taken = _take(context.reader(self.parent), 1)
        if taken.error:
            raise taken.error
        return taken.parts

    def _round(
        self, first: int, own: Sequence[int], taken: list[_Taken], parts: list[list[Columns]]
    ) -> Round:
        starts, sizes = np.full(self.count, -1), np.zeros(self.count, np.int64)
        sizes[list(own)] = [each.size for each in taken]
        starts[list(own)] = np.cumsum([0, *(each.size or 1 for each in taken[:-1])])
        rows = columns.merge([part for each in parts for part in each], None, "the lanes")
        return Round(first, rows, starts, sizes)

    def _mark(self, first: int, skipped: int, where: dict[int, Any], row: int) -> Mark:
        read = (skipped + row) // (self.count * self.rows) * self.rows
        places = {lane: marks(min(read, size)) for lane, (marks, size) in where.items()}
        return first + skipped + row, [places.get(lane, False) for lane in range(self.count)]

    def role(self) -> str:
        here = f", and this host runs {len(self.own):,}" if self.own else ""
        return f"the recipe above runs {self.count:,} times, side by side{here}"
