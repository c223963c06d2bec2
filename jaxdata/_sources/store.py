"""What `load` needs from a named dataset."""

from collections.abc import Sequence
from typing import Any, Protocol

from jaxdata._sources.splits import Part, ShardLengths
from jaxdata.source import Source


class Store(Protocol):
    """A dataset that is ready to read: the embedded sample, a prepared folder, or tfds' mock."""

    @property
    def splits(self) -> ShardLengths: ...

    def select(self, spec: Any) -> list[Part]:
        """The examples of a split as the user wrote it. Raises if one of their files is missing."""

    def source(self, name: str, parts: Sequence[Part], *, supervised: bool, decode: bool) -> Source:
        """The examples of `parts`, end to end. Its `columns()` works whatever their shapes."""

    def info(self) -> Any:
        """What `with_info=True` returns."""
