"""Parquet files that hold one record in each row of a binary column, as tfds writes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources.formats.file_stream import RecordStream
from jaxdata._sources.parquet.file import ParquetFile
from jaxdata._sources.parquet.rows import ParquetRows, RowRange

Parse = Callable[[list[bytes]], Columns]


class ParquetRecords(ParquetRows):
    """It stands where `Shards` does for other formats."""

    def __init__(self, name: str, runs: Sequence[Any]) -> None:
        super().__init__(name, [RowRange(*run) for run in runs], _decode)

    def read(self, indices: np.ndarray) -> list[bytes]:
        return self.take(indices)[0].to_pylist()

    def streams(self, parse: Parse, spec: Tree, options: Any) -> list[RecordStream]:
        return super().streams(functools.partial(_parsed, parse), spec, options)


def _decode(file: ParquetFile, group: int) -> pa.Table:
    file.prepare(["data"])
    return file.read(group, ["data"])


def _parsed(parse: Parse, rows: pa.Table) -> Columns:
    return parse(rows[0].to_pylist())
