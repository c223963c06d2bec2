"""One CSV file as columns of trimmed text."""

import io
import itertools
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxdata._sources.formats import limits
from jaxdata._sources.tables import csv_layout, csv_text
from jaxdata._sources.tables.csv_options import Options

_STAND_IN = b"\x1f"  # For a delimiter that is more than one byte.
_TOTAL = re.compile(
    r"(?i)(grand |sub)?(totals?|totale?|sum|summe|gesamt|totaal|итого|合计|合計)\b.{0,12}"
)


class Cells:
    """`columns` maps each name to its cells. Empty rows, and repeats of the header, are gone."""

    def __init__(self, path: str, options: Options) -> None:
        self.path = path
        data = _blank_out(csv_text.load(path, options.encoding), options.skip_rows)
        _refuse_zeros(path, data)
        self._data, self.delimiter, self._quoted = _normalize(path, data, options.delimiter)
        self._header = csv_layout.header(path, self._data, self.delimiter, self._quoted, options)
        cells = self._parse()
        # In a file of one column, "" is how a missing cell differs from an empty row.
        missing = self._all_equal(cells, [""]) if len(cells) == 1 else False
        for at, column in enumerate(cells):  # In place, so that one column at most is there twice.
            cells[at] = pc.utf8_trim_whitespace(column)
        self._kept = np.flatnonzero(missing | ~self._all_equal(cells, [""] * len(cells)))
        if self._header.row:
            repeats = np.flatnonzero(self._all_equal(cells, self._header.names))
            self._kept = np.setdiff1d(self._kept, repeats, assume_unique=True)
        if len(self) and len(cells) > 1 and self._header.row:
            # Dashes under the header are a rule, or a row of units that names none.
            ruled = all(re.fullmatch("[-=]*", column[self._kept[0]].as_py()) for column in cells)
            self._kept = self._kept[ruled:]
        if len(self._kept) < len(cells[0]):
            cells = [column.take(self._kept) for column in cells]
        self.columns = _named(self._header.names, cells)
        if not isinstance(options.skip_rows, tuple):
            self._refuse_totals(cells)

    def __len__(self) -> int:
        return len(self._kept)

    def lines(self, count: int | None = None) -> np.ndarray:
        """The line on which each of the first `count` rows begins."""
        kept, width = self._kept[:count], len(self._header.names)
        parsed = (row.line for row in self._rows() if len(row.cells) == width)
        return np.fromiter(itertools.islice(parsed, kept[-1] + 1), np.int64)[kept]

    def _rows(self) -> Any:
        """The rows of data that pyarrow looks at."""
        start = 0
        for row in csv_text.rows(self._data, self.delimiter, self._quoted):
            if start >= self._header.start and self._data[start : row.stop] != b"\n":
                yield row
            start = row.stop

    def _parse(self) -> list[pa.ChunkedArray]:
        numbers = [str(i) for i in range(len(self._header.names))]
        body = pa.py_buffer(self._data)[self._header.start :]
        if not re.compile(rb"[^\n]").search(self._data, self._header.start):
            return [pa.chunked_array([], pa.large_string()) for _ in numbers]
        delimiter = self.delimiter.decode()

        def irregular(row: Any) -> str:
            bare = not row.text.replace(delimiter, "").replace('""', "").strip()
            return "skip" if bare or self._is_remark(row.text.split(delimiter)) else "error"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(
                    column_names=numbers, block_size=limits.CSV_ROW_BYTES, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char='"' if self._quoted else False,
                    newlines_in_values=self._quoted,
                    invalid_row_handler=irregular,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbers, pa.large_string()), check_utf8=False
                ),
            ).columns
        except pa.ArrowInvalid as error:
            raise self._explain(error) from None

    def _is_remark(self, cells: list[str]) -> bool:
        # A row that merely begins with # is data, if it is nearly as wide as the others.
        return csv_layout.is_remark(cells) and (len(cells) == 1 or cells[0].startswith("# "))

    def _explain(self, error: Exception) -> ValueError:
        width = len(self._header.names)
        if "straddl" in str(error):
            return limits.Refused(
                f"{self.path} has a row of over {limits.CSV_ROW_BYTES:,} bytes, which is the limit."
            )
        for row in self._rows():
            if len(row.cells) != width and row.filled and not self._is_remark(row.cells):
                return ValueError(
                    f"{self.path}, line {row.line}: expected {width} cells, as in the header, but "
                    f"found {len(row.cells)}. Put quotes around a cell that holds the delimiter, "
                    f"or pass the right delimiter, or {self._advice(row.line - 1)} to leave the "
                    "line out."
                )
        return ValueError(f"Cannot read {self.path}: {error}.")

    def _advice(self, line: int) -> str:
        above = self._data.count(b"\n", 0, self._header.start) - bool(self._header.row)
        return f"skip_rows={[*range(above), line]}"

    @staticmethod
    def _all_equal(cells: list[pa.ChunkedArray], values: list[str]) -> np.ndarray:
        equal = np.ones(len(cells[0]), bool)
        for column, value in zip(cells, values, strict=True):
            if equal.any():
                equal &= pc.equal(column, value).to_numpy()
        return equal

    def _refuse_totals(self, cells: list[pa.ChunkedArray]) -> None:
        last = [column[-1].as_py() for column in cells] if len(self) > 2 else []
        for column, cell in zip(cells, last, strict=False):
            if not _TOTAL.fullmatch(cell) or pc.any(pc.equal(column[:-1], cell)).as_py():
                continue
            if any(_ends_in_sum(other) for other in cells):
                raise ValueError(
                    f"{self.path}, line {self.lines()[-1]}: the last row ({cell!r}) holds "
                    f"totals. To leave it out, pass {self._advice(-1)}; to keep it, the same "
                    "without -1."
                )


