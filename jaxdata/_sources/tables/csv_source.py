"""The source of `read_csv`."""

import functools
import warnings

import numpy as np
import pyarrow as pa

from jaxdata._plan.columns import Columns
from jaxdata._plan.trees import Spec
from jaxdata._runtime import paths
from jaxdata._sources.file_source import FileSource
from jaxdata._sources.formats import compression, file_sets
from jaxdata._sources.tables import csv_store, names
from jaxdata._sources.tables.csv_cells import Cells
from jaxdata._sources.tables.csv_numbers import Doubt
from jaxdata._sources.tables.csv_options import Options
from jaxdata._sources.tables.csv_types import Converter

_NO_HEADER = " If the file has no header, pass skip_rows=0 and a name for every column."


class Csv(FileSource):
    """Whole columns decide the dtypes, so all files are parsed at the start."""

    instant = True

    def __init__(self, path: paths.Paths, options: Options) -> None:
        found = file_sets.find(path, rf"\.[ct]sv{compression.SUFFIX}$")
        super().__init__("read_csv", found, tuple(options))
        self._csv_options = options
        self._columns = self._parse(options)
        pa.default_memory_pool().release_unused()

    def _parse(self, options: Options) -> dict[str, csv_store.Stored]:
        shelf = csv_store.Shelf(self.name)
        files = [Cells(name, options, shelf) for name in self._files]
        self._starts = np.cumsum([0, *map(len, files)])
        self.stored = int(self._starts[-1])
        fields, texts = _join(files, options.columns)
        wanted = _dtypes(options, fields, files[0])
        # Columns that were not asked for still show how the file writes numbers.
        every = [column for file in files for column in file.columns.values()]
        converter = Converter(
            lambda: map(shelf.get, every), options.decimal, files[0].delimiter.decode()
        )

        def convert(field: str, pieces: list[csv_store.Piece]) -> csv_store.Parsed:
            text = shelf.get(pieces)
            try:
                return converter.convert(text, wanted[field])
            except Doubt as doubt:
                at, row = self._find(doubt.row)
                raise ValueError(
                    f"{files[at].path}, line {files[at].lines(row + 1)[row]}: "
                    f"{text[doubt.row].as_py()[:60]!r} in column {field!r} "
                    + str(doubt).format(name=repr(field))
                ) from None

        kept = csv_store.keep(self.name, map(convert, fields, texts), shelf.spilled)
        return dict(zip(fields, kept, strict=True))

    def spec(self) -> dict[str, Spec]:
        return {name: Spec((), csv_store.dtype_of(c)) for name, c in self._columns.items()}

    def nbytes(self) -> int:
        return sum(map(csv_store.nbytes, self._columns.values()))

    def _read_all(self) -> Columns:
        return {name: csv_store.whole(column) for name, column in self._columns.items()}

    def read_stored(self, indices: np.ndarray) -> Columns:
        return {name: csv_store.take(column, indices) for name, column in self._columns.items()}

    def locate_stored(self, index: int) -> str:
        at, row = self._find(index)
        if at not in self._lines:
            try:
                unchanged = paths.stamp(self._files[at]) == self._opened[at]
            except OSError:
                unchanged = False
            if not unchanged:
                return f"row {row} of {self._files[at]}"
            with warnings.catch_warnings(action="ignore"):  # They were given at the start.
                cells = Cells(self._files[at], self._csv_options, csv_store.Shelf(self.name))
            self._lines[at] = cells.lines()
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
) -> tuple[list[str], list[list[csv_store.Piece]]]:
    fields = list(asked or files[0].columns)
    chunks: list[list[csv_store.Piece]] = [[] for _ in fields]
    for file in files:
        known = list(file.columns)
        if asked:
            advice = _NO_HEADER if len(asked) == len(known) else ""
            own = [names.require(field, known, file.path, advice) for field in fields]
        else:
            own = names.match_all(fields, known, file.path, files[0].path)
        for pieces, name in zip(chunks, own, strict=True):
            pieces += file.columns[name]
    return fields, chunks


def _dtypes(options: Options, fields: list[str], first: Cells) -> dict[str, str | None]:
    wanted: dict[str, str | None] = dict.fromkeys(fields, options.default_dtype)
    for name, dtype in options.dtypes.items():
        if field := names.find(name, fields):
            wanted[field] = dtype
        else:
            names.require(name, list(first.columns), first.path, " Check dtypes.")
    return wanted
