"""The stages whose elements can only be made in order."""

import dataclasses
from collections.abc import Callable
from typing import TypeGuard

from jaxdata._elements.trees import Tree
from jaxdata._verbs import stages
from jaxdata._verbs.function import Function
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.padding import Known, Padding
from jaxdata._verbs.stages import Randomness, Stage, Unary
from jaxdata.source import Stream


def in_segment(stage: Stage) -> TypeGuard[Unary]:
    """Whether a stage takes its parent's rows in order, and so treats a stream as indexed data."""
    reshaping = stages.Map | stages.Field | stages.Enumerate | PadTo
    return isinstance(stage, reshaping | stages.Batch | stages.Slice | stages.Prefetch)


@dataclasses.dataclass(frozen=True, eq=False)
class Generate(Stage):
    stream: Stream

    is_stream = True

    def describe(self) -> str:
        return self.stream.name


@dataclasses.dataclass(frozen=True, eq=False)
class Sequential(Unary):
    is_stream = True


@dataclasses.dataclass(frozen=True, eq=False)
class Filter(Sequential):
    """Its parent gives pairs of an element and a bool. With `stops`, the first False is the end."""

    stops: bool

    def _endless_stream(self) -> bool:
        return self.parent.endless and not self.stops

    def describe(self) -> str:
        return "take_while" if self.stops else "filter"


@dataclasses.dataclass(frozen=True, eq=False)
class IgnoreErrors(Sequential):
    def describe(self) -> str:
        return "ignore_errors()"


@dataclasses.dataclass(frozen=True, eq=False)
class Unbatch(Sequential):
    def describe(self) -> str:
        return "unbatch()"


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer(Sequential):
    size: int
    random: Randomness
    reshuffle: bool

    def describe(self) -> str:
        return f"shuffle({self.size}, {self.random})"


@dataclasses.dataclass(frozen=True, eq=False)
class Interleave(Sequential):
    """`recipe_of` turns what `function` returns into a stage. A `block` of None is `flat_map`."""

    function: Function
    recipe_of: Callable[[Tree], Stage]
    cycle: int
    block: int | None
    random: Randomness
    """Stands in for the seeds that the inner datasets lack, so that a state can record it."""

    def describe(self) -> str:
        if self.block is None:
            return f"flat_map({self.function.name})"
        return f"interleave({self.function.name}, {self.cycle}, {self.block})"


@dataclasses.dataclass(frozen=True, eq=False)
class Buckets(Sequential):
    """Its parent gives pairs of an element and its length."""

    boundaries: tuple[int, ...]
    sizes: tuple[int, ...]
    padding: Padding | None
    to_boundary: bool
    drop: bool
    element: Callable[[], Tree]
    known: Callable[[], Known]
    """Both give the specs of an element, but this says how far they can be trusted."""

    def describe(self) -> str:
        return f"bucket_by_sequence_length({list(self.boundaries)}, {list(self.sizes)})"


@dataclasses.dataclass(frozen=True, eq=False)
class PackStream(Sequential):
    size: int

    def describe(self) -> str:
        return f"pack({self.size})"
