"""Lets the reads of many files share their trips to a store.

A *fetching* is a generator. It yields the ranges that it needs next, is sent their bytes, and
returns its result.
"""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxdata._storage import content, faults, files
from jaxdata._storage.content import Content

T = TypeVar("T")


class Needed(NamedTuple):
    of: Content | str
    """Records, or the name of an index file."""
    starts: Sequence[int]
    stops: Sequence[int]


Fetching = Generator[Needed, list[bytes], T]


def together(fetchings: Sequence[Fetching[T]]) -> list[T]:
    results: list[Any] = [None] * len(fetchings)
    answers: dict[int, Any] = dict.fromkeys(range(len(fetchings)))
    asked: dict[int, Needed] = {}
    while True:
        for number, answer in answers.items():
            try:
                asked[number] = fetchings[number].send(answer)
            except StopIteration as stop:
                results[number] = stop.value
        if not asked:
            return results
        # Indexes go first, so that all the records are asked for at once.
        indexes = [number for number, ranges in asked.items() if isinstance(ranges.of, str)]
        turn = {number: asked.pop(number) for number in indexes or list(asked)}
        spans: Any = [
            span for of, a, b in turn.values() for span in zip(itertools.repeat(of), a, b)
        ]
        found = iter(of_indexes(spans) if indexes else content.read_spans(spans))
        answers = {n: list(itertools.islice(found, len(own.starts))) for n, own in turn.items()}


def alone(fetching: Fetching[T]) -> T:
    return together([fetching])[0]


def of_indexes(spans: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """An index file may go or change at any time, and then gives nothing."""
    with contextlib.suppress(*faults.ABSENT, PermissionError, faults.Changed):
        return files.read_ranges(spans)
    return [b""] * len(spans)
