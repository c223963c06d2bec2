"""Dates and times, as people and spreadsheets write them."""

import datetime
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata._sources.tables.csv_numbers import Doubt, Text, matches, present, refuse

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}\.?,?[- ](?:\d\d)?\d\d|{_MONTH}\.? \d\d?,? \d{{4}})"
)
_TIME = r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)? ?(z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
PATTERN = rf"(?i)^{_DAY}(?:(?:t|,? +){_TIME})?$"
_COMPILED = re.compile(PATTERN, re.ASCII)
_ZONE = r"(?i):\d\d([.,]\d+)? ?([ap]m)? ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)$"


def convert(cells: Text) -> np.ndarray:
    """Cells that all match `PATTERN`, as days, or as microseconds if any has a time."""
    unit = "us" if matches(cells, ":").any() else "D"
    zoned = matches(cells, _ZONE)
    if zoned.any():
        refuse(
            ~zoned & present(cells),
            "has no time zone, though others have. To keep the text, pass dtypes={{{name}: str}}.",
        )
    try:
        stamps = cells.cast(pa.timestamp("us", "UTC" if zoned.any() else None))
        return stamps.to_numpy().astype(f"datetime64[{unit}]")
    except pa.ArrowInvalid:
        pass
    _refuse_year_first(cells)
    day_first = _day_comes_first(cells)
    return _each(cells, lambda text: _parse(text, day_first), unit, "is no real date")


def by_format(cells: Text, form: str) -> np.ndarray:
    unit = "us" if re.search("%[HIMSfXcTR]", form) else "D"
    shown = form.replace("{", "{{").replace("}", "}}")
    cause = f"does not match the format {shown!r}"
    return _each(cells, lambda text: datetime.datetime.strptime(text, form), unit, cause)


def _each(
    cells: Text, parse: Callable[[str], datetime.datetime], unit: str, cause: str
) -> np.ndarray:
    distinct, moments = cells.drop_null().unique(), []
    for text in distinct.to_pylist():
        try:
            moment = parse(text)
            if moment.tzinfo:
                moment = moment.astimezone(datetime.UTC).replace(tzinfo=None)
        except (ValueError, OverflowError):
            raise Doubt(
                pc.index(cells, text).as_py(),
                cause + ". Pass the column's format, as in dtypes={{{name}: '%d/%m/%Y'}}, or str.",
            ) from None
        moments.append(moment)
    stamps = pa.array(moments, pa.timestamp("us")).take(pc.index_in(cells, distinct))
    return pa.chunked_array(stamps).to_numpy().astype(f"datetime64[{unit}]")


def _refuse_year_first(cells: Text) -> None:
    """24/01/31 is a real date both ways. A year that varies more than the day gives it away."""
    # Series of the first or last day of each month are left alone.
    short = matches(cells, r"^(1[3-9]|2[0-7])[/.]\d\d[/.](0[1-9]|[12]\d|3[01])($|\D)")
    if not (short | ~present(cells)).all():
        return
    first, last = (
        len(pc.utf8_slice_codeunits(cells.drop_null(), i, i + 2).unique()) for i in (0, 6)
    )
    if first < last:
        text = cells[int(short.argmax())].as_py()
        gap, time = text[2], _time_format(text)
        refuse(
            short,
            "could begin or end with the year. Pass dtypes={{{name}: "
            f"'%y{gap}%m{gap}%d{time}'}}}}, or '%d{gap}%m{gap}%y{time}'.",
        )


def _day_comes_first(cells: Text) -> bool:
    if matches(cells, r"^(1[3-9]|[23]\d)[-/.]\d").any():
        return True
    if matches(cells, r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]").any():
        return False
    for text in cells.filter(pa.array(matches(cells, r"^\d\d?[-/]\d"))).unique().to_pylist():
        first, gap, second, _, rest = re.split(r"([-/.])", text, maxsplit=2)
        if int(first) != int(second):
            tail = gap + ("%Y" if re.match(r"\d{4}", rest) else "%y") + _time_format(text)
            raise Doubt(
                pc.index(cells, text).as_py(),
                "could be day first or month first. Pass dtypes={{{name}: "
                f"'%d{gap}%m{tail}'}}}}, or '%m{gap}%d{tail}'.",
            )
    return True  # Dots go with the day first.


def _time_format(text: str) -> str:
    noon = re.search(r"(?i) ?[ap]m", text)
    clock = ["", " %H:%M", " %H:%M:%S"][min(text.count(":"), 2)]
    return clock.replace("%H", "%I") + noon[0][:-2] + "%p" if noon else clock


def _parse(text: str, day_first: bool) -> datetime.datetime:
    match = _COMPILED.match(text)
    if not match:
        raise ValueError
    date, hour, minute, second, fraction, noon, zone = match.groups()
    a, b, c = re.findall(r"\d+|[a-z]+", date.lower())
    if len(a) == 4 and a.isdigit():
        year, month, day = a, b, c
    elif a.isalpha() or not (b.isalpha() or day_first):
        month, day, year = a, b, c
    else:
        day, month, year = a, b, c
    century = 0 if len(year) == 4 else 1900 if int(year) > 68 else 2000  # As strptime has it.
    hours = int(hour or 0)
    if noon and hours <= 12:
        hours = hours % 12 + 12 * (noon.lower() == "pm")
    offset = "+00" if zone and zone.isalpha() else zone
    return datetime.datetime(
        century + int(year),
        _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month),
        int(day),
        hours,
        int(minute or 0),
        int(second or 0),
        int((fraction or "")[:6].ljust(6, "0")),
        datetime.time.fromisoformat(f"00:00{offset}").tzinfo if offset else None,
    )
