"""tfds' split syntax, resolved to ranges of examples. It does not import tfds."""

import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdata._sources import messages

ShardLengths = Mapping[str, Sequence[int]]
"""For each split, the number of examples in each of its files."""

_TERM = re.compile(r"([\w-]+)(?:\[(.*)\])?")
_BOUND = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?")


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
        terms = [term.strip() for term in spec.split("+")]
        parts = [part for term in terms for part in _parse(term, splits, dataset)]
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
        ranges = spec.to_absolute(sizes)
    except (AssertionError, ValueError) as error:
        raise ValueError(f"The split {spec!r} does not fit {dataset}: {error}") from None
    return [
        Part(
            str(found.splitname),
            int(found.from_ or 0),
            sizes[found.splitname].num_examples if found.to is None else int(found.to),
        )
        for found in ranges
    ]


def _parse(term: str, splits: ShardLengths, dataset: str) -> list[Part]:
    match = _TERM.fullmatch(term)
    if not match:
        raise _malformed(term)
    name, selector = match.groups()
    if name == "all":
        if selector is not None:
            sliced = "+".join(f"{split}[{selector}]" for split in splits)
            raise ValueError(f"'all' cannot be sliced. Slice each split, as in {sliced!r}.")
        return [Part(split, 0, sum(lengths)) for split, lengths in splits.items()]
    if name not in splits:
        raise ValueError(messages.unknown("split", name, dataset, splits))
    lengths = splits[name]
    total = sum(lengths)
    start, stop, unit = _bounds(term, ":" if selector is None else selector)
    if unit == "shard":
        chosen = range(len(lengths))[start:stop]
        return [Part(name, sum(lengths[: chosen.start]), sum(lengths[: chosen.stop]))]

    def position(bound: float | None, default: int) -> int:
        if bound is None:
            return default
        if abs(bound) > (100 if unit else total):
            raise ValueError(
                f"The slice {term!r} reaches outside the {total} examples of {name!r} in "
                f"{dataset}. Keep its bounds within {'100%' if unit else total}."
            )
        index = round(bound * total / 100) if unit else int(bound)
        return index + total if index < 0 else index

    return [Part(name, position(start, 0), position(stop, total))]


def _bounds(term: str, selector: str) -> tuple[Any, Any, str | None]:
    """Start, stop and unit. As in tfds, a unit on one bound holds for both."""
    texts = selector.split(":")
    found = [match for text in texts if (match := _BOUND.fullmatch(text.strip()))]
    units = {match[2] for match in found if match[2]}
    if len(found) != len(texts) or len(units) > 1:
        raise _malformed(term)
    unit = units.pop() if units else None
    number = float if unit == "%" else int
    try:
        bounds: list[Any] = [None if match[1] is None else number(match[1]) for match in found]
    except ValueError:
        raise _malformed(term) from None
    if len(bounds) == 1 and unit == "shard":
        return bounds[0], bounds[0] + 1 or None, unit
    if len(bounds) != 2:
        raise _malformed(term)
    return bounds[0], bounds[1], unit


def _malformed(term: str) -> ValueError:
    return ValueError(
        f"Cannot read the split {term!r}. Write it like 'train', 'train[:80%]', 'train[100:200]', "
        "'train[:2shard]' or 'train+test'. For several datasets, pass a list."
    )
