"""One CSV file as columns of text."""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaxdata._elements import buffers
from jaxdata._sources.csv import layout
from jaxdata._sources.csv.cells import TEXT
from jaxdata._sources.csv.dialect import CsvRow, CsvText, Dialect, OpenQuoteError, in_threads
from jaxdata._storage.content import Spool
from jaxdata._threads import machine

MEMORY_BYTES = 1 << 24
_HEAD_BYTES = 1 << 19
_MOST_ADVISED = 50


class CsvOptions(NamedTuple):
    """The arguments of `read_csv` that decide a file's rows and cells."""

    columns: tuple[str, ...] | None
    delimiter: str | None
    encoding: str | None
    skip_rows: int | tuple[int, ...] | None
    keep_all: bool


class BufferStore:
    """Keeps cells in memory if they are few bytes, or else in a temporary file."""

    def __init__(self, name: str) -> None:
        self._name, self.spool, self._end = name, Spool(), 0
        self._room = min(MEMORY_BYTES, machine.host_budget())

    def put(self, parts: Iterable[Any], size: int) -> Callable[[], pa.Buffer]:
        """Joins `parts`, of `size` bytes in all. Call the result only after the last `put`."""
        self._room -= size
        if self._room >= 0 or not size:
            held = buffers.empty((size,), np.dtype(np.uint8))
            np.concatenate([held[:0], *(np.frombuffer(p, np.uint8) for p in parts)], out=held)
            return lambda: pa.py_buffer(held)
        start, _ = self.spool.append(self._name, parts)
        self._end = start + size
        return lambda: self._mapped.slice(start, size)

    def put_column(self, column: np.ndarray | pa.ChunkedArray) -> Callable[[], Any]:
        """As `put`, for NumPy's array of values or pyarrow's of text, which becomes one piece."""
        if isinstance(column, np.ndarray):
            dtype, values = column.dtype, self.put([column.view(np.uint8)], column.nbytes)
            return lambda: np.frombuffer(values(), np.uint8).view(dtype)
        lengths = pc.binary_length(column).fill_null(0).to_numpy()
        count, offsets = len(column), np.append(0, np.cumsum(lengths, dtype=np.int64))
        # A copy of a chunk begins at the start of its buffer.
        chunks = (pa.concat_arrays([chunk]) for chunk in column.chunks if len(chunk))
        parts = (c.buffers()[2][: pc.sum(pc.binary_length(c), min_count=0).as_py()] for c in chunks)
        bounds = self.put([offsets.view(np.uint8)], offsets.nbytes)
        text = self.put(parts, int(offsets[-1]))
        return lambda: pa.LargeStringArray.from_buffers(count, bounds(), text())

    @functools.cached_property
    def _mapped(self) -> pa.Buffer:
        """One map for all, since each holds a descriptor."""
        return pa.py_buffer(self.spool.view(0, self._end))


