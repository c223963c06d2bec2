"""Finds a CSV file's delimiter and header, from its first rows."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxdata._sources.tables import csv_rows, names
from jaxdata._sources.tables.csv_numbers import MISSING
from jaxdata._sources.tables.csv_options import Options
from jaxdata._sources.tables.csv_rows import Row

_DELIMITERS = (b"\t", b";", b",", b"|")  # Among equals, the one that is rarer in text wins.
_SAMPLE_ROWS = 100
_SAMPLE_CELLS = 20_000
_VALUE = re.compile(
    r"(?i)[-+\u2212(]?[.,]?\d[\d.,:/' \xa0\u202f-]*(e[-+]?\d+|t[\d:.z+-]+)?\)?|true|false"
)


class Header(NamedTuple):
    names: list[str]
    """One for each cell of a row. It is empty where the file gives none."""

    start: int
    """The offset of the data."""

    row: Row | None


def is_remark(cells: Sequence[str]) -> bool:
    """A comment, or the fence of a Markdown block."""
    return cells[0].startswith(("#", "```"))


def is_rule(cells: Sequence[str]) -> bool:
    """Dashes under the header or above a total, or a row of units that names none."""
    return all(re.fullmatch("[-=]*", cell) for cell in cells)


def _sample(data: bytes, delimiter: bytes, quoted: bool = True) -> list[Row]:
    """The first rows that are not empty."""
    found, cells = [], 0
    for row in csv_rows.rows(data, delimiter, quoted):
        if any(row.cells):
            found.append(row)
            cells += len(row.cells)
        if len(found) == _SAMPLE_ROWS or (cells > _SAMPLE_CELLS and len(found) > 10):
            break
    return found


def _table_width(rows: list[Row]) -> tuple[int, tuple[int, int]]:
    """The number of cells in the table's rows (1 for no table), and how well the rows agree."""
    counts = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not counts:
        return 1, (0, 0)
    width = max(counts, key=lambda width: (counts[width] > 1, counts[width] * width))
    first = next(i for i, row in enumerate(rows) if len(row.cells) == width)
    if first and (counts[width] < 2 or 2 * counts[width] <= len(rows) - first):
        return len(rows[0].cells), (0, 0)
    strays = len(rows) - first - counts[width]
    return width, (counts[width], -strays)


def delimiter(data: bytes) -> bytes:
    lines = [row.cells[0] for row in _sample(data, b"\0")]
    numeric = len(lines) > 1 and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines[1:])
    if numeric and "," not in lines[0]:
        return b";"  # One column, perhaps with decimal commas.
    seen = [d for d in _DELIMITERS if any(d.decode() in line for line in lines)] or [b","]
    fits = {d: _table_width(_sample(data, d)) for d in seen}
    best = max(fits, key=lambda d: (fits[d][1], fits[d][0] > 1))
    if fits[best][0] > 1:
        return best
    words = [line.split() for line in lines if not line.startswith("#")]
    numbers = [word for row in words[1:] for word in row if re.fullmatch(r"[-+]?[\d.eE+-]+", word)]
    aligned = len({len(row) for row in words}) == 1 and len(words[0]) > 1
    return b" " if aligned and 2 * len(numbers) > sum(map(len, words[1:])) else b","


def header(name: str, data: bytes, delimiter: bytes, quoted: bool, options: Options) -> Header:
    rows = _sample(data, delimiter, quoted)
    if not rows:
        raise ValueError(f"{name} has no rows{' after skip_rows' if options.skip_rows else ''}.")
    told = options.skip_rows is not None
    width = _table_width(rows[1:] if told and len(rows) > 1 else rows)[0]
    table = [row for row in rows if len(row.cells) == width]
    typed = typed_columns(table)
    at = 0 if told else _skip_titles(rows, table, typed)
    top = rows[at]
    given = options.columns or ()
    renamed = len(given) == len(top.cells) and not any(names.find(n, top.cells) for n in given)
    is_data = _looks_like_data(top, typed) and not _numbers_columns(top, rows[at + 1 :])
    if renamed and (is_data or (told and not _looks_like_names(top, typed))):
        for row in rows[:at]:
            if len(row.cells) == width and not is_remark(row.cells):
                raise ValueError(
                    f"{name}, line {row.line}: this could be a title, or a row with empty cells. "
                    f"For a row, pass skip_rows={row.line - 1}. For a title, pass "
                    f"skip_rows={top.line - 1}."
                )
        return Header(list(given), rows[at - 1].stop if at else 0, None)
    if not told:
        _refuse_doubt(name, rows, at, typed, is_data)
    cells = top.cells
    # A delimiter may end the header's line and not the others, or the reverse.
    if len(cells) > width and not any(cells[width:]):
        cells = cells[:width]
    elif len(cells) < width and not any(any(row.cells[len(cells) :]) for row in table):
        cells = cells + [""] * (width - len(cells))
    return Header(cells, top.stop, top)


