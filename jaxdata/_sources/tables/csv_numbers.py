"""Numbers, as people and spreadsheets write them."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Text: TypeAlias = pa.ChunkedArray

MISSING = frozenset(
    [
        *["", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "nat", "null", "none", "\\n"],
        *["-", "--", "\u2013", "\u2014", "?", "."],
        *["#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"],
    ]
)
_GAPS = "\xa0\u202f\u2009'\u2019"
_PLAIN = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"
_RESPELL = {"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\uff0e": ".", "\u221e": "inf"} | {
    chr(0xFF10 + digit): str(digit) for digit in range(10)
}
_CURRENCY = "[$€£¥₹]"
UNIT = rf"^(-?)({_CURRENCY} ?)|[ \xa0]?({_CURRENCY}|%|°[CF]?|[kmc]?[gm])$|[ \xa0][\pL/²³]{{1,7}}$"
AS_TEXT = "To keep the column as text, pass dtypes={{{name}: str}}."


class Doubt(Exception):
    """A cell that cannot be read, or can in two ways. `{name}` in the text is its column."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def matches(cells: Text, pattern: str) -> np.ndarray:
    """False for a missing cell."""
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy()


def may_hold(cells: Text, characters: bytes) -> bool:
    """False only if no cell has any of these ASCII characters. Much quicker than `matches`."""
    texts = (chunk.buffers()[2].to_pybytes() for chunk in cells.chunks if chunk.buffers()[2])
    return any(character in text for text in texts for character in characters)


def present(cells: Text) -> np.ndarray:
    return cells.is_valid().to_numpy()


def first_present(cells: Text, count: int) -> Text:
    rows = np.flatnonzero(present(cells))[:count]
    return cells[: rows[-1] + 1 if len(rows) else 0].drop_null()


def with_nulls(cells: Text) -> Text:
    """Shares the characters of `cells`, which may be most of a large file."""
    words, chunks = pa.array(sorted(MISSING), pa.large_string()), []
    for chunk in cells.chunks:
        missing = pc.is_in(pc.ascii_lower(chunk), words)
        if pc.any(missing).as_py():
            chunk = pa.concat_arrays([chunk]) if chunk.offset else chunk
            valid = pc.invert(missing).buffers()[1]
            chunk = pa.Array.from_buffers(chunk.type, len(chunk), [valid, *chunk.buffers()[1:]])
        chunks.append(chunk)
    return pa.chunked_array(chunks, cells.type)


def _pattern(decimal: str, spaces: bool) -> str:
    mark, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    grouped = rf"[1-9]\d{{0,2}}([{group}{_GAPS}{' ' * spaces}]\d{{3}})+"
    number = rf"(({grouped}|\d+)({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?"
    return rf"^([-+]?({number}|(?i:inf|infinity))|\({number}\)|{number}-)$"


def _respelled(cells: Text) -> Text:
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        for odd, usual in _RESPELL.items():
            cells = pc.replace_substring(cells, odd, usual)
    return cells


def fitting(cells: Text, decimal: str) -> np.ndarray:
    """Which cells are numbers, if `decimal` is the decimal mark."""
    # Without a fraction anywhere, "101 202" is more likely a list than a number.
    spaces = matches(cells, rf"\d{re.escape(decimal)}\d").any()
    pattern = _pattern(decimal, bool(spaces))
    fits = [matches(_respelled(pa.chunked_array([chunk])), pattern) for chunk in cells.chunks]
    return np.concatenate([np.empty(0, bool), *fits])


def evident_marks(columns: Iterable[Text]) -> set[str]:
    """The decimal marks for which some column of numbers allows no other reading."""
    marks = set()
    for cells in columns:
        cells = with_nulls(cells)
        head = first_present(cells, 20)
        if not (fitting(head, ".") | fitting(head, ",")).all():
            continue
        cells = cells.drop_null()
        fits = [mark for mark in ".," if fitting(cells, mark).all()]
        if len(fits) == 1 and matches(cells, re.escape(fits[0])).any():
            marks.add(fits[0])
    return marks


def plain(cells: Text, decimal: str) -> Text:
    """Cells that all fit `decimal`, rewritten as programs write numbers."""
    cells = _respelled(cells)
    if decimal == "." and (matches(cells, _PLAIN) | ~present(cells)).all():
        return cells
    cells = pc.replace_substring_regex(cells, f"[{',' if decimal == '.' else '.'} {_GAPS}]", "")
    cells = pc.replace_substring(cells, ",", ".")
    return pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")


def quick(cells: Text) -> np.ndarray | None:
    """The numbers of a column that has only ordinary ones and none missing; else None."""
    for kind in (pa.int64(), pa.float64()):
        try:
            cells[:100].cast(kind)
            numbers = cells.cast(kind).to_numpy()
        except pa.ArrowInvalid:
            continue
        if kind == pa.int64():
            return None if may_hold(cells, b"xX") else numbers  # pyarrow reads hexadecimal.
        small = np.abs(numbers) < 2**53
        return numbers if small.all() and (numbers % 1).any() else None
    return None


def convert(cells: Text, dtype: np.dtype | None) -> np.ndarray:
    """Plain numbers as `dtype`; by default int64 if all are whole, or else float64."""
    whole = (matches(cells, r"^[-+]?\d+$") | ~present(cells)).all()
    if dtype is not None and dtype.kind not in "iu":
        floats = cells.cast(pa.float64()).to_numpy()
        with np.errstate(over="ignore"):
            numbers = floats.astype(dtype)
        refuse(np.isinf(numbers) & ~np.isinf(floats), f"does not fit in {dtype}. Widen dtypes.")
        return numbers
    if dtype is None and (not whole or cells.null_count):
        floats = cells.cast(pa.float64()).to_numpy()
        refuse(np.isinf(floats) & matches(cells, r"\d"), f"is too large for float64. {AS_TEXT}")
        refuse(
            whole & (np.abs(floats) >= 2**53),
            "would lose digits as a float, which its column must be, since cells are missing. "
            f"{AS_TEXT} For floats, pass dtypes={{{{{{name}}: float}}}}.",
        )
        return floats
    refuse(~present(cells), f"is missing, and {dtype} has no NaN. Make it a float in dtypes.")
    if not whole:
        cells = pc.replace_substring_regex(cells, r"^([-+]?\d+)\.0*$", r"\1")
        if not matches(cells, r"^[-+]?\d+$").all():
            floats = cells.cast(pa.float64()).to_numpy()
            exact = (np.abs(floats) < 2**53) & (floats == np.round(floats))
            refuse(~exact, "is not a whole number. Make it a float in dtypes.")
            cells = pa.chunked_array([floats.astype(np.int64)]).cast(pa.large_string())
    return _integers(pc.utf8_ltrim(cells, "+"), dtype)


def _integers(cells: Text, dtype: np.dtype | None) -> np.ndarray:
    for kind in [dtype] if dtype else [np.dtype(np.int64), np.dtype(np.uint64)]:
        try:
            return cells.cast(pa.from_numpy_dtype(kind)).to_numpy()
        except pa.ArrowInvalid:
            continue
    if dtype is None:
        return cells.to_numpy()  # Such long numbers are identifiers.
    info = np.iinfo(dtype)
    values = [int(cell[:40]) for cell in cells.to_pylist()]
    outside = [not info.min <= value <= info.max for value in values]
    refuse(outside, f"does not fit in {dtype}. Widen dtypes.")
    return np.array(values, dtype)


def refuse(bad: Any, cause: str) -> None:
    if np.any(bad):
        raise Doubt(int(np.argmax(bad)), cause)
