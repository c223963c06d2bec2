"""`read_parquet` and its source."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import top_field
from jaxdata._adapters.damage import parse_or_locate
from jaxdata._adapters.stream import FileStream
from jaxdata._dataset import Dataset
from jaxdata._elements.arrow import arrow_columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._sources import column_names
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.parquet import partitions
from jaxdata._sources.parquet.rows import ParquetRows, RowRange
from jaxdata._sources.parquet.schema import ParquetSchema
from jaxdata._storage import faults, paths

_LARGE_BYTES = 1 << 28


def read_parquet(
    path: paths.Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    storage_options: paths.Options = None,
) -> Dataset:
    """A dict of cells for each row, in the file's dtypes. Lists are arrays, and structs dicts.

    A list of structs is a dict of arrays. Lists within it that differ in length, such as the tool
    calls of a chat's messages, are JSON text. Decimals are float64, and times with a zone are UTC.
    Files may differ in the width of a type, and a column that is null or empty in one of them has
    the type that the others give it. Page checksums are checked where the writer stored them.
    Of more than 16 remote files, 16 decide the dtypes, and one that does not fit is an error.

    A null number is NaN, which makes its column float64; a null date is NaT; null text is "". An
    integer that such a column would round, here or on the device, is an error.

    Args:
        path: A file, a folder, a glob, an fsspec URL, or a list of them. Subfolders named
            `key=value` add a column. Of a Delta table, only the current files are read, which
            needs the extra `delta`. One with deletion vectors or column mapping is refused.
        columns: The columns to read; case and spaces do not matter.
        dtypes: A NumPy dtype or `str` for some columns, where `"a/b"` names a nested one. For
            structs and lists of lists, `str` gives JSON text.
        fill: A value for the nulls and NaNs of some columns. Integers then stay integers.
        storage_options: Arguments for the fsspec file system of a URL.
    """
    asked, fill = column_names.check(columns), arrow_columns.by_column(fill, "fill")
    dtypes = arrow_columns.dtypes_of(dtypes)
    options = (asked, repr(dtypes), repr(fill)) if dtypes or fill else asked
    table = partitions.find(paths.items(path, storage_options))
    schema = ParquetSchema(table, asked, dtypes, fill)
    return dataset(ParquetSource(list(map(RowRange, table.files)), schema, options))


class ParquetSource(FileSource):
    """Its rows are counted only when asked."""

    max_readers: int | None = 1  # Reads that come in order decode each group once.

    def __init__(self, runs: Sequence[RowRange], schema: ParquetSchema, options: Any) -> None:
        super().__init__("read_parquet", [run.file.path for run in runs], options)
        self._schema, self._rows = schema, ParquetRows(self.name, runs, schema.decode)
        self._whole_row_bytes = schema.row_bytes

    def record_files(self) -> list[Any]:
        return [run.file for run in self._rows.runs]

    def __len__(self) -> int:
        return len(self._rows)

    def spec(self) -> Tree:
        return self._schema.spec

    def nbytes(self) -> int | None:
        # Dictionaries hide how long the texts are, so allow each its Python object at least.
        texts = sum(spec.nbytes for spec in jax.tree.leaves(self.spec()) if spec.dtype == object)
        fixed, row_bytes = self.fixed_bytes(), self._schema.row_bytes
        return fixed + int((row_bytes + 8 * texts) * len(self)) if fixed and texts else fixed

    def columns(self) -> Columns:
        whole = super().columns()
        self._rows.forget_recent()
        return whole

    def sample(self, indices: np.ndarray) -> Columns:
        is_large = self._whole_row_bytes * len(self) > _LARGE_BYTES  # Each row may cost a group.
        return self.read(indices[:1] if is_large else indices)

    def only(self, field: str) -> "ParquetSource":
        if (name := top_field(field, self._schema.spec)) is None:
            return self
        schema = self._schema.only(name)
        rows = ParquetRows(self.name, self._rows.runs, schema.decode)
        return self.narrowed(_schema=schema, _rows=rows)

    def locate(self, index: int) -> str:
        file, row = self._rows.find(index)
        return f"row {row} of {file.path}"

    def read(self, indices: np.ndarray) -> Columns:
        try:
            rows = self._rows.take(indices)
            return parse_or_locate(self._parse, rows, lambda at: self.locate(int(indices[at])))
        except faults.Refused as error:  # A row that is unlike a sample of the files is sound.
            raise faults.no_damage(error) if self._schema.is_sample else error from None

    def _parse(self, rows: Any) -> Columns:
        return self._schema.columns(rows)

    def by_file(self) -> Sequence[FileStream]:
        options, is_sample = (self._options, repr(self.spec())), self._schema.is_sample
        return self._rows.streams(self._parse, self.spec(), options, is_sample=is_sample)
