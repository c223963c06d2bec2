"""Shares a recipe's lanes out among the hosts, and joins their marks again for a state."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdata._device import hosts
from jaxdata._device.sharding import Target
from jaxdata._iterator import streams
from jaxdata._verbs import recipes
from jaxdata._verbs.route import Fetch, Route, Rows
from jaxdata._verbs.stage import Stage


def assigned(stage: Stage, target: Target) -> Stage:
    """The recipe, with only the lanes whose rows this host's devices hold.

    Where the host has to see whole batches, every host runs every lane.
    """
    base = streams.base_of(stage)
    if not (target.across_hosts and base.lane_count):
        return stage
    unended = streams.unended(stage)
    if len(recipes.batches(unended)) > 1 and not base.endless:
        return stage  # The size of the last batch of batches depends on all the lanes.
    inputs = Route.to(unended, Rows.at(np.zeros(1, np.int64))).inputs
    above, rows = next(each for each in inputs if isinstance(each, Fetch))
    if recipes.batches(above) or not (share := hosts.share(target.across_hosts, rows.shape)):
        return stage
    own = tuple(np.unique(rows.pick(share.mask).positions % base.lane_count).tolist())
    return recipes.rebuilt(stage, lambda step: {"own": own} if step is base else {})


def is_divided(stage: Stage) -> bool:
    """Whether each host makes only its own rows of a stream that was `assigned`."""
    return getattr(streams.base_of(stage), "own", None) is not None


def dividing(stage: Stage, target: Target) -> NamedSharding | None:
    """The sharding whose local rows a host makes. Without lanes, it has all those of a stream."""
    return target.across_hosts if is_divided(stage) or not stage.is_stream else None


def has_rows(job: streams.Job) -> bool:
    """Whether any of this host's lanes has a real row in a job's first element."""
    pulled: Any = streams.base_of(job.stage)
    return pulled.rows[0].has_rows(pulled.first)


def joined(where: Any, exchange: Callable[[Any], list[Any]]) -> Any:
    """Where all the lanes stand, from the JSON of where this host's do."""
    if where[0] is None:
        return where
    (position, places), ordinal = where
    own = [(lane, place) for lane, place in enumerate(places) if place is not False]
    found = dict(pair for pairs in reversed(exchange(own)) for pair in pairs)
    return [[position, [found[lane] for lane in range(len(places))]], ordinal]


def advice(stage: Stage, target: Target) -> str | None:
    """What to do if hosts each read the whole of a stream, or would."""
    several = jax.process_count() > 1
    if not stage.is_stream or is_divided(assigned(stage, target)):
        return None
    if not any(step.lane_count for step in stage.walk()):
        if not (several or target.is_spread):
            return None
        return (
            f"{'Every host reads' if several else 'With several hosts, each would read'} the "
            "whole stream. With batch(n, lanes=k), a host reads only what its own rows need."
        )
    if not several:
        return None
    return (
        "Every host runs all the lanes. For each to run only its own, split the rows among the "
        "hosts with prefetch_to_device(mesh), and put host maps and stream verbs before batch."
    )
