"""`pack`: joins token sequences end to end, and cuts them into rows."""

import collections
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxdata._elements import buffers, columns, sequences
from jaxdata._elements.columns import Columns
from jaxdata._elements.sequences import Sequences
from jaxdata._elements.trees import Spec, Tree, is_numeric
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads.memo import cached_property
from jaxdata._verbs.blocks import BLOCK_ROWS, Block, Context, EmptyRepeatGuard, Mark, Marks, chained
from jaxdata._verbs.executor import Request
from jaxdata._verbs.field import OneField
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows, pick_field
from jaxdata._verbs.stage import HostWork, Rounds, Sequential, Specs, Stage, Unary

_ADDED = ("segment_ids", "positions")
_KEPT_TABLES = 3
_TABLE_LOCK = threading.Lock()


def pack(parent: Stage, size: int) -> Stage:
    """Indexed if the number of rows is known, and the same in every epoch. Otherwise a stream."""
    read, *chain = parent.walk()
    stream = PackStream(parent, size)
    if parent.is_stream or not isinstance(read, Read):
        return stream
    moving, period = False, read.length
    for stage in chain:
        subset = stage.selects and not (stage.keeps_all or stage.randomness)
        if subset and not moving:
            period = stage.length
        elif not (isinstance(stage, OneField) or (stage.selects and stage.keeps_all)):
            return stream
        moving |= stage.redraws or stage.rounds is not None
    if not period or parent.length == 0 or read.source.sequences() is None:
        return stream
    indexed = Pack(parent, size, period)
    return indexed if indexed.stored is not None and indexed.tokens else stream


