"""The stages of a recipe. Each is plain data, and maps its own rows to those of its parent."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata._elements.trees import TreeDef
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import hashing
from jaxdata._verbs.function import Function
from jaxdata.source import Source

AUTOTUNE = -1


class Rows(NamedTuple):
    """A request for elements. The three arrays have one shape, with an axis for each `batch`."""

    positions: np.ndarray
    epochs: np.ndarray
    """uint64. The epoch belongs to the row, since a batch can straddle a repeat."""
    live: np.ndarray
    """False where the row only pads a batch."""

    @classmethod
    def at(cls, positions: np.ndarray, epoch: int = 0) -> "Rows":
        shape = positions.shape
        return cls(positions, np.full(shape, epoch, np.uint64), np.ones(shape, bool))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions.shape

    def moved(self, positions: np.ndarray) -> "Rows":
        return Rows(positions, self.epochs, self.live)

    def pick(self, index: Any) -> "Rows":
        return Rows(*(array[index] for array in self))

    def flat(self) -> "Rows":
        return Rows(*(array.ravel() for array in self))


class Rounds(NamedTuple):
    """Where repetitions fall: position p lies in repetition `(offset + p * step) // period`."""

    period: int
    offset: int = 0
    step: int = 1

    def start(self, number: np.ndarray) -> np.ndarray:
        return np.maximum(-((self.offset - number * self.period) // self.step), 0)


@dataclasses.dataclass(eq=False)
class Randomness:
    """The only part of a recipe that changes. Datasets derived from a stage share it."""

    seed: int
    given: bool
    next_epoch: int = 0

    def __str__(self) -> str:
        return f"seed={self.seed}" if self.given else "no seed"


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    @property
    def parents(self) -> tuple["Stage", ...]:
        return ()

    @cached_property
    def length(self) -> int | None:
        """The number of elements, or None if they never end or come from a stream."""
        return None if self.is_stream else self._length()

    @cached_property
    def is_stream(self) -> bool:
        """Whether elements can only be made in order."""
        return any(parent.is_stream for parent in self.parents)

    @property
    def endless(self) -> bool:
        return self._endless_stream() if self.is_stream else self.length is None

    def _endless_stream(self) -> bool:
        return any(parent.endless for parent in self.parents)

    @property
    def on_host(self) -> bool:
        """Whether the host makes these elements, so that no program reaches above them."""
        return False

    @property
    def randomness(self) -> Randomness | None:
        return getattr(self, "random", None)

    def _length(self) -> int | None:
        raise NotImplementedError

    @property
    def rounds(self) -> Rounds | None:
        """Set downstream of a `repeat`, and always where the elements never end."""
        return None

    def describe(self) -> str:
        raise NotImplementedError

    def walk(self) -> Iterator["Stage"]:
        """Every stage of the recipe, sources first."""
        for parent in self.parents:
            yield from parent.walk()
        yield self

    def lineage(self) -> Iterator["Stage"]:
        """Like `walk`, but also through what has been cached or already pulled from a stream."""
        for stage in self.walk():
            if isinstance(stage, Read) and stage.origin is not None:
                yield from stage.origin.lineage()
            yield stage


@dataclasses.dataclass(frozen=True, eq=False)
class Read(Stage):
    source: Source
    origin: Stage | None = None
    """The recipe that made the records, if one did."""

    on_host = True

    def _length(self) -> int:
        return len(self.source)

    def describe(self) -> str:
        return self.source.name


@dataclasses.dataclass(frozen=True, eq=False)
class Unary(Stage):
    """A stage with one parent. By default it keeps every element in its place."""

    parent: Stage

    @property
    def parents(self) -> tuple[Stage, ...]:
        return (self.parent,)

    def _length(self) -> int | None:
        return self.parent.length

    @property
    def rounds(self) -> Rounds | None:
        return self.parent.rounds

    def locate(self, rows: Rows) -> Rows:
        """The rows of the parent that these rows are made from."""
        return rows


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Unary):
    function: Function
    host: bool
    random: Randomness | None = None
    threads: int | None = None
    """`num_parallel_calls`. With None or 1, a host function runs under the users' lock."""
    batched: bool = False
    """The host function is one of ours, which takes the columns of many elements."""

    @property
    def on_host(self) -> bool:
        return self.host

    @cached_property
    def _salt(self) -> list[int]:
        upstream = list(self.parent.lineage())
        draws = sum(isinstance(s, Map) and s.random is not None for s in upstream)
        shards = [(s.step, s.start) for s in upstream if isinstance(s, Slice) and s.verb == "shard"]
        return [draws, len(shards), *(number for shard in shards for number in shard)]

    def key_bits(self, rows: Rows) -> np.ndarray:
        assert self.random is not None
        epochs = hashing.collapse(rows.epochs)
        return hashing.fold(hashing.KEY, self.random.seed, *self._salt, epochs, rows.positions)

    @cached_property
    def follows_padding(self) -> bool:
        return is_padded(self.parent)

    def describe(self) -> str:
        verb = self.function.beside or ("random_map" if self.random else "map")
        if self.batched:
            return f"encode({self.function.name})"
        return f"{verb}({self.function.name}{', host=True' if self.host else ''})"


