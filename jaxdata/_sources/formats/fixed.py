"""Records of one size, laid end to end."""

from typing import Any

import numpy as np

from jaxdata._adapters.base import Skipped
from jaxdata._elements import buffers, columns
from jaxdata._sources.formats.shards import Shards

_ALL = slice(None)


class FixedFile:
    """The whole records of a `Content`, after `header` bytes."""

    def __init__(self, content: Any, width: int, header: int = 0) -> None:
        self.path, self.width, self._content, self._header = content.path, width, content, header
        self._length, self._rest = divmod(content.size() - header, width)
        content.check()  # The first check notes the content, for later ones to compare.

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray, part: slice = _ALL) -> Any:
        """That part of each record, as a row of uint8."""
        flat = np.frombuffer(self._content.view(), np.uint8, len(self) * self.width, self._header)
        rows = columns.take(flat.reshape(len(self), self.width)[:, part], indices)
        self._content.check()
        return rows

    def locate(self, index: int) -> str:
        offset = self._content.where(self._header + index * self.width)
        return f"record {index} of {self.path}{offset and ', at '}{offset}"

    def remainder(self) -> Skipped | None:
        """What follows the last whole record, if anything does."""
        reason = f"the file ends after {self._rest:,} of that record's {self.width:,} bytes"
        return Skipped(self.locate(len(self)), reason) if self._rest else None


def read_rows(shards: Shards, indices: np.ndarray, part: slice = _ALL) -> np.ndarray:
    """`FixedFile.read` over many files of one width."""
    first: Any = shards.runs[0].file
    if len(shards.runs) == 1:
        return first.read(indices, part)
    out = buffers.empty((len(indices), len(range(first.width)[part])), np.uint8)
    for file, inner, places in shards.visits(indices):
        out[places] = file.read(inner, part)
    return out
