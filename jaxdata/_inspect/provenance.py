"""Which records a batch holds, and what they were before augmentation."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._iterator import fetch
from jaxdata._verbs.batch import Batch
from jaxdata._verbs.bucket import Buckets
from jaxdata._verbs.concatenate import Union
from jaxdata._verbs.map import Map
from jaxdata._verbs.pack import Pack
from jaxdata._verbs.read import Read
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage, Unary
from jaxdata._verbs.unbatch import Unbatch
from jaxdata._verbs.zip import Zip
from jaxdata.source import Source


class Record(NamedTuple):
    source: Source
    number: int


class Visit(NamedTuple):
    stage: Stage
    row: Rows
    """One row, with one axis."""


def batch_axes(stage: Stage) -> int:
    """How many leading axes the recipe's own batching gives each field."""
    if isinstance(stage, Read) and stage.origin:
        return batch_axes(stage.origin)
    above = batch_axes(stage.parents[0]) if stage.parents else 0
    adds = isinstance(stage, Batch | Buckets)
    return max(above + adds - isinstance(stage, Unbatch), 0)


def trail(stage: Stage, epoch: int, step: int, place: tuple[int, ...]) -> list[Visit]:
    """The stages that the example at `place` in a batch came through, from the last.

    Of a `zip` it follows the first part. It ends where examples cannot be told apart.
    """
    visits, row, place_left = [], Rows.at(np.array([step]), epoch), list(place)
    while not stage.is_stream:
        visits.append(Visit(stage, row))
        if isinstance(stage, Read) and stage.origin and not stage.origin.is_stream:
            stage, row = stage.origin, Rows.at(row.positions)
        elif isinstance(stage, Batch):
            row = stage.locate(row).pick((slice(None), place_left.pop(0)))
            stage = stage.parent
        elif isinstance(stage, Union):
            stage, _, row = next(stage.divide(row))
        elif isinstance(stage, Zip):
            stage = stage.parts[0]
        elif isinstance(stage, Unary) and not isinstance(stage, Pack):
            row, stage = stage.locate(row), stage.parent
        else:
            break
    return visits


def record(visits: list[Visit]) -> Record | None:
    if visits and isinstance(visits[-1].stage, Read):
        return Record(visits[-1].stage.source, int(visits[-1].row.positions[0]))
    return None


def is_padding(visits: list[Visit]) -> bool:
    return any(not visit.row.live[0] for visit in visits)


def earlier_forms(visits: list[Visit]) -> Iterator[Tree]:
    """The example with nothing random done to it: first as the host made it, then after each
    device map. There is none if it is delivered as the host made it."""
    plain: list[Visit] = []
    for visit in reversed(visits):
        if _is_map(visit, random=True) or batch_axes(visit.stage):
            break
        plain.append(visit)
    hosted = next((i for i, visit in enumerate(plain) if _is_map(visit, host=False)), len(plain))
    if not plain or not any(isinstance(v.stage, Map) for v in visits[: len(visits) - hosted]):
        return
    for stage, row in [plain[hosted - 1], *filter(_is_map, plain[hosted:])]:
        yield columns.row(fetch.Fetcher.inline().submit(stage, row, 0).result(), 0)


def _is_map(visit: Visit, *, host: bool | None = None, random: bool = False) -> bool:
    stage = visit.stage
    if not isinstance(stage, Map):
        return False
    return host in (None, stage.on_host) and (stage.random is not None or not random)
