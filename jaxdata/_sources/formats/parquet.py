"""Parquet files that hold one record in each row of a binary column, as tfds writes them."""

import functools
import os
from typing import Any

import numpy as np

from jaxdata._storage.content import Spool
from jaxdata._storage.files import pin


class ParquetRecordFile:
    """Random access to one file, a row group at a time. It is open only during a call."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pin(path)

    @functools.cached_property
    def _file(self) -> Any:
        from jaxdata._sources.parquet.file import ParquetFile  # pyarrow is slow to import.

        file = ParquetFile(self.path, Spool())
        file.prepare(["data"])
        return file

    def __len__(self) -> int:
        return sum(self._file.groups)

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The records at `indices`. Fastest in rising order."""
        records, starts = [], np.cumsum([0, *self._file.groups])
        groups = np.searchsorted(starts, indices, side="right") - 1
        for run in np.split(np.arange(len(indices)), np.flatnonzero(np.diff(groups)) + 1):
            group = int(groups[run[0]])
            column = self._file.read(group, ["data"])[0]
            records += column.take(indices[run] - starts[group]).to_pylist()
        return records