class CsvFile:
    """`columns` has the cells under each name, with null for an empty one.

    Empty rows, comments and repeated headers are left out. No other row is, unless the user says.
    """

    def __init__(self, path: str, options: CsvOptions, store: BufferStore) -> None:
        self.path, self._options = path, options
        self._lines = CsvText(path, options.encoding, options.skip_rows, store.spool)
        first, head = 0, b""
        for line, block in self._lines:
            first, head = (first, head + block) if head.strip() else (line, block)
            if len(head) > _HEAD_BYTES and head.strip():
                break
        if hint := re.match(rb'(?i)"?sep=([ -~\t])"?[,; ]*(?=[\r\n])', head):  # Excel's.
            head = head[hint.end() :]
        gap = (options.delimiter or "").encode() or (hint and hint[1]) or layout.delimiter(head)
        for quoted in (True, False):
            self.dialect = Dialect(gap, quoted)
            rows = layout.first_rows(head, self.dialect, first)
            self._header = layout.CsvHeader(path, rows, options.columns or (), options.skip_rows)
            self._lines.above = self._header.end
            self._schema = pa.schema((str(at), TEXT) for at in range(len(self._header.names)))
            try:
                self._pieces = [store.put([data], data.size) for data in self._batches()]
                return
            except OpenQuoteError:
                # Many files of tabs give quotes no meaning. One that quotes all must close them.
                if gap != b"\t" or head.lstrip().startswith(b'"'):
                    raise

    def columns(self) -> dict[str, pa.ChunkedArray]:
        """Names blank and repeated columns as pandas does. One with no name and no cell goes."""
        batches = (pa.ipc.read_record_batch(piece(), self._schema) for piece in self._pieces)
        cells = self._checked(pa.Table.from_batches(batches, self._schema).columns)
        self.length = len(cells[0])
        header = [unicodedata.normalize("NFC", name) for name in self._header.names]
        named: dict[str, pa.ChunkedArray] = {}
        for at, (name, column) in enumerate(zip(header, cells, strict=True)):
            if name in named:
                numbered = (f"{name}.{n}" for n in itertools.count(1))
                name = next(new for new in numbered if new not in named and new not in header)
            if name or column.null_count < len(column):
                named[name or f"Unnamed: {at}"] = column
        return named

    def rows(self, start: int = 0) -> Iterator[CsvRow]:
        """The table's rows from that one on, to tell their lines."""
        for line, data in self.dialect.tidy(self.path, self._lines):
            kept = self._parse((line, data))[1]
            if start < kept.sum():
                rows = (r for r in self._tokens(line, data) if len(r.cells) == len(self._schema))
                yield from itertools.islice(itertools.compress(rows, kept), start, None)
            start = max(start - int(kept.sum()), 0)

    def advice(self, rows: list[CsvRow]) -> str:
        """The `skip_rows` that omits these too. A footer's lines count from the end."""
        given, lines = self._options.skip_rows, [line for row in rows for line in row.lines]
        end = self._lines.count()
        if lines and lines[-1] == end - 1:
            lines = [line - end if 2 * line >= end else line for line in lines]
        above = given if isinstance(given, tuple) else range(self._header.lines.start)
        return f"skip_rows={[*above, *lines]}"

    def _tokens(self, line: int, data: bytes) -> Iterator[CsvRow]:
        return Dialect(self.dialect.delimiter, self.dialect.quoted).rows(data, line)

    def _batches(self) -> Iterator[pa.Buffer]:
        with contextlib.closing(self.dialect.tidy(self.path, self._lines)) as blocks:
            for table, kept in in_threads(self._parse, blocks):
                batches = (table if kept.all() else table.filter(kept)).to_batches()
                yield from (batch.serialize() for batch in batches)

    def _parse(self, block: tuple[int, bytes]) -> tuple[pa.Table, np.ndarray]:
        """A block's rows, and which of them are data."""
        (line, data), header, gap = block, self._header, self.dialect.delimiter.decode()
        no_row, ragged = rf'(""|[{re.escape(gap)}])*|(# |```).*|#[^{re.escape(gap)}]*', []

        def irregular(row: Any) -> str:
            ragged.append(not re.fullmatch(no_row, row.text))
            return "skip"

        whole = csv.ReadOptions(use_threads=False, column_names=self._schema.names)
        whole.block_size = len(data) + 1
        split = csv.ParseOptions(delimiter=gap, quote_char=self.dialect.quoted and '"')
        split.newlines_in_values, split.invalid_row_handler = True, irregular
        texts = csv.ConvertOptions(column_types=self._schema, check_utf8=False)
        texts.null_values, texts.strings_can_be_null = [""], True
        table = csv.read_csv(pa.BufferReader(data or b"\n"), whole, split, texts)
        gaps = len(header.names) - 1
        tabbed = gap == "\t" and b'"' in data and data.count(b"\t") > gaps * len(table)
        if tabbed and self.dialect.quoted and _tabs(data) == {gaps}:
            raise OpenQuoteError(f"{self.path}: a quote seems to span whole rows. Close it.")
        if any(ragged):
            rows = (row for row in self._tokens(line, data) if len(row.cells) != gaps + 1)
            bad = list(itertools.compress(rows, ragged))
            raise ValueError(
                f"{self.path}, line {bad[0].lines[0] + 1}: expected {gaps + 1} cells, as in the "
                f"header, but found {len(bad[0].cells)}. Put quotes around a cell that holds the "
                "delimiter, or pass the right delimiter. To leave out such lines, pass "
                f"{self.advice(bad[:_MOST_ADVISED])}."
            )
        # In a table of one column, "" is a missing cell. In a narrow one, words can equal names.
        dropped = _equal(table.columns, [""] * (gaps + 1)) & bool(gaps)
        if header.lines and (header.typed or gaps > 1):
            dropped |= _equal(table.columns, header.names)
        return table, ~dropped

    def _checked(self, cells: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
        """Refuses rows that may or may not be data, unless the user has said that they are."""
        header, doubts = self._header, []
        top = [column[0].as_py() or "" for column in cells] if len(cells[0]) else []
        if header.lines and layout.is_rule(top) and (len(top) > 1 or header.typed):
            doubts.append(next(self.rows()))
        # A list of no line under the header says that all rows are data.
        lists_rows = max(self._lines.listed, default=0) > header.lines.start
        if self._options.keep_all or (type(self._options.skip_rows) is tuple and not lists_rows):
            return cells
        if header.lines and len(cells) == 2 and (again := _equal(cells, header.names)).any():
            doubts += itertools.compress(self.rows(), again)
        if doubts := doubts + layout.find_footer(cells, self.rows):
            shown = ", ".join(filter(None, doubts[0].cells))[:60]
            raise ValueError(
                f"{self.path}, line {doubts[0].lines[0] + 1}: this row ({shown}) may be a second "
                "header, or totals or a note under the table. To leave out such lines, pass "
                f"{self.advice(doubts)}. If it is data, pass "
                f"{'keep_all=True' if lists_rows else self.advice([])}."
            )
        return cells


def _tabs(data: bytes) -> set[int]:
    return {line.count(b"\t") for line in data.splitlines() if line}


def _equal(cells: list[pa.ChunkedArray], values: list[str]) -> np.ndarray:
    """Which rows hold just these values."""
    equal = np.ones(len(cells[0]), bool)
    for column, value in zip(cells, values, strict=True):
        same = pc.equal(column, pa.scalar(value, TEXT)) if value else column.is_null()
        if not pc.any(same).as_py():
            return np.zeros_like(equal)
        equal &= same.fill_null(False).to_numpy()
    return equal
