"""`pack` over documents whose lengths are stored, so that it can stay indexed."""

import abc
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jaxdata._elements import sequences
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import recipes
from jaxdata._verbs.from_stored import FromStored, kept, stored_sequences
from jaxdata._verbs.pack.fitting import Order, RowPlan
from jaxdata._verbs.pack.layout import Pieces, RowLayout, clipped, cut
from jaxdata._verbs.pack.stream import PackStream
from jaxdata._verbs.repeat_each import RepeatEach
from jaxdata._verbs.route import Rows
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Rounds, Specs, Stage

T = TypeVar("T")
_CHUNK = 1 << 16
_STORED_CHUNK = 1 << 18
_LEAST_LAP = 1 << 12
_MOST_SUMS = 1 << 20
_KEPT_DOCUMENTS, _MOST_KEPT = 1 << 22, 64


def pack(parent: Stage, layout: RowLayout) -> Stage:
    """Indexed if the number of rows is known, and the same in every epoch. Otherwise a stream."""
    read, *chain = parent.walk()
    stream = PackStream(parent, layout)
    if not stored_sequences(parent):
        return stream
    moving, period = False, read.length
    for stage in chain:
        if not (_keeps_laps(stage) or stage.randomness or moving):
            period = stage.length
        elif not _keeps_laps(stage):
            return stream
        moving |= stage.redraws or stage.rounds is not None
    if not period or parent.length == 0:
        return stream
    if layout.whole:
        return Whole(parent, layout, period)
    indexed = EndToEnd(parent, layout, period)
    return indexed if indexed.tokens else stream


def _keeps_laps(stage: Stage) -> bool:
    """Whether each of its repetitions holds those of its parent's documents, once each."""
    return stage.keeps_all and not isinstance(stage, RepeatEach)


