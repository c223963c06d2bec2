"""Deals a recipe's sources among lanes, so that each record goes to one in each repetition."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.stream import EVERY_RECORD, LaneTurn, Piece, Stream
from jaxdata._adapters.transformed import Transform, Transformed, transforms
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._threads import concurrency
from jaxdata._threads.concurrency import Width
from jaxdata._verbs import hashing, recipes
from jaxdata._verbs.blocks import Block, Context, Mark, Report
from jaxdata._verbs.executor import Request
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.read import Read, in_pieces
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Elementwise, HostWork, Reorder, Sequential, Specs, Stage, Unary


class Hand(NamedTuple):
    """What one lane is dealt. All lanes work it out from the same seed and epoch."""

    lane: LaneTurn = EVERY_RECORD
    seed: int | None = None
    """That of a shuffle below. Without one, a lane reads its files in their order."""
    anew: bool = False
    """Whether it changes with the epoch, as it does under a repeat."""

    def key(self, epoch: int) -> np.ndarray:
        return hashing.fold(hashing.DEAL, self.seed or 0, epoch * self.anew)

    def files(self, count: int, epoch: int) -> tuple[list[int], LaneTurn]:
        """The numbers of its files, and its turn in each."""
        (lane, lanes), key = self.lane, self.key(epoch)
        offset = int(key[0]) * self.anew
        if not 0 < count < lanes:
            places, turn = np.arange((lane + offset) % lanes, count, lanes), EVERY_RECORD
        else:  # Neighbours share a file, since they are mostly on one host.
            place = lane * count // lanes
            first, stop = -(-place * lanes // count), -(-(place + 1) * lanes // count)
            sharers = stop - first
            places, turn = np.array([place]), LaneTurn((lane + offset) % sharers, sharers)
        if self.anew or self.seed is not None:
            places = hashing.permute(places, count, key)
        return (np.sort(places) if self.seed is None else places).tolist(), turn


EVERYTHING = Hand()


class Files(Stream):
    """A reader's files, end to end.

    A mark is a file's place among those read, its own mark, and the checksum of all the files.
    """

    def __init__(self, reader: BuiltinSource | Stream, stored: BuiltinSource | Stream) -> None:
        """`stored` is the reader without its transforms."""
        self.name, self.reader, self._stored = reader.name, reader, stored
        self.files = stored.by_file() or ()
        self.replay = next((file.replay for file in self.files if file.replay), None)

    def pieces(
        self,
        mark: Any,
        report: Report,
        hand: Hand = EVERYTHING,
        epoch: int = 0,
        named: bool = False,
    ) -> Iterator[Piece]:
        numbers, turn = hand.files(len(self.files), epoch)
        first, inner, checksum = mark or (0, None, self._checksum)
        if checksum != self._checksum:  # After `allow_changed`, another file may have this place.
            first, inner = max(min(first, len(numbers) - 1), 0), None
        for place in range(first, len(numbers)):
            file = self.files[numbers[place]]
            for rows, marks, nbytes in file.pieces(inner, report, turn):
                if len(marks):
                    if named:
                        rows = rows, columns.objects([f"{file.name}"] * len(marks))
                    yield Piece(rows, [(place, each, self._checksum) for each in marks], nbytes)
            inner = None

    def spec(self) -> Tree | None:
        return self._stored.spec()

    def dealt_paths(self) -> Sequence[str]:
        """A saved set has none, since each copy of it may name its parts differently."""
        if isinstance(self.reader, BuiltinSource):
            return self.reader.files()
        return [file.name for file in self.files]

    @functools.cached_property
    def _checksum(self) -> int:
        return zlib.crc32(json.dumps([file.identity() for file in self.files]).encode())

    def identity(self) -> Any:
        return f"{len(self.files)} files to deal, checksum {self._checksum:08x}"

    def fingerprint(self) -> Any:
        return self.reader.fingerprint()


class ByFile(Generate):
    """One lane's files of a reader."""

    stream: Files
    named: bool = False
    """Whether each record is paired with its file's name."""
    hand: Hand = dataclasses.field(default=EVERYTHING, compare=False)

    def spec(self, specs: Specs) -> Tree:
        record = super().spec(specs)
        return (record, Spec((), np.dtype(object))) if self.named else record

    def pieces(self, context: Context, mark: Mark) -> Iterator[Piece]:
        return self.stream.pieces(mark, context.report, self.hand, context.epoch, self.named)

    @property
    def redraws(self) -> bool:
        return self.hand.lane.of > 1

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return getattr(self.stream.reader, "class_names", None)

    def role(self) -> str:
        return f"{len(self.stream.files):,} files, dealt among the lanes and read front to back"


