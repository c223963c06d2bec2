"""The source of `read_csv`."""

import functools

import numpy as np
import pyarrow as pa

from jaxdata._plan import columns, trees
from jaxdata._plan.columns import Columns
from jaxdata._plan.trees import Spec
from jaxdata._runtime import paths
from jaxdata._sources import file_source
from jaxdata._sources.file_source import FileSource
from jaxdata._sources.formats import compression
from jaxdata._sources.tables import names
from jaxdata._sources.tables.csv_cells import Cells
from jaxdata._sources.tables.csv_numbers import Doubt
from jaxdata._sources.tables.csv_options import Options
from jaxdata._sources.tables.csv_types import Converter

_NO_HEADER = " If the file has no header, pass skip_rows=0 and a name for every column."


class Csv(FileSource):
    """Whole columns decide the dtypes, so all files are parsed at once."""

    instant = True

    def __init__(self, path: paths.Paths, options: Options) -> None:
        found = file_source.find(path, rf"\.[ct]sv{compression.SUFFIX}$")
        super().__init__("read_csv", found, tuple(options))
        self._csv_options = options
        self._columns = self._parse(options)
        pa.default_memory_pool().release_unused()

    def _parse(self, options: Options) -> dict[str, np.ndarray]:
        files = [Cells(name, options) for name in self._files]
        self._starts = np.cumsum([0, *map(len, files)])
        self.stored = int(self._starts[-1])
        fields, texts = _join(files, options.columns)
        wanted = _dtypes(options, fields, files[0])
        # Columns that were not asked for still show how the file writes numbers.
        every = [column for file in files for column in file.columns.values()]
        converter = Converter(every, options.decimal, files[0].delimiter.decode())
        parsed = {}
        for field, text in zip(fields, texts, strict=True):
            try:
                parsed[field] = _own(converter.convert(text, wanted[field]))
            except Doubt as doubt:
                at, row = self._find(doubt.row)
                raise ValueError(
                    f"{files[at].path}, line {files[at].lines(row + 1)[row]}: "
                    f"{text[doubt.row].as_py()[:60]!r} in column {field!r} "
                    + str(doubt).format(name=repr(field))
                ) from None
        return parsed

    def spec(self) -> dict[str, Spec]:
        return {name: Spec((), column.dtype) for name, column in self._columns.items()}

    def nbytes(self) -> int:
        return self.fixed_bytes()

    def columns(self) -> dict[str, np.ndarray]:
        return self._columns

    def read_stored(self, indices: np.ndarray) -> Columns:
        return {name: columns.take(column, indices) for name, column in self._columns.items()}

    def locate_stored(self, index: int) -> str:
        at, row = self._find(index)
        if at not in self._lines:
            try:
                unchanged = paths.stamp(self._files[at]) == self._opened[at]
            except OSError:
                unchanged = False
            if not unchanged:
                return f"row {row} of {self._files[at]}"
            self._lines[at] = Cells(self._files[at], self._csv_options).lines()
        return f"{self._files[at]}, line {self._lines[at][row]}"

    @functools.cached_property
    def _lines(self) -> dict[int, np.ndarray]:
        """Found again when asked for, since that is slow and seldom needed."""
        return {}

    def _find(self, index: int) -> tuple[int, int]:
        at = int(np.searchsorted(self._starts, index, side="right")) - 1
        return at, index - int(self._starts[at])


def _join(
    files: list[Cells], asked: tuple[str, ...] | None
) -> tuple[list[str], list[pa.ChunkedArray]]:
    fields = list(asked or files[0].columns)
    chunks: list[list[pa.Array]] = [[] for _ in fields]
    for file in files:
        known = list(file.columns)
        if asked:
            advice = _NO_HEADER if len(asked) == len(known) else ""
            own = [names.require(field, known, file.path, advice) for field in fields]
        else:
            own = names.match_all(fields, known, file.path, files[0].path)
        for pieces, name in zip(chunks, own, strict=True):
            pieces += file.columns[name].chunks
    return fields, [pa.chunked_array(pieces, pa.large_string()) for pieces in chunks]


def _dtypes(options: Options, fields: list[str], first: Cells) -> dict[str, str | None]:
    wanted: dict[str, str | None] = dict.fromkeys(fields, options.default_dtype)
    for name, dtype in options.dtypes.items():
        if field := names.find(name, fields):
            wanted[field] = dtype
        else:
            names.require(name, list(first.columns), first.path, " Check dtypes.")
    return wanted


def _own(column: np.ndarray) -> np.ndarray:
    """A copy that holds none of pyarrow's memory."""
    if not trees.is_numeric(column.dtype):
        return column.copy()
    copy = columns.aligned_empty(column.shape, column.dtype)
    copy[...] = column
    return copy
