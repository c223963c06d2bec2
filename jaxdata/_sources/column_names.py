"""Matches the column names that a user typed with those of a file."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from jaxdata._sources import messages
from jaxdata._storage.faults import Refused


def check(columns: Any) -> tuple[str, ...] | None:
    if columns is None:
        return None
    listed = isinstance(columns, Iterable) and not isinstance(columns, str | bytes)
    given = tuple(columns) if listed else (columns,)
    if not given or not all(isinstance(name, str) for name in given):
        raise TypeError(f"columns takes a list of names, such as ['age']. Got {columns!r}.")
    if len(set(given)) < len(given):
        raise ValueError(f"columns names a column twice: {list(given)}.")
    return tuple(map(str, given))


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find(wanted: str, known: Sequence[str]) -> str | None:
    """The exact name, or else the only one that differs just in case or spacing."""
    if wanted in known:
        return wanted
    close = [name for name in known if _loose(name) == _loose(wanted)]
    return close[0] if len(close) == 1 else None


def require(wanted: str, known: Sequence[str], path: str, advice: str = "") -> str:
    if (found := find(wanted, known)) is None:
        raise Refused(messages.unknown("column", wanted, path, known) + advice)
    return found


def match(
    fields: Sequence[str], known: Sequence[str], path: str, first: str | None, advice: str = ""
) -> list[str]:
    """A file's names for `fields`. If they are those of a `first` file, it may have no others."""
    shared = "To read what all files share, pass columns=[...]."
    advice = f" {first} has it. {shared}" if first else advice
    found = [require(field, known, path, advice) for field in fields]
    if first and (extra := [name for name in known if name not in found]):
        raise Refused(f"{path} has a column {extra[0]!r}, which {first} lacks. {shared}")
    return found
