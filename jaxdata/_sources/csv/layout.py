"""Finds a CSV file's delimiter, header and footer, from the shapes of its first and last rows."""

import collections
import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources import column_names
from jaxdata._sources.csv import cells as written
from jaxdata._sources.csv.cells import Cells, is_value, is_word
from jaxdata._sources.csv.dialect import CsvRow, Dialect

_DELIMITERS = (b"\t", b";", b",", b"|")  # Among equals, the one that is rarer in text wins.
_SAMPLE_ROWS = 100
_TAIL_ROWS = 20
_LABEL = re.compile(
    r"(?i)(?:(?P<sum>(?:grand |sub-?)?tota+l\w{0,2}|s[uo]mm?[ae]?|(?:ins)?gesamt\w*|razem|итого"
    r"|всего|合[计計]|总计)|(?P<mean>average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|平均)"
    r"|min(?:imum)?|max(?:imum)?|median|count|std\w*|sd)\W*|[-=]{3,}"
)
_NOTE = re.compile(r"(?i):(?!\d)|^[*†‡©(]|^(end of|copyright|generated|exported|total)\b|^\d+ rows")


def first_rows(head: bytes, dialect: Dialect, line: int = 0) -> list[CsvRow]:
    """The first rows that are not empty."""
    rows = (row for row in dialect.rows(head, line) if row.filled)
    found = list(itertools.islice(rows, 10))
    return found + list(itertools.islice(rows, _SAMPLE_ROWS * 100 // max(100, _width(found)[0])))


def _is_comment(row: CsvRow) -> bool:
    """Or the fence of a Markdown block."""
    return row.cells[0].startswith(("#", "```"))


def is_rule(cells: list[str]) -> bool:
    return any(cells) and not "".join(cells).strip("-=")


def _width(rows: list[CsvRow]) -> tuple[int, int, int]:
    """The number of cells in the table's rows, how many have it, and minus how many stray."""
    counts = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    width = max(counts, key=lambda width: (counts[width] > 1, counts[width] * width), default=0)
    first = next((at for at, row in enumerate(rows) if len(row.cells) == width), len(rows))
    if not counts or (first and (counts[width] < 2 or 2 * counts[width] <= len(rows) - first)):
        return len(rows[0].cells) if counts else 1, 0, 0
    return width, counts[width], counts[width] + first - len(rows)


def delimiter(head: bytes) -> bytes:
    lines = [row.cells[0] for row in first_rows(head, Dialect(b"\0"))]
    numeric = lines[1:] and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines[1:])
    if numeric and "," not in lines[0]:
        return b"|"  # One column, whose commas are within its cells.
    fits = {d: _width(first_rows(head, Dialect(d))) for d in _DELIMITERS if d == b"," or d in head}
    best = max(fits, key=lambda d: (fits[d][1:], fits[d][0] > 1))
    if fits[best][0] > 1:
        return best
    words = [line.split() for line in lines if not line.startswith("#")]
    numbers = sum(bool(re.fullmatch(r"[\d.eE+-]+", word)) for row in words[1:] for word in row)
    aligned = len(set(map(len, words))) == 1 and len(words[0]) > 1
    return b" " if aligned and 2 * numbers > sum(map(len, words[1:])) else b","


class CsvHeader:
    """`names` has one for each cell of a row. `lines` are the header's, or none, above the data."""

    def __init__(self, path: str, rows: list[CsvRow], given: Sequence[str], skip_rows: Any) -> None:
        if not rows:
            raise ValueError(f"{path} has no rows{' after skip_rows' if skip_rows else ''}.")
        told = skip_rows is not None
        width = _width(rows[told:] or rows)[0]
        table = [row for row in rows if len(row.cells) == width]
        lower = enumerate(zip(*(row.cells for row in table[len(table) // 2 :]), strict=True))
        self.typed = [at for at, c in lower if sum(map(is_value, c)) > sum(map(is_word, c))]
        """The columns that hold numbers, dates or bools."""
        at = 0 if told else self._below_titles(rows, table)
        top = rows[at]
        self.names, self.lines = top.cells, top.lines
        is_data = self._is_data(top) and not _is_numbered(top, rows[at + 1 :])
        found = any(column_names.find(name, top.cells) for name in given)
        headless = is_data or (told and not self._is_names(top))
        if headless and len(given) == len(top.cells) and not found:
            self.names, self.lines = list(given), range(top.lines.start, top.lines.start)
        if not told:
            self._refuse_doubt(path, rows, at, is_data)
        self.end = self.lines.stop
        """The line after the header and any dashes that underline it."""
        if self.lines and rows[at + 1 :] and self._is_underline(rows[at + 1]):
            self.end = rows[at + 1].lines.stop
        # A delimiter may end the header's line and not the others, or the reverse.
        spare = min(len(top.cells), width)
        if self.lines and not any(any(row.cells[spare:]) for row in [top, *table]):
            self.names = (top.cells + [""] * width)[:width]

    def _is_underline(self, row: CsvRow) -> bool:
        """Where values belong, a dash is a missing one, so a row of only those is empty."""
        empty = all(at in self.typed for at, cell in enumerate(row.cells) if cell)
        return len(row.cells) > 1 and is_rule(row.cells) and (empty or max(map(len, row.cells)) > 2)

    def _kinds(self, row: CsvRow) -> tuple[bool, bool]:
        cells = [row.cells[at] for at in self.typed if at < len(row.cells)]
        return any(map(is_word, cells)), any(map(is_value, cells))

    def _is_names(self, row: CsvRow) -> bool:
        """Only words stand above the columns of values."""
        return self._kinds(row) == (True, False)

    def _is_data(self, row: CsvRow) -> bool:
        return self._kinds(row) == (False, True)

    def _below_titles(self, rows: list[CsvRow], table: list[CsvRow]) -> int:
        """The first row that is as full as the table's are, and has no fuller names below it."""
        usual, width = statistics.median(row.filled for row in table), len(table[0].cells)
        for at, (row, below) in enumerate(zip(rows, [*rows[1:], rows[-1]], strict=True)):
            filled, apart = row.filled + (not row.cells[0]), below.lines[0] > row.lines.stop
            if len(below.cells) == width and below is not row and self._is_names(below):
                fuller = below.filled > filled and (apart or not self._is_data(row))
                if fuller or _is_comment(row) or (apart and width == 1):
                    continue
            wide = len(row.cells) == width or (row.filled >= usual and not _is_comment(row))
            if wide and 2 * filled > usual and not row.cells[0].startswith("```"):
                return at
        return 0

    def _refuse_doubt(self, path: str, rows: list[CsvRow], at: int, is_data: bool) -> None:
        above, top, below = rows[:at], rows[at], rows[at + 1 : at + 2]
        line, shown = top.lines[0], ", ".join(itertools.islice(filter(None, top.cells), 4))[:80]
        titles = [row for row in above if not _is_comment(row)]
        # Rows are left out only above evident names, or if set apart and unlike a table's rows.
        rowlike = any(len(row.cells) == len(top.cells) and row.filled > 1 for row in titles)
        if titles and (rowlike or titles[-1].lines.stop == line) and not self._is_names(top):
            first, wide = titles[0].lines[0], len(titles[0].cells) == len(top.cells)
            names = " With no header, pass columns=[...] too." if is_data and self.lines else ""
            if wide or self.lines:
                raise ValueError(
                    f"{path}, line {line + 1}: this row has {top.filled} cells ({shown}), and line "
                    f"{first + 1} has {titles[0].filled}. If the table begins there, pass "
                    f"skip_rows={first}{'' if wide else ' and the right delimiter'}. If that is a "
                    f"title, pass skip_rows={line}.{names}"
                )
        if is_data and self.lines:
            raise ValueError(
                f"{path}, line {line + 1}: expected a header, but this looks like data ({shown}). "
                f"If there is no header, pass columns=[...] with {len(top.cells)} names. If it is "
                f"the header, pass skip_rows={line}. If the cells are cut wrongly, pass delimiter."
            )
        for row in below if self.lines else ():
            alike = len(row.cells) == len(top.cells) and row.cells != top.cells
            if alike and self._is_names(row) and (self.typed[1:] or row.lines[0] > top.lines.stop):
                raise ValueError(
                    f"{path}, lines {line + 1} and {row.lines[0] + 1}: both look like headers. If "
                    f"the second holds units, pass skip_rows={[*range(line), *row.lines]}. If it "
                    f"holds the names, pass skip_rows={row.lines[0]}."
                )


def _is_numbered(row: CsvRow, below: list[CsvRow]) -> bool:
    """Whether a row is 0, 1, 2..., as pandas names columns, and is unlike the rows `below`."""
    if row.filled < 2 or list(filter(None, row.cells)) != list(map(str, range(row.filled))):
        return False
    whole = all(row.cells) and all(cell.isdigit() for other in below for cell in other.cells)
    return not whole or (row.filled > 4 and below[:1] and below[0].cells[0] != str(row.filled))  # type: ignore[return-value]


def find_footer(cells: list[Cells], rows_from: Callable[[int], Iterator[CsvRow]]) -> list[CsvRow]:
    """The last rows that may be totals, averages or notes. A word alone never makes one so.

    `rows_from` gives the rows from a number on, with their lines. It is slow.
    """
    first = max(len(cells[0]) - _TAIL_ROWS, 0)
    columns = ([cell or "" for cell in column[first:].to_pylist()] for column in cells)
    tail = [CsvRow(range(0), list(row)) for row in zip(*columns, strict=True)]
    lines = functools.cache(lambda: [row.lines for row in rows_from(first)])

    def is_apart(at: int) -> bool:
        """Whether the first gap among these rows is above that one."""
        return [n for n in range(1, at + 1) if lines()[n][0] > lines()[n - 1].stop] == [at]

    alone = range(_last_run(tail, _stands_alone), len(tail))
    end = next((at for at in alone if _is_note(tail[at], tail[:at], is_apart)), len(tail))
    start = _last_run(tail[:end], lambda row: any(map(_LABEL.fullmatch, row.cells)))
    if start < end:
        table = [column[: first + start] for column in cells]
        if any(_is_summary(row, table, is_apart(start)) for row in tail[start:end]):
            end = start
    elif first + end > 3 and _has_only_sums(tail[end - 1], [c[: first + end - 1] for c in cells]):
        end -= 1
    return list(rows_from(first + end)) if end < len(tail) else []


def _last_run(tail: list[CsvRow], test: Callable[[CsvRow], bool]) -> int:
    """Where the rows begin that all pass, down to the last. The first row is the table's."""
    start = len(tail)
    while start > 1 and test(tail[start - 1]):
        start -= 1
    return start


def _stands_alone(row: CsvRow) -> bool:
    """Or begins with a caption, such as "Source:"."""
    text = row.cells[0]
    return is_word(text) and (row.filled == 1 or (text.endswith(":") and " " not in text))


def _is_note(row: CsvRow, table: list[CsvRow], is_apart: Callable[[int], bool]) -> bool:
    text, above = row.cells[0], [other.cells[0] for other in table]
    if len(row.cells) == 1 and (any(map(is_word, above)) or not any(above)):
        return False
    if _NOTE.search(text) and not any(_NOTE.search(cell) for cell in above if is_word(cell)):
        return True
    if len(row.cells) == 1:
        return is_apart(len(table))
    wordy = len(text.split()) > 2 + max(len(cell.split()) for cell in above)
    full = min(other.filled for other in table) > 1
    return full and (wordy or all(map(is_value, above)) or is_apart(len(table)))


def _is_summary(row: CsvRow, table: list[Cells], apart: bool) -> bool:
    """Whether a row's label is borne out by its place, or by one of its numbers."""
    label = next(filter(None, map(_LABEL.fullmatch, row.cells)))
    above = table[row.cells.index(label[0])]
    if pc.any(pc.equal(above, label[0])).as_py():
        return False
    if all(is_value(cell or "") for cell in above[-_TAIL_ROWS:].to_pylist()):
        return True
    readings = [pair for each in map(_readings, table, row.cells) for pair in each]
    if label["mean"]:
        return apart or any(np.ptp(r) and np.isclose(r.mean(), own, 5e-2) for r, own in readings)
    # A total may be that of more rows than were saved.
    large = (own >= rest.max() or np.isclose(rest.sum(), own, 1e-2) for rest, own in readings)
    return bool(label["sum"]) and (any(large) or apart)


def _has_only_sums(row: CsvRow, table: list[Cells]) -> bool:
    """With no label, all numbers must be sums, and too long for chance."""
    values = [(c, text) for c, text in zip(table, row.cells, strict=True) if is_value(text)]
    digits = sum(len(re.sub(r"\D", "", text).strip("0")) for _, text in values)
    if not values or is_value(row.cells[0]) or digits + row.cells.count("") < 3:
        return False
    return all(
        any(np.count_nonzero(rest) > 1 and np.isclose(rest.sum(), own, 1e-6) for rest, own in each)
        for each in itertools.starmap(_readings, values)
    )


def _readings(column: Cells, text: str) -> Iterator[tuple[np.ndarray, float]]:
    """By each decimal mark that fits, the numbers of a column and the one in `text`."""
    if not re.search(r"\d", text):
        return
    cells = written.with_nulls(pa.chunked_array([*column.chunks, [text]], column.type))
    cells = (written.without_unit(cells) or cells).drop_null()
    for mark in ".,":
        if len(cells) > 1 and written.all_match(cells, written.NUMBER[mark]):
            numbers = written.plain(cells, mark).cast(pa.float64()).to_numpy()
            yield numbers[:-1], numbers[-1]
