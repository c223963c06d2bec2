"""Finds the bad records of a batch that failed, and leaves them out on request."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jaxdata._adapters.base import BuiltinSource, Skipped, Wrapper
from jaxdata._adapters.chunks import chunks, map_chunks
from jaxdata._adapters.stream import Span
from jaxdata._elements.columns import Columns
from jaxdata._storage import faults

T = TypeVar("T")
Items = TypeVar("Items", np.ndarray, range, list[Any])

SKIP_HINT = "To leave out what is damaged, pass skip_bad=True."


class SkippedPart(Skipped):
    """What was left out holds any number of records: a file, the rest of one, or a part."""

    __slots__ = ()


def find_bad(fn: Callable[[Items], T], items: Items) -> Iterator[tuple[int, T | Exception]]:
    """Calls `fn` on all the items, and on each half of whatever fails.

    Yields, in order, the start of each sound run with its result, and the place of each bad item
    with its error. An error that is not the data's fault, such as the network's, is raised.
    """
    runs = [(0, len(items))]
    while runs:
        start, stop = runs.pop()
        try:
            outcome: T | Exception = fn(items[start:stop])
        except Exception as error:
            if not faults.is_damage(error):
                raise
            if stop - start > 1:
                middle = (start + stop) // 2
                runs += [(middle, stop), (start, middle)]
                continue
            outcome = error
        yield start, outcome


def first_bad(
    fn: Callable[[Items], Any], items: Items, error: Exception
) -> tuple[int, Exception] | None:
    """After `fn(items)` raised `error`: the first item's place that fails alone, and its error."""
    outcomes = find_bad(fn, items) if faults.is_damage(error) else ()
    return next(((place, x) for place, x in outcomes if isinstance(x, Exception)), None)


def parse_or_locate(
    parse: Callable[[Items], T], items: Items, where: Callable[[int], str], advice: str = ""
) -> T:
    """`parse(items)`, whose ValueError says which item is bad. `where` takes its place in them."""
    try:
        return parse(items)
    except ValueError as error:
        found = first_bad(parse, items, error)
        if found and isinstance(found[1], ValueError):
            raise located(found[1], where(found[0]), advice) from None
        raise


def located(error: ValueError, where: str, advice: str = "") -> ValueError:
    """The error with its place. `advice` is for damage, and a refusal has its own."""
    message = f"Cannot read {where}: {str(error).rstrip('.')}."
    if isinstance(error, faults.Refused):
        return faults.Refused(message)
    return ValueError(f"{message} {advice}".rstrip())


class SkipBad(Wrapper):
    """Checks every record of `inner` now, and leaves out those that raise a plain ValueError.

    Args:
        inner: The source with all its records, sound or not.
        check: Takes indices, and raises for damage. By default it is `inner.read`. An error that
            is marked by `faults.losing_rest` stands for any number of records.
        stored_bytes: The size of all records. It decides how many are checked at once.
        threads: How many checks run at once. With one, they run in order.
    """

    def __init__(
        self,
        inner: BuiltinSource,
        check: Callable[[np.ndarray], Any] | None = None,
        stored_bytes: int = 0,
        threads: int = 1,
    ) -> None:
        super().__init__(inner)

        def bad_among(indices: np.ndarray) -> list[tuple[int, Skipped]]:
            outcomes = find_bad(check or inner.read, indices)
            errors = ((int(indices[i]), e) for i, e in outcomes if isinstance(e, Exception))
            return [(index, _skipped(error, inner.locate(index))) for index, error in errors]

        parts, label = chunks(len(inner), stored_bytes), f"Checking {inner.name}"
        found = map_chunks(bad_among, parts, len(inner), label, threads)
        bad = dict(pair for pairs in found for pair in pairs)
        self.skipped += tuple(bad.values())
        if bad:  # Indices no longer mean the same records as they do in `inner`.
            self.spans = (Span((self.name, kept := len(inner) - len(bad)), 0, kept),)
        # Sound record i is stored at i plus the count of these that are at most i.
        self._gaps = np.array(list(bad), np.int64) - np.arange(len(bad))

    def __len__(self) -> int:
        return len(self.inner) - len(self._gaps)

    def stored_at(self, indices: Any) -> Any:
        """Where sound records are among all of `inner`'s."""
        return indices + np.searchsorted(self._gaps, indices, side="right")

    def read(self, indices: np.ndarray) -> Columns:
        return self.inner.read(self.stored_at(indices))

    def sample(self, indices: np.ndarray) -> Columns:
        return self.inner.sample(self.stored_at(indices))

    def locate(self, index: int) -> str:
        return self.inner.locate(int(self.stored_at(index)))

    def nbytes(self) -> int | None:
        nbytes = self.inner.nbytes()
        return nbytes and nbytes * len(self) // max(len(self.inner), 1)


def _skipped(error: Exception, where: str) -> Skipped:
    if not isinstance(error, ValueError) or isinstance(error, faults.Refused):
        raise error
    kind = SkippedPart if faults.loses_rest(error) else Skipped
    return kind(where, str(error).removesuffix(SKIP_HINT).strip())
