"""What `pack` and `from_windows` share: they cut their rows straight from stored sequences."""

import abc
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxdata._elements.columns import Columns
from jaxdata._elements.sequences import Sequences
from jaxdata._elements.trees import Spec
from jaxdata._storage.mapped import MappedFiles
from jaxdata._threads.memo import cached_property
from jaxdata._verbs.executor import Request
from jaxdata._verbs.field import OneField
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows, pick_field
from jaxdata._verbs.stage import HostWork, Stage, Unary

T = TypeVar("T")


def stored_element(stage: Stage) -> Any:
    """What its source's `sequences()` gives, if the stage only chooses elements and fields."""
    read, *chain = stage.walk()
    only_chooses = all(step.selects or isinstance(step, OneField) for step in chain)
    if not (only_chooses and isinstance(read, Read)) or stage.is_stream:
        return None
    element = read.source.sequences()
    for step in chain:
        if isinstance(step, OneField) and element is not None:
            element = pick_field(element, step.name)
    return element


def stored_sequences(stage: Stage) -> dict[str, Sequences] | None:
    """By name, where a bare one is `tokens`. None unless all fields are stored as numbers."""
    element = stored_element(stage)
    named = element if isinstance(element, dict) else {"tokens": element}
    return named if all(isinstance(field, Sequences) for field in named.values()) else None


def kept(method: Callable[[Any], T]) -> T:
    """A property that is made once, and is not sent to workers."""
    made: Any = property(lambda self: self.memo.get(method, lambda: method(self)))
    return made


class FromStored(HostWork, Unary, kind=True):
    """Its parent has `stored_sequences`, and none of that parent's elements is ever made."""

    distinct = True
    fetched_from = ()

    @abc.abstractmethod
    def read(self, rows: Rows) -> Columns: ...

    @abc.abstractmethod
    def check(self, element: dict[str, Spec]) -> None:
        """Raises unless it can take these fields."""

    def above(self, rows: Rows) -> Iterator[tuple[Stage, Rows]]:
        return iter(())

    def fetch(self, request: Request) -> Future:
        def read(rows: Rows) -> Columns:
            self._mapped.check()
            made = self.read(rows)
            self._mapped.check()
            return made

        timed = request.timed("read_seconds", functools.partial(read, request.rows))
        return request.finish(timed, may_block=not self.instant)

    @kept
    def stored(self) -> dict[str, Sequences]:
        named = stored_sequences(self.parent)
        assert named is not None
        self.check({name: field.spec for name, field in named.items()})
        return named

    @kept
    def instant(self) -> bool:  # type: ignore[override]
        return all(getattr(field.values, "instant", True) for field in self.stored.values())

    @kept
    def _mapped(self) -> MappedFiles:
        return MappedFiles(field.values for field in self.stored.values())

    @cached_property
    def moves(self) -> bool:
        """Whether its parent's order differs between epochs or repetitions."""
        return any(s.redraws or (s.randomness and s.rounds) for s in self.parent.walk())
