"""Lets a state go on under a schedule that differs only in what is still to come."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdata._iterator import streams
from jaxdata._verbs import recipes
from jaxdata._verbs.stage import FenceError, Sequential, Stage, Unary


def accepted(stage: Stage, state: dict[str, Any], own: list[str]) -> list[str]:
    """The state's lines, with the recipe's `own` wherever it has not yet met the difference."""
    lines, fences = list(state["recipe"]), dict[Stage, int]()
    for number, (saved, line) in enumerate(zip(state["recipe"], own, strict=False)):
        for step in stage.walk() if saved != line else ():
            shared = step.common_start(saved, state["epoch"]) if step.signature() == line else None
            if shared is not None:
                lines[number], fences[step] = line, min(shared, fences.get(step, shared))
    unsure = {}
    for step, used, lanes, can_replay in _uses(stage, state["position"]) if fences else ():
        if step in fences and used > -(-fences[step] // lanes):
            if not can_replay:
                raise _late_error(fences[step])
            unsure[step] = fences[step]
    if unsure and lines == own:
        _replay(stage, state, unsure)
    return lines


def _uses(
    stage: Stage, count: float, lanes: int = 1, can_replay: bool = False, last: bool = True
) -> Iterator[tuple[Stage, float, int, bool]]:
    """For each stage, at most how many of its elements the first `count` of the recipe come from.

    Where a stream hides that, its last element needs the latest of them, so a replay can tell.
    """
    yield stage, count, lanes, can_replay
    count = count if stage.length is None else min(count, stage.length)
    hides = isinstance(stage, Sequential) and not stage.nests
    last &= isinstance(stage, Unary) and bool(stage.in_order or hides or stage.lane_count)
    lanes, can_replay = lanes * (stage.lane_count or 1), last and (can_replay or hides)
    if count in (0, math.inf):
        counts: Sequence[float] = [count] * len(stage.parents)
    else:
        counts = [-(-count // stage.lane_count)] if stage.lane_count else stage.uses(int(count))
    for parent, used in zip(stage.parents, counts, strict=True):
        yield from _uses(parent, used, lanes, can_replay, last)


def _replay(stage: Stage, state: dict[str, Any], fences: dict[Stage, int]) -> None:
    """Pulls what the last element was made from, with each stage fenced where it differs."""
    fenced = recipes.rebuilt(stage, lambda step: {"fence": fences[step]} if step in fences else {})
    with streams.context() as context:
        mark = state["position"] - 1, state["stream"]
        try:
            next(streams.pulled_jobs(context.at(state["epoch"]), fenced, mark, lambda: 1), None)
        except FenceError as error:
            raise _late_error(error.args[0]) from None


def _late_error(position: int) -> ValueError:
    return ValueError(
        f"The state is from another schedule of weights: the two part at position {position} of "
        "the mixture, and it may have drawn beyond that. Change only the weights that are still "
        "to come. Positions count the mixture's elements, and not batches. After epoch 0, a change "
        "among parts that end redraws up to 1,023 elements before it, so put it that far ahead."
    )
