"""`sample_from_datasets`. Any position of indexed parts is found without going through the others.

Each run of 1,024 positions holds every part in proportion to its weight, in a random order.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxdata._threads.memo import cached_property
from jaxdata._threads.stats import Stats
from jaxdata._verbs import checks, hashing
from jaxdata._verbs.blocks import BLOCK_ROWS, Block, Context, Mark, Marks, weave
from jaxdata._verbs.concatenate import Union
from jaxdata._verbs.executor import Request
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import FenceError, Randomness, Rounds, Stage

_RUN = 1024
_SHUFFLED_TOGETHER = 1 << 20
_TALLIED = 1 << 16

Weights = tuple[float, ...]


def mix(parts: Sequence[Stage], weights: Any, seed: Any, stops: bool) -> Stage:
    if not parts:
        raise ValueError("sample_from_datasets needs at least one Dataset.")
    given = weights if isinstance(weights, Mapping) else {0: weights}
    schedule = {_position(key): _shares(each, len(parts)) for key, each in given.items()}
    if 0 not in schedule or len(schedule) < len(given):
        raise ValueError(
            "A schedule of weights starts at position 0 and names each position once, as in "
            f"{{0: [9, 1], 50_000: [1, 1]}}. Got the positions {list(given)}."
        )
    ordered = sorted(schedule.items())
    changes = tuple(new for old, new in itertools.pairwise(ordered) if new[1] != old[1])
    return Mixture(tuple(parts), schedule[0], checks.randomness(seed), stops, changes)


def _position(key: Any) -> int:
    """The keys of YAML and JSON are text."""
    number = int(key) if isinstance(key, str) and re.fullmatch(r"\d+(_\d+)*", key) else key
    return checks.integer(number, "A position in a schedule of weights", 0)


def _shares(weights: Any, count: int) -> Weights:
    scaled = checks.weights([1] * count if weights is None else weights, count, "dataset")
    return tuple(float(f"{weight:.12g}") for weight in scaled / scaled.sum())


class Phase(NamedTuple):
    """Positions from `start` up to `stop`, where a part runs out or the weights change."""

    start: int
    stop: int | None
    length: int | None
    """What it would be if the weights stayed, so that a change moves nothing before it."""
    used: tuple[int, ...]
    weights: tuple[Fraction, ...]

    def counts(self, draws: int) -> list[int]:
        """How far each part has got after so many draws. No count ever falls."""
        counts, total = [], sum(self.weights)
        for used, weight in zip(self.used, self.weights, strict=True):
            own = round(draws * weight / total) if weight else 0
            counts.append(used + own)
            draws, total = draws - own, total - weight
        return counts

    def run(self, first: int, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each part has got before the run at position `first`, and that run's parts."""
        draws = first - self.start
        size = _RUN if self.length is None else min(_RUN, self.length - draws)
        before = np.array(self.counts(draws))
        counts = self.counts(draws + size) - before
        order = hashing.permute(np.arange(size), size, key)
        return before, np.repeat(np.arange(len(counts)), counts)[order]


