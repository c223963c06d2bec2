"""Parquet files that hold one record in each row of a binary column, as tfds writes them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._storage import files
from jaxdata._storage.files import pin

_COLUMN = "data"


class ParquetRecordFile:
    """Random access to one file, a row group at a time. It is open only during a call."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pin(path)
        self._layout: tuple[Any, np.ndarray] | None = None

    def __len__(self) -> int:
        with self._open() as (_, starts):
            return int(starts[-1])

    def read(self, indices: np.ndarray) -> list[bytes]:
        """The records at `indices`. Fastest in rising order."""
        records = []
        with self._open() as (file, starts):
            groups = np.searchsorted(starts, indices, side="right") - 1
            for run in np.split(np.arange(len(indices)), np.flatnonzero(np.diff(groups)) + 1):
                group = int(groups[run[0]])
                column = file.read_row_group(group, [_COLUMN], use_threads=False)[_COLUMN]
                records += column.take(indices[run] - starts[group]).to_pylist()
        return records

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, np.ndarray]]:
        """The open file, and the row at which each group starts."""
        import pyarrow.parquet  # Slow to import, and few datasets need it.

        with files.open_file(self.path) as stream:
            try:
                if self._layout is None:
                    footer = pyarrow.parquet.read_metadata(stream)
                    sizes = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
                    self._layout = footer, np.cumsum([0, *sizes])
                footer, starts = self._layout
                yield pyarrow.parquet.ParquetFile(stream, metadata=footer), starts
            except (pyarrow.ArrowException, OSError, KeyError) as error:
                raise ValueError(f"{self.path} is damaged: {str(error).rstrip('.')}.") from None
