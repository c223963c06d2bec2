"""Finds the last rows of a CSV that may be no data. A word alone never makes one so."""

import functools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.tables import csv_values
from jaxdata._sources.tables.csv_dialect import Row
from jaxdata._sources.tables.csv_values import Text, is_value, is_word

_TAIL_ROWS = 20
_LABEL = re.compile(
    r"(?i)(?:(?P<sum>(?:grand |sub-?)?tota+l\w{0,2}|s[uo]mm?[ae]?|(?:ins)?gesamt\w*|razem|итого"
    r"|всего|合[计計]|总计)|(?P<mean>average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|平均)"
    r"|min(?:imum)?|max(?:imum)?|median|count|std\w*|sd)\W*|[-=]{3,}"
)
_NOTE = re.compile(r"(?i):|^[*†‡©(]|^(end of|copyright|generated|exported|total)\b|^\d+ rows")


def rows(cells: list[Text], rows_from: Callable[[int], Iterator[Row]]) -> list[Row]:
    """Totals or averages, and notes under them. `rows_from` is slow."""
    first = max(len(cells[0]) - _TAIL_ROWS, 0)
    columns = ([cell or "" for cell in column[first:].to_pylist()] for column in cells)
    tail = [Row(range(0), list(row)) for row in zip(*columns, strict=True)]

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


def _last_run(tail: list[Row], test: Callable[[Row], bool]) -> int:
    """Where the rows begin that all pass, down to the last. The first row is the table's."""
    start = len(tail)
    while start > 1 and test(tail[start - 1]):
        start -= 1
    return start


def _stands_alone(row: Row) -> bool:
    """Or begins with a caption, such as "Source:"."""
    text = row.cells[0]
    return is_word(text) and (row.filled == 1 or (text.endswith(":") and " " not in text))


def _is_note(row: Row, table: list[Row], is_apart: Callable[[int], bool]) -> bool:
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


def _is_summary(row: Row, table: list[Text], apart: bool) -> bool:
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


def _has_only_sums(row: Row, table: list[Text]) -> bool:
    """With no label, all numbers must be sums, and too long for chance."""
    values = [(c, text) for c, text in zip(table, row.cells, strict=True) if is_value(text)]
    digits = sum(len(re.sub(r"\D", "", text).strip("0")) for _, text in values)
    if not values or is_value(row.cells[0]) or digits + row.cells.count("") < 3:
        return False
    return all(
        any(
            np.count_nonzero(rest) > 1 and np.isclose(rest.sum(), own, 1e-6)
            for rest, own in _readings(column, text)
        )
        for column, text in values
    )


def _readings(column: Text, text: str) -> Iterator[tuple[np.ndarray, float]]:
    """By each decimal mark that fits, the numbers of a column and the one in `text`."""
    if not re.search(r"\d", text):
        return
    cells = csv_values.with_nulls(pa.chunked_array([*column.chunks, [text]], column.type))
    cells = (csv_values.without_unit(cells) or cells).drop_null()
    for mark in ".,":
        if len(cells) > 1 and csv_values.all_match(cells, csv_values.NUMBER[mark]):
            numbers = csv_values.plain(cells, mark).cast(pa.float64()).to_numpy()
            yield numbers[:-1], numbers[-1]
