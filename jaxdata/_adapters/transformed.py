"""A source whose columns pass through a function, such as a decoder."""

import abc
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, Wrapper
from jaxdata._adapters.damage import find_bad, located, parse_or_locate
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.stream import EVERY_RECORD, FileStream, LaneTurn, Piece
from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree

# Decoded images are many times the size of their records.
_PIECE_ROWS = 32


class Transform(abc.ABC):
    """A function of columns that is thread-safe, draws nothing, and treats each row alone."""

    suffix = ""
    """What it adds to the source's name, such as `.encode(city)`."""

    instant = False
    """It is about as quick as a copy, and never fails."""

    advice = ""
    """What to do about a record for which it raises ValueError."""

    @abc.abstractmethod
    def __call__(self, rows: Columns) -> Columns:
        """Leaves `rows` as they are."""

    @abc.abstractmethod
    def spec(self, element: Tree) -> Tree: ...

    @abc.abstractmethod
    def inputs(self, field: str) -> Collection[str]:
        """The fields from which it makes `field`. There are none if that passes unchanged."""

    @abc.abstractmethod
    def fingerprint(self) -> Any:
        """As for a source."""

    def located(self, rows: Columns, where: Callable[[int], str]) -> Columns:
        """A call whose ValueError says `where` the bad row is from."""
        every = range(len(jax.tree.leaves(rows)[0]))
        return parse_or_locate(
            lambda some: self(columns.part(rows, some.start, some.stop)), every, where, self.advice
        )

    def narrowed(self) -> "Transform":
        """The one to use on records that have only the `inputs` of one field."""
        return self

    def for_loading(self) -> "Transform":
        """The one to use on all records in turn. It may remember its results, to reuse them."""
        return self


def transformed(source: BuiltinSource, transform: Transform) -> BuiltinSource:
    """If `source` keeps its records in memory, the result keeps the transformed ones instead."""
    if isinstance(source, InMemory):
        return InMemory(Transformed(source.inner, transform), source.stored_bytes, source.nested)
    return Transformed(source, transform)


class Transformed(Wrapper):
    """`inner` has a spec. If the new fields are numbers of fixed shape, they may be held."""

    def __init__(self, inner: BuiltinSource, transform: Transform) -> None:
        super().__init__(inner)
        self.transform, self._spec = transform, transform.spec(inner.spec())
        self.name, self.instant = inner.name + transform.suffix, inner.instant and transform.instant

    def read(self, indices: np.ndarray) -> Columns:
        rows = self.inner.read(indices)
        return self.transform.located(rows, lambda row: self.locate(int(indices[row])))

    def spec(self) -> Tree:
        return self._spec

    def by_file(self) -> Sequence[FileStream] | None:
        files = self.inner.by_file()
        return files and [_TransformedFile(file, self.transform, self._spec) for file in files]

    def fingerprint(self) -> Any:
        inner = self.inner.fingerprint()
        return self.inner.ends() if inner is None else inner, self.transform.fingerprint()

    def only(self, field: str) -> BuiltinSource:
        inputs = list(self.transform.inputs(field))
        if not inputs:
            return self.inner.only(field)
        if len(inputs) > 1 or (narrow := self.inner.only(inputs[0])) is self.inner:
            return self
        transform = self.transform.narrowed()
        return self.narrowed(inner=narrow, transform=transform, _spec=transform.spec(narrow.spec()))

    def nbytes(self) -> int | None:
        numeric = all(trees.is_numeric(spec.dtype) for spec in jax.tree.leaves(self._spec))
        if self.can_be_held and numeric and (nbytes := self.fixed_bytes()) is not None:
            return nbytes
        return self.inner.nbytes() if self.transform.instant else None

    def columns(self) -> Columns:
        if not self.instant:
            return self.memory.whole(self.narrowed(transform=self.transform.for_loading()))
        # The fields that pass through are not copied.
        return self.memory.once(lambda: self.transform(self.inner.columns()))


class _TransformedFile(FileStream):
    def __init__(self, file: FileStream, transform: Transform, spec: Tree) -> None:
        self.name, self.replay = file.name, file.replay
        self._file, self._transform, self._spec = file, transform, spec

    def spec(self) -> Tree:
        return self._spec

    def identity(self) -> Any:
        return self._file.identity()

    def fingerprint(self) -> Any:
        return (own := self._file.fingerprint()) and (own, self._transform.fingerprint())

    def count(self) -> int | None:
        return self._file.count()

    def pieces(
        self, mark: Any, report: Callable[[Exception], None], turn: LaneTurn = EVERY_RECORD
    ) -> Iterator[Piece]:
        for piece in self._file.pieces(mark, report, turn):
            for start in range(0, len(piece.marks), _PIECE_ROWS):
                rows = range(start, min(start + _PIECE_ROWS, len(piece.marks)))
                for _, made in find_bad(functools.partial(self._make, piece), rows):
                    if isinstance(made, ValueError):
                        report(located(made, f"a record of {self.name}", self._transform.advice))
                    elif isinstance(made, Exception):
                        raise made
                    else:
                        yield made

    def _make(self, piece: Piece, rows: range) -> Piece:
        made = self._transform(columns.part(piece.rows, rows.start, rows.stop))
        return Piece(made, piece.marks[rows.start : rows.stop], columns.nbytes(made))
