"""`take`, `skip`, `shard`, and each part of a `split`."""

from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Reorder, Rounds


class Slice(Reorder):
    verb: str
    start: int = 0
    stop: int | None = None
    step: int = 1

    in_order = True

    def describe(self) -> str:
        shown = {"take": self.stop, "skip": self.start, "shard": f"{self.step}, {self.start}"}
        return f"{self.verb}({shown.get(self.verb, f'{self.start} to {self.stop}')})"

    def signature(self) -> str:
        return f"{self.verb}[{self.start}:{self.stop}:{self.step}]"

    def count_elements(self) -> int | None:
        ends = [end for end in (self.stop, self.parent.length) if end is not None]
        return len(range(self.start, min(ends), self.step)) if ends else None

    def never_ends(self) -> bool:
        return self.stop is None and self.parent.endless

    @property
    def rounds(self) -> Rounds | None:
        inner = self.parent.rounds
        if inner is None:
            return None
        return Rounds(inner.period, inner.offset + self.start * inner.step, inner.step * self.step)

    def locate(self, rows: Rows) -> Rows:
        return rows.moved(self.start + rows.positions * self.step)

    def span(self, first: int, last: int) -> tuple[int, int]:
        return self.start + first * self.step, self.start + last * self.step

    def dealt(self) -> None:
        return None

    @property
    def shard(self) -> tuple[int, int] | None:
        """The number of shards and its own. The keys of a `random_map` below depend on them."""
        return (self.step, self.start) if self.verb == "shard" else None

    def reach(self, above: float) -> float:
        return above // self.step