@dataclasses.dataclass(frozen=True, eq=False)
class Field(Unary):
    name: str

    def describe(self) -> str:
        return f"[{self.name!r}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Enumerate(Unary):
    start: int

    def describe(self) -> str:
        return f"enumerate({self.start})"


@dataclasses.dataclass(frozen=True, eq=False)
class Prefetch(Unary):
    size: int

    def describe(self) -> str:
        return f"prefetch({self.size})"


@dataclasses.dataclass(frozen=True, eq=False)
class Place(Prefetch):
    sharding: Any
    resident: bool | None

    def describe(self) -> str:
        return f"prefetch_to_device(size={self.size})"


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle(Unary):
    random: Randomness
    reshuffle: bool
    tag: int = hashing.SHUFFLE

    def locate(self, rows: Rows) -> Rows:
        epochs = hashing.collapse(rows.epochs) if self.reshuffle else np.zeros(1, np.uint64)
        rounds = self.rounds
        if rounds is None:
            assert self.length is not None
            return rows.moved(self._permute(rows.positions, self.length, epochs))
        number = (rounds.offset + rows.positions * rounds.step) // rounds.period
        start, stop = rounds.start(number), rounds.start(number + 1)
        sizes = (stop if self.length is None else np.minimum(stop, self.length)) - start
        epochs = np.broadcast_to(repetition_epochs(epochs, number), rows.shape)
        positions = rows.positions - start
        for size in np.unique(hashing.collapse(sizes)):
            same = sizes == size
            positions[same] = self._permute(
                positions[same], int(size), hashing.collapse(epochs[same])
            )
        return rows.moved(positions + start)

    def _permute(self, positions: np.ndarray, length: int, epochs: np.ndarray) -> np.ndarray:
        keys = hashing.fold(self.tag, self.random.seed, length, epochs)
        return hashing.permute(positions, length, keys)

    def describe(self) -> str:
        if self.tag == hashing.SPLIT:
            return f"split({self.random})"
        return f"shuffle({self.random}{'' if self.reshuffle else ', the same in every epoch'})"