class _Transforming(HostWork, Elementwise):
    """A reader's transforms. Its parent gives pairs of a record and the name of its file."""

    chain: tuple[Transform, ...] = dataclasses.field(compare=False)

    keeps_all = True

    def describe(self) -> str:
        suffix = "".join(transform.suffix for transform in self.chain)
        return suffix.removeprefix(".") or "the reader's decoding"

    def spec(self, specs: Specs) -> Tree:
        element, _ = specs.of(self.parent)
        for transform in self.chain:
            element = transform.spec(element)
        return element

    def fetch(self, request: Request) -> Future:
        above, width = request.ask(self.parent, request.rows), self.width
        limiter = request.limiter(self.chain, width)
        return in_pieces(request, self._apply, [above], self.chain, self.describe(), width, limiter)

    def _apply(self, start: int, stop: int, pairs: Columns) -> Columns:
        rows, names = columns.part(pairs, start, stop)
        for transform in self.chain:
            rows = transform.located(rows, lambda row: f"a record of {names[row]}")
        return rows

    @property
    def width(self) -> Width:
        return concurrency.width_of(self.chain[-1], 1, concurrency.most_threads())


class ByPosition(Sequential, Unary):
    """One lane's elements of indexed data: one of each run of as many as there are lanes."""

    hand: Hand = dataclasses.field(default=EVERYTHING, compare=False)

    selects = distinct = True

    def describe(self) -> str:
        return "lanes"

    def signature(self) -> str:
        return "dealt by position"

    def spec(self, specs: Specs) -> Tree:
        return specs.of(self.parent)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        key = int(self.hand.key(context.epoch)[0])
        return context.blocks(_OneOfEachRun(self.parent, key, turn=self.hand.lane), mark)

    @property
    def redraws(self) -> bool:
        return self.hand.lane.of > 1

    def role(self) -> str:
        return "the elements above are dealt by position"


class _OneOfEachRun(Reorder):
    """Each run starts at a random lane, or a pattern in the data could favour some records."""

    key: int

    def describe(self) -> str:
        return self.parent.describe()

    def signature(self) -> None:
        return None

    def count_elements(self) -> int | None:
        if self.parent.length is None:
            return None
        runs = self.parent.length // self.turn.of
        return runs + int(self._positions(np.array([runs]))[0] < self.parent.length)

    def locate(self, rows: Rows) -> Rows:
        return rows.moved(self._positions(rows.positions))

    def _positions(self, runs: np.ndarray) -> np.ndarray:
        lane, lanes = self.turn
        offsets = (hashing.fold(self.key, runs) % lanes).astype(np.int64)
        return runs * lanes + (lane + offsets) % lanes


def streamed(stage: Stage) -> Stage:
    """The recipe as streams, ready to be dealt. As it stands, it is a single lane."""
    if not (stage.is_stream or stage.has_files):
        return ByPosition(stage)
    if isinstance(stage, Read):
        # A reader's decoding becomes a stage, so that all cores share it, and buffers stay small.
        source, chain = stage.source, transforms(stage.source)
        while isinstance(source, InMemory | Transformed):
            source = source.inner
        files = ByFile(Files(stage.source, source), named=bool(chain))
        return _Transforming(files, chain) if chain else files
    if isinstance(stage, Generate) and stage.has_files:
        return ByFile(Files(stage.stream, stage.stream))
    if not stage.parents or (dealt := stage.dealt()) is None:
        raise ValueError(f"{stage.describe()} cannot be dealt among lanes. {_fix(stage)}")
    parents = tuple(map(streamed, dealt.parents))
    # A verb that looks at a few elements when it needs their specs must not index the files.
    probes = {
        name: functools.partial(value.func, streamed(value.args[0]))
        for name, value in vars(dealt).items()
        if isinstance(value, functools.partial) and value.args and isinstance(value.args[0], Stage)
    }
    return dealt.with_parents(parents, **probes)


def _fix(stage: Stage) -> str:
    if stage.lane_count:
        return "Give lanes to one batch only."
    if getattr(stage, "shard", None):
        return "Lanes already give each host its own share, so leave it out."
    if not stage.parents:
        return (
            "It can only be read from its start. List its parts and read each in flat_map, as in "
            "Dataset.range(parts).flat_map(read_part), or cache() it first, or leave out lanes."
        )
    return (
        "It needs the order of the whole stream, and a lane has only its share. Call it on indexed "
        "data: straight after a reader of plain files, or after save() or cache(). To limit the "
        "number of batches, slice after batch."
    )


def for_lane(stage: Stage, hand: Hand) -> Stage:
    """One lane's copy of a recipe that is `streamed`."""
    if isinstance(stage, ByFile | ByPosition):
        return stage.with_parents(stage.parents, hand=hand)
    fields = {"turn": hand.lane} | _salted(hand.lane.first, stage, inner=False)
    if isinstance(stage, Repeat):
        hand = hand._replace(anew=True)
    elif stage.selects and stage.randomness:
        hand = Hand(hand.lane, stage.randomness.seed, hand.anew or stage.redraws)
    return stage.with_parents(tuple(for_lane(parent, hand) for parent in stage.parents), **fields)


def _salted(lane: int, stage: Any, inner: bool = True) -> dict[str, Any]:
    """An inner Dataset keeps the seeds of its fixed orders, such as that of a split."""
    fields: dict[str, Any] = {}
    if (random := stage.randomness) and (not inner or (random.given and stage.redraws)):
        seed = int(hashing.fold(hashing.LANE, random.seed, lane)[0])
        fields["random"] = dataclasses.replace(random, seed=seed, given=True)
    if stage.nests:
        salted = functools.partial(recipes.rebuilt, changes=functools.partial(_salted, lane))
        fields["filters"] = (*stage.filters, salted)
    return fields
