"""Finds the elements that hold one example between them, which a split must keep together.

The recipe says whether there can be any. If so, the records of each part are worked out.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._dataset import foreign, generators, memory
from jaxdata._dataset.inputs import inputs, upstream
from jaxdata._plan import packing, remote, stages, streams
from jaxdata._plan.arrays import Arrays
from jaxdata._plan.categories import Encoded
from jaxdata._plan.source import Source, Stream
from jaxdata._plan.stages import Rows, Stage

_MOST_COMPARED = 1 << 24


def cause(stage: Stage) -> str | None:
    """What may put one example into elements that lie anywhere, in words."""
    for step in upstream(stage):
        match step:
            case stages.Repeat() if step.count not in (0, 1):
                return "repeat"
            case stages.Sample():
                return "sample"
            case stages.Select() if len(np.unique(step.indices)) < len(step.indices):
                return "a select that names an index twice"
            case stages.Join() if _reads_twice(step):
                return f"a {step.describe().partition('(')[0]} that reads one source twice"
    return "a reordering of windows that overlap" if reach(stage) == math.inf else None


def reach(stage: Stage) -> float:
    """With how many of the next elements a window may share rows. It is inf once they are mixed."""
    if isinstance(stage, stages.Read) and stage.origin is None:
        return _overlap(stage.source)
    above = max(map(reach, inputs(stage)), default=0)
    if above in (0, math.inf):
        return above
    match stage:
        case stages.Slice():
            return above // stage.step
        case stages.Batch():
            return -(-above // stage.size)
        case stages.Select() if (np.diff(stage.indices) > 0).all():
            return above
        case stages.Repeat(count=1) | stages.Read() | stages.Zip() | stages.Concatenate():
            return above
        case streams.Filter() | streams.IgnoreErrors() | remote.Remote():
            return above
        case streams.Interleave(cycle=1) if not reach(stage.parent):
            return above
    return above if streams.in_segment(stage) else math.inf


def _plain(source: Source | Stream) -> Source | Stream:
    return _plain(source.inner) if isinstance(source, Encoded) else source


def _overlap(source: Source | Stream) -> int:
    source = _plain(source)
    return source.overlap if isinstance(source, memory.Windows) else 0


def _identity(source: Source | Stream) -> Hashable:
    """A reader's name says what it reads, so calling it twice makes no new examples."""
    source = _plain(source)
    if isinstance(source, Arrays | foreign.Foreign | generators.Generator | memory.Range):
        return source
    return source.name, isinstance(source, Source) and len(source)


def _sources(stage: Stage) -> list[Source | Stream]:
    roots: list[Any] = [step for step in upstream(stage) if not inputs(step)]
    return [root.source if isinstance(root, stages.Read) else root.stream for root in roots]


def _reads_twice(join: stages.Join) -> bool:
    parts: Any = join.parts
    if isinstance(join, stages.Zip):  # Views of one dataset stay side by side.
        parts = {_viewed(part): part for part in parts}.values()
    read = [name for part in parts for name in set(map(_identity, _sources(part)))]
    return len(set(read)) < len(read)


def _viewed(stage: Any) -> Hashable:
    while streams.in_segment(stage) and not isinstance(stage, stages.Batch | stages.Slice):
        stage = stage.parent
    plain = isinstance(stage, stages.Read) and stage.origin is None
    return _identity(stage.source) if plain else stage


class _Records(NamedTuple):
    source: Source | Stream
    through: object
    """What `indices` count: a stage such as a cached stream, or with None the source itself."""
    indices: np.ndarray


def may_share(parts: Sequence[Stage]) -> bool:
    """False only if it is certain that no two of these indexed stages have a record in common."""
    steps = [step for part in parts for step in part.lineage()]
    if max(step.length or 0 for step in steps) > _MOST_COMPARED:
        return True
    read = [list(_records(p, Rows.at(np.arange(p.length)))) for p in parts if p.length]
    pairs = (pair for two in itertools.combinations(read, 2) for pair in itertools.product(*two))
    return any(itertools.starmap(_meet, pairs))


def _records(stage: Stage, rows: Rows) -> Iterator[_Records]:
    match stage:
        case stages.Read(origin=None):
            yield _Records(stage.source, None, np.sort(rows.positions))
        case stages.Read(origin=Stage(is_stream=False) as origin):
            yield from _records(origin, Rows.at(rows.positions))
        case stages.Read() | packing.Pack():
            through = object() if cause(stage) or reach(stage) else stage
            yield from (_Records(s, through, np.sort(rows.positions)) for s in _sources(stage))
        case stages.Union():
            for part, _, own in stage.divide(rows):
                yield from _records(part, own)
        case stages.Unary():
            yield from _records(stage.parent, stage.locate(rows).flat())
        case _:
            for parent in stage.parents:
                yield from _records(parent, rows)


def _meet(first: _Records, second: _Records) -> bool:
    if _identity(first.source) != _identity(second.source):
        return False
    if first.through is not second.through:
        return True
    overlap = _overlap(first.source)
    low = np.searchsorted(first.indices, second.indices - overlap, side="left")
    high = np.searchsorted(first.indices, second.indices + overlap, side="right")
    return bool((low < high).any())
