"""`pack` over documents whose lengths are known only once they are made."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._elements import columns, sequences
from jaxdata._elements.trees import Tree
from jaxdata._verbs import blocks
from jaxdata._verbs.blocks import Block, Context, EmptyRepeatGuard, Mark, Marks
from jaxdata._verbs.pack.fitting import RowPlan
from jaxdata._verbs.pack.layout import Documents, RowLayout, cut
from jaxdata._verbs.stage import Sequential, Specs, Unary

# Whole documents are fitted within a window. Its last row is half empty, which costs 0.1%.
_WINDOW_ROWS, _LEAST_WINDOW_ROWS = 512, 64
_WINDOW_TOKENS = 1 << 22
_WINDOW_DOCUMENTS = 1 << 16


class _Read(NamedTuple):
    """Some neighbouring documents, and from the number of each to where the reader stood."""

    documents: Documents
    lengths: np.ndarray
    places: Marks

    def part(self, start: int, stop: int) -> "_Read":
        documents = {name: field.part(start, stop) for name, field in self.documents.items()}
        places = blocks.picked(self.places, range(start, stop + 1))
        return _Read(documents, self.lengths[:, start:stop], places)


class PackStream(Sequential, Unary):
    layout: RowLayout

    distinct = True

    def describe(self) -> str:
        return str(self.layout)

    def signature(self) -> str:
        return f"{self.layout} of a stream"

    def spec(self, specs: Specs) -> Tree:
        return self.layout.spec(specs.of(self.parent))

    @property
    def counters(self) -> tuple[str, ...]:
        return self.layout.counters

    def replay(self) -> str | None:
        return "reads the window of documents that it was in" if self.layout.whole else None

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        guard = EmptyRepeatGuard(self.parent, self.describe(), mark is not None)
        place, done = mark or (None, 0)
        rows = self._whole if self.layout.whole else self._end_to_end
        return rows(context, place, done, guard)

    def _end_to_end(
        self, context: Context, place: Mark, used: int, guard: EmptyRepeatGuard
    ) -> Iterator[Block]:
        """A mark is the place of a document, and how many of its tokens have been used."""
        layout, size, reader = self.layout, self.layout.size, context.reader(self.parent, place)
        held: list[_Read] = []
        tokens, more = 0, True
        while more:
            if more := bool(reader.wait()):
                read = self._measured(reader.some())
                if added := int(layout.sizes(read.lengths).sum()):
                    held.append(read)
                    tokens += added
                    guard.gave()
                guard.read(read.lengths.shape[1])
            firsts = np.arange(used, tokens - (size - 1 if more else 0), size)
            if not len(firsts):
                continue
            documents, lengths, places = self._joined(held)
            bounds = sequences.running(layout.sizes(lengths))
            for some in np.split(firsts, range(layout.block_rows, len(firsts), layout.block_rows)):
                pieces = cut(bounds, some, np.minimum(some + size, bounds[-1]))
                rows = layout.fill(documents, pieces, len(some))
                yield Block(rows, len(some), blocks.divided(places, bounds, some))
            used = int(firsts[-1]) + size
            spent = int(bounds.searchsorted(used, "right")) - 1
            used, tokens = used - int(bounds[spent]), tokens - int(bounds[spent])
            while held and spent >= held[0].lengths.shape[1]:
                spent -= held.pop(0).lengths.shape[1]
            held[:1] = [read.part(spent, read.lengths.shape[1]) for read in held[:1]]

    def _whole(
        self, context: Context, place: Mark, given: int, guard: EmptyRepeatGuard
    ) -> Iterator[Block]:
        """A mark is the place of a window's first document, and the number of a row."""
        layout = self.layout
        for (documents, lengths, places), too_long in self._windows(context, place):
            context.stats.tally(dict.fromkeys(layout.counters, 0 if given else too_long))
            plan = RowPlan(lengths, layout.limits)
            order = plan.order(lengths)
            for first in range(given, plan.rows, layout.block_rows):
                rows = np.arange(first, min(first + layout.block_rows, plan.rows))
                packed = layout.fill(documents, plan.pieces(order, rows), len(rows))
                guard.gave()
                yield Block(packed, len(rows), blocks.divided(places, [0], rows))
            guard.read(lengths.shape[1])
            given = 0

    def _windows(self, context: Context, place: Mark) -> Iterator[tuple[_Read, int]]:
        """Each with how many of its documents were too long. Only lengths decide where one ends."""
        layout, reader = self.layout, context.reader(self.parent, place)
        # Lanes share one window's memory, as far as they can.
        share = min(_WINDOW_TOKENS // layout.size, _WINDOW_ROWS) // self.turn.of
        rounds = None if self.parent.is_stream else self.parent.rounds
        first, rest = reader.ordinal, None
        while rest or reader.wait():
            stop = first + _WINDOW_DOCUMENTS
            if rounds:  # Or a row could hold one document twice.
                stop = min(stop, int(rounds.start(rounds.number(first) + 1)))
            held, room, too_long = [], max(share, _LEAST_WINDOW_ROWS) * layout.size, 0
            while room > 0 and first < stop and (rest or reader.wait()):
                read = rest or self._measured(reader.some())
                numbers = range(first, first + read.lengths.shape[1])
                totals = np.cumsum(layout.sizes(layout.fitted(read.lengths, numbers)[0]))
                count = min(int(np.searchsorted(totals, room)) + 1, len(totals), stop - first)
                lengths, over = layout.fitted(read.lengths[:, :count], numbers)
                held.append(read.part(0, count)._replace(lengths=lengths))
                rest = read.part(count, len(totals)) if count < len(totals) else None
                first, room, too_long = first + count, room - totals[count - 1], too_long + over
            yield self._joined(held), too_long

    def _measured(self, block: Block) -> _Read:
        documents = self.layout.documents(block.columns)
        return _Read(documents, self.layout.lengths(documents, slice(0, block.size)), block.marks)

    def _joined(self, held: list[_Read]) -> _Read:
        if len(held) == 1:
            return held[0]
        treedef, fields = columns.by_field([read.documents for read in held], self.describe())
        documents = treedef.unflatten(sequences.end_to_end(each, name) for name, each in fields)
        places = blocks.chained([(read.lengths.shape[1], read.places) for read in held])
        return _Read(documents, np.concatenate([read.lengths for read in held], axis=1), places)
