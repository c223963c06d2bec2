"""An iterator's saved state. docs/reference/formats.md describes the format."""

import dataclasses
import functools
import itertools
import json
import re
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdata._iterator import addresses, lanes, record_digests, schedules, streams
from jaxdata._storage import faults
from jaxdata._verbs import recipes
from jaxdata._verbs.blocks import Inner
from jaxdata._verbs.stage import Stage

VERSION = 2
_FIELDS = {"version", "epoch", "position", "recipe", "seeds", "repeats", "cut", "stream", "check"}
# The words of a recipe's lines that follow from the amount of data.
_AMOUNTS = re.compile(r"(?<=^a stream of ).*|(?<= of )\d+|(?<=^split\[).*")
_REBUILD = "Build the Dataset as it was, or start afresh with iterator(epoch, start)."
_ACCEPT = "Restore the data, or go on with the new data by set_state(state, allow_changed=True)."
_DIGESTS: "weakref.WeakKeyDictionary[Inner, dict[str, Any]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Progress:
    """What has been delivered."""

    epoch: int
    position: int
    place: Any = None
    """Where a stream stood before the last element, or a function from a position to that."""
    cut: bool = False
    """Whether a stream's end made the last element short or padded."""
    records: list[record_digests.Digests] | None = None
    """Kept from the first state, since one may be taken at every step."""
    unchecked: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """A restored state's inner Datasets that only the replay may run, as below a generator."""

    def where(self) -> Any:
        return self.place(self.position - 1) if callable(self.place) else self.place


def encode(
    stage: Stage, progress: Progress, share: Callable[[int, Any], list[Any]] | None = None
) -> dict[str, Any]:
    """If the hosts each run their own lanes, `share` exchanges their marks at a position."""
    repeat = recipes.outermost_repeat(stage)
    cut = progress.cut
    if progress.position and not stage.is_stream:
        cut = recipes.is_cut(stage, progress.position - 1)
    if progress.records is None:
        progress.records = record_digests.of(stage, record_digests.RECORDS)
    where = json.loads(json.dumps(progress.where(), default=lambda inner: _of_inner(inner, stage)))
    if share and callable(progress.place):
        where = lanes.joined(where, functools.partial(share, progress.position))
    state = {
        "version": VERSION,
        "epoch": progress.epoch,
        "position": progress.position,
        "recipe": recipes.signature(stage, recipes.outermost_repeat(stage)),
        # As text, since many readers of JSON round integers of 64 bits.
        "seeds": [str(random.seed) for random in recipes.randomness(stage)],
        "repeats": repeat and repeat.count,
        "cut": cut,
        "stream": where,
        "records": [dict(each) for each in progress.records],
    }
    return {**state, "check": _checksum(state)}


def _of_inner(inner: Inner, recipe: Stage) -> dict[str, Any]:
    if inner not in _DIGESTS:
        _DIGESTS[inner] = {
            "at": addresses.address(inner.origin, recipe, _nests),
            "recipe": _order_of(inner.recipe),
            "records": record_digests.of(inner.recipe, record_digests.INNER_RECORDS),
        }
    return _DIGESTS[inner]


def _nests(stage: Stage) -> bool:
    return stage.nests


def _order_of(stage: Stage) -> str:
    seeds = [int(random.seed) for random in recipes.randomness(stage)]
    return record_digests.checksum([recipes.signature(stage), seeds])


def _checksum(state: Mapping[str, Any]) -> str:
    fields = {name: value for name, value in state.items() if name != "check"}
    # A checkpoint library may hand numbers back as arrays.
    text = json.dumps(fields, sort_keys=True, default=lambda value: value.tolist())
    return f"{zlib.crc32(text.encode()):08x}"


def decode(stage: Stage, state: Any, allow_changed: bool) -> tuple[Progress, list[int]]:
    """The progress and the seeds in a state, if it fits the recipe. It changes nothing."""
    state = _verified(state)
    seeds, recipe = [int(seed) for seed in state["seeds"]], stage
    if len(seeds) == len(recipes.randomness(recipe)):  # Lengths can depend on the seeds.
        saved_seeds = dict(zip(recipes.randomness(recipe), seeds, strict=True))
        stage = recipes.reseeded(recipe, saved_seeds.__getitem__)
    lines = recipes.signature(stage, recipes.outermost_repeat(stage))
    _check_lines(schedules.accepted(stage, state, lines), lines, allow_changed)
    taken: dict[Any, int] = {}
    for random, seed in zip(recipes.randomness(recipe), seeds, strict=True):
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
    repeat = recipes.outermost_repeat(stage)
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
    where = addresses.bare(state["stream"]) if allow_changed else state["stream"]
    progress = Progress(state["epoch"], state["position"], where, state["cut"])
    if state["version"] > 1 and not allow_changed:
        progress.unchecked = _check_data(stage, state)
    return progress, seeds


def _check_lines(saved: list[str], own: list[str], allow_changed: bool) -> None:
    verbs = differences(*([_AMOUNTS.sub("", line) for line in lines] for lines in (saved, own)))
    if (difference := differences(saved, own)) and (verbs or not allow_changed):
        raise ValueError(
            "The state is from another recipe: it has {} where this Dataset has {}. ".format(
                *(verbs if verbs and allow_changed else difference)
            )
            + (_REBUILD if verbs else f"The data has changed. {_ACCEPT}")
        )


def _check_data(stage: Stage, state: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """Returns the inner Datasets that it had to leave unchecked, by their `_ordinals`."""
    if change := record_digests.difference(state["records"], record_digests.RECORDS, lambda: stage):
        raise _changed_error(change)
    unchecked = {}
    with streams.context() as context:
        finder = addresses.Finder(context, stage, _nests)
        for saved in _inners(state["stream"]):
            if finder.must_wait(saved["at"]):
                unchecked[_ordinals(saved["at"])] = saved
            else:
                make = finder.maker(saved["at"])
                _check_inner(saved, make(), make)
    return unchecked


def check_replayed(
    stage: Stage, unchecked: dict[Any, dict[str, Any]], inner: Inner, make: Callable[[], Stage]
) -> None:
    if saved := unchecked.get(_ordinals(addresses.address(inner.origin, stage, _nests))):
        _check_inner(saved, inner.recipe, make)


def _ordinals(address: addresses.Address) -> tuple[Any, ...]:
    """An element's mark depends on where its block began, and its ordinal does not."""
    return tuple((number, epoch, ordinal) for number, epoch, (_, ordinal) in address)


def _check_inner(saved: dict[str, Any], inner: Stage, make: Callable[[], Stage]) -> None:
    where = f"in the inner Dataset of element {saved['at'][-1][2][1]}"
    if _order_of(inner) != saved["recipe"]:
        raise _changed_error(f"lengths, verbs or seeds differ, {where}")
    made = itertools.chain([inner], iter(make, None)).__next__
    if change := record_digests.difference(saved["records"], record_digests.INNER_RECORDS, made):
        raise _changed_error(f"{change}, {where}")


def _inners(mark: Any) -> Iterator[dict[str, Any]]:
    if isinstance(mark, dict):
        yield mark
    elif isinstance(mark, list):
        for each in mark:
            yield from _inners(each)


def _changed_error(change: str) -> ValueError:
    return faults.Changed(f"The data has changed since the state was saved: {change}. {_ACCEPT}")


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
        fields = _FIELDS if version == 1 else {*_FIELDS, "records"}
        if missing := sorted(fields - set(state)):
            problem = f"it lacks {missing}"
        elif extra := [name for name in state if name not in fields]:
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
