"""Decides what a whole column of text holds, and converts it."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.tables import csv_dates, csv_numbers
from jaxdata._sources.tables.csv_numbers import AS_TEXT, Text, matches, present, refuse
from jaxdata._sources.tables.csv_options import TEXT

_TRUE, _FALSE = r"(?i)^(true|t|yes|y|1|1\.0)$", r"(?i)^(false|f|no|n|0|0\.0)$"
_BOOL = r"(?i)^(true|false)$"
# Up to this share of other cells, a column of numbers is dirty. Beyond it, it is text.
_DIRT = 0.02


class Converter:
    """Converts the columns of one table. They are evidence of one another's decimal mark."""

    def __init__(
        self, columns: Callable[[], Iterable[Text]], decimal: str | None, delimiter: str
    ) -> None:
        self._columns, self._decimal, self._delimiter = columns, decimal, delimiter

    def convert(self, text: Text, wanted: str | None) -> np.ndarray | Text:
        """Text stays as it is. Raises `Doubt` for a cell that is in the way."""
        if wanted == TEXT:
            return text
        if wanted is not None:
            return self._as_told(csv_numbers.with_nulls(text), wanted)
        numbers = csv_numbers.quick(text)
        if numbers is not None and (numbers.dtype.kind == "i" or self._points_are_decimal):
            return numbers
        cells = csv_numbers.with_nulls(text)
        found = present(cells)
        if not found.any():
            # Only empty cells and the like. "None" and "-" alone may be categories.
            wordy = matches(text, r"(?i)^(none|[-?.\x{2013}\x{2014}]+)$").any()
            return text if wordy else np.full(len(text), np.nan)
        if (matches(cells, _BOOL) | ~found).all():
            return _bools(cells, strict=False)
        dates = matches(cells, csv_dates.PATTERN)
        if (dates | ~found).all():
            return csv_dates.convert(cells)
        decimal, fits = self._mark(cells)
        if (fits | ~found).all():
            return csv_numbers.convert(csv_numbers.plain(cells, decimal), None)
        for kind, good in (("numbers", fits), ("dates", dates)):
            bad = found & ~good
            if good.sum() >= 3 and bad.sum() <= max(1, _DIRT * good.sum()):
                refuse(bad, f"stands among {kind}. Correct it, or empty it. {AS_TEXT}")
        if self._without_unit(cells) is not None and found.sum() > 1:
            refuse(
                found & ~fits,
                "is a number with a unit. To drop the unit, pass dtypes={{{name}: float}}. "
                + AS_TEXT,
            )
        return text

    def _as_told(self, cells: Text, wanted: str) -> np.ndarray:
        if "%" in wanted:
            return csv_dates.by_format(cells, wanted)
        dtype = np.dtype(wanted)
        if dtype.kind == "b":
            return _bools(cells, strict=True)
        if dtype.kind == "M":
            refuse(
                present(cells) & ~matches(cells, csv_dates.PATTERN),
                "is no date in a usual form. Pass its format, as in dtypes={{{name}: '%Y%m%d'}}.",
            )
            dates = csv_dates.convert(cells)
            if dtype == "datetime64[ns]":  # Older NumPy wraps around.
                far = (dates < np.datetime64("1677-09-22")) | (dates > np.datetime64("2262-04-11"))
                refuse(far, f"does not fit in {dtype}. Pass 'datetime64[us]' in dtypes.")
            return dates.astype(dtype)
        if present(cells).any() and (matches(cells, _BOOL) | ~present(cells)).all():
            cells = pc.match_substring_regex(cells, _TRUE).cast(pa.int8()).cast(pa.large_string())
        bare = self._without_unit(cells)
        cells = cells if bare is None else bare
        decimal, fits = self._mark(cells)
        refuse(
            present(cells) & ~fits,
            f"is not a number with decimal={decimal!r}. Correct it, or change dtypes or decimal.",
        )
        return csv_numbers.convert(csv_numbers.plain(cells, decimal), dtype)

    def _without_unit(self, cells: Text) -> Text | None:
        """The numbers of a column whose cells all have the same unit, or none."""
        head = csv_numbers.first_present(cells, 100)
        if not matches(head, csv_numbers.UNIT).any():
            return None
        if not matches(head, r"\d|(?i:inf)|\x{221e}").all():  # Spares copies of a column of prose.
            return None
        units = pc.replace_substring_regex(cells.drop_null(), r"[-+\d.,' \xa0]", "").unique()
        bare = pc.replace_substring_regex(cells, csv_numbers.UNIT, r"\1")
        fits = csv_numbers.fitting(bare, ".") | csv_numbers.fitting(bare, ",")
        one = len(units.filter(pc.not_equal(units, ""))) == 1
        return bare if one and (fits | ~present(cells)).all() else None

    @functools.cached_property
    def _evidence(self) -> set[str]:
        if self._delimiter != ";" and not any(
            csv_numbers.may_hold(cells, b",") and matches(cells, r"^[^a-zA-Z]*\d,\d").any()
            for cells in self._columns()
        ):
            return {"."}
        return csv_numbers.evident_marks(self._columns())

    @property
    def _points_are_decimal(self) -> bool:
        if self._decimal:
            return self._decimal == "."
        return self._evidence == {"."} or (self._delimiter != ";" and "," not in self._evidence)

    def _mark(self, cells: Text) -> tuple[str, np.ndarray]:
        """The column's decimal mark, and the cells that are numbers with it."""
        if self._decimal:
            fits = csv_numbers.fitting(cells, self._decimal)
            other = "." if self._decimal == "," else ","
            bad = present(cells) & ~fits
            if bad.any() and (csv_numbers.fitting(cells, other) | ~present(cells)).all():
                refuse(bad, f"is not a number with decimal={self._decimal!r}. {AS_TEXT}")
            return self._decimal, fits
        point = csv_numbers.fitting(cells, ".")
        commas, points = matches(cells, ","), matches(cells, r"\.")
        if not commas.any() and (not points.any() or self._points_are_decimal):
            return ".", point
        comma = csv_numbers.fitting(cells, ",")
        missing = ~present(cells)
        choose = "Pass decimal='.' or decimal=','. " + AS_TEXT
        if (point | missing).all() and (comma | missing).all():
            if len(self._evidence) != 1:
                refuse(commas | points, f"could be thousands or a fraction. {choose}")
            return next(iter(self._evidence)), point
        if (comma | missing).all():
            if "." in self._evidence:
                refuse(~point & ~missing, f"has a decimal comma, unlike other columns. {choose}")
            return ",", comma
        if not (point | missing).all() and (point | comma | missing).all():
            rarer = comma & ~point if point.sum() >= comma.sum() else point & ~comma
            refuse(rarer, f"has another decimal mark than the rest. Correct it. {AS_TEXT}")
        return (",", comma) if comma.sum() > point.sum() else (".", point)


def _bools(cells: Text, strict: bool) -> np.ndarray:
    true, found = matches(cells, _TRUE), present(cells)
    refuse(found & ~true & ~matches(cells, _FALSE), "is neither true nor false. Change dtypes.")
    if strict:
        refuse(~found, "is missing, and bool has no NaN. Make it a float in dtypes.")
    return true if found.all() else np.where(found, true, np.nan)