class Pack(HostWork, Unary):
    """`pack` over stored sequences, where each repetition holds the same `period` documents."""

    size: int
    period: int

    regroups = distinct = True
    looks_ahead = False
    fetched_from = ()  # Its rows are cut straight from the stored tokens.

    def describe(self) -> str:
        return f"pack({self.size})"

    def signature(self) -> str:
        return f"pack({self.size}) of {self.tokens} tokens"

    def count_elements(self) -> int | None:
        if self.parent.length is None:
            return None
        return -(-self.parent.length // self.period * self.tokens // self.size)

    @property
    def rounds(self) -> Rounds | None:
        return self.parent.rounds and Rounds(self.tokens, step=self.size)

    def spec(self, specs: Specs) -> Tree:
        return _spec(specs.of(self.parent), self.size)

    def fetch(self, request: Request) -> Future:
        return request.finish(
            request.timed("read_seconds", functools.partial(self._read, request.rows))
        )

    def above(self, rows: Rows) -> Iterator[tuple[Stage, Rows]]:
        return iter(())

    def is_cut(self, rows: Rows) -> bool:
        uneven = (self.parent.length or 0) // self.period * self.tokens % self.size
        return bool(uneven and (rows.positions + 1 == self.length).any())

    @cached_property
    def stored(self) -> tuple[dict[str, np.ndarray], np.ndarray] | None:
        read, *chain = self.parent.walk()
        assert isinstance(read, Read)
        element = read.source.sequences()
        for stage in chain:
            if isinstance(stage, OneField):
                element = pick_field(element, stage.name)
        named = element if isinstance(element, dict) else {"tokens": element}
        if not all(isinstance(field, Sequences) for field in named.values()):
            return None  # As a stream, it will say what is wrong.
        return _shared(_fields_of(named))

    @cached_property
    def _mapped(self) -> MappedFiles:
        return MappedFiles(self.stored[0].values() if self.stored else ())

    @cached_property
    def tokens(self) -> int:
        """In one repetition."""
        return int(self._table(0, 0, 0)[1][-1])

    @cached_property
    def _tables(self) -> dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]:
        return {}

    def _table(self, epoch: int, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and bounds of the documents of some repetitions."""
        assert self.stored is not None
        seeds = [stage.randomness.seed for stage in self.parent.walk() if stage.randomness]
        key = (epoch, first, last, *seeds)
        with _TABLE_LOCK:
            if key not in self._tables:
                stage = self.parent
                rows = Rows.at(np.arange(first * self.period, (last + 1) * self.period), epoch)
                while isinstance(stage, Unary):
                    rows = stage.locate(rows)
                    stage = stage.parent
                starts, ends = self.stored[1][rows.positions], self.stored[1][rows.positions + 1]
                if len(self._tables) == _KEPT_TABLES:
                    del self._tables[next(iter(self._tables))]
                self._tables[key] = starts, np.append(0, np.cumsum(ends - starts))
            return self._tables[key]

    def _read(self, rows: Rows) -> Columns:
        assert self.stored is not None
        firsts = rows.positions * self.size
        last = (firsts + self.size - 1) // self.tokens
        if self.parent.length is not None:
            last = np.minimum(last, self.parent.length // self.period - 1)
        keys = zip(
            rows.epochs.tolist(), (firsts // self.tokens).tolist(), last.tolist(), strict=True
        )
        groups: dict[tuple[int, int, int], list[int]] = {}
        for index, key in enumerate(keys):
            groups.setdefault(key, []).append(index)
        self._mapped.check()
        made = [
            _cut(self.stored[0], *self._table(*key), firsts[own] - key[1] * self.tokens, self.size)
            for key, own in groups.items()
        ]
        self._mapped.check()
        if len(made) == 1:
            return made[0]
        return columns.merge(made, np.argsort(np.concatenate(list(groups.values()))), "pack")


class PackStream(Sequential, Unary):
    size: int

    distinct = True

    def describe(self) -> str:
        return f"pack({self.size})"

    def signature(self) -> str:
        return f"pack({self.size}) of a stream"

    def spec(self, specs: Specs) -> Tree:
        return _spec(specs.of(self.parent), self.size)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """A mark is the place of a document, and how many of its tokens have been used."""
        oldest, used = mark or (None, 0)
        reader, size = context.reader(self.parent, oldest), self.size
        held: collections.deque[tuple[Marks, dict[str, Any], np.ndarray]] = collections.deque()
        tokens, more = 0, True
        guard = EmptyRepeatGuard(self.parent, self.describe(), mark is not None)
        while more:
            more = bool(reader.wait())
            if more:
                documents, count, places = reader.some()
                values, bounds = _joined(documents)
                if bounds[-1]:
                    held.append((places, values, np.diff(bounds)))
                    tokens += int(bounds[-1])
                    guard.gave()
                guard.read(count)
            firsts = np.arange(used, tokens - (size - 1 if more else 0), size)
            if not len(firsts):
                continue
            values = columns.merge([part for _, part, _ in held], None, self.describe())
            bounds = np.cumsum(np.concatenate([[0], *(lengths for *_, lengths in held)]))
            places = chained([(len(lengths), places) for places, _, lengths in held])
            step = max(BLOCK_ROWS**2 // 4 // size, 1)
            for some in np.split(firsts, range(step, len(firsts), step)):
                rows = _cut(values, bounds, bounds, some, size)
                yield Block(rows, len(some), functools.partial(_token_mark, places, bounds, some))
            used = int(firsts[-1]) + size
            while held and (spent := int(held[0][2].sum())) <= used:
                held.popleft()
                used, tokens = used - spent, tokens - spent


def _token_mark(places: Marks, bounds: np.ndarray, firsts: np.ndarray, row: int) -> Mark:
    document = int(np.searchsorted(bounds, firsts[row], side="right")) - 1
    return places(document), int(firsts[row] - bounds[document])


def _fields_of(element: Tree) -> dict[str, Any]:
    """The sequences of an element by name. A bare one is `tokens`."""
    named = element if isinstance(element, dict) else {"tokens": element}
    if not jax.tree_util.all_leaves(named.values()):
        raise TypeError("pack takes a sequence of tokens, or a flat dict of sequences.")
    if clash := set(named).intersection(_ADDED):
        raise ValueError(f"pack adds a field {clash.pop()!r}, but there is one. Rename yours.")
    return named


def _spec(element: Tree, size: int) -> Tree:
    named = _fields_of(element)
    for name, field in named.items():
        _check(name, field)
    packed = {name: Spec((size, *field.shape[1:]), field.dtype) for name, field in named.items()}
    return packed | dict.fromkeys(_ADDED, Spec((size,), np.dtype(np.int32)))


def _check(name: str, field: Spec) -> None:
    if not (field.shape and is_numeric(field.dtype)):
        raise TypeError(
            f"pack joins sequences of numbers, and {name!r} is {field}. "
            "Tokenize it or drop it in map(..., host=True)."
        )


def _joined(rows: Columns) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The values of each field, and the bounds that they share."""
    named = {}
    for name, column in _fields_of(rows).items():
        _check(name, columns.spec_of(column, 1))
        if (found := sequences.join(column)) is None:
            raise ValueError(f"pack joins {name!r} on its first axis, but its other axes differ.")
        named[name] = found
    return _shared(named)


def _shared(named: dict[str, Sequences]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    (first, lead), *others = named.items()
    for name, other in others:
        if not np.array_equal(lead.bounds, other.bounds):
            raise ValueError(
                f"pack cuts all fields at the same places, but {first!r} and {name!r} differ in "
                "length. Join them into one sequence in a map."
            )
    return {name: field.values for name, field in named.items()}, lead.bounds


def _cut(
    values: dict[str, np.ndarray],
    starts: np.ndarray,
    bounds: np.ndarray,
    firsts: np.ndarray,
    size: int,
) -> Columns:
    """The rows that begin at the tokens `firsts`.

    Document i begins at `starts[i]` in `values`, and is `bounds[i]:bounds[i + 1]` of the whole.
    """
    lasts = np.minimum(firsts + size, bounds[-1])
    first = np.searchsorted(bounds, firsts, side="right") - 1
    counts = np.searchsorted(bounds, lasts, side="left") - first
    row = np.repeat(np.arange(len(firsts)), counts)
    document = first[row] + _within(counts)
    filled = bounds[document + 1] > bounds[document]
    row, document = row[filled], document[filled]
    begin = np.maximum(bounds[document], firsts[row])
    sizes = np.minimum(bounds[document + 1], lasts[row]) - begin
    origins = starts[document] + begin - bounds[document]
    flat = _pieces(values, origins, sizes, _within(np.bincount(row)) + 1)
    shape = (len(firsts), size)
    if sizes.sum() == len(firsts) * size:
        return {name: field.reshape(shape + field.shape[1:]) for name, field in flat.items()}
    real = np.arange(size) < (lasts - firsts)[:, None]
    packed = {name: np.zeros(shape + field.shape[1:], field.dtype) for name, field in flat.items()}
    for name, field in flat.items():
        packed[name][real] = field
    return packed


def _pieces(
    values: dict[str, np.ndarray], origins: np.ndarray, sizes: np.ndarray, segments: np.ndarray
) -> dict[str, np.ndarray]:
    """Runs of `values`, joined. Temporaries are few, as they cost more than the work."""
    segment_ids = buffers.copy(np.repeat(segments.astype(np.int32), sizes))
    positions = buffers.copy(np.arange(sizes.sum(), dtype=np.int32))
    positions -= np.repeat((np.cumsum(sizes) - sizes).astype(np.int32), sizes)
    taken = np.repeat(origins, sizes)
    taken += positions
    flat = {name: columns.take(field, taken) for name, field in values.items()}
    return flat | {"segment_ids": segment_ids, "positions": positions}


def _within(counts: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each count n, joined."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
