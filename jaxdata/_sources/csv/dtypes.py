"""Decides what a whole column of text holds, and converts it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._elements import trees
from jaxdata._elements.arrow import arrow_columns
from jaxdata._sources.csv import cells as written
from jaxdata._sources.csv.cells import AS_TEXT, NUMBER, Cells, all_match, matches, refuse

AS_WRITTEN = "text"
_BOOL, _TRUE = "(?i)^(true|false)$", r"(?i)^(true|t|yes|y|1|1\.0)$"
# No list of ids, such as 3,10, has a sign, a padded item, an exponent or grouped thousands.
_FRACTION = r"^[-+(].*,|,0\d|,.*[eE]|\d\D\d{3},"
_SAMPLE = 10_000
_STRAYS = 0.02  # Up to this share of other cells, a column of numbers is dirty. Beyond, it is text.


class ColumnParser:
    """Converts the columns of one table. They are evidence of one another's decimal mark."""

    def __init__(self, columns: Sequence[Cells], decimal: str | None, semicolons: bool) -> None:
        self._columns, self._decimal, self._semicolons = columns, decimal, semicolons

    def parse(self, name: str, text: Cells, wanted: str | None, fill: Any) -> Any:
        """NumPy's array of values, or pyarrow's of text. Raises `CellError`."""
        if wanted is None:
            cells = self._detect(text)
        else:
            cells = text if wanted == AS_WRITTEN else self._convert(text, wanted)
        if cells is text or (cells.type == pa.null() and isinstance(fill, str)):
            blank = arrow_columns.column(pa.nulls(1, text.type), name, None, fill)[0]
            return text.fill_null(blank) if blank else text
        dtype = np.dtype(wanted) if wanted and "%" not in wanted else None
        if dtype is not None and dtype.kind == "M":
            return arrow_columns.column(cells, name, None, fill).astype(dtype)
        if cells.null_count and fill is None:
            if dtype is not None and dtype.kind in "biu":
                advice = "Pass fill={COLUMN: 0}, or a float in dtypes."
                refuse(cells.is_null().to_numpy(), f"is missing, and {dtype} has no NaN. {advice}")
            if pa.types.is_integer(cells.type):
                cause = "would lose digits as a float, which missing cells make it."
                advice = f"Pass fill={{COLUMN: 0}}. {AS_TEXT}"
                refuse(np.abs(cells.to_numpy()) >= 2**53, f"{cause} {advice}")
        return arrow_columns.column(cells, name, dtype, fill)

    def _detect(self, text: Cells) -> Cells:
        """Gives `text` itself if it is text."""
        if (made := self._ordinary(text)) is not None:
            return made
        head = written.with_nulls(text[:100]).drop_null()
        head = head if len(head) > 10 else written.with_nulls(text).drop_null()[:100]
        if not len(head):  # "None" and "-" alone may be categories.
            wordy = matches(text, r"(?i)^(none|[-?.\x{2013}\x{2014}]+| +)$").any()
            return text if wordy else pa.chunked_array([pa.nulls(len(text))])
        kinds = {"bools": _BOOL, "dates": written.DATE, "numbers": written.ANY_NUMBER}
        kind = max(kinds, key=lambda kind: matches(head, kinds[kind]).sum())
        if matches(head, kinds[kind]).mean() < 0.5:
            has_unit = len(head) > 1 and written.without_unit(head)
            if has_unit and written.without_unit(cells := written.with_nulls(text)):
                drop = "is a number with a unit. To drop the unit, pass dtypes={COLUMN: float}."
                refuse(matches(cells, written.UNIT), f"{drop} {AS_TEXT}")
            return text
        if (made := self._ordinary(cells := written.with_nulls(text))) is not None:
            return made
        if (bad := ~matches(cells, kinds[kind], True)).any():
            good = len(cells) - cells.null_count - bad.sum()
            if kind != "bools" and good >= 3 and bad.sum() <= max(1, _STRAYS * good):
                refuse(bad, f"stands among {kind}. To leave out the line, pass SKIP. {AS_TEXT}")
            return text
        if kind != "numbers":
            return written.parse_dates(cells)
        # Zeros in front make an id, as a country code does. Without fractions, "101 202" is a list.
        listed = matches(cells, " ").any() and all_match(cells, "^[^.,]*$")
        if listed or matches(cells, r"^0\d|^\+\d{8,}$").any():
            return text
        if (mark := self._mark(cells, False)) is None:
            return text
        if _lost_its_type(cells := written.plain(cells, mark)):
            cells = pc.replace_substring(cells, ".0", "")
        if all_match(cells, r"^-?\d+$"):  # Numbers too long for 64 bits are ids too.
            return written.first_cast(cells, pa.int64(), pa.uint64()) or text
        floats = _floats(cells)
        lost = (np.abs(floats.to_numpy()) >= 2**53) & matches(cells, r"^-?\d+$")
        refuse(lost, f"would lose digits among floats. Pass dtypes={{COLUMN: float}}. {AS_TEXT}")
        return floats

    def _ordinary(self, cells: Cells) -> Cells | None:
        """A column that pyarrow reads rightly as it is, which is most of the speed."""
        if cells.null_count == len(cells):
            return None
        made = written.first_cast(cells, pa.int64(), pa.float64(), pa.bool_(), *written.ISO_TYPES)
        if made is None or pa.types.is_temporal(made.type):
            return made if made and all_match(cells[:100], written.DATE) else None
        if made.type == pa.bool_():
            return made if pc.min(pc.binary_length(cells)).as_py() > 1 else None
        # In the order of text, padded and hexadecimal numbers lie between these.
        if pc.any(pc.and_(pc.less(cells, "1"), pc.greater_equal(cells, "00"))).as_py():
            return None
        if made.type == pa.int64():
            return made
        exact = pc.all(pc.less(pc.abs(made), 2.0**53)).as_py()  # Nor is NaN less.
        fractional = matches(cells[:100], r"\.").any() and not _lost_its_type(cells)
        grouped = self._decimal == "," or all_match(cells, NUMBER[","])
        return made if exact and fractional and not grouped else None

    def _convert(self, text: Cells, wanted: str) -> Cells:
        """To a date format or the name of a dtype. Floats and times are narrowed later."""
        cells, too_narrow = written.with_nulls(text), f"does not fit in {wanted}. Widen dtypes."
        if "%" in wanted or (dtype := np.dtype(wanted)).kind == "M":
            made = written.parse_dates(cells, wanted if "%" in wanted else None)
            fine = wanted == "datetime64[ns]"  # NumPy would wrap around.
            return written.cast(made, pa.timestamp("ns"), too_narrow) if fine else made
        if dtype.kind == "b" or all_match(cells, _BOOL):
            either = rf"{_TRUE}|^(false|f|no|n|0|0\.0)$"
            refuse(~matches(cells, either, True), "is neither true nor false. Change dtypes.")
            return pc.match_substring_regex(cells, _TRUE)
        cells = written.without_unit(cells) or cells
        other = ~matches(cells, written.ANY_NUMBER, True)
        refuse(other, "is not a number. Correct it, or change dtypes.")
        cells = written.plain(cells, self._mark(cells, True) or ",")
        if dtype.kind not in "iu":
            return _floats(cells, dtype)
        cells = pc.replace_substring_regex(cells, r"^(-?\d+)\.0*$", r"\1")
        if not all_match(cells, r"^-?\d+$"):
            cells = _floats(cells)
            inexact = (cells.to_numpy() % 1 > 0) | (np.abs(cells.to_numpy()) >= 2**53)
            refuse(inexact, "is not a whole number. Make it a float in dtypes.")
        return written.cast(cells, pa.from_numpy_dtype(dtype), too_narrow)

    def _mark(self, cells: Cells, told: bool) -> str | None:
        """The decimal mark of a column of numbers. None for the likes of 192.168.100.200."""
        marks = "".join(mark for mark in ".," if all_match(cells, NUMBER[mark]))
        if self._decimal or not marks:
            mark = self._decimal or max(".,", key=lambda mark: matches(cells, NUMBER[mark]).sum())
            cause = f"has another decimal mark than the rest, or than decimal={mark!r}. {AS_TEXT}"
            refuse(~matches(cells, NUMBER[mark], True), cause)
            return mark
        commas, marked = matches(cells, ","), matches(cells, "[.,]")
        if marks == "." or not marked.any():
            return "."
        if (marks == "," and (told or matches(cells, _FRACTION).any())) or self._shown == ",":
            return ","
        if not commas.any() and (marks == "," or not (self._semicolons or "," in self._shown)):
            return "." if "." in marks else "," if self._semicolons and not self._shown else None
        if marks == ",":
            cause = "could be a fraction or a list. For a fraction, pass decimal=','."
            refuse(commas, f"{cause} {AS_TEXT}")
        if self._shown != ".":
            cause = "could be thousands or a fraction. Pass decimal='.' or decimal=','."
            refuse(marked, f"{cause} {AS_TEXT}")
        return "."

    @functools.cached_property
    def _shown(self) -> str:
        """The decimal marks for which some column allows no other reading."""
        shown = set()
        for text in self._columns:
            if not all_match(written.with_nulls(text[:20]), written.ANY_NUMBER):
                continue
            cells = written.with_nulls(text[:_SAMPLE])
            marks = "".join(mark for mark in ".," if all_match(cells, NUMBER[mark]))
            if marks == "." and matches(cells, r"\.").any():
                shown.add(".")
            elif marks == "," and matches(cells, ",").any():
                # Files have semicolons since their numbers have commas. But what writes fractions
                # gives all the same number of places, or else ends none in a spare zero.
                places = {len(cell.partition(",")[2]) for cell in cells.drop_null().to_pylist()}
                listed = len(places) > 1 and matches(cells, r",\d+0$").any()
                if matches(cells, _FRACTION).any() or (self._semicolons and not listed):
                    shown.add(",")
        return "".join(sorted(shown))


