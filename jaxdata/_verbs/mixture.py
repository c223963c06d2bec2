"""`sample_from_datasets`. Any position of indexed parts is found without going through the others.

Each run of 1,024 positions holds every part in proportion to its weight, in a random order.
"""

import bisect
import functools
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxdata._threads.memo import cached_property
from jaxdata._verbs import checks, hashing
from jaxdata._verbs.blocks import BLOCK_ROWS, Block, Context, Mark, Marks, weave
from jaxdata._verbs.concatenate import Union
from jaxdata._verbs.executor import Request
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Randomness, Rounds, Stage

_RUN = 1024
_SHUFFLED_TOGETHER = 1 << 20


def mix(parts: Sequence[Stage], weights: Any, seed: Any, stops: bool) -> Stage:
    if not parts:
        raise ValueError("sample_from_datasets needs at least one Dataset.")
    scaled = checks.weights([1] * len(parts) if weights is None else weights, len(parts), "dataset")
    shares = tuple(float(f"{weight:.12g}") for weight in scaled / scaled.sum())
    return Mixture(tuple(parts), shares, checks.randomness(seed), stops)


class Phase(NamedTuple):
    """Positions from `start` on, until a part runs out."""

    start: int
    length: int | None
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


class Mixture(Union):
    weights: tuple[float, ...]
    random: Randomness
    stops: bool
    """Whether it ends as soon as one part does."""

    def describe(self) -> str:
        return f"sample_from_datasets(weights={list(self.weights)}, {self.random})"

    def signature(self) -> str:
        return f"sample_from_datasets({list(self.weights)}, stops={self.stops})"

    @cached_property
    def phases(self) -> list[Phase]:
        lengths = [part.length for part in self.parts]
        phases: list[Phase] = []
        start, used = 0, (0,) * len(lengths)
        while True:
            left = [None if n is None else n - u for n, u in zip(lengths, used, strict=True)]
            pairs = list(zip(self.weights, left, strict=True))
            weights = tuple(Fraction(0 if rest == 0 else weight) for weight, rest in pairs)
            if not any(weights) or (self.stops and any(w and rest == 0 for w, rest in pairs)):
                return phases
            phase = Phase(start, None, used, weights)

            def overdrawn(draws: int, phase: Phase = phase) -> bool:
                counts = zip(phase.counts(draws), lengths, strict=True)
                return any(n is not None and count > n for count, n in counts)

            if not overdrawn(2**62):
                return [*phases, phase]
            length = bisect.bisect_left(range(2**62), True, key=overdrawn) - 1
            phases.append(phase._replace(length=length))
            start, used = start + length, tuple(phase.counts(length))

    def count_elements(self) -> int | None:
        if not self.phases:
            return 0
        last = self.phases[-1]
        return None if last.length is None else last.start + last.length

    def never_ends(self) -> bool:
        drawn = [part.endless for part, w in zip(self.parts, self.weights, strict=True) if w]
        return all(drawn) if self.stops else any(drawn)

    @property
    def rounds(self) -> Rounds | None:
        return Rounds(_SHUFFLED_TOGETHER) if self.length is None else None

    def owners(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([phase.start for phase in self.phases])
        numbers = np.searchsorted(starts, rows.positions, side="right") - 1
        within = (rows.positions - starts[numbers]) % _RUN
        runs = rows.positions - within
        keys = hashing.fold(hashing.MIX, self.random.seed, hashing.collapse(rows.epochs), runs)
        owners, positions = np.empty_like(within), np.empty_like(within)
        for key in np.unique(keys):
            same = keys == key
            phase = self.phases[numbers[same][0]]
            first = int(runs[same][0]) - phase.start
            size = _RUN if phase.length is None else min(_RUN, phase.length - first)
            before = np.array(phase.counts(first))
            counts = phase.counts(first + size) - before
            order = hashing.permute(np.arange(size), size, key)
            drawn = np.repeat(np.arange(len(counts)), counts)[order]
            # Each part is still read in its own order.
            ranks = np.argsort(np.argsort(drawn, kind="stable"))
            own = ranks + (before - np.cumsum(counts) + counts)[drawn]
            owners[same], positions[same] = drawn[within[same]], own[within[same]]
        return owners, positions

    def fetch(self, request: Request) -> Future:
        position = int(request.rows.positions.max())
        now = next(phase for phase in reversed(self.phases) if phase.start <= position)
        for part, weight in enumerate(self.weights):
            if weight and not now.weights[part]:
                request.threads.once((self, part), functools.partial(_warn_of_end, part))
        return super().fetch(request)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """Draws each element's part on its own. A part that has run out has the place False."""
        step, places = mark or (0, [None] * len(self.parts))
        readers = {
            number: context.reader(self.parts[number], place)
            for number, place in enumerate(places)
            if place is not False and self.weights[number]
        }

        def marks(first: int, woven: Marks, row: int) -> Mark:
            found = woven(row)
            return first + row, tuple(found.get(number, False) for number in range(len(self.parts)))

        spent: list[int] = []
        while readers:
            steps = np.arange(step, step + BLOCK_ROWS)
            draws = hashing.fractions(hashing.MIX, self.random.seed, context.epoch, steps)
            shares = np.cumsum([self.weights[number] for number in readers])
            owners = np.array(list(readers))[
                np.searchsorted(shares[:-1], draws * shares[-1], "right")
            ]
            if readers[number := int(owners[0])].wait():
                while spent:
                    _warn_of_end(spent.pop())
                block = weave(readers, owners, self.describe())
                yield block._replace(marks=functools.partial(marks, step, block.marks))
                step += block.size
            elif self.stops:
                return
            else:
                del readers[number]
                spent.append(number)
                step += 1


def _warn_of_end(part: int) -> None:
    warnings.warn(
        f"Dataset {part} of sample_from_datasets has run out, so the rest is drawn from the others "
        "and no longer follows the weights. Repeat each part, or pass stop_on_empty_dataset=True.",
        stacklevel=1,
    )
