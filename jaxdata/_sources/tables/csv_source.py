"""The source of `read_csv`."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec
from jaxdata._sources import column_names
from jaxdata._sources.file_source import FileSource
from jaxdata._sources.tables import csv_store
from jaxdata._sources.tables.csv_options import AS_WRITTEN, Options
from jaxdata._sources.tables.csv_table import Table
from jaxdata._sources.tables.csv_types import Converter
from jaxdata._sources.tables.csv_values import AS_TEXT, TEXT, Doubt, Text, refuse
from jaxdata._storage import compression, file_sets, paths

_NO_HEADER = " If the file has no header, pass skip_rows=0 and a name for every column."
_EACH_FILE = "skip_rows holds for every file. If the others differ, read this one by itself."
_STR_BYTES = 57  # A str without its characters, and a pointer to it.


class Csv(FileSource):
    """Whole columns decide the dtypes, so all files are parsed at the start."""

    instant = True

    def __init__(self, path: paths.Paths, options: Options, fill: Any) -> None:
        fill = arrow_columns.by_column(fill, "fill")
        found = file_sets.find(path, rf"\.[ct]sv{compression.SUFFIX}$")
        told = options[:-1]  # `keep_all` changes no record.
        super().__init__("read_csv", found, (*told, fill) if fill else told)
        self._csv_options, self._lines = options, dict[int, np.ndarray]()
        try:
            self._columns = self._parse(options, fill)
        except ValueError as error:
            if len(found) > 1 and "skip_rows=" in str(error):
                error.args = (f"{error} {_EACH_FILE}",)
            raise
        pa.default_memory_pool().release_unused()

    def _parse(self, options: Options, fill: dict[str, Any]) -> dict[str, Any]:
        shelf = csv_store.Shelf(self.name)
        tables = [Table(name, options, shelf) for name in self._files]
        get = shelf.open()
        files = [table.columns(get) for table in tables]
        self._starts = np.cumsum([0, *(table.length for table in tables)])
        self.stored = int(self._starts[-1])
        texts = _join(tables, files, options.columns)
        dtypes = _by_field(options.dtypes, "dtypes", list(texts), list(files[0]), tables[0].path)
        fills = _by_field(fill, "fill", list(texts), list(files[0]), tables[0].path)
        # Columns that were not asked for still show how the first file writes numbers.
        evidence = [*texts.values(), *files[0].values()] if options.columns else [*texts.values()]
        converter = Converter(evidence, options.decimal, tables[0].dialect.gap == b";")

        def convert(field: str) -> np.ndarray | Text:
            wanted = dtypes.get(field, options.default_dtype)
            try:
                return _column(converter, field, texts[field], wanted, fills.get(field))
            except Doubt as doubt:
                at, index = self._find(doubt.row)
                row, cell = next(tables[at].rows(index)), texts[field][doubt.row].as_py() or ""
                cause = str(doubt).replace("SKIP", tables[at].advice([row]))
                raise ValueError(
                    f"{tables[at].path}, line {row.lines[0] + 1}: {cell[:60]!r} in column "
                    f"{field!r} {cause.replace('COLUMN', repr(field))}"
                ) from None

        kept = csv_store.keep(self.name, csv_store.in_threads(convert, texts))
        return dict(zip(texts, kept, strict=True))

    def spec(self) -> dict[str, Spec]:
        return {name: Spec((), _array(column[:0]).dtype) for name, column in self._columns.items()}

    def nbytes(self) -> int:
        texts = sum(isinstance(column, pa.Array) for column in self._columns.values())
        return sum(c.nbytes for c in self._columns.values()) + _STR_BYTES * texts * self.stored

    def _read_all(self) -> Columns:
        return {name: _array(column) for name, column in self._columns.items()}

    def read_stored(self, indices: np.ndarray) -> Columns:
        return {
            name: _array(c.take(indices)) if isinstance(c, pa.Array) else columns.take(c, indices)
            for name, c in self._columns.items()
        }

    def locate_stored(self, index: int) -> str:
        """Lines are found when asked for, since that is slow and seldom needed."""
        at, row = self._find(index)
        try:
            if at not in self._lines:
                shelf = csv_store.Shelf(self.name)
                table = Table(self._files[at], self._csv_options, shelf)
                table.columns(shelf.open())
                self._lines[at] = np.fromiter((row.lines[0] + 1 for row in table.rows()), int)
        except (OSError, ValueError):  # The file is gone, or has changed.
            return f"row {row} of {self._files[at]}"
        return f"{self._files[at]}, line {self._lines[at][row]}"

    def _find(self, index: int) -> tuple[int, int]:
        at = int(np.searchsorted(self._starts, index, side="right")) - 1
        return at, index - int(self._starts[at])


def _array(column: Any) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False) if isinstance(column, pa.Array) else column


def _column(converter: Converter, name: str, text: Text, wanted: str | None, fill: Any) -> Any:
    if wanted is None:
        cells = converter.detect(text)
    else:
        cells = text if wanted == AS_WRITTEN else converter.convert(text, wanted)
    if cells is text or (cells.type == pa.null() and isinstance(fill, str)):
        blank = arrow_columns.column(pa.nulls(1, TEXT), name, None, fill)[0]
        return text.fill_null(blank) if blank else text
    dtype = np.dtype(wanted) if wanted and "%" not in wanted else None
    if dtype is not None and dtype.kind == "M":
        return arrow_columns.column(cells, name, None, fill).astype(dtype)
    if cells.null_count and fill is None and dtype is not None and dtype.kind in "biu":
        cause = (
            f"is missing, and {dtype} has no NaN. Pass fill={{COLUMN: 0}}, or a float in dtypes."
        )
        refuse(cells.is_null().to_numpy(), cause)
    if cells.null_count and fill is None and pa.types.is_integer(cells.type):
        cause = "would lose digits as a float, which missing cells make it. Pass fill={COLUMN: 0}."
        refuse(np.abs(cells.to_numpy()) >= 2**53, f"{cause} {AS_TEXT}")
    return arrow_columns.column(cells, name, dtype, fill)


def _join(
    tables: list[Table], files: list[dict[str, Text]], asked: tuple[str, ...] | None
) -> dict[str, Text]:
    fields, chunks = list(asked or files[0]), []
    for table, file in zip(tables, files, strict=True):
        if asked:
            advice = _NO_HEADER if len(asked) == len(file) else ""
            own = [column_names.require(field, list(file), table.path, advice) for field in fields]
        else:
            own = column_names.match_all(fields, list(file), table.path, tables[0].path)
        chunks.append([file[name].chunks for name in own])
    return {
        field: pa.chunked_array(itertools.chain(*parts), TEXT)
        for field, *parts in zip(fields, *chunks, strict=True)
    }


def _by_field(
    given: dict[str, Any], argument: str, fields: list[str], known: list[str], path: str
) -> dict[str, Any]:
    """A name may also be that of a column which is not read."""
    return {
        column_names.find(name, fields)
        or column_names.require(name, known, path, f" Check {argument}."): value
        for name, value in given.items()
    }
