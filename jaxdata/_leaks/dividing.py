"""The verbs that divide a dataset by position, with the checks that keep their parts apart."""

import itertools
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata._leaks import copies, drift
from jaxdata._verbs import checks, hashing, recipes
from jaxdata._verbs.mixture import Mixture
from jaxdata._verbs.repeat import Repeat
from jaxdata._verbs.sample import Sample
from jaxdata._verbs.select import Select
from jaxdata._verbs.shuffle import BufferedShuffle, Shuffle
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage

Bounds = tuple[int, int]


def skip(stage: Stage, count: int | None, allow_overlap: bool) -> Stage:
    if count is None:
        return Slice(stage, "take", stop=0)
    if count and not allow_overlap:
        stage = drift.Cut("skip", str(count)).checked(stage)
    return Slice(stage, "skip", start=count)


def select(stage: Stage, indices: Any, allow_overlap: bool) -> Stage:
    chosen = checks.indices(indices, stage.length)
    if not allow_overlap:
        stage = drift.Cut("select", "indices").checked(stage)
    return Select(stage, chosen)


def shard(stage: Stage, shards: int, index: int, allow_overlap: bool) -> Stage:
    if index >= shards:
        raise ValueError(f"index must be below num_shards, which is {shards}. Got {index}.")
    if shards > 1 and not allow_overlap:
        stage = drift.Cut("shard", f"{shards}, {index}").checked(stage)
    return Slice(stage, "shard", start=index, step=shards)


def split(stage: Stage, fractions: Sequence[Any], seed: Any, allow_overlap: bool) -> list[Stage]:
    length = checks.finite(stage, "split")
    usable = all(isinstance(f, numbers.Real) and float(f) >= 0 for f in fractions)
    if not (usable and math.isclose(math.fsum(fractions), 1, abs_tol=1e-6)):
        raise ValueError(
            f"split takes fractions that sum to 1, as in split(0.8, 0.2). Got {tuple(fractions)}."
        )
    shuffles, whole = list(_reshuffles(stage)), stage
    if shuffles:  # Each is held at one order. Random maps still draw afresh.
        whole = recipes.rebuilt(
            stage, lambda s: {"reshuffle": False} if hasattr(s, "reshuffle") else {}
        )
    if seed is not None:
        whole = Shuffle(whole, checks.randomness(seed), False, hashing.SPLIT)
    ends = [min(round(total * length), length) for total in itertools.accumulate(fractions)]
    bounds = list(itertools.pairwise([0, *ends[:-1], length]))
    if not allow_overlap and sum(start < stop for start, stop in bounds) > 1:
        bounds = _kept_apart(whole, bounds, ", ".join(map(str, fractions)))
    parts = _parts(whole, bounds)
    for fraction, part in zip(fractions, parts, strict=True):
        if fraction and not part.length:
            warnings.warn(f"{fraction} of {length} elements is an empty part.", stacklevel=3)
    # The members are fixed, but a shuffled dataset's parts still change their order.
    return [Shuffle(part, shuffles[-1].random, True) for part in parts] if shuffles else parts


def _reshuffles(stage: Stage) -> Iterator[Shuffle]:
    """The shuffles that change which example a position holds, looking up as far as a repeat."""
    if isinstance(stage, Shuffle) and stage.reshuffle and stage.rounds is None:
        yield stage
    for parent in () if isinstance(stage, Repeat) else stage.parents:
        yield from _reshuffles(parent)


def _parts(whole: Stage, bounds: Sequence[Bounds]) -> list[Stage]:
    return [Slice(whole, "split", start, stop) for start, stop in bounds]


def _kept_apart(whole: Stage, bounds: list[Bounds], fractions: str) -> list[Bounds]:
    """The bounds of parts that share nothing, with gaps where neighbouring windows would."""
    reach = copies.reach(whole)
    # Only a split in order, and so with no seed, keeps windows apart.
    arguments = fractions if reach else f"{fractions}, seed=0"
    drift.Cut("split", arguments).checked(whole)
    if _in_class_order(whole):
        raise ValueError(
            "The examples are in class order, so split with no seed gives each part other classes. "
            f"Write ds.split({fractions}, seed=0). To hold out whole classes, use take and skip."
        )
    if 0 < reach < math.inf:
        bounds = _with_gaps(whole, bounds, int(reach))
    if (cause := copies.cause(whole)) and copies.may_share(_parts(whole, bounds)):
        raise ValueError(
            f"After {cause}, the parts of a split could overlap, and share examples. Split first"
            f"{', with no seed' * bool(reach)}: parts = ds.split({arguments}), and then shuffle, "
            "repeat or oversample one part. To keep the chain as it is, pass allow_overlap=True."
        )
    return bounds


def _with_gaps(whole: Stage, bounds: list[Bounds], gap: int) -> list[Bounds]:
    kept = []
    for start, stop in bounds:
        edge = _parts(whole, [(max(start - gap, 0), start), (start, min(start + gap, stop))])
        if 0 < start < stop and copies.may_share(edge):
            if stop - start <= gap:
                raise ValueError(
                    f"A part of the split has {stop - start} elements, and the windows of its "
                    f"first {gap} overlap the part before. Give it a larger fraction, or use "
                    "shorter windows. To let the parts share rows, pass allow_overlap=True."
                )
            start += gap
        kept.append((start, stop))
    return kept


def _in_class_order(stage: Stage) -> bool:
    mixing = Shuffle | Select | Sample | Mixture | BufferedShuffle
    reordered = any(isinstance(s, mixing) for s in stage.lineage())
    return not reordered and any(s.in_class_order for s in recipes.sources(stage, cached=True))