def repetition_epochs(epochs: np.ndarray, repetitions: np.ndarray) -> np.ndarray:
    return hashing.fold(hashing.REPEAT, hashing.collapse(epochs), hashing.collapse(repetitions))


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(Unary):
    """Its parent has an end."""

    count: int | None

    @property
    def _period(self) -> int:
        assert self.parent.length is not None
        return self.parent.length

    def _length(self) -> int | None:
        return None if self.count is None else self.count * self._period

    def _endless_stream(self) -> bool:
        return self.count is None

    @property
    def rounds(self) -> Rounds:
        inner = self.parent.rounds
        if inner and inner == Rounds(inner.period) and self._period % inner.period == 0:
            return inner
        return Rounds(max(self._period, 1))

    def locate(self, rows: Rows) -> Rows:
        repetitions = rows.positions // self._period
        epochs = np.broadcast_to(repetition_epochs(rows.epochs, repetitions), rows.shape)
        return Rows(rows.positions - repetitions * self._period, epochs, rows.live)

    def describe(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"


@dataclasses.dataclass(frozen=True, eq=False)
class Slice(Unary):
    """`take`, `skip`, `shard`, or a part of a `split`."""

    verb: str
    start: int = 0
    stop: int | None = None
    step: int = 1

    def _length(self) -> int | None:
        ends = [end for end in (self.stop, self.parent.length) if end is not None]
        return len(range(self.start, min(ends), self.step)) if ends else None

    def _endless_stream(self) -> bool:
        return self.stop is None and self.parent.endless

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parent.rounds
        if inner is None:
            return None
        return Rounds(inner.period, inner.offset + self.start * inner.step, inner.step * self.step)

    def locate(self, rows: Rows) -> Rows:
        return rows.moved(self.start + rows.positions * self.step)

    def describe(self) -> str:
        shown = {"take": self.stop, "skip": self.start, "shard": f"{self.step}, {self.start}"}
        return f"{self.verb}({shown.get(self.verb, f'{self.start} to {self.stop}')})"


@dataclasses.dataclass(frozen=True, eq=False)
class Select(Unary):
    indices: np.ndarray

    def _length(self) -> int:
        return len(self.indices)

    @property
    def rounds(self) -> None:
        return None

    def locate(self, rows: Rows) -> Rows:
        return rows.moved(self.indices[rows.positions])

    def describe(self) -> str:
        return f"select({len(self.indices):,} indices)"


@dataclasses.dataclass(frozen=True, eq=False)
class Sample(Unary):
    """Draws with replacement. `shares` is the running sum of the weights, and ends at 1."""

    shares: np.ndarray
    random: Randomness

    @property
    def rounds(self) -> None:
        return None

    def locate(self, rows: Rows) -> Rows:
        epochs = hashing.collapse(rows.epochs)
        draws = hashing.fractions(hashing.SAMPLE, self.random.seed, epochs, rows.positions)
        return rows.moved(np.searchsorted(self.shares, draws, side="right"))

    def describe(self) -> str:
        return f"sample({len(self.shares):,} weights, {self.random})"


@dataclasses.dataclass(frozen=True, eq=False)
class Batch(Unary):
    size: int
    drop: bool
    pad: bool

    def _length(self) -> int | None:
        available = self.parent.length
        if available is None:
            return None
        return available // self.size if self.drop else -(-available // self.size)

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parent.rounds
        return inner and inner._replace(step=inner.step * self.size)

    @property
    def short(self) -> int:
        """The size of the last batch if it is delivered short, else 0."""
        if self.drop or self.pad or self.parent.length is None:
            return 0
        return self.parent.length % self.size

    def is_short(self, rows: Rows) -> np.ndarray:
        last = self.length - 1 if self.length and self.short else -1
        return rows.positions == last

    def locate(self, rows: Rows) -> Rows:
        """Adds an axis. Unless every batch asked for is the short one, short ones are padded."""
        size = self.short if self.short and self.is_short(rows).all() else self.size
        positions = rows.positions[..., None] * self.size + np.arange(size)
        epochs = np.broadcast_to(rows.epochs[..., None], positions.shape)
        live = np.broadcast_to(rows.live[..., None], positions.shape)
        available = self.parent.length
        if available is None:
            return Rows(positions, epochs, live)
        return Rows(np.minimum(positions, available - 1), epochs, live & (positions < available))

    def describe(self) -> str:
        option = ", drop_remainder=True" * self.drop + ", pad_remainder=True" * self.pad
        return f"batch({self.size}{option})"


@dataclasses.dataclass(frozen=True, eq=False)
class Join(Stage):
    """A stage with several parents."""

    parts: tuple[Stage, ...]

    @property
    def parents(self) -> tuple[Stage, ...]:
        return self.parts


@dataclasses.dataclass(frozen=True, eq=False)
class Zip(Join):
    treedef: TreeDef

    def _length(self) -> int | None:
        return min((part.length for part in self.parts if part.length is not None), default=None)

    def _endless_stream(self) -> bool:
        return all(part.endless for part in self.parts)

    @property
    def rounds(self) -> Rounds | None:
        rounds = [part.rounds for part in self.parts]
        if self.length is None:
            return max(filter(None, rounds), key=lambda r: r.period / r.step)
        return rounds[0] if len(set(rounds)) == 1 else None

    def describe(self) -> str:
        return f"zip({len(self.parts)} datasets)"


@dataclasses.dataclass(frozen=True, eq=False)
class Union(Join):
    """Each element is that of one part."""

    on_host = True

    def owners(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """For each row, its part and its position there."""
        raise NotImplementedError

    def divide(self, rows: Rows) -> Iterator[tuple[Stage, np.ndarray, Rows]]:
        """For each part that is asked for: a mask over `rows`, and its own rows."""
        owners, positions = self.owners(rows)
        for owner in np.unique(owners):
            mask = owners == owner
            yield self.parts[owner], mask, rows.moved(positions).pick(mask)


@dataclasses.dataclass(frozen=True, eq=False)
class Concatenate(Union):
    """Only the last part may be endless."""

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.length or 0 for part in self.parts[:-1])])

    def _length(self) -> int | None:
        last = self.parts[-1].length
        return None if last is None else int(self.starts[-1]) + last

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parts[-1].rounds
        if self.length is not None or inner is None:
            return None
        return inner._replace(offset=inner.offset - int(self.starts[-1]) * inner.step)

    def owners(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        owners = np.searchsorted(self.starts, rows.positions, side="right") - 1
        return owners, rows.positions - self.starts[owners]

    def describe(self) -> str:
        return f"concatenate({len(self.parts)} datasets)"


def is_padded(stage: Stage) -> bool:
    """Whether the elements carry a `valid` that `pad_remainder` added."""
    return any(isinstance(s, Batch) and s.pad for s in stage.lineage())
