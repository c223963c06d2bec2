"""What `load` needs from a named dataset."""

import abc
from collections.abc import Sequence
from typing import Any

from jaxdata._adapters.base import BuiltinSource
from jaxdata._sources import splits
from jaxdata._sources.splits import Part, ShardLengths


class Store(abc.ABC):
    """A dataset that is ready to read: the sample, a prepared folder, or a mock."""

    name: str
    splits: ShardLengths

    def select(self, spec: Any) -> list[Part]:
        """The examples of a split, as the user wrote it."""
        return splits.resolve(spec, self.splits, self.name)

    @abc.abstractmethod
    def records(self, parts: Sequence[Part], supervised: bool, decode: bool) -> BuiltinSource:
        """The examples of `parts`, end to end. The caller names the source."""

    def wrap(self, records: Any, decode: bool) -> BuiltinSource:
        """What `load` reads: the named result of `records`, with what must follow it."""
        return records

    @abc.abstractmethod
    def info(self) -> Any:
        """What `with_info=True` returns."""
