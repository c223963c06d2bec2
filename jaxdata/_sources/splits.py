"""tfds' split syntax, resolved to ranges of examples. It does not import tfds."""

import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdata._sources import messages

ShardLengths = Mapping[str, Sequence[int]]
"""For each split, the number of examples in each of its files."""

_BOUND = r"\s*(?:(-?[\d_.]+)(%|shard)?)?\s*"
_TERM = re.compile(rf"([\w-]+)(\[{_BOUND}(:{_BOUND})?\])?")


class Part(NamedTuple):
    """Examples `start` up to `stop` of one stored split."""

    split: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def resolve(spec: Any, splits: ShardLengths, dataset: str) -> list[Part]:
    """The examples that a string, or one of tfds' split objects, selects. None is empty."""
    if isinstance(spec, str):
        parts = [part for term in spec.split("+") for part in _parse(term.strip(), splits, dataset)]
    elif hasattr(spec, "to_absolute"):
        parts = _ask(spec, splits, dataset)
    else:
        raise TypeError(
            "split takes a string such as 'train[:80%]', a tfds split object, "
            f"a list or dict of these, or None. Got {spec!r}."
        )
    for split, start, stop in parts:
        if start > stop:
            raise ValueError(
                f"The split {spec!r} of {dataset} is reversed: it runs from example {start} of "
                f"{split!r} back to {stop}. Put the smaller bound first."
            )
    if not any(part.size for part in parts):
        sizes = ", ".join(f"{part.split!r} has {sum(splits[part.split])}" for part in parts)
        raise ValueError(
            f"The split {spec!r} of {dataset} selects no examples ({sizes}). Widen the slice."
        )
    return [part for part in parts if part.size]


def shards(part: Part, splits: ShardLengths) -> Iterator[tuple[int, int, int, int]]:
    """The number of each file that a part reaches, its start and stop there, and its length."""
    first = 0
    for number, length in enumerate(splits[part.split]):
        start, stop = max(part.start - first, 0), min(part.stop - first, length)
        if start < stop:
            yield number, start, stop, length
        first += length


def _ask(spec: Any, splits: ShardLengths, dataset: str) -> list[Part]:
    """Lets a `ReadInstruction`, an even split or a sum of them resolve itself."""
    sizes = {
        name: types.SimpleNamespace(num_examples=sum(lengths), shard_lengths=list(lengths))
        for name, lengths in splits.items()
    }
    try:
        ranges = [(str(each.splitname), each.from_, each.to) for each in spec.to_absolute(sizes)]
    except (AssertionError, ValueError) as error:
        raise ValueError(f"The split {spec!r} does not fit {dataset}: {error}") from None
    return [
        Part(name, int(start or 0), sum(splits[name]) if stop is None else int(stop))
        for name, start, stop in ranges
    ]


def _parse(term: str, splits: ShardLengths, dataset: str) -> list[Part]:
    if term == "all":
        return [Part(split, 0, sum(lengths)) for split, lengths in splits.items()]
    if term.startswith("all["):
        sliced = "+".join(split + term.removeprefix("all") for split in splits)
        raise ValueError(f"'all' cannot be sliced. Slice each split, as in {sliced!r}.")
    try:
        name, start, stop, unit = _bounds(term)
    except ValueError:
        raise ValueError(
            f"Cannot read the split {term!r}. Write it like 'train', 'train[:80%]', "
            "'train[100:200]', 'train[:2shard]' or 'train+test'. For several datasets, pass a list."
        ) from None
    if name not in splits:
        raise ValueError(messages.unknown("split", name, dataset, splits))
    lengths, total = splits[name], sum(splits[name])
    if unit == "shard":
        chosen = range(len(lengths))[start:stop]
        return [Part(name, sum(lengths[: chosen.start]), sum(lengths[: chosen.stop]))]
    if max(abs(start or 0), abs(stop or 0)) > (100 if unit else total):
        raise ValueError(
            f"The slice {term!r} reaches outside the {total} examples of {name!r} in "
            f"{dataset}. Keep its bounds within {'100%' if unit else total}."
        )
    if unit:
        start, stop = (None if at is None else round(at * total / 100) for at in (start, stop))
    chosen = range(total)[start:stop]
    return [Part(name, chosen.start, chosen.stop)]


def _bounds(term: str) -> tuple[str, Any, Any, str | None]:
    """The split, start, stop and unit. As in tfds, a unit on one bound holds for both."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError
    name, sliced, first, first_unit, colon, last, last_unit = match.groups()
    unit = first_unit or last_unit
    if last_unit not in (None, unit) or (sliced and not colon and unit != "shard"):
        raise ValueError
    number = float if unit == "%" else int
    start, stop = (None if text is None else number(text) for text in (first, last))
    if start is not None and not colon:  # One shard.
        stop = start + 1 or None
    return name, start, stop, unit
