"""Joins token sequences end to end, and cuts them into rows."""

import dataclasses
import threading
from typing import Any

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns, Ragged
from jaxdata._elements.trees import Spec, Tree, is_numeric
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import route, stages
from jaxdata._verbs.stages import Rounds, Rows, Stage
from jaxdata.source import Sequences

_ADDED = ("segment_ids", "positions")
_KEPT_TABLES = 3
_TABLE_LOCK = threading.Lock()


def fields(element: Tree) -> dict[str, Any]:
    """The sequences of an element by name. A bare one is `tokens`."""
    named = element if isinstance(element, dict) else {"tokens": element}
    if not jax.tree_util.all_leaves(named.values()):
        raise TypeError("pack takes a sequence of tokens, or a flat dict of sequences.")
    if clash := set(named).intersection(_ADDED):
        raise ValueError(f"pack adds a field {clash.pop()!r}, but there is one. Rename yours.")
    return named


def spec(element: Tree, size: int) -> Tree:
    named = fields(element)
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


def join(column: Column) -> Sequences | None:
    """None unless each row is a sequence of numbers."""
    found = columns.spec_of(column, 1)
    if not (found.shape and is_numeric(found.dtype)):
        return None
    if not isinstance(column, Ragged):
        values = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return Sequences(values, np.arange(len(column) + 1) * column.shape[1])
    rows = [row for row in column.rows if len(row)] or [column.rows[0]]
    if len({row.shape[1:] for row in rows}) > 1:
        return None
    return Sequences(np.concatenate(rows), np.cumsum([0, *map(len, column.rows)]))


def joined(rows: Columns) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The values of each field, and the bounds that they share."""
    sequences = {}
    for name, column in fields(rows).items():
        _check(name, columns.spec_of(column, 1))
        if (found := join(column)) is None:
            raise ValueError(f"pack joins {name!r} on its first axis, but its other axes differ.")
        sequences[name] = found
    return _shared(sequences)


def _shared(sequences: dict[str, Sequences]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    (first, lead), *others = sequences.items()
    for name, other in others:
        if not np.array_equal(lead.bounds, other.bounds):
            raise ValueError(
                f"pack cuts all fields at the same places, but {first!r} and {name!r} differ in "
                "length. Join them into one sequence in a map."
            )
    return {name: field.values for name, field in sequences.items()}, lead.bounds


def cut(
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
    positions = _within(sizes)
    taken = np.repeat(starts[document] + begin - bounds[document], sizes) + positions
    flat = {name: np.asarray(field[taken]) for name, field in values.items()}
    segments = _within(np.bincount(row)).astype(np.int32) + 1
    flat |= {"segment_ids": np.repeat(segments, sizes), "positions": positions.astype(np.int32)}
    shape = (len(firsts), size)
    if len(taken) == len(firsts) * size:
        return {name: field.reshape(shape + field.shape[1:]) for name, field in flat.items()}
    real = np.arange(size) < (lasts - firsts)[:, None]
    packed = {name: np.zeros(shape + field.shape[1:], field.dtype) for name, field in flat.items()}
    for name, field in flat.items():
        packed[name][real] = field
    return packed


def _within(counts: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each count n, joined."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Pack(stages.Unary):
    """`pack` over stored sequences, where each repetition holds the same `period` documents."""

    size: int
    period: int

    on_host = True

    @staticmethod
    def over(parent: Stage, size: int) -> "Pack | None":
        """None where the number of rows could differ between epochs, or is not known."""
        read, *chain = parent.walk()
        if parent.is_stream or not isinstance(read, stages.Read):
            return None
        moving = repeated = False
        period = read.length
        for stage in chain:
            if isinstance(stage, stages.Slice | stages.Select) and not (moving or repeated):
                period = stage.length
            elif not isinstance(
                stage, stages.Shuffle | stages.Repeat | stages.Field | stages.Prefetch
            ):
                return None
            moving |= isinstance(stage, stages.Shuffle) and stage.reshuffle
            repeated |= isinstance(stage, stages.Repeat)
        if not period or parent.length == 0 or read.source.sequences() is None:
            return None
        pack = Pack(parent, size, period)
        return pack if pack._stored is not None and pack.tokens else None

    @cached_property
    def _stored(self) -> tuple[dict[str, np.ndarray], np.ndarray] | None:
        read, *chain = self.parent.walk()
        assert isinstance(read, stages.Read)
        element = read.source.sequences()
        for stage in chain:
            if isinstance(stage, stages.Field):
                element = route.pick_field(element, stage.name)
        named = element if isinstance(element, dict) else {"tokens": element}
        if not all(isinstance(field, Sequences) for field in named.values()):
            return None  # As a stream, it will say what is wrong.
        return _shared(fields(named))

    @cached_property
    def _mapped(self) -> MappedFiles:
        return MappedFiles(self._stored[0].values() if self._stored else ())

    @cached_property
    def tokens(self) -> int:
        """In one repetition."""
        return int(self._table(0, 0, 0)[1][-1])

    @cached_property
    def _tables(self) -> dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]:
        return {}

    def _length(self) -> int | None:
        if self.parent.length is None:
            return None
        return -(-self.parent.length // self.period * self.tokens // self.size)

    @property
    def rounds(self) -> Rounds | None:
        return self.parent.rounds and Rounds(self.tokens, step=self.size)

    def _table(self, epoch: int, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and bounds of the documents of some repetitions."""
        assert self._stored is not None
        seeds = [stage.randomness.seed for stage in self.parent.walk() if stage.randomness]
        key = (epoch, first, last, *seeds)
        with _TABLE_LOCK:
            if key not in self._tables:
                stage = self.parent
                rows = Rows.at(np.arange(first * self.period, (last + 1) * self.period), epoch)
                while isinstance(stage, stages.Unary):
                    rows = stage.locate(rows)
                    stage = stage.parent
                starts, ends = self._stored[1][rows.positions], self._stored[1][rows.positions + 1]
                if len(self._tables) == _KEPT_TABLES:
                    del self._tables[next(iter(self._tables))]
                self._tables[key] = starts, np.append(0, np.cumsum(ends - starts))
            return self._tables[key]

    def read(self, rows: Rows) -> Columns:
        assert self._stored is not None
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
            cut(self._stored[0], *self._table(*key), firsts[own] - key[1] * self.tokens, self.size)
            for key, own in groups.items()
        ]
        self._mapped.check()
        if len(made) == 1:
            return made[0]
        return columns.merge(made, np.argsort(np.concatenate(list(groups.values()))), "pack")

    def describe(self) -> str:
        return f"pack({self.size})"