class Stored(FromStored, kind=True):
    """Each repetition of its parent holds the same `period` documents."""

    layout: RowLayout
    period: int

    regroups = True
    looks_ahead = False

    @abc.abstractmethod
    def pieces(self, rows: Rows) -> list[Pieces]:
        """With the documents' numbers in the source. Each is in the order of its rows."""

    def describe(self) -> str:
        return str(self.layout)

    def with_parents(self, parents: tuple[Stage, ...], /, **fields: Any) -> Stage:
        return self if parents == self.parents else pack(parents[0], self.layout)

    def spec(self, specs: Specs) -> Tree:
        return self.layout.spec(specs.of(self.parent))

    def read(self, rows: Rows) -> Columns:
        pieces, *others = self.pieces(rows)
        if others:
            pieces = Pieces(*map(np.concatenate, zip(pieces, *others, strict=True)))
            order = np.argsort(pieces.rows, kind="stable")
            pieces = Pieces(*(each[order] for each in pieces))
        return self.layout.fill(self.stored, pieces, rows.shape[0])

    def check(self, element: dict[str, Spec]) -> None:
        self.layout.spec(element)

    @cached_property
    def _repetitions(self) -> int | None:
        return None if self.parent.length is None else self.parent.length // self.period

    @cached_property
    def _first(self) -> int | None:
        """The first document, if every repetition is the same stretch of the source, in order."""
        for stage in self.parent.walk():
            is_stretch = type(stage) is Slice and stage.step == 1
            if stage.randomness or not (is_stretch or _keeps_laps(stage)):
                return None
        return int(recipes.records(self.parent, np.zeros(1, np.int64))[0])

    @kept
    def _lengths(self) -> np.ndarray:
        """Of all the source's documents, in a narrow dtype."""
        out = np.empty((len(self.layout.limits), self._count), np.uint16)
        for start in range(0, self._count, _STORED_CHUNK):
            stop = min(start + _STORED_CHUNK, self._count)
            lengths = self.layout.lengths(self.stored, slice(start, stop))
            dtype = np.promote_types(np.min_scalar_type(lengths.max()), out.dtype)
            out = out.astype(dtype, copy=False)
            out[:, start:stop] = lengths
        return out

    @cached_property
    def _count(self) -> int:
        return next(self.parent.walk()).length or 0

    def _orders(self, epochs: np.ndarray, laps: np.ndarray) -> Iterator[tuple[int, int, Any]]:
        """Each epoch and repetition that has an order of its own, with the rows that are in it."""
        if not self.moves:
            epochs = laps = np.zeros_like(laps)
        order = np.lexsort((epochs, laps))
        epochs, laps = epochs[order], laps[order]
        changes = np.flatnonzero((laps[1:] != laps[:-1]) | (epochs[1:] != epochs[:-1])) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(order)]):
            yield int(epochs[start]), int(laps[start]), order[start:stop]

    def _recent(self, make: Callable[[int, int], T], epoch: int, lap: int) -> T:
        most = min(max(_KEPT_DOCUMENTS // self.period, 2), _MOST_KEPT)
        return recipes.recent(self, (epoch, lap), lambda: make(epoch, lap), most)


class EndToEnd(Stored):
    """In the stored order, a row is found by a search of the stored bounds.

    In any other, the lengths of the documents before it in its repetition must be added up.
    """

    def signature(self) -> str:
        return f"{self.layout} of {self.tokens} tokens"

    def count_elements(self) -> int | None:
        return self._repetitions and -(-self._repetitions * self.tokens // self.layout.size)

    @property
    def rounds(self) -> Rounds | None:
        return self.parent.rounds and Rounds(self.tokens, step=self.layout.size)

    def is_cut(self, rows: Rows) -> bool:
        uneven = (self._repetitions or 0) * self.tokens % self.layout.size
        return bool(uneven and (rows.positions + 1 == self.length).any())

    @kept
    def _bounds(self) -> Any:
        """Those that all the fields share, if they are meant to."""
        (first, lead), *others = ((n, f) for n, f in self.stored.items() if f.bounds is not None)
        if isinstance(self.layout.length, dict):
            return None
        last = np.array([self._count])
        for name, other in others:
            if other.bounds[last] != lead.bounds[last]:
                raise self.layout.unequal_error(self.stored, first, name)
        return lead.bounds

    @kept
    def _sizes(self) -> np.ndarray:
        return self.layout.sizes(self._lengths)

    @cached_property
    def tokens(self) -> int:
        """In one repetition."""
        first = 0 if all(map(_keeps_laps, self.parent.walk())) else self._first
        if self._bounds is not None and first is not None:
            return int(np.diff(self._bounds[np.array([first, first + self.period])])[0])
        chunks = (np.arange(n, min(n + _CHUNK, self.period)) for n in range(0, self.period, _CHUNK))
        return sum(int(self._sizes[recipes.records(self.parent, own, 0)].sum()) for own in chunks)

    def pieces(self, rows: Rows) -> list[Pieces]:
        """A *lap* is one repetition, or so many short ones that a row has few laps."""
        searches = self._first is not None and self._bounds is not None
        most = 1 if searches else self._repetitions or _CHUNK
        together = min(-(-_LEAST_LAP // self.period), most)
        size, lap_tokens = self.layout.size, together * self.tokens
        firsts = rows.positions * size
        lasts = firsts + size
        if self._repetitions is not None:
            lasts = np.minimum(lasts, self._repetitions * self.tokens)
        counts = (lasts - 1) // lap_tokens + 1 - firsts // lap_tokens
        owners = np.repeat(np.arange(len(firsts)), counts)
        laps = sequences.ranges(firsts // lap_tokens, counts)
        firsts = np.maximum(firsts[owners] - laps * lap_tokens, 0)
        lasts = np.minimum(lasts[owners] - laps * lap_tokens, lap_tokens)
        found = []
        for epoch, lap, own in self._orders(rows.epochs[owners], laps):
            if searches:
                made = cut(self._bounds, firsts[own] + self._base, lasts[own] + self._base)
            else:
                sums = self._recent(functools.partial(_Sums, self, together), epoch, lap)
                made = sums.pieces(firsts[own], lasts[own])
            found.append(made._replace(rows=owners[own][made.rows]))
        return found

    @kept
    def _base(self) -> np.ndarray:
        return self._bounds[np.array([self._first])]


class _Sums:
    """The tokens before every `stride`-th document of a lap.

    They are added up as they are needed, from the nearer end of those that are still unknown.
    """

    def __init__(self, stage: EndToEnd, repetitions: int, epoch: int, lap: int) -> None:
        count = repetitions * stage.period
        start = lap * count
        count = min(count, (stage.parent.length or start + count) - start)
        parent = stage.parent  # The stage keeps this, so it must not be referred to.
        self._documents = lambda positions: recipes.records(parent, start + positions, epoch)
        self._sizes, self._count = stage._sizes, count
        self._stride = -(-count // _MOST_SUMS)
        self._sums = np.zeros(-(-count // self._stride) + 1, np.int64)
        self._sums[-1] = count // stage.period * stage.tokens
        self._front, self._back = 0, len(self._sums) - 1
        self._lock = threading.Lock()
        self._order: np.ndarray | None = None
        if self._stride == 1:  # A short lap is worked out at once, and its order kept.
            self._order = self._documents(np.arange(count))
            self._sums = sequences.running(self._sizes[self._order])

    def _strides(self, tokens: np.ndarray) -> np.ndarray:
        """The stride that holds each token."""
        sums, step = self._sums, _CHUNK // self._stride
        with self._lock:
            while self._back - self._front > 1:
                low, high = sums[self._front], sums[self._back]
                if not (unknown := tokens[(low <= tokens) & (tokens < high)]).size:
                    break
                if unknown.min() - low <= high - unknown.max():
                    first, stop = self._front, min(self._front + step, self._back - 1)
                    sums[first + 1 : stop + 1] = low + np.cumsum(self._added(first, stop))
                    self._front = stop
                else:
                    first, stop = max(self._back - step, self._front + 1), self._back
                    sums[first:stop] = high - np.cumsum(self._added(first, stop)[::-1])[::-1]
                    self._back = first
            early = np.searchsorted(sums[: self._front + 1], tokens, side="right")
            late = np.searchsorted(sums[self._back :], tokens, side="right")
            return np.where(late, self._back + late, early) - 1

    def _added(self, first: int, stop: int) -> np.ndarray:
        positions = np.arange(first * self._stride, min(stop * self._stride, self._count))
        sizes = self._sizes.take(self._documents(positions))
        return np.add.reduceat(sizes, np.arange(0, len(sizes), self._stride), dtype=np.int64)

    def pieces(self, firsts: np.ndarray, lasts: np.ndarray) -> Pieces:
        if self._order is not None:
            found = cut(self._sums, firsts, lasts)
            return found._replace(documents=self._order[found.documents])
        first, last = np.split(self._strides(np.concatenate([firsts, lasts - 1])), 2)
        stop, sums = np.minimum((last + 1) * self._stride, self._count), self._sums
        counts = stop - first * self._stride
        rows = np.repeat(np.arange(len(firsts)), counts)
        documents = self._documents(sequences.ranges(first * self._stride, counts))
        sizes = self._sizes[documents].astype(np.int64)
        before = np.cumsum(sizes) - sizes
        offsets = (firsts - sums[first] + before[np.cumsum(counts) - counts])[rows] - before
        return clipped(rows, documents, offsets, (lasts - firsts)[rows], sizes)


class Whole(Stored):
    """Each repetition is fitted on its own, by one plan."""

    def signature(self) -> str:
        return f"{self.layout} of {self._plan.rows} rows"

    def count_elements(self) -> int | None:
        if not self._plan.rows and (self._repetitions is None or self._survey[1]):
            raise ValueError(f"{self.layout} keeps nothing: every document is too long or empty.")
        return self._repetitions and self._repetitions * self._plan.rows

    @property
    def rounds(self) -> Rounds | None:
        return self.parent.rounds and Rounds(max(self._plan.rows, 1))

    @property
    def counters(self) -> tuple[str, ...]:
        return self.layout.counters

    def tally(self, rows: Rows) -> dict[str, int]:
        """The documents that were too long are counted evenly over the rows of a repetition."""
        too_long, count = self._survey[1], self._plan.rows
        within = rows.positions % count
        share = (within + 1) * too_long // count - within * too_long // count
        return dict.fromkeys(self.counters, int(share.sum()))

    def _fitted(self, epoch: int, lap: int) -> tuple[np.ndarray, int]:
        """The lengths of one repetition in its order, and how many were too long."""
        out = np.empty((len(self.layout.limits), self.period), np.min_scalar_type(self.layout.size))
        too_long, step = 0, _CHUNK if self._first is None else _STORED_CHUNK
        for start in range(0, self.period, step):
            stop = min(start + step, self.period)
            if self._first is None:
                positions = lap * self.period + np.arange(start, stop)
                numbers: Any = recipes.records(self.parent, positions, epoch)
                lengths = self._lengths.take(numbers, axis=1)
            else:
                numbers = range(self._first + start, self._first + stop)
                lengths = self.layout.lengths(self.stored, slice(numbers.start, numbers.stop))
            out[:, start:stop], over = self.layout.fitted(lengths, numbers)
            too_long += over
        return out, too_long

    @kept
    def _survey(self) -> tuple[RowPlan, int, list[np.ndarray]]:
        """The plan, how many documents are too long, and for a fixed order their lengths."""
        lengths, too_long = self._fitted(0, 0)
        return RowPlan(lengths, self.layout.limits), too_long, [] if self.moves else [lengths]

    @property
    def _plan(self) -> RowPlan:
        return self._survey[0]

    def _order(self, epoch: int, lap: int) -> Order:
        plan, _, lengths = self._survey
        return plan.order(lengths.pop() if lengths else self._fitted(epoch, lap)[0])

    def pieces(self, rows: Rows) -> list[Pieces]:
        plan, found = self._plan, []
        laps, within = np.divmod(rows.positions, plan.rows)
        for epoch, lap, own in self._orders(rows.epochs, laps):
            order = self._recent(self._order, epoch, lap)
            made = plan.pieces(order, within[own])
            documents = recipes.records(self.parent, lap * self.period + made.documents, epoch)
            found.append(made._replace(rows=own[made.rows], documents=documents))
        return found
