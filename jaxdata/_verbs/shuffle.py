"""`shuffle`: a keyed permutation of indexed data, or a buffer over a stream."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._verbs import checks, hashing
from jaxdata._verbs.blocks import Block, Context, Mark, Marks, picked
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Randomness, Reorder, Sequential, Specs, Stage, Unary

_LEAST_STRIDE = 256


def shuffle(stage: Stage, size: int | None, seed: Any, reshuffle: bool) -> Stage:
    if size == 0:
        raise ValueError("buffer_size must be at least 1. For a seed, write shuffle(seed=0).")
    if not stage.is_stream:
        return Shuffle(stage, checks.randomness(seed), reshuffle, buffer=size)
    if size is None:
        raise ValueError(
            "A stream is shuffled through a buffer, so pass its size, as in shuffle(10_000). "
            "To shuffle all of it, cache() first, or shuffle earlier in the chain."
        )
    return BufferedShuffle(stage, size, checks.randomness(seed), reshuffle)


class Shuffle(Reorder):
    random: Randomness
    reshuffle: bool
    tag: int = hashing.SHUFFLE
    buffer: int | None = dataclasses.field(default=None, compare=False)
    """The size that was asked for, which only lanes use."""

    keeps_all = distinct = True
    looks_ahead = False  # Each repetition is permuted on its own.

    def describe(self) -> str:
        if self.tag == hashing.SPLIT:
            return f"split({self.random})"
        return f"shuffle({self.random}{'' if self.reshuffle else ', the same in every epoch'})"

    def signature(self) -> str:
        return f"shuffle(reshuffle_each_iteration={self.reshuffle}, use {self.tag})"

    def count_elements(self) -> int | None:
        return self.parent.length

    def locate(self, rows: Rows) -> Rows:
        epochs = rows.epochs if self.reshuffle else np.zeros(1, np.uint64)
        if (rounds := self.rounds) is None:
            return rows.moved(self._permute(rows.positions, self.length or 0, epochs))
        number = rounds.number(rows.positions)
        start, stop = rounds.start(number), rounds.start(number + 1)
        sizes = (stop if self.length is None else np.minimum(stop, self.length)) - start
        epochs = np.broadcast_to(hashing.repetition_epochs(epochs, number), rows.shape)
        positions = rows.positions - start
        for size in np.unique(hashing.collapse(sizes)):
            same = sizes == size
            positions[same] = self._permute(positions[same], int(size), epochs[same])
        return rows.moved(positions + start)

    def dealt(self) -> Stage | None:
        if self.buffer is None:
            return None
        return BufferedShuffle(self.parent, self.buffer, self.random, self.reshuffle)

    def _permute(self, positions: np.ndarray, length: int, epochs: np.ndarray) -> np.ndarray:
        keys = hashing.fold(self.tag, self.random.seed, length, hashing.collapse(epochs))
        return hashing.permute(positions, length, keys)


class BufferedShuffle(Sequential, Unary):
    size: int
    random: Randomness
    reshuffle: bool

    selects = distinct = True

    def describe(self) -> str:
        return f"shuffle({self.size}, {self.random})"

    def signature(self) -> str:
        return f"shuffle({self.size}, reshuffle_each_iteration={self.reshuffle})"

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """Each new row pushes a random one out of the buffer. At the end, the rest is permuted."""
        given, oldest, *_ = mark or (0, None)
        reader, size = context.reader(self.parent, oldest), self.size
        salt = (hashing.BUFFER, self.random.seed, context.epoch if self.reshuffle else 0)
        held: dict[int, tuple[int, Tree]] = {}
        # The buffer's oldest row is looked for only at fixed steps, which also makes it cheap.
        places, stride = collections.deque([reader.where]), max(size // 4, _LEAST_STRIDE)

        # A restore has no need of the newest row's place, but checks the inner Datasets in it.
        has_inners = any(step.nests and not step.lane_count for step in self.walk())

        def block(out: list[Tree], newest: Marks) -> Block:
            first, place = given, places[0]
            rows = columns.stack(out, self.describe())
            if has_inners:
                return Block(rows, len(out), lambda row: (first + row, place, newest(row)))
            return Block(rows, len(out), lambda row: (first + row, place))

        largest = 1
        while reader.wait():
            first = reader.ordinal
            rows, count, marks = reader.some(stride - first % stride)
            largest = max(largest, count)
            ordinals = np.arange(first, first + count)
            drawn = (hashing.fold(*salt, ordinals) % size).astype(np.int64)
            slots = np.where(ordinals < size, ordinals, drawn).tolist()
            out, arrivals = [], zip(slots, columns.elements(rows), strict=True)
            for ordinal, (slot, element) in enumerate(arrivals, first):
                if ordinal - size >= given:
                    out.append(held[slot][1])
                held[slot] = ordinal, element
            if out:
                yield block(out, picked(marks, range(count - len(out) + 1, count + 1)))
                given += len(out)
            if reader.ordinal % stride == 0:
                places.append(reader.where)
                needed = min(ordinal for ordinal, _ in held.values())
                while len(places) > 1 and places[1].ordinal <= needed:
                    places.popleft()
        left, end = min(reader.ordinal, size), reader.where
        if not left:
            return
        order = hashing.permute(np.arange(left), left, hashing.fold(*salt, reader.ordinal, 0))
        for start in range(given - (reader.ordinal - left), left, largest):
            out = [held.pop(slot)[1] for slot in order[start : start + largest].tolist()]
            yield block(out, lambda _: end)
            given += len(out)

    @property
    def rereads(self) -> float:
        """About how long ago the buffer's oldest row was read."""
        return self.size * (1 + math.log(self.size))

    def replay(self) -> str:
        return "replays from the oldest element that it held"
