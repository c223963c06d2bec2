"""`bucket_by_sequence_length`."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax

from jaxdata._elements import columns, padding
from jaxdata._elements.columns import Columns
from jaxdata._elements.padding import Known, Padding
from jaxdata._elements.trees import Tree
from jaxdata._verbs import rereading
from jaxdata._verbs.blocks import Block, Context, Mark
from jaxdata._verbs.map import answers
from jaxdata._verbs.rereading import Rereader, Stretch
from jaxdata._verbs.stage import Sequential, Specs, Unary


class Buckets(Sequential, Unary):
    """Its parent gives pairs of an element and its length."""

    boundaries: tuple[int, ...]
    sizes: tuple[int, ...]
    padding: Padding | None
    to_boundary: bool
    drop: bool
    element: Callable[[], Tree] = dataclasses.field(compare=False)
    known: Callable[[], Known] = dataclasses.field(compare=False)
    """Both give the specs of an element, but this says how far they can be trusted."""

    distinct = True
    axes = 1

    def __post_init__(self) -> None:
        boundaries, sizes = self.boundaries, self.sizes
        if any(low >= high for low, high in itertools.pairwise(boundaries)):
            raise ValueError(f"bucket_boundaries must rise. Got {list(boundaries)}.")
        if len(sizes) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} boundaries make {len(boundaries) + 1} buckets, "
                f"so pass as many batch sizes. Got {len(sizes)}."
            )

    def describe(self) -> str:
        return f"bucket_by_sequence_length({list(self.boundaries)}, {list(self.sizes)})"

    def signature(self) -> str:
        return f"buckets({self.boundaries}, {self.sizes}, drop_remainder={self.drop})"

    def spec(self, specs: Specs) -> Tree:
        fixed = self.sizes[0] if self.drop and len(set(self.sizes)) == 1 else None
        return (self.padding or Padding(None, None)).spec(specs.of(self.parent)[0], fixed)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """A mark says, for each bucket, the ordinal before which its rows have been delivered."""
        oldest, done = mark or (None, [0] * len(self.sizes))
        reader, done = Rereader(context, self.parent, oldest), list(done)
        held: list[list[Tree]] = [[] for _ in done]
        stretches: list[list[Stretch]] = [[] for _ in done]
        least = rereading.least_gap(self.parent)
        known = self.known() if self.to_boundary else Known()

        def flush(bucket: int, ordinal: int) -> Block:
            needed = [stretch for own in stretches for stretch in own]
            mark = (rereading.place(needed, least), tuple(done))
            batch = self._batch(bucket, known, columns.stack(held[bucket], self.describe()))
            held[bucket], stretches[bucket], done[bucket] = [], [], ordinal
            return Block(jax.tree.map(lambda array: array[None], batch), 1, lambda _: mark)

        while reader.wait():
            first, (asked, _, places) = reader.ordinal, reader.some()
            rows, lengths = answers(self, asked, "iu", "integer")
            pairs = zip(columns.elements(rows), lengths.tolist(), strict=True)
            for ordinal, (element, length) in enumerate(pairs, first):
                bucket = bisect.bisect_right(self.boundaries, length)
                if self.to_boundary and bucket == len(self.boundaries):
                    raise ValueError(
                        f"Element {ordinal} has length {length}. With pad_to_bucket_boundary=True, "
                        f"lengths must be below the last boundary, {self.boundaries[-1]}."
                    )
                if ordinal >= done[bucket]:
                    held[bucket].append(element)
                    own = stretches[bucket]
                    near = own and ordinal - own[-1].stop <= least
                    start = own.pop().start if near else places(ordinal - first)
                    own.append(Stretch(start, ordinal + 1))
                    if len(held[bucket]) == self.sizes[bucket]:
                        yield flush(bucket, ordinal + 1)
        for bucket, rest in enumerate(held):
            if rest and not self.drop:
                stretches[bucket].append(Stretch(reader.where, reader.ordinal))
                yield flush(bucket, reader.ordinal)

    def _batch(self, bucket: int, known: Known, rows: Columns) -> Tree:
        if self.padding is not None:
            length = self.boundaries[bucket] - 1 if self.to_boundary else None
            return self.padding.batch(padding.informed(rows, self.element), length, known)
        if any(isinstance(column, columns.Ragged) for column in jax.tree.leaves(rows)):
            raise ValueError("With no_padding=True, the elements of a bucket must have one shape.")
        return rows

    @property
    def batch_sizes(self) -> range:
        return range(1, max(self.sizes) + 1)

    def replay(self) -> str:
        return "reads again the elements that it held"
