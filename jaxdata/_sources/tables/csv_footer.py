"""Finds the last rows of a CSV that may be no data, by their sums and their shape."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from jaxdata._sources.tables import csv_values
from jaxdata._sources.tables.csv_dialect import Row
from jaxdata._sources.tables.csv_values import Text, is_value, is_word

_TAIL_ROWS = 20
_TOTAL = re.compile(r"(?i)(grand )?(total\w{0,2}|sum\w{0,2}|gesamt)\W*")


def rows(cells: list[Text], rows_from: Callable[[int], Iterator[Row]]) -> list[Row]:
    """Totals, and notes that stand alone in their rows. `rows_from` is slow."""
    first = max(len(cells[0]) - _TAIL_ROWS, 0)
    columns = ([cell or "" for cell in column[first:].to_pylist()] for column in cells)
    tail = [Row(range(0), list(row)) for row in zip(*columns, strict=True)]
    lone = [row.filled == 1 and is_word(row.cells[0]) for row in tail]
    start = next((at for at in range(1, len(tail)) if all(lone[at:])), len(tail))
    if start < len(tail) and min(row.filled for row in tail[:start]) > 1:
        table, above = list(rows_from(first))[: start + 1], [row.cells[0] for row in tail[:start]]
        gaps = [at for at in range(1, start + 1) if table[at].lines[0] > table[at - 1].lines.stop]
        text = tail[start].cells[0]
        wordy = len(text.split()) > 2 + max(len(cell.split()) for cell in above)
        labelled = ":" in text and ":" not in "".join(above)
        unlike = wordy or labelled or all(map(is_value, above))
        start = start if unlike or gaps == [start] else len(tail)
    else:
        start = len(tail)
    totals = (
        at
        for at in range(max(start - 3, 2), start)
        if _sums_up(cells, first + at, tail[at], at == start - 1)
    )
    start = next(totals, start)
    return list(rows_from(first + start)) if start < len(tail) else []


def _sums_up(cells: list[Text], at: int, row: Row, last: bool) -> bool:
    """With a label, one sum will do. Without, all numbers must be sums, too long for chance."""
    values = [
        (column[: at + 1], text)
        for column, text in zip(cells, row.cells, strict=True)
        if is_value(text)
    ]
    if any(map(_TOTAL.fullmatch, row.cells)):
        return any(_is_sum(column, 1e-2) for column, _ in values)
    digits = sum(len(re.sub(r"\D", "", text).strip("0")) for _, text in values)
    unlikely = last and at > 2 and digits + row.cells.count("") > 2 and not is_value(row.cells[0])
    return unlikely and bool(values) and all(_is_sum(column, 1e-6) for column, _ in values)


def _is_sum(text: Text, tolerance: float) -> bool:
    """Whether the last cell is the sum of those above, by either decimal mark."""
    cells = csv_values.with_nulls(text).drop_null()
    for mark in ".,":
        if csv_values.all_match(cells, csv_values.NUMBER[mark]):
            numbers = csv_values.plain(cells, mark).cast(pa.float64()).to_numpy()
            if np.count_nonzero(numbers) > 2 and np.isclose(
                numbers[:-1].sum(), numbers[-1], tolerance
            ):
                return True
    return False
