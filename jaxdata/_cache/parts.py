"""Divides a recipe into parts that can be built apart, and that give its elements end to end."""

import collections
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._adapters.arrays import Range
from jaxdata._adapters.stream import FileStream, Turn
from jaxdata._cache.digests import Digests
from jaxdata._elements import columns
from jaxdata._verbs import recipes
from jaxdata._verbs.enumerate import Enumerate
from jaxdata._verbs.filter import Filter
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.ignore_errors import IgnoreErrors
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Elementwise, Stage
from jaxdata._verbs.unbatch import Unbatch

LEAST_ROWS = 1 << 16
_MOST_RANGES = 1024


class SavedPart(NamedTuple):
    key: str
    """It stands for what the part is made from, beyond the `outline` of its division."""
    stage: Stage
    shard: FileStream | None = None


class Division(NamedTuple):
    outline: Stage
    """The recipe, without the shards that the keys stand for."""
    parts: list[SavedPart]
    whole: SavedPart
    """All as one part, for when an inner Dataset turns out to draw."""


def divide(origin: Stage) -> Division:
    """By input shard where that changes no element, or else by position, or else not at all."""
    base = origin
    while _works_singly(base):
        (base,) = base.parents
    shards = base.by_file()
    if shards and None not in (prints := [shard.fingerprint() for shard in shards]):
        # A reader learns dtypes from all its files, so a new one may change the others' records.
        specs = jax.tree.leaves_with_path(shards[0].spec())
        spec = repr([(path, each, columns.is_whole(each.dtype)) for path, each in specs])
        parts, seen = [], collections.Counter[str]()
        for shard, known in zip(shards, prints, strict=True):
            seen[key := _key(spec, known)] += 1  # A file may be listed twice.
            parts.append(
                SavedPart(_key(key, seen[key]), _over(origin, base, Generate(shard)), shard)
            )
        outline = _over(origin, base, Read(Range(range(1), np.dtype(np.int64))))
        return Division(outline, parts, SavedPart(_key([part.key for part in parts]), origin))
    whole, base = SavedPart(_key(), origin), base if origin.is_stream else origin
    if base.is_stream or (length := base.length or 0) <= LEAST_ROWS or has_drawn_seed(origin):
        return Division(origin, [whole], whole)
    size = max(LEAST_ROWS, -(-length // _MOST_RANGES))
    parts = [
        SavedPart(
            _key(start, size), _over(origin, base, recipes.between(base, start, start + size))
        )
        for start in range(0, length, size)
    ]
    return Division(origin, parts, whole)


def has_drawn_seed(stage: Stage) -> bool:
    """That of an interleave counts only if an inner Dataset uses it."""
    steps = (step for step in stage.lineage() if not isinstance(step, Interleave))
    return any(step.randomness and not step.randomness.given for step in steps)


def _works_singly(step: Stage) -> bool:
    """Whether what it makes of an element depends on neither its position nor other elements."""
    if isinstance(step, Elementwise):
        return not (step.randomness or isinstance(step, Enumerate))
    if isinstance(step, Interleave):
        return step.cycle == 1
    return not step.stops if isinstance(step, Filter) else isinstance(step, Unbatch | IgnoreErrors)


def _over(stage: Stage, base: Stage, other: Stage) -> Stage:
    if stage is base:
        return other
    # As for one of several lanes, it is no error if all of a part's elements fail.
    fields = stage.lane_fields(Turn(0, 2)) if isinstance(stage, IgnoreErrors) else {}
    return stage.with_parents((_over(stage.parents[0], base, other),), **fields)


def _key(*facts: Any) -> str:
    return Digests().digest(facts)
