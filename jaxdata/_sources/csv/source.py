"""`read_csv` and its source."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._adapters.base import top_field
from jaxdata._dataset import Dataset
from jaxdata._elements import columns
from jaxdata._elements.arrow import arrow_columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec
from jaxdata._sources import column_names
from jaxdata._sources.base import FileSource, dataset
from jaxdata._sources.csv.cells import TEXT, CellError, Cells
from jaxdata._sources.csv.dialect import in_threads
from jaxdata._sources.csv.dtypes import ColumnParser, dtype_name
from jaxdata._sources.csv.file import BufferStore, CsvFile, CsvOptions
from jaxdata._sources.formats import encodings
from jaxdata._storage import compression, file_sets, paths
from jaxdata._verbs import checks

_NO_HEADER = " If the file has no header, pass skip_rows=0 and a name for every column."
_EACH_FILE = "skip_rows holds for every file. If the others differ, read this one by itself."
_STR_BYTES = 57  # A str without its characters, and a pointer to it.


def read_csv(
    path: paths.Paths,
    *,
    columns: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | Any = None,
    fill: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | Sequence[int] | None = None,
    keep_all: bool = False,
    storage_options: paths.Options = None,
) -> Dataset:
    """A dict of cells for each row: int64, float64, bool, datetime64 or text.

    Arguments left as None are detected. Where a file can be read in two ways, the error gives the
    line and the argument that settles it. The first row under any titles is the header, unless it
    looks like data. Empty rows, comments and repeats of the header are left out. A last row that
    sums up the others, or holds only a note, is an error without `skip_rows` or `keep_all`.

    A whole column decides its dtype. Spaces around a cell are dropped, and those in quotes kept.
    Numbers with zeros in front, or too long for 64 bits, stay text. Times with a zone become UTC.
    Among values, an empty cell, `NA`, `null`, `?`, `-` or a spreadsheet's error is missing. That
    is NaN, which makes the column float64, or NaT. An integer that such a column would round, here
    or on the device, is an error. Among text, only an empty cell is missing, and it is "".

    Args:
        path: A file, compressed or not, a folder, a glob, an fsspec URL, or a list of them.
        columns: The columns to read; case and spaces do not matter. For a file with no header,
            a name for each column; if all its cells are text, pass `skip_rows=0` too.
        dtypes: A dict from a column to a NumPy dtype, `str`, or a date format such as
            `"%d/%m/%Y"`; or one of those for all columns. A dtype of numbers drops a unit that
            all cells share, as in `$12.50` or `5 kg`.
        fill: A value for the missing cells of some columns. Integers then stay integers.
        delimiter: What separates cells. `" "` is any run of spaces and tabs.
        decimal: `"."` or `","`. The other is then taken to group thousands. A comma is detected
            only in a file of semicolons, or where a cell such as `-1,5` cannot be a list.
        encoding: A Python codec, such as `"cp1251"`. Unicode is detected, and so is Western
            Windows text if chardet's reading of it agrees.
        skip_rows: How many lines precede the header; or a list of all lines to leave out of each
            file, counted from 0, or from -1 at the end. `[]` keeps a row that looks like a footer.
        keep_all: Keeps such a row even if `skip_rows` lists other lines after the header.
        storage_options: Arguments for the store's fsspec file system, such as its credentials.
    """
    if delimiter is not None:
        if not isinstance(delimiter, str) or not delimiter or set(delimiter) & set('"\r\n'):
            raise ValueError(f"delimiter must be text such as ';' or '\\t'. Got {delimiter!r}.")
        delimiter = {r"\s+": " ", r"\t": "\t"}.get(delimiter, delimiter.strip(" ") or " ")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','. Got {decimal!r}.")
    if isinstance(skip_rows, Iterable) and not isinstance(skip_rows, str):
        skip_rows = tuple(checks.integer(line, "A line in skip_rows") for line in skip_rows)
    elif skip_rows is not None:
        skip_rows = checks.integer(skip_rows, "skip_rows", 0)
    if isinstance(dtypes, Mapping):
        dtypes = {str(name): dtype_name(value) for name, value in dtypes.items()}
    elif dtypes is not None:
        dtypes = dtype_name(dtypes)
    fill, encoding = arrow_columns.by_column(fill, "fill"), encodings.check(encoding)
    options = CsvOptions(column_names.check(columns), delimiter, encoding, skip_rows, keep_all)
    files = file_sets.find(paths.items(path, storage_options), rf"\.[ct]sv{compression.SUFFIX}$")
    try:
        source = CsvSource(files, options, dtypes, fill, decimal)
    except ValueError as error:
        if len(files) > 1 and "skip_rows=" in str(error):
            error.args = (f"{error} {_EACH_FILE}",)
        raise
    pa.default_memory_pool().release_unused()
    return dataset(source)


class CsvSource(FileSource):
    """Whole columns decide the dtypes, so all files are parsed at the start."""

    instant = True

    def __init__(
        self, names: list[str], options: CsvOptions, dtypes: Any, fill: Any, decimal: str | None
    ) -> None:
        # `keep_all` changes no record.
        super().__init__("read_csv", names, (*options[:-1], dtypes, fill, decimal))
        self._csv_options, self._lines = options, dict[int, np.ndarray]()
        store = BufferStore(self.name)
        files = [CsvFile(name, options, store) for name in self._files]
        tables = [file.columns() for file in files]
        self._starts = np.cumsum([0, *(file.length for file in files)])
        texts, first = _join(names, tables, options.columns), tables[0]

        def by_field(given: dict[str, Any], argument: str) -> dict[str, Any]:
            """A name may also be that of a column which is not read."""
            return {
                column_names.find(name, list(texts))
                or column_names.require(name, list(first), names[0], f" Check {argument}."): value
                for name, value in given.items()
            }

        each = dtypes if isinstance(dtypes, dict) else dict.fromkeys(texts, dtypes)
        wanted, fill = by_field(each, "dtypes"), by_field(fill, "fill")
        # Columns that were not asked for still show how the first file writes numbers.
        evidence = [*texts.values(), *(first.values() if options.columns else ())]
        parser = ColumnParser(evidence, decimal, files[0].dialect.gap == b";")

        def parse(field: str) -> Any:
            try:
                return parser.parse(field, texts[field], wanted.get(field), fill.get(field))
            except CellError as error:
                at, index = self._find(error.row)
                row, cell = next(files[at].rows(index)), texts[field][error.row].as_py() or ""
                cause = str(error).replace("SKIP", files[at].advice([row]))
                raise ValueError(
                    f"{names[at]}, line {row.lines[0] + 1}: {cell[:60]!r} in column "
                    f"{field!r} {cause.replace('COLUMN', repr(field))}"
                ) from None

        stored = list(map(BufferStore(self.name).put_column, in_threads(parse, texts)))
        self._columns = {field: column() for field, column in zip(texts, stored, strict=True)}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def spec(self) -> dict[str, Spec]:
        return {name: Spec((), _array(column[:0]).dtype) for name, column in self._columns.items()}

    def nbytes(self) -> int:
        texts = sum(isinstance(column, pa.Array) for column in self._columns.values())
        return sum(c.nbytes for c in self._columns.values()) + _STR_BYTES * texts * len(self)

    def columns(self) -> Columns:
        return self.memory.once(lambda: {name: _array(c) for name, c in self._columns.items()})

    def read(self, indices: np.ndarray) -> Columns:
        return {
            name: _array(c.take(indices)) if isinstance(c, pa.Array) else columns.take(c, indices)
            for name, c in self._columns.items()
        }

    def only(self, field: str) -> "CsvSource":
        name = top_field(field, self._columns)
        return self if name is None else self.narrowed(_columns={name: self._columns[name]})

    def locate(self, index: int) -> str:
        """Line numbers are found when asked for, since that is slow and seldom needed."""
        at, row = self._find(index)
        try:
            if at not in self._lines:
                file = CsvFile(self._files[at], self._csv_options, BufferStore(self.name))
                self._lines[at] = np.fromiter((row.lines[0] + 1 for row in file.rows()), int)
        except (OSError, ValueError):  # The file is gone, or has changed.
            return f"row {row} of {self._files[at]}"
        return f"{self._files[at]}, line {self._lines[at][row]}"

    def _find(self, index: int) -> tuple[int, int]:
        at = int(np.searchsorted(self._starts, index, side="right")) - 1
        return at, index - int(self._starts[at])


def _array(column: Any) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False) if isinstance(column, pa.Array) else column


def _join(names: list[str], tables: list[dict[str, Cells]], asked: Any) -> dict[str, Cells]:
    chunks: dict[str, list[pa.Array]] = {field: [] for field in asked or tables[0]}
    for name, table in zip(names, tables, strict=True):
        advice = _NO_HEADER if len(chunks) == len(table) else ""
        own = column_names.match([*chunks], [*table], name, None if asked else names[0], advice)
        for field, column in zip(chunks, own, strict=True):
            chunks[field] += table[column].chunks
    return {field: pa.chunked_array(parts, TEXT) for field, parts in chunks.items()}
