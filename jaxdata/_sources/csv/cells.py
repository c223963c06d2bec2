"""Missing cells, numbers and dates, as people and spreadsheets write them."""

import datetime
import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._adapters.damage import find_bad

Cells: TypeAlias = pa.ChunkedArray
TEXT = pa.string()
AS_TEXT = "To keep the column as text, pass dtypes={COLUMN: str}."

_MISSING = """na n/a n.a. nan -nan <na> nat null none \\n - -- \u2013 \u2014 ? . #n/a #na #nv
    #div/0! #value! #ref! #num! #name? #null!""".split()  # noqa: SIM905
_RESPELL = {"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\uff0e": ".", "\u221e": "inf"} | {
    chr(0xFF10 + digit): str(digit) for digit in range(10)
}
_GAPS = " \xa0\u202f\u2009'\u2019"
_VALUE = re.compile(
    r"(?i)[-+\u2212(]?[.,]?\d[\d.,:/' \xa0\u202f-]*(e[-+]?\d+|t[\d:.z+-]+)?\)?|true|false"
)


def _number(mark: str, group: str) -> str:
    digits = rf"(([1-9]\d{{0,2}}([{group}{_GAPS}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    number = rf"{digits}([eE][-+]?\d+)?"
    return rf"^([-+]?({number}|(?i:inf|infinity))|\({number}\)|{number}-)$"


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
"""A pattern for each decimal mark."""
ANY_NUMBER = "|".join(NUMBER.values())
UNIT = r"^(-?)[$€£¥₹] ?|[ \xa0]?([$€£¥₹%]|°[CF]?|[kmc]?[gm])$|[ \xa0][\pL/²³]{1,7}$"
_MONTHS = "january february march april may june july august september october november december"
_MONTH = f"(?:{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS.split())}|sept)"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}\.?,?[- ](?:\d\d)?\d\d|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_TIME = r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)? ?(z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
DATE = rf"(?i)^({_DAY})(?:(?:t|,? +)({_TIME}))?$"
ISO_TYPES = [
    pa.date32(),
    *(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")),
]
"""The types to try, in order."""
_FORMAT = "Pass the column's format, as in dtypes={COLUMN: '%d/%m/%Y'}. " + AS_TEXT


class CellError(Exception):
    """A cell that cannot be read, or can in two ways. The text has COLUMN for its column's name."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def refuse(bad: Any, cause: str) -> None:
    if np.any(bad):
        raise CellError(int(np.argmax(bad)), cause)


def is_value(cell: str) -> bool:
    """Whether it looks like a number, a date or a bool."""
    return _VALUE.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    return bool(cell.strip("-=")) and cell.lower() not in _MISSING and not is_value(cell)


def matches(cells: Cells, pattern: str, missing: bool = False) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(missing).to_numpy()


def all_match(cells: Cells, pattern: str) -> bool:
    """But for missing cells. Most columns that fail do so at once."""
    return all(matches(part, pattern, True).all() for part in (cells[:100], cells[100:]))


def with_nulls(text: Cells) -> Cells:
    """Trimmed, with ASCII's signs and digits, and null for all that stands for a missing value."""
    cells = pc.utf8_trim_whitespace(text)
    missing = pc.is_in(pc.ascii_lower(cells), pa.array(["", *_MISSING], TEXT))
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        for odd, usual in _RESPELL.items():
            cells = pc.replace_substring(cells, odd, usual)
    return pc.if_else(missing, pa.scalar(None, TEXT), cells)


def plain(cells: Cells, mark: str) -> Cells:
    """Cells that all match `NUMBER[mark]`, rewritten as programs write numbers."""
    for old, new in {".": {",": ""}, ",": {".": "", ",": "."}}[mark].items():
        cells = pc.replace_substring(cells, old, new)
    if matches(cells, rf"[{_GAPS}()+]|-$").any():
        cells = pc.replace_substring_regex(cells, rf"[{_GAPS}]|^\+", "")
        cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    return cells


def without_unit(cells: Cells) -> Cells | None:
    """The numbers of a column in which they all have the same unit, or none."""
    if not matches(cells[:100], UNIT).any():
        return None
    bare = pc.replace_substring_regex(cells, UNIT, r"\1")
    units = pc.replace_substring_regex(cells.drop_null(), r"[-+\d.,' \xa0]", "").unique()
    return bare if len(set(units.to_pylist()) - {""}) == 1 and all_match(bare, ANY_NUMBER) else None


def first_cast(cells: Cells, *kinds: pa.DataType) -> Cells | None:
    """The cells as the first of the types that pyarrow can read them all as."""
    for kind in kinds:
        try:
            cells[:100].cast(kind)  # A cast is slow to fail.
            return cells.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def cast(cells: Cells, kind: pa.DataType, cause: str) -> Cells:
    """Raises `CellError` for the first cell that is in the way."""
    for row, made in find_bad(lambda some: some.cast(kind), cells):
        if isinstance(made, Exception):
            raise CellError(row, cause)
    return made


def parse_dates(cells: Cells, form: str | None = None) -> Cells:
    """Days, or times if any cell has one. A `form` with no time may be just that of the days."""

    def by_form(text: str) -> str:
        stamp = datetime.datetime.strptime(text, str(form)).isoformat()
        return stamp if re.search("%[HIMSfXcTR]", str(form)) else stamp[:10]

    if form and (re.search("%[HIMSfXcTRz]", form) or not all_match(cells, DATE)):
        stamps = _each(cells, by_form, f"does not match {form!r}")
    else:
        refuse(~matches(cells, DATE, True), f"is no date in a usual form. {_FORMAT}")
        days, times = (pc.replace_substring_regex(cells, DATE, part) for part in (r"\1", r"\2"))
        iso = by_form if form else functools.partial(_iso_day, day_first=_day_comes_first(days))
        days = _each(days, iso, f"does not match {form!r}" if form else "is no real date")
        times = _each(times, _iso_time, "is no real time")
        stamps = pc.binary_join_element_wise(days, times, pa.scalar("", TEXT))
    if (made := first_cast(stamps, *ISO_TYPES)) is not None:
        return made
    if zoned := matches(stamps, "T.*[-+Z]").any():
        refuse(~matches(stamps, "T.*[-+Z]", True), f"has no time zone, unlike others. {AS_TEXT}")
    unit = "ns" if matches(stamps, r"\.\d{7}").any() else "us"
    kind = pa.timestamp(unit, "UTC" if zoned else None)
    return cast(stamps, kind, f"is no real date that fits datetime64[{unit}]. {_FORMAT}")


def _each(cells: Cells, rewrite: Callable[[str], str], cause: str) -> Cells:
    distinct, made = cells.drop_null().unique(), []
    for text in distinct.to_pylist():
        try:
            made.append(rewrite(text))
        except ValueError:
            raise CellError(pc.index(cells, text).as_py(), f"{cause}. {_FORMAT}") from None
    return pa.chunked_array([made], TEXT).take(pc.index_in(cells, distinct))


def _day_comes_first(days: Cells) -> bool:
    def refuse_both(text: str, cause: str, *forms: str) -> None:
        one, other = (form.replace("/", text.lstrip("0123456789")[0]) for form in forms)
        advice = f"Pass dtypes={{COLUMN: {one!r}}}, or {other!r}."
        raise CellError(pc.index(days, text).as_py(), f"{cause}. {advice}")

    distinct = pa.chunked_array([days.drop_null().unique()])
    # 24/01/31 is a real date both ways. A year that varies more than the day gives it away.
    if all_match(distinct, r"^(1[3-9]|2[0-7])[/.]\d\d[/.](0[1-9]|[12]\d|3[01])$"):
        texts = distinct.to_pylist()
        if len({text[:2] for text in texts}) < len({text[6:] for text in texts}):
            refuse_both(texts[0], "could begin or end with the year", "%y/%m/%d", "%d/%m/%y")
    if matches(distinct, r"^(1[3-9]|[23]\d)[-/.]\d").any():
        return True
    if matches(distinct, r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]").any():
        return False
    for text in distinct.filter(matches(distinct, r"^\d\d?[-/]\d")).to_pylist():
        first, second, year = re.split("[-/.]", text)
        if int(first) != int(second):
            end = "%Y" if len(year) == 4 else "%y"
            refuse_both(text, "could be day first or month first", f"%d/%m/{end}", f"%m/%d/{end}")
    return True  # Dots go with the day first.


def _iso_day(text: str, day_first: bool) -> str:
    a, b, c = re.findall(r"\d+|[a-z]+", text.lower())
    if len(a) == 4 and a.isdigit():
        year, month, day = a, b, c
    else:
        day, month, year = (b, a, c) if a.isalpha() or not (b.isalpha() or day_first) else (a, b, c)
    if month.isalpha():
        month = [name[:3] for name in _MONTHS.split()].index(month[:3]) + 1
    century = 0 if len(year) == 4 else 1900 if int(year) > 68 else 2000  # As strptime has it.
    return datetime.date(century + int(year), int(month), int(day)).isoformat()


def _iso_time(text: str) -> str:
    if not (match := re.fullmatch(_TIME, text.lower())):
        return ""
    hour, minute, second, fraction, noon, zone = match.groups("")
    hours = int(hour) % 12 + 12 * (noon == "pm") if noon and int(hour) <= 12 else int(hour)
    zone = "Z" if zone.isalpha() else zone
    return f"T{hours:02}:{minute}:{second or '00'}.{fraction.rstrip('0') or 0}{zone}"
