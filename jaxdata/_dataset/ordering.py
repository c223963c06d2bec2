"""The order verbs that take more than one stage, or more than a check of their arguments."""

import itertools
import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

from jaxdata._dataset import checks
from jaxdata._plan import hashing, mixture, stages, streams, survey
from jaxdata._plan.stages import Stage
from jaxdata._runtime import specs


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


def skip(stage: Stage, count: int | None) -> Stage:
    if count is None:
        return stages.Slice(stage, "take", stop=0)
    if count and any(survey.reshuffles(stage)):
        warnings.warn(
            "skip follows a shuffle that changes every epoch, so what it skips changes too, and "
            "take(n) and skip(n) will share examples. For train and validation sets, use "
            "split(0.8, 0.2, seed=0). To resume, use iterator(epoch, start).",
            stacklevel=3,
        )
    return stages.Slice(stage, "skip", start=count)


def select(stage: Stage, indices: Any) -> Stage:
    if any(survey.reshuffles(stage)):
        warnings.warn(
            "select follows a shuffle that changes every epoch, so the indices mean other examples "
            "each time. Select first and then shuffle, or use split.",
            stacklevel=3,
        )
    return stages.Select(stage, checks.indices(indices, stage.length))


def shard(stage: Stage, shards: int, index: int) -> Stage:
    if index >= shards:
        raise ValueError(f"index must be below num_shards, which is {shards}. Got {index}.")
    unseeded = (
        hasattr(s, "reshuffle") and s.randomness and not s.randomness.given for s in stage.walk()
    )
    if shards > 1 and any(unseeded):
        warnings.warn(
            "shard follows a shuffle with no seed. Each process would draw its own order, so "
            "their shards would overlap. Give shuffle a seed, or shard first.",
            stacklevel=3,
        )
    return stages.Slice(stage, "shard", start=index, step=shards)


def split(stage: Stage, fractions: Sequence[Any], seed: Any) -> list[Stage]:
    length = checks.finite(stage, "split")
    usable = all(isinstance(f, numbers.Real) and float(f) >= 0 for f in fractions)
    if not (usable and math.isclose(math.fsum(fractions), 1, abs_tol=1e-6)):
        raise ValueError(
            f"split takes fractions that sum to 1, as in split(0.8, 0.2). Got {tuple(fractions)}."
        )
    if any(isinstance(s, stages.Repeat) and s.count != 1 for s in stage.walk()):
        raise ValueError("After repeat, the parts would share examples. Split first, then repeat.")
    if any(isinstance(s, stages.Sample | mixture.Mixture) for s in stage.walk()):
        raise ValueError("After random draws, the parts would share examples. Split first.")
    shuffles = [s for s in survey.reshuffles(stage) if isinstance(s, stages.Shuffle)]
    whole = survey.frozen(stage) if shuffles else stage
    if seed is not None:
        whole = stages.Shuffle(whole, checks.randomness(seed), False, hashing.SPLIT)
    elif _in_class_order(stage):
        warnings.warn(
            "The examples are in class order, so split with no seed gives each part other classes. "
            "Pass seed=0.",
            stacklevel=3,
        )
    ends = [min(round(total * length), length) for total in itertools.accumulate(fractions)]
    bounds = itertools.pairwise([0, *ends[:-1], length])
    parts: list[Stage] = [stages.Slice(whole, "split", start, stop) for start, stop in bounds]
    for fraction, part in zip(fractions, parts, strict=True):
        if fraction and not part.length:
            warnings.warn(f"{fraction} of {length} elements is an empty part.", stacklevel=3)
    # The members are fixed, but a shuffled dataset's parts still change their order.
    return (
        [stages.Shuffle(part, shuffles[-1].random, True) for part in parts] if shuffles else parts
    )


def _in_class_order(stage: Stage) -> bool:
    reordered = any(isinstance(s, stages.Shuffle | stages.Select) for s in stage.lineage())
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
