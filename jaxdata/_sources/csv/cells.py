"""What cells look like: missing ones, and numbers as people and spreadsheets write them."""

import re
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
    if (made := first_cast(cells, kind)) is not None:
        return made
    low, high = 0, len(cells)
    while (middle := (low + high) // 2) > low:
        low, high = (low, middle) if first_cast(cells[low:middle], kind) is None else (middle, high)
    raise CellError(low, cause)
