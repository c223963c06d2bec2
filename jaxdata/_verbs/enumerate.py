"""`enumerate`."""

import numpy as np

from jaxdata._elements.trees import Spec, Tree
from jaxdata._verbs.route import Expr, Nest, Route, Rows
from jaxdata._verbs.stage import Elementwise, Specs


class Enumerate(Elementwise):
    start: int

    def describe(self) -> str:
        return f"enumerate({self.start})"

    def spec(self, specs: Specs) -> Tree:
        return Spec((), np.dtype(np.int64)), specs.of(self.parent)

    def route(self, rows: Rows, route: Route) -> Expr:
        child = self.parent.route(rows, route)
        numbers = rows.positions * self.turn.of + self.turn.first + self.start
        return Nest((route.feed(numbers), child), None)

    def placement(self, above: list[Tree]) -> Tree:
        return None if above[0] is None else (None, above[0])
