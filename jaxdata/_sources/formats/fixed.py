"""Records of one size, laid end to end."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jaxdata._elements import columns
from jaxdata._storage.content import Content
from jaxdata.source import Skipped


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray) -> np.ndarray:
        """uint8, of shape (len(indices), bytes)."""

    def locate(self, index: int) -> str: ...


class FixedFile:
    """The whole records of a file, after `header` bytes."""

    def __init__(self, content: Content, width: int, header: int = 0) -> None:
        self._content, self._width, self._header = content, width, header
        self._size = content.size()
        content.check()  # The first check notes the content, for later ones to compare.

    def __len__(self) -> int:
        return (self._size - self._header) // self._width

    def take(self, indices: np.ndarray) -> np.ndarray:
        flat = np.frombuffer(self._content.view(), np.uint8, len(self) * self._width, self._header)
        rows = columns.take(flat.reshape(len(self), self._width), indices)
        self._content.check()
        return rows  # type: ignore[return-value]

    def locate(self, index: int) -> str:
        offset = self._content.where(self._header + index * self._width)
        return f"record {index} of {self._content.path}, at {offset}"

    def remainder(self) -> Skipped | None:
        """What follows the last whole record, if anything does."""
        rest = (self._size - self._header) % self._width
        reason = f"the file ends after {rest:,} of that record's {self._width:,} bytes"
        return Skipped(self.locate(len(self)), reason) if rest else None


class Table:
    """The records of many files, as one sequence."""

    def __init__(self, parts: Sequence[Rows], width: int) -> None:
        self._parts, self._width = parts, width
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> np.ndarray:
        """uint8, of shape (len(indices), width)."""
        if len(self._parts) == 1:
            return self._parts[0].take(indices)
        out = columns.aligned_empty((len(indices), self._width), np.uint8)
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        order = np.argsort(owners, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            owner = owners[rows[0]]
            out[rows] = self._parts[owner].take(indices[rows] - self._starts[owner])
        return out

    def locate(self, index: int) -> str:
        """`index` may be the length, for the place where one more record would lie."""
        owner = int(np.searchsorted(self._starts[:-1], index, side="right")) - 1
        return self._parts[owner].locate(index - int(self._starts[owner]))
