"""What `load` needs from a named dataset."""

from collections.abc import Sequence
from typing import Any, Protocol

from jaxdata._plan.source import Source
from jaxdata._sources.splits import Part, ShardLengths


class Store(Protocol):
    """A dataset that is ready to read: the embedded sample, or a folder that tfds prepared."""

    @property
    def splits(self) -> ShardLengths: ...

    def check(self, parts: Sequence[Part]) -> None:
        """Raises if a file that holds some of `parts` is missing."""

    def source(self, name: str, parts: Sequence[Part], *, supervised: bool, decode: bool) -> Source:
        """The examples of `parts`, end to end. Its `columns()` works whatever their shapes."""

    def info(self) -> Any:
        """What `with_info=True` returns."""
