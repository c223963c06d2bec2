"""What a reader of record files says of its format. `record_sets` does the rest."""

import abc
from collections.abc import Iterable
from typing import Any, Self

from jaxdata._adapters.damage import SKIP_HINT
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats.record_file import RecordFile
from jaxdata._storage.content import Spool


class RecordFormat(abc.ABC):
    """How one reader finds records in a file, and makes elements of them."""

    reader: str
    options: Any
    spec: Tree
    usual = ""
    """A pattern for the names of a folder's files that are data."""
    streams = True
    """Whether a compressed file makes the Dataset a stream. If not, it is unpacked."""
    advice = SKIP_HINT
    """For a record that cannot be parsed."""

    sample_size, survey_bytes = 0, 1 << 26
    """It learns its fields from every record up to these sizes, and else from a sample."""
    is_strict = False
    """Whether a bad record in the sample is an error at once. `skip_bad` then learns from all."""
    learned: Any = None
    """All that `learn` and `search` change. It is kept for later runs, as plain data."""

    @abc.abstractmethod
    def file(self, name: str, salvage: bool, spool: Spool) -> RecordFile: ...

    @abc.abstractmethod
    def parse(self, records: list[Any]) -> Columns:
        """Raises ValueError for damage, or `Refused` for what an argument would settle."""

    def learn(self, records: list[Any]) -> None:
        """Takes in some of the sample, or raises ValueError."""
        raise NotImplementedError

    def search(self, rest: Iterable[list[Any]]) -> None:  # noqa: B027
        """May look through all the records for what the sample left open."""

    def needs_index(self, is_cheap: bool) -> bool:
        """Whether a sample that was read front to back may mislead. It is then forgotten."""
        return False

    def settle(self, name: str, more: bool) -> None:
        """Sets `spec`. With `more`, there are records that `search` could not see."""
        raise NotImplementedError

    def only(self, field: str, files: list[Any]) -> tuple[Self, list[Any]]:
        """The format and the files that give no other field than this."""
        return self, files
