"""Divides a recipe into parts that can be built apart, and that give its elements end to end."""

import collections
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._adapters.arrays import Range
from jaxdata._adapters.stream import LaneTurn
from jaxdata._adapters.transformed import transforms
from jaxdata._cache.fingerprint import Fingerprint
from jaxdata._elements import columns
from jaxdata._storage import files, paths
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
_MOST_RANGES = 256
_MOST_LISTED = 4096


class SavedPart(NamedTuple):
    key: str
    """It stands for what the part is made from, beyond the outline of its recipe."""
    stage: Stage
    shard: str | None = None


def divide(origin: Stage) -> tuple[Stage, list[SavedPart], SavedPart]:
    """By input shard where that changes no element, or else by position, or else not at all.

    Gives the recipe's outline, without the shards that the keys stand for, and its parts. Last
    comes all of it as one part, for when an inner Dataset turns out to draw.
    """
    steps = [origin]
    while _works_singly(steps[-1]):
        steps += steps[-1].parents
    root, indexed = steps[-1], next((step for step in steps if not step.is_stream), None)

    def between(bounds: Any) -> list[Stage]:
        assert indexed is not None
        slices = (recipes.between(indexed, *each) for each in itertools.pairwise(bounds))
        return [_over(origin, indexed, each) for each in slices]

    shards, stages, prints = root.by_file() or (), [], []
    names = [shard.name for shard in shards] or _listed(root) * any(step.nests for step in steps)
    decoders = [each.fingerprint() for each in transforms(getattr(root, "source", None))]
    if shards:
        prints = [shard.fingerprint() for shard in shards]
        stages = [_over(origin, root, Generate(shard)) for shard in shards if not decoders]
        # A stream needs no index, but one thread reads it.
        if indexed and (decoders or recipes.remotes(origin)):
            length, counts = root.length, [shard.count() or 0 for shard in shards]
            if sum(counts) == length:
                stages = between([0, *itertools.accumulate(counts)])
    elif names:
        stages, prints = between(range(len(names) + 1)), list(map(files.stamp, names))
    if stages and None not in prints:
        # A reader learns dtypes from all its files, so a new one may change the others' records.
        specs = jax.tree.leaves_with_path(shards[0].spec()) if shards else ()
        form = _key(repr([(at, s, columns.is_whole(s.dtype)) for at, s in specs]), decoders)
        keys, seen = [], collections.Counter[str]()
        for key in (_key(form, each) for each in prints):
            seen[key] += 1  # A file may be listed twice.
            keys.append(_key(key, seen[key]))
        outline = _over(origin, root, Read(Range(range(1), np.dtype(np.int64))))
        return outline, list(map(SavedPart, keys, stages, names)), SavedPart(_key(keys), origin)
    whole, length = SavedPart(_key(), origin), (indexed and indexed.length) or 0
    if length <= LEAST_ROWS or has_drawn_seed(origin):
        return origin, [whole], whole
    size = max(LEAST_ROWS, -(-length // _MOST_RANGES))
    stages = between(bounds := range(0, length + size, size))
    return origin, list(map(SavedPart, (_key(n, size) for n in bounds), stages)), whole


def _listed(root: Stage) -> list[str]:
    """The local files of `list_files`, unless they are so many as to be single examples."""
    is_list = isinstance(root, Read) and root.describe() == "list_files"
    names = root.source.columns().tolist() if is_list else []  # type: ignore[attr-defined]
    return [] if len(names) > _MOST_LISTED or any(map(paths.is_url, names)) else names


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
    fields = {"turn": LaneTurn(0, 2)} if isinstance(stage, IgnoreErrors) else {}
    return stage.with_parents((_over(stage.parents[0], base, other),), **fields)


def _key(*facts: Any) -> str:
    return Fingerprint().digest(facts)
