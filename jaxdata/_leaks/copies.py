"""Finds the elements that hold one example between them, which a split must keep together.

The recipe says whether there can be any. If so, the records of each part are worked out.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._adapters.base import BuiltinSource, Span
from jaxdata._adapters.stream import Stream
from jaxdata._leaks.upstream import inputs, upstream
from jaxdata._verbs import checks, recipes
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Join, Stage
from jaxdata._verbs.windows import StoredWindows
from jaxdata._verbs.zip import Zip

_MOST_COMPARED = 1 << 24


def cause(stage: Stage) -> str | None:
    """What may put one example into elements that lie anywhere, in words."""
    for step in upstream(stage):
        if found := step.copies():
            return found
        if isinstance(step, Read) and step.origin is None and _clash(step.source.spans):
            return f"{step.describe()}, which names examples twice"
        if isinstance(step, Join) and _reads_twice(step):
            return f"a {step.describe().partition('(')[0]} that reads one source twice"
    return "a reordering of windows that overlap" if reach(stage) == math.inf else None


def reach(stage: Stage) -> float:
    """With how many of the next elements a window may share rows. It is inf once they are mixed."""
    if isinstance(stage, Read) and stage.origin is None:
        return stage.source.overlap
    above = max(map(reach, inputs(stage)), default=0)
    if isinstance(stage, StoredWindows):
        return math.inf if above else stage.overlap
    one_after_another = (
        isinstance(stage, Interleave) and stage.cycle == 1 and not reach(stage.parent)
    )
    return above if above in (0, math.inf) or one_after_another else stage.reach(above)


def _clash(spans: Iterable[Span]) -> bool:
    ends: dict[Hashable, int] = collections.defaultdict(int)
    for span in sorted(spans, key=lambda span: span.start):
        if span.start < ends[span.of]:
            return True
        ends[span.of] = span.stop
    return False


def _sources(stage: Stage) -> list[BuiltinSource | Stream]:
    roots: list[Any] = [step for step in upstream(stage) if not inputs(step)]
    return [root.source if isinstance(root, Read) else root.stream for root in roots]


def _reads_twice(join: Join) -> bool:
    parts: Any = join.parts
    viewed: Any = list(map(_viewed, parts))
    if isinstance(join, Zip):  # Views of one dataset stay side by side.
        parts = dict(zip(viewed, parts, strict=True)).values()
    elif _are_folds(viewed):
        return False
    read = ({span for source in _sources(part) for span in source.spans} for part in parts)
    return _clash(itertools.chain(*read))


def _are_folds(parts: Sequence[Any]) -> bool:
    """Whether these are separate runs of one dataset, which needs no look at the records."""
    if not all(isinstance(part, Slice) and part.parent is parts[0].parent for part in parts):
        return False
    runs = (Span(None, part.start, part.stop or checks.MOST_ELEMENTS) for part in parts)
    return not (reach(parts[0].parent) or _clash(runs))


def _viewed(stage: Any) -> Hashable:
    while stage.in_order and not (stage.batch_size or isinstance(stage, Slice)):
        stage = stage.parent
    plain = isinstance(stage, Read) and stage.origin is None
    return stage.source.spans if plain else stage


class _Records(NamedTuple):
    of: Hashable
    through: object
    """What `indices` count: a stage such as a cached stream, or with None what is stored."""
    indices: np.ndarray
    overlap: int = 0


def may_share(parts: Sequence[Stage]) -> bool:
    """False only if it is certain that no two of these indexed stages have a record in common."""
    if sum(count for part in parts for count in recipes.demand(part).values()) > _MOST_COMPARED:
        return True
    read = [list(_records(p, Rows.at(np.arange(p.length)))) for p in parts if p.length]
    pairs = (pair for two in itertools.combinations(read, 2) for pair in itertools.product(*two))
    return any(itertools.starmap(_meet, pairs))


def _records(stage: Stage, rows: Rows) -> Iterator[_Records]:
    match stage:
        case Read(origin=None):
            left = np.sort(rows.positions)
            for of, start, stop in stage.source.spans:
                own = left < stop - start
                yield _Records(of, None, left[own] + start, stage.source.overlap)
                left = left[~own] - (stop - start)
        case Read(origin=Stage(is_stream=False) as origin):
            yield from _records(origin, Rows.at(rows.positions))
        case _ if not stage.fetched_from:
            through = object() if cause(stage) or reach(stage) else stage
            names = {span.of for source in _sources(stage) for span in source.spans}
            yield from (_Records(of, through, np.sort(rows.positions)) for of in names)
        case _:
            for parent, own_rows in stage.above(rows):
                yield from _records(parent, own_rows.flat())


def _meet(first: _Records, second: _Records) -> bool:
    if first.of != second.of:
        return False
    if first.through is not second.through:
        return True
    low = np.searchsorted(first.indices, second.indices - first.overlap, side="left")
    high = np.searchsorted(first.indices, second.indices + first.overlap, side="right")
    return bool((low < high).any())
