"""One CSV file as columns of trimmed text."""

import itertools
import unicodedata
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxdata._sources.formats import limits
from jaxdata._sources.tables import csv_footer, csv_layout, csv_rows, csv_text
from jaxdata._sources.tables.csv_blocks import Block, Blocks
from jaxdata._sources.tables.csv_options import Options
from jaxdata._sources.tables.csv_rows import Row
from jaxdata._sources.tables.csv_store import Piece, Shelf

_TAIL_LINES = 40
_TAIL_CELLS = 5000


class Cells:
    """`columns` maps each name to its pieces on `shelf`, less empty rows and repeated headers."""

    def __init__(self, path: str, options: Options, shelf: Shelf) -> None:
        self.path, self._options, self._shelf = path, options, shelf
        self._blocks = Blocks(path, options)
        self.delimiter = self._blocks.delimiter
        head = next(iter(self._blocks)).data
        self._header = csv_layout.header(path, head, self.delimiter, self._blocks.quoted, options)
        self._above = head.count(b"\n", 0, self._header.start) - bool(self._header.row)
        self._pieces: list[list[Piece]] = [[] for _ in self._header.names]
        self._length = 0
        self._dropped: list[int] = []
        for block in self._bodies():
            (self._add_last if block.last else self._add)(block)
        self.columns = self._named()

    def __len__(self) -> int:
        return self._length

    def lines(self, count: int | None = None) -> np.ndarray:
        """The line on which each of the first `count` rows begins."""
        rows = itertools.chain.from_iterable(map(self._rows, self._bodies()))
        parsed = (row.line for row in rows if len(row.cells) == len(self._pieces))
        dropped = set(self._dropped)
        kept = (line for at, line in enumerate(parsed) if at not in dropped)
        return np.fromiter(itertools.islice(kept, count), np.int64)

    def _bodies(self) -> Iterator[Block]:
        start = self._header.start
        for data, line, last in self._blocks:
            yield Block(data[start:], line + data.count(b"\n", 0, start), last)
            start = 0

    def _rows(self, block: Block, start: int = 0) -> Iterator[Row]:
        """The rows that pyarrow looks at, from an offset on."""
        data, line = block.data[start:], block.line + block.data.count(b"\n", 0, start)
        at = 0
        for row in csv_rows.rows(data, self.delimiter, self._blocks.quoted, line):
            if data[at : row.stop] != b"\n":
                yield row._replace(stop=start + row.stop)
            at = row.stop

    def _add(self, block: Block) -> None:
        cells = self._parse(block)
        # In a file of one column, "" is how a missing cell differs from an empty row.
        missing = _all_equal(cells, [""]) if len(cells) == 1 else False
        cells = [pc.utf8_trim_whitespace(column) for column in cells]
        kept = missing | ~_all_equal(cells, [""] * len(cells))
        if self._header.row:
            kept &= ~_all_equal(cells, self._header.names)
        if self._header.row and len(cells) > 1 and not self._length and kept.any():
            first = int(kept.argmax())
            kept[first] = not csv_layout.is_rule([column[first].as_py() for column in cells])
        self._dropped += (self._length + len(self._dropped) + np.flatnonzero(~kept)).tolist()
        self._length += int(kept.sum())
        mask = None if kept.all() else pa.array(kept)
        for pieces, column in zip(self._pieces, cells, strict=True):
            chunks = (column if mask is None else column.filter(mask)).chunks
            pieces += map(self._shelf.put, chunks)

    def _add_last(self, block: Block) -> None:
        width, names = len(self._pieces), self._header.names
        stop = len(block.data.rstrip(b"\n" + self.delimiter))
        for _ in range(min(_TAIL_LINES, max(8, _TAIL_CELLS // width))):
            stop = max(block.data.rfind(b"\n", 0, stop), 0)
        start = csv_rows.whole_rows(block.data, self.delimiter, self._blocks.quoted, stop)
        tail = [
            row
            for row in self._rows(block, start)
            if row.filled and row.cells != names
            if len(row.cells) == width or not _is_remark(row.cells)
        ]
        notes = csv_footer.notes(tail, width)
        table = tail[: len(tail) - len(notes)]
        told = isinstance(self._options.skip_rows, tuple)
        self._add(block._replace(data=block.data[: table[-1].stop]) if notes else block)
        totals = csv_footer.totals(table, lambda at: self._shelf.get(self._pieces[at]))
        if not (footer := totals + notes):
            return
        end = block.line + block.data.rstrip(b"\n").count(b"\n") + 1
        # Lines that were skipped at the end are empty by now, and still count from it.
        lines = range(footer[0].line - 1, end - 1) if told else range(footer[0].line - end, 0)
        shown = " ".join(", ".join(filter(None, footer[0].cells)).split())[:60]
        found = (
            f"{self.path}, line {footer[0].line}: this row ({shown}) looks like "
            f"{'totals' if totals else 'a note'} under the table. To leave out the footer, pass "
            f"{self._advice(*lines)}."
        )
        if not told:
            raise ValueError(f"{found} If it is data, pass {self._advice()}.")
        if notes:
            self._add(Block(block.data[table[-1].stop :], _line_after(block, table[-1]), True))
        if self._options.skip_rows:
            warnings.warn(f"{found} It is kept, as skip_rows does not list it.", stacklevel=2)

    def _parse(self, block: Block) -> list[pa.ChunkedArray]:
        numbers = [str(i) for i in range(len(self._header.names))]
        if not block.data.strip(b"\n"):
            return [pa.chunked_array([], pa.large_string()) for _ in numbers]
        delimiter = self.delimiter.decode()

        def irregular(row: Any) -> str:
            bare = not row.text.replace(delimiter, "").replace('""', "").strip()
            return "skip" if bare or _is_remark(row.text.split(delimiter)) else "error"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(block.data),
                pyarrow.csv.ReadOptions(
                    column_names=numbers, block_size=limits.CSV_ROW_BYTES, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char='"' if self._blocks.quoted else False,
                    newlines_in_values=self._blocks.quoted,
                    invalid_row_handler=irregular,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbers, pa.large_string()), check_utf8=False
                ),
            ).columns
        except pa.ArrowInvalid as error:
            raise self._explain(block, error) from None

    def _explain(self, block: Block, error: Exception) -> ValueError:
        width = len(self._header.names)
        if "straddl" in str(error):
            return csv_text.long_row(self.path)
        for row in self._rows(block):
            if len(row.cells) != width and row.filled and not _is_remark(row.cells):
                return ValueError(
                    f"{self.path}, line {row.line}: expected {width} cells, as in the header, but "
                    f"found {len(row.cells)}. Put quotes around a cell that holds the delimiter, "
                    f"or pass the right delimiter, or {self._advice(row.line - 1)} to leave the "
                    "line out."
                )
        return ValueError(f"Cannot read {self.path}: {error}.")

    def _advice(self, *lines: int) -> str:
        given = self._options.skip_rows
        return f"skip_rows={[*(given if isinstance(given, tuple) else range(self._above)), *lines]}"

    def _named(self) -> dict[str, list[Piece]]:
        """Names blank and repeated columns as pandas does. One with no name and no cell goes."""
        columns: dict[str, list[Piece]] = {}
        header = [unicodedata.normalize("NFC", name) for name in self._header.names]
        for at, (name, pieces) in enumerate(zip(header, self._pieces, strict=True)):
            if not name and not pc.any(pc.not_equal(self._shelf.get(pieces), "")).as_py():
                continue
            name = name or f"Unnamed: {at}"
            if name in columns:
                numbered = (f"{name}.{n}" for n in itertools.count(1))
                name = next(new for new in numbered if new not in columns and new not in header)
            columns[name] = pieces
        return columns


def _line_after(block: Block, row: Row) -> int:
    return block.line + block.data.count(b"\n", 0, row.stop)


def _is_remark(cells: list[str]) -> bool:
    # A row that merely begins with # is data, if it is nearly as wide as the others.
    return csv_layout.is_remark(cells) and (len(cells) == 1 or cells[0].startswith("# "))


def _all_equal(cells: list[pa.ChunkedArray], values: list[str]) -> np.ndarray:
    equal = np.ones(len(cells[0]), bool)
    for column, value in zip(cells, values, strict=True):
        if equal.any():
            equal &= pc.equal(column, value).to_numpy()
    return equal
