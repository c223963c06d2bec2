"""Pieces of error messages."""

import difflib
from collections.abc import Collection, Iterable

_MOST_LISTED = 8


def listing(items: Iterable[str]) -> str:
    """The items joined by commas, cut short where there are many."""
    items = list(items)
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def nearest(wrong: str, known: Collection[str]) -> str:
    """A sentence that offers the closest known name, with a leading space; or nothing."""
    folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(wrong.lower(), folded, n=1)
    close = close or [name for name in folded if wrong and name.startswith(wrong.lower())]
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def unknown(kind: str, wrong: str, owner: str, known: Collection[str]) -> str:
    """Says that `owner` has no such split, config or version, and which it has."""
    choices = f"It has {listing(map(repr, known))}." if known else f"It has no {kind}s."
    return f"{owner} has no {kind} {wrong!r}.{nearest(wrong, known)} {choices}"


def no_default(dataset: str, configs: Collection[str]) -> str:
    advice = f"Name one, as in '{dataset}/{next(iter(configs))}'."
    return f"{dataset} has the configs {listing(configs)}, and no default. {advice}"