def _lost_its_type(cells: Cells) -> bool:
    """Where cells are missing, pandas writes the integer 7 as 7.0."""
    return bool(cells.null_count) and all_match(cells, r"^-?\d+(\.0)?$")


def _floats(cells: Cells, dtype: np.dtype | type = np.float64) -> Cells:
    floats = cells.cast(pa.float64())
    with np.errstate(over="ignore"):
        infinite = np.isinf(floats.to_numpy().astype(dtype))
    if infinite.any():
        cause = f"is too large: it does not fit in {np.dtype(dtype)}. Change dtypes."
        refuse(infinite & matches(cells, r"\d"), cause)
    return floats


def dtype_name(value: Any) -> str:
    """A value of `dtypes` as `AS_WRITTEN`, a date format, or the name of a NumPy dtype."""
    if isinstance(value, str) and ("%" in value or value in (AS_WRITTEN, "string")):
        return value if "%" in value else AS_WRITTEN
    try:
        dtype = None if value is None or isinstance(value, list | tuple) else np.dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and dtype.kind in "OUT":
        return AS_WRITTEN
    if dtype is None or dtype.kind == "c" or not (trees.is_numeric(dtype) or dtype.kind == "M"):
        raise TypeError(
            "dtypes takes a dict from a column to a dtype of numbers, bools or dates, to str, or "
            f"to a date format, as in {{'age': 'float32', 'day': '%d/%m/%Y'}}. Got {value!r}."
        )
    return dtype.name