def _ends_in_sum(column: pa.ChunkedArray) -> bool:
    try:
        filled = pc.replace_substring(column.filter(pc.not_equal(column, "")), ",", ".")
        numbers = filled.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return False
    if len(numbers) < 3 or not column[-1].as_py() or not np.isfinite(numbers).all():
        return False
    return bool(numbers[-1] and np.isclose(numbers[:-1].sum(), numbers[-1], rtol=1e-2))


def _blank_out(data: bytes, skip_rows: int | tuple[int, ...] | None) -> bytes:
    """Empties the lines to skip, so that the others keep their numbers."""
    if not skip_rows:
        return data
    if isinstance(skip_rows, int):
        *above, rest = (data + b"\n").split(b"\n", skip_rows)
        return b"\n" * len(above) + rest
    lines = data.rstrip(b"\n").split(b"\n")
    for line in skip_rows:
        if -len(lines) <= line < len(lines):
            lines[line] = b""
    return b"\n".join(lines)


def _refuse_zeros(path: str, data: bytes) -> None:
    if (at := data.find(bytes(4))) >= 0:
        line = data.count(b"\n", 0, at) + 1
        raise ValueError(
            f"{path}, line {line}: the text has a run of zero bytes, as a crash or a broken "
            f"download leaves. Replace the file, or list {line - 1} in skip_rows=[...]."
        )


def _normalize(path: str, data: bytes, given: str | None) -> tuple[bytes, bytes, bool]:
    """The text as pyarrow can parse it, its delimiter of one byte, and whether quotes count."""
    delimiter = given.encode() if given else None
    if hint := re.match(rb'(?i)"?sep=([ -~\t])"?[,; ]*\n', data):  # A first line for Excel.
        data, delimiter = data[hint.end() - 1 :], delimiter or hint[1]
    delimiter = delimiter or csv_layout.delimiter(data)
    if not data.endswith(b"\n"):
        data += b"\n"
    if delimiter == b" ":
        data = re.sub(rb"(?m)^[ \t]+|[ \t]+$", b"", data)
    if delimiter == b" " or len(delimiter) > 1:
        gap = rb"[ \t]+" if delimiter == b" " else re.escape(delimiter)
        cell = rb'(?:(?<![^\n%b])"[^"]*(?:""[^"]*)*")' % re.escape(delimiter[-1:] + b"\t")
        if b'"' in data:
            data = re.sub(rb"(%b)|%b" % (cell, gap), lambda match: match[1] or _STAND_IN, data)
        else:
            data = re.sub(gap, _STAND_IN, data)
        delimiter = _STAND_IN
    if delimiter == b"\t" and _quotes_would_join_rows(data):
        return data, delimiter, False
    try:
        return csv_text.tighten_quotes(path, data, delimiter), delimiter, True
    except ValueError:
        # Many tab-separated files give quotes no meaning. A cut one, that quotes all, still fails.
        if delimiter != b"\t" or data.lstrip().startswith(b'"'):
            raise
        return data, delimiter, False


def _quotes_would_join_rows(data: bytes) -> bool:
    """Whether a quote seems to span lines, though each line has all its tabs."""
    if not re.search(rb'"(?<![^\t\n]")[^"\n]*+(?:""[^"\n]*+)*+\n', data):
        return False
    tabs = {line.count(b"\t") for line in io.BytesIO(data) if line != b"\n"}
    return len(tabs) == 1 and tabs != {0} and not data.lstrip().startswith(b'"')


def _named(header: list[str], cells: list[pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
    """Names blank and repeated columns as pandas does. One with no name and no cell is dropped."""
    columns: dict[str, pa.ChunkedArray] = {}
    header = [unicodedata.normalize("NFC", name) for name in header]
    for at, (name, column) in enumerate(zip(header, cells, strict=True)):
        if not name and not pc.any(pc.not_equal(column, "")).as_py():
            continue
        name = name or f"Unnamed: {at}"
        if name in columns:
            numbered = (f"{name}.{n}" for n in itertools.count(1))
            name = next(new for new in numbered if new not in columns and new not in header)
        columns[name] = column
    return columns
