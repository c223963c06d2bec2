"""`concatenate`, and what it shares with a mixture."""

import abc
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.trees import Tree
from jaxdata._threads.memo import cached_property
from jaxdata._verbs.blocks import Block, Context, Mark
from jaxdata._verbs.executor import Request
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import HostWork, Join, Rounds, Specs, Stage


def concatenate(first: Stage, second: Stage) -> Stage:
    if first.endless:
        raise ValueError("The first dataset never ends, so the second would never be reached.")
    parts = [
        stage.parts if isinstance(stage, Concatenate) else [stage] for stage in (first, second)
    ]
    return Concatenate((*parts[0], *parts[1]))


class Union(HostWork, Join, kind=True):
    """Each element is that of one part."""

    distinct = mixes_dtypes = True

    @abc.abstractmethod
    def owners(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """For each row, its part and its position there."""

    def divide(self, rows: Rows) -> Iterator[tuple[Stage, np.ndarray, Rows]]:
        """For each part that is asked for: a mask over `rows`, and its own rows."""
        owners, positions = self.owners(rows)
        for owner in np.unique(owners):
            mask = owners == owner
            yield self.parts[owner], mask, rows.moved(positions).pick(mask)

    def spec(self, specs: Specs) -> Tree:
        parts = [part for part in self.parts if part.has_files or part.length != 0]
        return columns.common_spec([*map(specs.of, parts or self.parts[:1])], self.describe())

    def fetch(self, request: Request) -> Future:
        return request.merge(self.divide(request.rows), self.describe())

    def above(self, rows: Rows) -> Iterator[tuple[Stage, Rows]]:
        return ((part, own) for part, _, own in self.divide(rows))

    def uses(self, count: int) -> Sequence[float]:
        return [count] * len(self.parts)

    @property
    def instant(self) -> bool:
        return not (self.is_stream or any(step.batch_size for step in self.walk()))

    def role(self) -> str:
        return "the parts above are joined on the host"


class Concatenate(Union):
    """Only the last part may be endless."""

    keeps_order = True

    def describe(self) -> str:
        return f"concatenate({len(self.parts)} datasets)"

    def signature(self) -> str:
        return f"concatenate({len(self.parts)})"

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.length or 0 for part in self.parts[:-1])])

    def count_elements(self) -> int | None:
        last = self.parts[-1].length
        return None if last is None else int(self.starts[-1]) + last

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parts[-1].rounds
        if self.length is not None or inner is None:
            return None
        return inner._replace(offset=inner.offset - int(self.starts[-1]) * inner.step)

    def owners(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        owners = np.searchsorted(self.starts, rows.positions, side="right") - 1
        return owners, rows.positions - self.starts[owners]

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        first, inner = mark or (0, None)
        for number in range(first, len(self.parts)):
            for block in context.blocks(self.parts[number], inner if number == first else None):
                yield block.within(number)
