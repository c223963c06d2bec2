"""An iterator's saved state. docs/sharding-and-resume.md describes the format."""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdata._plan import order, survey
from jaxdata._plan.stages import Stage

VERSION = 1
_FIELDS = {"version", "epoch", "position", "recipe", "seeds", "repeats", "cut", "stream", "check"}


@dataclasses.dataclass
class Progress:
    """What has been delivered."""

    epoch: int
    position: int
    place: Any = None
    """Where a stream stood before the last element, or a function from a position to that."""
    cut: bool = False
    """Whether a stream's end made the last element short or padded."""

    def where(self) -> Any:
        return self.place(self.position - 1) if callable(self.place) else self.place


def encode(stage: Stage, progress: Progress) -> dict[str, Any]:
    repeat = order.outermost_repeat(stage)
    cut = progress.cut
    if progress.position and not stage.is_stream:
        cut = order.is_cut(stage, progress.position - 1)
    state = {
        "version": VERSION,
        "epoch": progress.epoch,
        "position": progress.position,
        "recipe": order.signature(stage, with_count=False),
        # As text, since many readers of JSON round integers of 64 bits.
        "seeds": [str(random.seed) for random in order.randomness(stage)],
        "repeats": repeat and repeat.count,
        "cut": cut,
        "stream": json.loads(json.dumps(progress.where())),
    }
    return {**state, "check": _checksum(state)}


def _checksum(state: Mapping[str, Any]) -> str:
    fields = {name: value for name, value in state.items() if name != "check"}
    # A checkpoint library may hand numbers back as arrays.
    text = json.dumps(fields, sort_keys=True, default=lambda value: value.tolist())
    return f"{zlib.crc32(text.encode()):08x}"


def decode(stage: Stage, state: Any) -> tuple[Progress, list[int]]:
    """The progress and the seeds in a state, if it fits the recipe. It changes nothing."""
    state = _verified(state)
    seeds, recipe = [int(seed) for seed in state["seeds"]], stage
    if len(seeds) == len(order.randomness(recipe)):  # Lengths can depend on the seeds.
        saved_seeds = dict(zip(order.randomness(recipe), seeds, strict=True))
        stage = survey.reseeded(recipe, saved_seeds.__getitem__)
    if difference := differences(state["recipe"], order.signature(stage, with_count=False)):
        saved, own = difference
        raise ValueError(
            f"The state is from another recipe: it has {saved} where this Dataset has {own}. "
            "Build the Dataset as it was, or start afresh with iterator(epoch, start)."
        )
    taken: dict[Any, int] = {}
    for random, seed in zip(order.randomness(recipe), seeds, strict=True):
        if taken.setdefault(random, seed) != seed and not random.given:
            raise ValueError(
                "The state is from another recipe: it has two seeds where this Dataset uses one "
                "random stage twice. Build the Dataset as it was."
            )
        if random.given and random.seed != seed:
            raise ValueError(
                f"The state has seed={seed} where this Dataset has seed={random.seed}. "
                "Use the same seed, or leave it out to take the state's."
            )
    repeat = order.outermost_repeat(stage)
    if repeat and state["cut"] and repeat.count != state["repeats"]:
        raise ValueError(
            f"The state was saved after the short or padded last batch of "
            f"repeat({state['repeats']}), so it cannot go on under repeat({repeat.count}). "
            "Keep the count, or resume from an earlier state."
        )
    if stage.length is not None and state["position"] > stage.length:
        raise ValueError(
            f"The state is at position {state['position']}, but this Dataset has only "
            f"{stage.length} elements. Repeat it at least {state['repeats'] or 'as many'} times."
        )
    return Progress(state["epoch"], state["position"], state["stream"], state["cut"]), seeds


def _verified(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        hint = " Parse it with json.loads first." if isinstance(state, str | bytes) else ""
        raise TypeError(f"A state is the dict from get_state(). Got {type(state).__name__}.{hint}")
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The state has format version {version}, and this jaxdata reads up to {VERSION}. "
            "Upgrade jaxdata."
        )
    problem = "its checksum does not match its fields"
    try:
        if missing := sorted(_FIELDS - set(state)):
            problem = f"it lacks {missing}"
        elif extra := [name for name in state if name not in _FIELDS]:
            problem = f"it has the unknown fields {extra}"
        elif _checksum(state) == state["check"]:
            return json.loads(json.dumps(dict(state), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError):
        problem = "it holds something that is not JSON"
    raise ValueError(f"The state is damaged: {problem}. Pass what get_state() returned, unchanged.")


def differences(first: Sequence[str], second: Sequence[str]) -> tuple[str, str] | None:
    """The first pair of lines that differ."""
    pairs = itertools.zip_longest(first, second, fillvalue="nothing more")
    return next(((a, b) for a, b in pairs if a != b), None)
