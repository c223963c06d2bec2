"""The root of a stream: the records of a `Stream`."""

import json
from collections.abc import Iterator, Sequence

import jax

from jaxdata._adapters.stream import FileStream, Piece, Stream
from jaxdata._elements import columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads.pool import ReadAhead
from jaxdata._verbs.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Context, Mark
from jaxdata._verbs.stage import Sequential, Specs, Stage


class Generate(Sequential):
    stream: Stream

    def describe(self) -> str:
        return self.stream.name

    def signature(self) -> str:
        return f"a stream of {json.dumps(self.stream.identity())}"

    def spec(self, specs: Specs) -> Tree:
        if (spec := self.stream.spec()) is not None:
            return spec
        first = specs.probe(self, least=True)
        return jax.tree.map(lambda spec: Spec((None,) * len(spec.shape), spec.dtype), first)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        def weigh(piece: Piece) -> float:
            return max(piece.nbytes / BLOCK_BYTES, len(piece.marks) / BLOCK_ROWS)

        pieces = context.ending_streak(self.pieces(context, mark))
        pool, threaded = context.pool, context.pool.may_spawn
        ahead = ReadAhead(
            pool, pieces, int(threaded), may_block=threaded, weigh=weigh, paused=context.one_by_one
        )
        for ready in ahead.drain(BLOCK_ROWS):
            rows = ready[0].rows
            if len(ready) > 1:
                rows = columns.merge([piece.rows for piece in ready], None, self.describe())
            marks = [mark for piece in ready for mark in piece.marks]
            yield Block(rows, len(marks), marks.__getitem__)

    def pieces(self, context: Context, mark: Mark) -> Iterator[Piece]:
        return self.stream.pieces(mark, context.report)

    def by_file(self) -> Sequence[FileStream] | None:
        return self.stream.by_file()

    def guesses(self, specs: Specs) -> bool:
        return self.stream.spec() is None

    def replay(self) -> str | None:
        return self.stream.replay and f"replays {self.stream.replay}"


def is_generated(stage: Stage) -> bool:
    """A user's generator may block, or be good for one pass only, so it is never read ahead."""
    return any(isinstance(s, Generate) and s.stream.identity() is None for s in stage.walk())
