"""Stream stages that hold rows back. A restore reads again from the oldest row that was held."""

import bisect
import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._iterator.streaming import blocks, rowwise
from jaxdata._iterator.streaming.blocks import BLOCK_ROWS, Block, Context, Mark, Marks, Where
from jaxdata._iterator.streaming.futility import Watch
from jaxdata._verbs import hashing, packing, padding, streams

_LEAST_STRIDE = 256


def _elements(rows: Columns) -> list[Tree]:
    """Copies, so that one held row does not keep its whole block alive."""
    leaves, treedef = jax.tree.flatten(rows)
    each = ([row.copy() for row in columns.rows_of(leaf)] for leaf in leaves)
    return [treedef.unflatten(row) for row in zip(*each, strict=True)]


def shuffle(context: Context, stage: streams.Buffer, mark: Mark) -> Iterator[Block]:
    """Each new row pushes a random one out of the buffer. At the end, the rest is permuted."""
    given, oldest, *_ = mark or (0, None)
    reader, size = context.reader(stage.parent, oldest), stage.size
    salt = (hashing.BUFFER, stage.random.seed, context.epoch if stage.reshuffle else 0)
    held: dict[int, tuple[int, Tree]] = {}
    # The buffer's oldest row is looked for only at fixed steps, which also makes it cheap.
    places, stride = collections.deque([reader.where]), max(size // 4, _LEAST_STRIDE)

    # A restore has no need of the newest row's place, but checks the inner Datasets in it.
    has_inners = any(isinstance(step, streams.Interleave) for step in stage.walk())

    def block(out: list[Tree], newest: Marks) -> Block:
        first, place = given, places[0]
        rows = columns.stack(out, stage.describe())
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
        out = []
        for ordinal, slot, element in zip(ordinals.tolist(), slots, _elements(rows), strict=True):
            if ordinal - size >= given:
                out.append(held[slot][1])
            held[slot] = ordinal, element
        if out:
            yield block(out, functools.partial(_later, marks, count - len(out) + 1))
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


def _later(marks: Marks, skipped: int, row: int) -> Mark:
    return marks(skipped + row)


def buckets(context: Context, stage: streams.Buckets, mark: Mark) -> Iterator[Block]:
    """A mark says, for each bucket, the ordinal before which its rows have been delivered."""
    oldest, done = mark or (None, [0] * len(stage.sizes))
    reader, done = context.reader(stage.parent, oldest), list(done)
    held: list[list[Tree]] = [[] for _ in done]
    since: dict[int, Where] = {}
    known = stage.known() if stage.to_boundary else padding.Known()

    def flush(bucket: int, ordinal: int) -> Block:
        mark = (min(since.values(), key=lambda where: where.ordinal), tuple(done))
        batch = _batch(stage, bucket, known, columns.stack(held[bucket], stage.describe()))
        held[bucket], done[bucket] = [], ordinal
        del since[bucket]
        return Block(jax.tree.map(lambda array: array[None], batch), 1, lambda _: mark)

    while reader.wait():
        first, (asked, _, places) = reader.ordinal, reader.some()
        rows, lengths = rowwise.said(stage, asked, "iu", "integer")
        pairs = zip(_elements(rows), lengths.tolist(), strict=True)
        for ordinal, (element, length) in enumerate(pairs, first):
            bucket = bisect.bisect_right(stage.boundaries, length)
            if stage.to_boundary and bucket == len(stage.boundaries):
                raise ValueError(
                    f"Element {ordinal} has length {length}. With pad_to_bucket_boundary=True, "
                    f"lengths must be below the last boundary, {stage.boundaries[-1]}."
                )
            if ordinal >= done[bucket]:
                held[bucket].append(element)
                if bucket not in since:
                    since[bucket] = places(ordinal - first)
                if len(held[bucket]) == stage.sizes[bucket]:
                    yield flush(bucket, ordinal + 1)
    for bucket in [] if stage.drop else sorted(since):
        yield flush(bucket, reader.ordinal)


def _batch(stage: streams.Buckets, bucket: int, known: padding.Known, rows: Columns) -> Tree:
    if stage.padding is not None:
        length = stage.boundaries[bucket] - 1 if stage.to_boundary else None
        return stage.padding.batch(padding.informed(rows, stage.element), length, known)
    if any(isinstance(column, columns.Ragged) for column in jax.tree.leaves(rows)):
        raise ValueError("With no_padding=True, the elements of a bucket must have one shape.")
    return rows


def pack(context: Context, stage: streams.PackStream, mark: Mark) -> Iterator[Block]:
    """A mark is the place of a document, and how many of its tokens have been used."""
    oldest, used = mark or (None, 0)
    reader, size = context.reader(stage.parent, oldest), stage.size
    held: collections.deque[tuple[Marks, dict[str, Any], np.ndarray]] = collections.deque()
    tokens, more = 0, True
    watch = Watch(stage, stage.describe(), mark is not None)
    while more:
        more = bool(reader.wait())
        if more:
            documents, count, places = reader.some()
            values, bounds = packing.joined(documents)
            if bounds[-1]:
                held.append((places, values, np.diff(bounds)))
                tokens += int(bounds[-1])
                watch.gave()
            watch.read(count)
        firsts = np.arange(used, tokens - (size - 1 if more else 0), size)
        if not len(firsts):
            continue
        values = columns.merge([part for _, part, _ in held], None, stage.describe())
        bounds = np.cumsum(np.concatenate([[0], *(lengths for *_, lengths in held)]))
        places = blocks.chained([(len(lengths), places) for places, _, lengths in held])
        step = max(BLOCK_ROWS**2 // 4 // size, 1)
        for some in np.split(firsts, range(step, len(firsts), step)):
            rows = packing.cut(values, bounds, bounds, some, size)
            yield Block(rows, len(some), functools.partial(_token_mark, places, bounds, some))
        used = int(firsts[-1]) + size
        while held and (spent := int(held[0][2].sum())) <= used:
            held.popleft()
            used, tokens = used - spent, tokens - spent


def _token_mark(places: Marks, bounds: np.ndarray, firsts: np.ndarray, row: int) -> Mark:
    document = int(np.searchsorted(bounds, firsts[row], side="right")) - 1
    return places(document), int(firsts[row] - bounds[document])
