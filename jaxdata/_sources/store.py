"""What `load` needs from a named dataset."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._sources import splits
from jaxdata._sources.splits import Part, ShardLengths


class Store(abc.ABC):
    """A dataset that is ready to read: the sample, a prepared folder, the Hub, or a mock."""

    name: str
    splits: ShardLengths
    identity: Hashable
    """Equal for the same examples, however their name and folder were spelled."""

    def every_split(self) -> dict[str, list[Part]]:
        """Unlike `select`, it is no error if one lacks a file, so that the others can be read."""
        sizes = {split: sum(lengths) for split, lengths in self.splits.items()}
        return {split: [Part(split, 0, size)] for split, size in sizes.items() if size}

    def select(self, spec: Any) -> list[Part]:
        """The examples of a split, as the user wrote it."""
        return splits.resolve(spec, self.splits, self.name)

    @abc.abstractmethod
    def source(
        self, name: str, parts: Sequence[Part], supervised: bool, decode: bool
    ) -> BuiltinSource:
        """The examples of `parts`, end to end, with this name and their `spans`."""

    @abc.abstractmethod
    def info(self) -> Any:
        """What `with_info=True` returns."""

    def spans(self, parts: Sequence[Part]) -> tuple[Span, ...]:
        return tuple(Span((self.identity, split), start, stop) for split, start, stop in parts)
