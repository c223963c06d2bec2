"""Dates and times, as people and spreadsheets write them. They are rewritten for pyarrow's ISO."""

import datetime
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.csv.cells import (
    AS_TEXT,
    TEXT,
    CellError,
    Cells,
    all_match,
    cast,
    first_cast,
    matches,
    refuse,
)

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


def parse_dates(cells: Cells, form: str | None = None) -> Cells:
    """Days, or times if any cell has one. A `form` with no time may be just that of the days."""
    if form and (re.search("%[HIMSfXcTRz]", form) or not all_match(cells, DATE)):
        stamps = _each(cells, lambda text: _by_format(text, form), f"does not match {form!r}")
        return _parsed(
            stamps if re.search("%[HIMSfXcTR]", form) else pc.utf8_slice_codeunits(stamps, 0, 10)
        )
    refuse(~matches(cells, DATE, True), f"is no date in a usual form. {_FORMAT}")
    days, times = (pc.replace_substring_regex(cells, DATE, part) for part in (r"\1", r"\2"))
    if form:
        days = _each(days, lambda text: _by_format(text, form)[:10], f"does not match {form!r}")
    else:
        day_first = _day_comes_first(days)
        days = _each(days, lambda text: _iso_day(text, day_first), "is no real date")
    times = _each(times, _iso_time, "is no real time")
    return _parsed(pc.binary_join_element_wise(days, times, pa.scalar("", TEXT)))


def _parsed(stamps: Cells) -> Cells:
    if (made := first_cast(stamps, *ISO_TYPES)) is not None:
        return made
    zoned = matches(stamps, "T.*[-+Z]")
    refuse(
        zoned.any() & ~matches(stamps, "T.*[-+Z]", True),
        f"has no time zone, though others have. {AS_TEXT}",
    )
    unit = "ns" if matches(stamps, r"\.\d{7}").any() else "us"
    kind = pa.timestamp(unit, "UTC" if zoned.any() else None)
    return cast(stamps, kind, f"is no real date that fits datetime64[{unit}]. {_FORMAT}")


def _each(cells: Cells, rewrite: Callable[[str], str], cause: str) -> Cells:
    distinct, made = cells.drop_null().unique(), []
    for text in distinct.to_pylist():
        try:
            made.append(rewrite(text))
        except ValueError:
            raise CellError(pc.index(cells, text).as_py(), f"{cause}. {_FORMAT}") from None
    return pa.chunked_array([made], TEXT).take(pc.index_in(cells, distinct))


def _by_format(text: str, form: str) -> str:
    return datetime.datetime.strptime(text, form).isoformat()


def _day_comes_first(days: Cells) -> bool:
    distinct = pa.chunked_array([days.drop_null().unique()])
    # 24/01/31 is a real date both ways. A year that varies more than the day gives it away.
    if len(distinct) and all_match(distinct, r"^(1[3-9]|2[0-7])[/.]\d\d[/.](0[1-9]|[12]\d|3[01])$"):
        texts = distinct.to_pylist()
        if len({text[:2] for text in texts}) < len({text[6:] for text in texts}):
            raise _ambiguous(
                days, texts[0], "could begin or end with the year", "%y/%m/%d", "%d/%m/%y"
            )
    if matches(distinct, r"^(1[3-9]|[23]\d)[-/.]\d").any():
        return True
    if matches(distinct, r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]").any():
        return False
    for text in distinct.filter(matches(distinct, r"^\d\d?[-/]\d")).to_pylist():
        first, second, year = re.split("[-/.]", text)
        if int(first) != int(second):
            end = "%Y" if len(year) == 4 else "%y"
            raise _ambiguous(
                days, text, "could be day first or month first", f"%d/%m/{end}", f"%m/%d/{end}"
            )
    return True  # Dots go with the day first.


def _ambiguous(days: Cells, text: str, cause: str, *forms: str) -> CellError:
    one, other = (form.replace("/", text.lstrip("0123456789")[0]) for form in forms)
    advice = f"Pass dtypes={{COLUMN: {one!r}}}, or {other!r}."
    return CellError(pc.index(days, text).as_py(), f"{cause}. {advice}")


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
