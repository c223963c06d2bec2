"""Finds the rows under a CSV's table that are no data: notes, and totals."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.tables import csv_layout, csv_numbers
from jaxdata._sources.tables.csv_numbers import Text
from jaxdata._sources.tables.csv_rows import Row

_NOTE = re.compile(
    r"(?i)((data )?sources?|(foot)?notes?|n\.?b|quelle|fuente|fonte|bron|hinweis|stand|legend"
    r"|rows|records|count)\.? ?:|[*†‡©]+ ?\w.* |\(c\) |copyright |end of \w+|\(?\d+ (rows|records)"
    r"|(generated|exported|downloaded|printed|(last )?updated|created|retrieved)"
    r"( (on|at|by|from) |:)|[-=_]{4,}$|https?://|(grand )?totals?\b\W*[\d.,]*$"
)
_SUM = (
    r"(grand |sub-?)?(total(s|e|es|t)?|sum|summe|somme|suma|(ins)?gesamt\w*|totaal|razem|итого"
    r"|всего|合计|合計|总计)"
)
_MEAN = r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|平均"
_LABEL = re.compile(rf"(?i)\W*({_SUM}|{_MEAN}|overall|all)\b\S*( \S+){{0,2}}")
_BARE_LABEL = re.compile(rf"(?i)\W*{_SUM}\W*")
_OTHER_LABEL = re.compile(r"(?i)(min(imum)?|max(imum)?|median|count|std\w*|sd)\W*")
_MOST_TOTALS = 6


def notes(rows: Sequence[Row], width: int) -> list[Row]:
    """Those at the end of `rows`, which are the file's last that are not empty."""
    gaps = [at for at in range(1, len(rows)) if _is_apart(rows, at)]
    dense = [at for at, row in enumerate(rows) if not _is_sparse(row, width)]
    for start in range(max(dense, default=0) + 1, len(rows)):
        table, rest = rows[:start], rows[start:]
        # Only in a table that has few gaps does one mean anything.
        apart = start in gaps and 2 * gaps.index(start) < start - 1
        if _is_note(rest[0], table, width, apart):
            return list(rest)
    return []


def _is_apart(rows: Sequence[Row], at: int) -> bool:
    above = rows[at - 1]
    return rows[at].line > above.line + 1 + sum(cell.count("\n") for cell in above.cells)


def _is_sparse(row: Row, width: int) -> bool:
    narrow = row.filled <= max(1, width // 2) or len(row.cells) != width
    return narrow or bool(_NOTE.match(_first(row)[1]))


def _first(row: Row) -> tuple[int, str]:
    return next((at, cell) for at, cell in enumerate(row.cells) if cell)


def _is_note(row: Row, table: Sequence[Row], width: int, apart: bool) -> bool:
    at, text = _first(row)
    full = [other for other in table if len(other.cells) == width]
    if not full or at >= width or csv_layout.is_value(text):
        return False
    above = [other.cells[at] for other in full]
    typed = csv_layout.typed_columns(full)
    among_values = at in typed
    if _NOTE.match(text) and not any(map(_NOTE.match, above)):
        numbers = any(map(csv_layout.is_value, row.cells[1:]))
        words = any(csv_layout.is_text(row.cells[i]) for i in typed if i < len(row.cells))
        return words or apart or text.endswith(":") or (row.filled != width and not numbers)
    if not csv_layout.is_text(text) or (width == 1 and not among_values):
        return False
    if width > 1 and min(other.filled for other in full) <= row.filled:
        return False
    wordy = len(text.split()) > max(3, *(len(cell.split()) + 1 for cell in above))
    return apart or (row.filled == 1 and (wordy or (among_values and width > 1)))


def totals(rows: Sequence[Row], column: Callable[[int], Text]) -> list[Row]:
    """Those at the end of `rows`. `column(at)` is all the cells at that place, down to the last."""
    for count in range(1, min(_MOST_TOTALS, len(rows) - 1) + 1):
        labels = [_label(row) for row in rows[-count:]]
        if count > 1 and not all(labels):
            break
        more = count < len(rows) - 1 and _label(rows[-count - 1])
        if _sums_up(rows[: len(rows) - count + 1], count, column):
            return list(rows[-count - csv_layout.is_rule(rows[-count - 1].cells) :])
        if not more:
            break
    return []


def _label(row: Row) -> tuple[int, str] | None:
    found = (
        (at, cell)
        for at, cell in enumerate(row.cells)
        if _LABEL.fullmatch(cell) or _OTHER_LABEL.fullmatch(cell)
    )
    return next(found, None)


def _sums_up(rows: Sequence[Row], count: int, column: Callable[[int], Text]) -> bool:
    """Whether the last of `rows`, which is `count` from the table's end, sums up the rest."""
    row, typed = rows[-1], csv_layout.typed_columns(list(rows[:-1]))
    filled = [at for at, cell in enumerate(row.cells) if re.search(r"\d", cell)]
    if (label := _label(row)) is None:
        # With no word to go by, every number must be the exact sum, and of more than a few.
        blank = not row.cells[0] and all(other.cells[0] for other in rows[:-1])
        places = [at for at in filled if at in typed]
        return (
            len(rows) > 3
            and not csv_layout.is_value(row.cells[0])
            and len(places) > (not blank)
            and all(_is_exact_sum(rows, at, column) for at in places)
        )
    at, text = label
    if pc.any(pc.equal(column(at)[:-count], text)).as_py():
        return False
    bare = bool(_BARE_LABEL.fullmatch(text))
    if at in typed or (bare and (_is_apart(rows, len(rows) - 1) or not filled)):
        return True
    for place in filled:
        for above, last in _readings(column(place), count):
            if last and np.isclose(above.sum(), last, rtol=1e-2):
                return True
            if bare and last >= above.max():  # The total of more rows than were saved.
                return True
            if re.search(_MEAN, text, re.I) and np.isclose(above.mean(), last, rtol=5e-2):
                return True
    return False


def _is_exact_sum(rows: Sequence[Row], at: int, column: Callable[[int], Text]) -> bool:
    tail = pa.chunked_array([[row.cells[at] for row in rows]], pa.large_string())
    if not any(last > above.max() for above, last in _readings(tail, 1)):
        return False  # Spares the reading of the whole column.
    return any(np.isclose(above.sum(), last, rtol=1e-6) for above, last in _readings(column(at), 1))


def _readings(cells: Text, count: int) -> Iterator[tuple[np.ndarray, float]]:
    """By each decimal mark: the numbers above the cell `count` from the end, and its own."""
    cells = cells[: len(cells) - count + 1]
    cells = pc.replace_substring_regex(cells, f"{csv_numbers.UNIT}|^[-=]+$", r"\1")
    cells = csv_numbers.with_nulls(cells)
    if not cells[-1].is_valid or len(cells := cells.drop_null()) < 2:
        return
    for mark in ".,":
        if csv_numbers.fitting(cells, mark).all():
            numbers = csv_numbers.plain(cells, mark).cast(pa.float64()).to_numpy()
            if np.isfinite(numbers).all():
                yield numbers[:-1], numbers[-1]
