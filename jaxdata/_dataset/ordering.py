"""The order verbs that take more than one stage, or more than a check of their arguments."""

import itertools
import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._dataset import copies, drift
from jaxdata._iterator import specs
from jaxdata._verbs import checks, hashing, mixture, stages, streams, survey
from jaxdata._verbs.stages import Stage

Bounds = tuple[int, int]


def repeat(stage: Stage, count: int | None) -> Stage:
    if stage.endless:
        return stages.Slice(stage, "take", stop=0) if count == 0 else stage
    if stage.length is None:
        return stages.Repeat(stage, count)
    if stage.length == 0 and count is None:
        raise ValueError(f"repeat() would never give an element. {_why_empty(stage)}")
    if count is not None and count * stage.length > checks.MOST_ELEMENTS:
        raise ValueError(f"repeat({count}) makes over 2**62 elements. Use repeat() for no end.")
    return stages.Repeat(stage, count)


def _why_empty(stage: Stage) -> str:
    empty = next(step for step in stage.walk() if step.length == 0)
    if isinstance(empty, stages.Batch):
        return (
            f"Batches of {empty.size} with drop_remainder=True leave nothing of "
            f"{empty.parent.length} elements. Use a smaller batch, or repeat before batch."
        )
    return f"The dataset is empty from {empty.describe()} on."


def shuffle(stage: Stage, size: int | None, seed: Any, reshuffle: bool) -> Stage:
    if size == 0:
        raise ValueError("buffer_size must be at least 1. For a seed, write shuffle(seed=0).")
    if not stage.is_stream:
        return stages.Shuffle(stage, checks.randomness(seed), reshuffle)
    if size is None:
        raise ValueError(
            "A stream is shuffled through a buffer, so pass its size, as in shuffle(10_000). "
            "To shuffle all of it, cache() first, or shuffle earlier in the chain."
        )
    return streams.Buffer(stage, size, checks.randomness(seed), reshuffle)


def mix(parts: Sequence[Stage], weights: Any, seed: Any, stops: bool) -> Stage:
    if not parts:
        raise ValueError("sample_from_datasets needs at least one Dataset.")
    scaled = checks.weights([1] * len(parts) if weights is None else weights, len(parts), "dataset")
    shares = tuple(float(f"{weight:.12g}") for weight in scaled / scaled.sum())
    return _checked(mixture.Mixture(tuple(parts), shares, checks.randomness(seed), stops))


def skip(stage: Stage, count: int | None, allow_overlap: bool) -> Stage:
    if count is None:
        return stages.Slice(stage, "take", stop=0)
    if count and not allow_overlap:
        stage = drift.Cut("skip", str(count)).checked(stage)
    return stages.Slice(stage, "skip", start=count)


def select(stage: Stage, indices: Any, allow_overlap: bool) -> Stage:
    chosen = checks.indices(indices, stage.length)
    if not allow_overlap:
        stage = drift.Cut("select", "indices").checked(stage)
    return stages.Select(stage, chosen)


def shard(stage: Stage, shards: int, index: int, allow_overlap: bool) -> Stage:
    if index >= shards:
        raise ValueError(f"index must be below num_shards, which is {shards}. Got {index}.")
    if shards > 1 and not allow_overlap:
        stage = drift.Cut("shard", f"{shards}, {index}").checked(stage)
    return stages.Slice(stage, "shard", start=index, step=shards)


def sample(stage: Stage, weights: Any, seed: Any) -> Stage:
    weights = checks.weights(weights, checks.finite(stage, "sample"), "element")
    moving = (s for s in stage.walk() if s.randomness and getattr(s, "reshuffle", True))
    if weights.min() < 1 and any(not isinstance(s, stages.Map) for s in moving):
        raise ValueError(
            "After an order that changes in every epoch, the weights would miss their elements. "
            "Sample first: ds.sample(weights) needs no shuffle."
        )
    shares = np.cumsum(weights)
    return stages.Sample(stage, shares / shares[-1], checks.randomness(seed))


def split(stage: Stage, fractions: Sequence[Any], seed: Any, allow_overlap: bool) -> list[Stage]:
    length = checks.finite(stage, "split")
    usable = all(isinstance(f, numbers.Real) and float(f) >= 0 for f in fractions)
    if not (usable and math.isclose(math.fsum(fractions), 1, abs_tol=1e-6)):
        raise ValueError(
            f"split takes fractions that sum to 1, as in split(0.8, 0.2). Got {tuple(fractions)}."
        )
    shuffles = [s for s in survey.reshuffles(stage) if isinstance(s, stages.Shuffle)]
    whole = survey.frozen(stage) if shuffles else stage
    if seed is not None:
        whole = stages.Shuffle(whole, checks.randomness(seed), False, hashing.SPLIT)
    ends = [min(round(total * length), length) for total in itertools.accumulate(fractions)]
    bounds = list(itertools.pairwise([0, *ends[:-1], length]))
    if not allow_overlap and sum(start < stop for start, stop in bounds) > 1:
        bounds = _kept_apart(whole, bounds, ", ".join(map(str, fractions)))
    parts = _parts(whole, bounds)
    for fraction, part in zip(fractions, parts, strict=True):
        if fraction and not part.length:
            warnings.warn(f"{fraction} of {length} elements is an empty part.", stacklevel=3)
    # The members are fixed, but a shuffled dataset's parts still change their order.
    return (
        [stages.Shuffle(part, shuffles[-1].random, True) for part in parts] if shuffles else parts
    )


def _parts(whole: Stage, bounds: Sequence[Bounds]) -> list[Stage]:
    return [stages.Slice(whole, "split", start, stop) for start, stop in bounds]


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
    mixing = stages.Shuffle | stages.Select | stages.Sample | mixture.Mixture | streams.Buffer
    reordered = any(isinstance(s, mixing) for s in stage.lineage())
    return not reordered and any(s.in_class_order for s in survey.sources(stage, cached=True))


def concatenate(first: Stage, second: Stage) -> Stage:
    if first.endless:
        raise ValueError("The first dataset never ends, so the second would never be reached.")
    parts = [
        part
        for stage in (first, second)
        for part in (stage.parts if isinstance(stage, stages.Concatenate) else [stage])
    ]
    return _checked(stages.Concatenate(tuple(parts)))


def _checked(joined: Stage) -> Stage:
    if specs.is_cheap(joined):
        specs.of(joined, False)  # Refuses parts that do not match.
    return joined
