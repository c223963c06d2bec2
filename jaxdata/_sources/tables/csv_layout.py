"""Finds a CSV file's delimiter and header, from the shapes of its first rows."""

import collections
import itertools
import re
import statistics
from collections.abc import Sequence

from jaxdata._sources import column_names
from jaxdata._sources.tables.csv_dialect import Dialect, Row
from jaxdata._sources.tables.csv_options import Options
from jaxdata._sources.tables.csv_values import is_value, is_word

_DELIMITERS = (b"\t", b";", b",", b"|")  # Among equals, the one that is rarer in text wins.
_SAMPLE_ROWS = 100


def sample(head: bytes, dialect: Dialect, line: int = 0) -> list[Row]:
    """The first rows that are not empty."""
    rows = (row for row in dialect.rows(head, line) if row.filled)
    found = list(itertools.islice(rows, 10))
    return found + list(itertools.islice(rows, _SAMPLE_ROWS * 100 // max(100, _width(found)[0])))


def is_comment(row: Row) -> bool:
    """Or the fence of a Markdown block."""
    return row.cells[0].startswith(("#", "```"))


def _width(rows: list[Row]) -> tuple[int, int, int]:
    """The number of cells in the table's rows, how many have it, and minus how many stray."""
    counts = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    width = max(counts, key=lambda width: (counts[width] > 1, counts[width] * width), default=0)
    first = next((at for at, row in enumerate(rows) if len(row.cells) == width), len(rows))
    if not counts or (first and (counts[width] < 2 or 2 * counts[width] <= len(rows) - first)):
        return len(rows[0].cells) if counts else 1, 0, 0
    return width, counts[width], counts[width] + first - len(rows)


def delimiter(head: bytes) -> bytes:
    lines = [row.cells[0] for row in sample(head, Dialect(b"\0"))]
    if (
        lines[1:]
        and "," not in lines[0]
        and all(re.fullmatch(r"-?\d+(,\d+)?", t) for t in lines[1:])
    ):
        return b"|"  # One column, whose commas are within its cells.
    fits = {d: _width(sample(head, Dialect(d))) for d in _DELIMITERS if d == b"," or d in head}
    best = max(fits, key=lambda d: (fits[d][1:], fits[d][0] > 1))
    if fits[best][0] > 1:
        return best
    words = [line.split() for line in lines if not line.startswith("#")]
    numbers = sum(bool(re.fullmatch(r"[\d.eE+-]+", word)) for row in words[1:] for word in row)
    aligned = len(set(map(len, words))) == 1 and len(words[0]) > 1
    return b" " if aligned and 2 * numbers > sum(map(len, words[1:])) else b","


class Header:
    """`names` has one for each cell of a row. `lines` are the header's, or none, above the data."""

    def __init__(self, path: str, rows: list[Row], options: Options) -> None:
        if not rows:
            raise ValueError(
                f"{path} has no rows{' after skip_rows' if options.skip_rows else ''}."
            )
        told = options.skip_rows is not None
        width = _width(rows[told:] or rows)[0]
        table = [row for row in rows if len(row.cells) == width]
        lower = enumerate(zip(*(row.cells for row in table[len(table) // 2 :]), strict=True))
        self.typed = [at for at, c in lower if sum(map(is_value, c)) > sum(map(is_word, c))]
        """The columns that hold numbers, dates or bools."""
        at = 0 if told else self._below_titles(rows, table)
        top, given = rows[at], options.columns or ()
        self.names, self.lines = top.cells, top.lines
        is_data = self._is_data(top) and not _is_numbered(top, rows[at + 1 :])
        renamed = len(given) == len(top.cells) and not any(
            column_names.find(n, top.cells) for n in given
        )
        if renamed and (is_data or (told and not self._is_names(top))):
            self.names, self.lines = list(given), range(top.lines.start, top.lines.start)
        if not told:
            self._refuse_doubt(path, rows[:at], top, rows[at + 1 : at + 2], is_data)
        # A delimiter may end the header's line and not the others, or the reverse.
        spare = min(len(top.cells), width)
        if self.lines and not any(any(row.cells[spare:]) for row in [top, *table]):
            self.names = (top.cells + [""] * width)[:width]

    def _kinds(self, row: Row) -> tuple[bool, bool]:
        cells = [row.cells[at] for at in self.typed if at < len(row.cells)]
        return any(map(is_word, cells)), any(map(is_value, cells))

    def _is_names(self, row: Row) -> bool:
        """Only words stand above the columns of values."""
        return self._kinds(row) == (True, False)

    def _is_data(self, row: Row) -> bool:
        return self._kinds(row) == (False, True)

    def _below_titles(self, rows: list[Row], table: list[Row]) -> int:
        """The first row that is as full as the table's are, and has no fuller names below it."""
        usual, width = statistics.median(row.filled for row in table), len(table[0].cells)
        for at, (row, below) in enumerate(zip(rows, [*rows[1:], rows[-1]], strict=True)):
            filled, apart = row.filled + (not row.cells[0]), below.lines[0] > row.lines.stop
            if len(below.cells) == width and below is not row and self._is_names(below):
                fuller = below.filled > filled and (apart or not self._is_data(row))
                if fuller or is_comment(row) or (apart and width == 1):
                    continue
            wide = len(row.cells) == width or (row.filled >= usual and not is_comment(row))
            if wide and 2 * filled > usual and not row.cells[0].startswith("```"):
                return at
        return 0

    def _refuse_doubt(
        self, path: str, above: Sequence[Row], top: Row, below: Sequence[Row], is_data: bool
    ) -> None:
        line, shown = top.lines[0], ", ".join(itertools.islice(filter(None, top.cells), 4))[:80]
        titles = [row for row in above if not is_comment(row)]
        # Rows are left out only above evident names, or if set apart and unlike a table's rows.
        rowlike = any(len(row.cells) == len(top.cells) and row.filled > 1 for row in titles)
        if titles and (rowlike or titles[-1].lines.stop == line) and not self._is_names(top):
            first = titles[0].lines[0]
            wide = len(titles[0].cells) == len(top.cells)
            if wide or self.lines:
                raise ValueError(
                    f"{path}, line {line + 1}: this row has {top.filled} cells ({shown}), and line "
                    f"{first + 1} has {titles[0].filled}. If the table begins there, pass "
                    f"skip_rows={first}{'' if wide else ' and the right delimiter'}. If that is a "
                    f"title, pass skip_rows={line}."
                    + " With no header, pass columns=[...] too."
                    * (is_data and bool(self.lines))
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


def _is_numbered(row: Row, below: list[Row]) -> bool:
    """Whether a row is 0, 1, 2..., as pandas names columns, and is unlike the rows `below`."""
    if row.filled < 2 or list(filter(None, row.cells)) != list(map(str, range(row.filled))):
        return False
    whole = all(row.cells) and all(cell.isdigit() for other in below for cell in other.cells)
    return not whole or (row.filled > 4 and below[:1] and below[0].cells[0] != str(row.filled))  # type: ignore[return-value]