class Mixture(Union):
    weights: Weights
    random: Randomness
    stops: bool
    """Whether it ends as soon as one part does."""
    changes: tuple[tuple[int, Weights], ...] = ()
    """Later weights, each with the position from which they hold. It counts all lanes."""
    fence: int | None = dataclasses.field(default=None, compare=False)
    tag: object = dataclasses.field(default_factory=object, compare=False)
    """What its copies share, so that they count together."""

    def describe(self) -> str:
        schedule = {position: list(each) for position, each in ((0, self.weights), *self.changes)}
        weights = schedule if self.changes else schedule[0]
        return f"sample_from_datasets(weights={weights}, {self.random})"

    def signature(self) -> str:
        then = f" then {json.dumps(self.changes)}" if self.changes else ""
        return f"sample_from_datasets({list(self.weights)}, stops={self.stops}){then}"

    def common_start(self, line: str, epoch: int) -> int | None:
        (first, _, later), own = line.partition(" then "), self.signature().partition(" then ")[0]
        if first != own:
            return None
        saved = {(position, tuple(weights)) for position, weights in json.loads(later or "[]")}
        position, _ = min(saved.symmetric_difference(self.changes))
        if not (epoch and self._pins_cuts):
            return position
        start = max((phase.start for phase in self.phases if phase.start < position), default=0)
        return position - (position - start) % _RUN

    def uses(self, count: int) -> Sequence[float]:
        if self.is_stream:
            return super().uses(count)
        phase = next(phase for phase in reversed(self.phases) if phase.start < count)
        draws = count - phase.start + (phase.start - count) % _RUN
        return [min(used + _RUN * len(self.changes), count) for used in phase.counts(draws)]

    @property
    def counters(self) -> list[tuple[object, str]]:
        return [(self.tag, f"part_{number}") for number in range(len(self.parts))]

    def _tally(self, owners: np.ndarray) -> dict[Any, int]:
        counts = np.bincount(owners, minlength=len(self.parts)).tolist()
        return dict(zip(self.counters, counts, strict=True))

    def tally(self, rows: Rows) -> dict[Any, int]:
        return self._tally(self.owners(rows)[0])

    def tally_stream(self, stats: Stats, start: int, stop: int, epoch: int) -> dict[Any, int]:
        ends = dict(stats.ends.get(self.tag, {}))
        counts = collections.Counter[Any](dict.fromkeys(self.counters, 0))
        while start < stop:
            ended = [part for part, position in ends.items() if position <= start]
            until = min([stop, start + _TALLIED, *(end for end in ends.values() if end > start)])
            owners = self._drawn(start, ended, epoch, until - start)
            if not len(owners) or (self.stops and ended):
                break
            counts.update(self._tally(owners))
            start += len(owners)
        return counts

    def _at(self, position: int) -> tuple[Weights, int | None]:
        """The weights at one of its own positions, and where they next change."""
        passed = bisect.bisect_right(
            self.changes, position * self.turn.of, key=lambda each: each[0]
        )
        until = -(-self.changes[passed][0] // self.turn.of) if passed < len(self.changes) else None
        return self.changes[passed - 1][1] if passed else self.weights, until

    @property
    def phases(self) -> list[Phase]:
        return self._phases_in(0)

    def _phases_in(self, epoch: int) -> list[Phase]:
        """Only their `used` depends on the epoch."""
        epoch = epoch if self.changes and not self._pins_cuts else 0
        return self.memo.get((self.random.seed, epoch), lambda: list(self._divided(epoch)))

    @cached_property
    def _pins_cuts(self) -> bool:
        """Whether a run in which the weights change is drawn as in epoch 0, to keep one length."""
        return not self.is_stream and any(part.length is not None for part in self.parts)

    def _divided(self, epoch: int) -> Iterator[Phase]:
        lengths = [part.length for part in self.parts]
        start, used = 0, (0,) * len(lengths)
        while True:
            shares, until = self._at(start)
            left = [None if n is None else n - u for n, u in zip(lengths, used, strict=True)]
            pairs = list(zip(shares, left, strict=True))
            weights = tuple(Fraction(0 if rest == 0 else weight) for weight, rest in pairs)
            if self.stops and any(w and rest == 0 for w, rest in pairs):
                return
            if not any(weights):
                self._check_end(start, [rest != 0 for rest in left])
                return
            phase = Phase(start, None, None, used, weights)

            def overdrawn(draws: int, phase: Phase = phase) -> bool:
                counts = zip(phase.counts(draws), lengths, strict=True)
                return any(n is not None and count > n for count, n in counts)

            if overdrawn(2**62):
                length = bisect.bisect_left(range(2**62), True, key=overdrawn) - 1
                phase = phase._replace(stop=start + length, length=length)
            if until is not None and (phase.stop is None or until < phase.stop):
                phase = phase._replace(stop=until)
                first = until - (until - start) % _RUN
                before, drawn = phase.run(first, self._keys(np.uint64(epoch), first))
                counts = before + np.bincount(drawn[: until - first], minlength=len(before))
                used = tuple(counts.tolist())
            elif phase.length is not None:
                used = tuple(phase.counts(phase.length))
            yield phase
            if phase.stop is None:
                return
            start = phase.stop

    def _check_end(self, position: int, remain: Sequence[bool]) -> None:
        """All that has a weight has run out. That must not hide what is still to come."""
        position *= self.turn.of
        for start, weights in self.changes:
            if start > position and any(itertools.compress(weights, remain)):
                raise ValueError(
                    f"The datasets that have a weight run out at position {position} of "
                    f"sample_from_datasets, before the weights of position {start} begin. "
                    "Repeat them, or change the weights sooner."
                )

    def _keys(self, epochs: Any, runs: Any) -> np.ndarray:
        return hashing.fold(hashing.MIX, self.random.seed, epochs, runs)

    def count_elements(self) -> int | None:
        return self.phases[-1].stop if self.phases else 0

    def never_ends(self) -> bool:
        schedule = [self.weights, *(weights for _, weights in self.changes)]
        endless = [part.endless for part in self.parts]
        if not self.stops:
            return any(itertools.compress(endless, schedule[-1]))
        drawn = [all(itertools.compress(endless, weights)) for weights in schedule]
        # A part with an end may last for as long as it has a weight.
        return all(drawn) or (drawn[-1] and not self.is_stream and self.length is None)

    @property
    def rounds(self) -> Rounds | None:
        return Rounds(_SHUFFLED_TOGETHER) if self.length is None else None

    def owners(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        phases = self.phases
        starts = np.array([phase.start for phase in phases])
        numbers = np.searchsorted(starts, rows.positions, side="right") - 1
        within = (rows.positions - starts[numbers]) % _RUN
        runs, epochs = rows.positions - within, hashing.collapse(rows.epochs)
        if self.changes and self._pins_cuts:
            cuts = [p.stop if p.stop and p.stop - p.start != p.length else 2**62 for p in phases]
            epochs = np.where(runs + _RUN > np.array(cuts)[numbers], np.uint64(0), epochs)
        keys = self._keys(epochs, runs)
        owners, positions = np.empty_like(within), np.empty_like(within)
        for key in np.unique(keys):
            same = keys == key
            phase = self._phases_in(int(rows.epochs[same][0]))[numbers[same][0]]
            before, drawn = phase.run(int(runs[same][0]), key)
            counts = np.bincount(drawn, minlength=len(before))
            # Each part is still read in its own order.
            ranks = np.argsort(np.argsort(drawn, kind="stable"))
            own = ranks + (before - np.cumsum(counts) + counts)[drawn]
            owners[same], positions[same] = drawn[within[same]], own[within[same]]
        return owners, positions

    def fetch(self, request: Request) -> Future:
        position = int(request.rows.positions.max())
        if self.fence is not None and position * self.turn.of >= self.fence:
            return request.finish(functools.partial(self._room, position))
        now = next(phase for phase in reversed(self.phases) if phase.start <= position)
        for part, weight in enumerate(self._at(position)[0]):
            if weight and not now.weights[part]:
                request.threads.once((self, part), functools.partial(_warn_of_end, part))
        return super().fetch(request)

    def _room(self, position: int) -> int:
        """How many elements there are from here to the `fence`. It raises at the fence."""
        fence = checks.MOST_ELEMENTS if self.fence is None else -(-self.fence // self.turn.of)
        if position >= fence:
            raise FenceError(self.fence)
        return fence - position

    def _drawn(self, position: int, ended: Collection[int], epoch: int, most: int) -> np.ndarray:
        """The parts of a stream's next elements. To find that one has ended takes a draw too."""
        weights, until = self._at(position)
        live = [number for number, weight in enumerate(weights) if weight and number not in ended]
        count = most if until is None else min(most, until - position)
        steps = position + len(ended) + np.arange(count if live else 0)
        draws = hashing.fractions(hashing.MIX, self.random.seed, epoch, steps)
        shares = np.cumsum([weights[number] for number in live] or [0])
        return np.array(live, int)[np.searchsorted(shares[:-1], draws * shares[-1], "right")]

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """Draws each element's part on its own. A mark is the number of draws, and the places.

        A part that has run out has the place False. One that starts with no weight has False until
        it is opened, and True once it has run out.
        """
        step, places = mark or (0, [None if weight else False for weight in self.weights])
        readers = {
            number: context.reader(self.parts[number], place)
            for number, place in enumerate(places)
            if not isinstance(place, bool)
        }
        ended = {n: 0 for n, place in enumerate(places) if place is (not self.weights[n])}
        context.stats.ends[self.tag], position = ended, step - len(ended)

        def marks(first: int, closed: list[bool], woven: Marks, row: int) -> Mark:
            found = woven(row)
            return first + row, tuple(found.get(*each) for each in enumerate(closed))

        spent: list[int] = []
        while True:
            most = min(BLOCK_ROWS, self._room(position))
            owners = self._drawn(position, ended, context.epoch, most)
            if not len(owners):
                self._check_end(position, [n not in ended for n in range(len(self.parts))])
                return
            for number in set(np.unique(owners).tolist()).difference(readers):
                readers[number] = context.reader(self.parts[number])
            if readers[number := int(owners[0])].wait():
                while spent:
                    _warn_of_end(spent.pop())
                block = weave(readers, owners, self.describe())
                context.stats.tally(self._tally(owners[: block.size]))
                closed = [n in ended and not first for n, first in enumerate(self.weights)]
                step = position + len(ended)
                yield block._replace(marks=functools.partial(marks, step, closed, block.marks))
                position += block.size
                continue
            del readers[number]
            ended[number] = position
            spent.append(number)
            if self.stops:
                return


def _warn_of_end(part: int) -> None:
    warnings.warn(
        f"Dataset {part} of sample_from_datasets has run out, so the rest is drawn from the others "
        "and no longer follows the weights. Repeat each part, or pass stop_on_empty_dataset=True.",
        stacklevel=1,
    )
