"""A source whose columns pass through a function, such as a decoder."""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, Wrapper
from jaxdata._adapters.damage import parse_or_locate
from jaxdata._adapters.in_memory import InMemory
from jaxdata._adapters.stream import FileStream
from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree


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


def transformed(source: BuiltinSource, transform: Transform) -> BuiltinSource:
    """If `source` keeps its records in memory, the result keeps the transformed ones instead."""
    if isinstance(source, InMemory):
        return InMemory(Transformed(source.inner, transform), source.stored_bytes, source.nested)
    return Transformed(source, transform)


def transforms(source: Any) -> tuple[Transform, ...]:
    """Those that its stored records pass through, in order."""
    own = (source.transform,) if isinstance(source, Transformed) else ()
    return (*transforms(source.inner), *own) if isinstance(source, Wrapper) else ()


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
        """As they are stored. Whoever reads them applies the `transforms`."""
        return self.inner.by_file()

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
            return super().columns()
        # The fields that pass through are not copied.
        return self.memory.once(lambda: self.transform(self.inner.columns()))