def is_value(cell: str) -> bool:
    return _VALUE.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    return cell.strip("-=").lower() not in MISSING and not is_value(cell)


def typed_columns(table: list[Row]) -> list[int]:
    """The columns that hold numbers, dates or bools."""
    body = table[len(table) // 2 :]
    columns = enumerate(zip(*(row.cells for row in body), strict=True))
    return [i for i, cells in columns if sum(map(is_value, cells)) > sum(map(is_text, cells))]


def _looks_like_names(row: Row, typed: list[int]) -> bool:
    cells = [row.cells[i] for i in typed if i < len(row.cells)]
    return any(map(is_text, cells)) and not any(map(is_value, cells))


def _numbers_columns(row: Row, below: list[Row]) -> bool:
    """Whether a row is 0, 1, 2..., as pandas names columns, and is unlike the rows `below`."""
    if row.filled < 2 or list(filter(None, row.cells)) != list(map(str, range(row.filled))):
        return False
    cells = [cell for other in below for cell in other.cells]
    # A pair such as 0,1 is also a likely start for a list of edges or labels.
    small = row.filled < 4 and all(cell.isdigit() for cell in cells) and all(row.cells)
    return not (small and {"0", "1"} & set(cells))


def _looks_like_data(row: Row, typed: list[int]) -> bool:
    cells = [row.cells[i] for i in typed if i < len(row.cells)]
    return any(map(is_value, cells)) and not any(map(is_text, cells))


def _skip_titles(rows: list[Row], table: list[Row], typed: list[int]) -> int:
    """The index of the first row that is as full as a header is."""
    used = max((row.filled for row in table), default=1)
    width = len(table[0].cells) if table else 1

    def full(at: int) -> bool:
        row = rows[at]
        if row.cells[0].startswith("```"):
            return False
        below = rows[at + 1] if at + 1 < len(rows) else None
        if below and _looks_like_names(below, typed) and len(below.cells) == width:
            apart = below.line > row.line + 1 or is_remark(row.cells)
            if below.filled > row.filled and (apart or not _looks_like_data(row, typed)):
                return False
            if is_remark(row.cells) or (width == 1 and apart):
                return False
        wide = len(row.cells) == width or (row.filled >= used and not is_remark(row.cells))
        return wide and 2 * (row.filled + (not row.cells[0])) > used

    return next((at for at in range(len(rows)) if full(at)), 0)


def _refuse_doubt(name: str, rows: list[Row], at: int, typed: list[int], is_data: bool) -> None:
    top = rows[at]
    shown = ", ".join(itertools.islice(filter(None, top.cells), 4))
    above = rows[at - 1] if at else None
    if above and not _looks_like_names(top, typed) and not is_remark(above.cells):
        narrow = len(above.cells) != len(top.cells) and above.line + 1 == top.line
        if narrow or is_data:
            raise ValueError(
                f"{name}, line {top.line}: this row has {len(top.cells)} cells ({shown}), and line "
                f"{above.line} has {above.filled}. Which is the header? For this one, pass "
                f"skip_rows={top.line - 1}. To give the names yourself, pass skip_rows="
                f"{top.line - 1} and columns=[...]. If the cells are cut wrongly, pass delimiter."
            )
    if is_data:
        raise ValueError(
            f"{name}, line {top.line}: expected a header, but this looks like data ({shown}). If "
            f"there is no header, pass columns=[...] with {len(top.cells)} names. If this is the "
            f"header, pass skip_rows={top.line - 1}. If the cells are cut wrongly, pass delimiter."
        )
    below = rows[at + 1] if at + 1 < len(rows) else None
    if not below or len(below.cells) != len(top.cells) or below.cells == top.cells:
        return
    if len(typed) > 1 and _looks_like_names(below, typed):
        raise ValueError(
            f"{name}, lines {top.line} and {below.line}: both look like headers, with text "
            f"above columns of numbers. If the second holds units, pass skip_rows="
            f"{[*range(top.line - 1), below.line - 1]}. If it holds the names, pass "
            f"skip_rows={below.line - 1}."
        )
