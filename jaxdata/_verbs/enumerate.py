"""`enumerate`."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata._adapters.stream import LaneTurn
from jaxdata._elements.trees import Spec, Tree
from jaxdata._verbs.route import Expr, Nest, Route, Rows
from jaxdata._verbs.stage import Elementwise, Specs


class Enumerate(Elementwise):
    start: int
    step: int = dataclasses.field(default=1, compare=False)

    def describe(self) -> str:
        return f"enumerate({self.start})"

    def spec(self, specs: Specs) -> Tree:
        return Spec((), np.dtype(np.int64)), specs.of(self.parent)

    def route(self, rows: Rows, route: Route) -> Expr:
        child = self.parent.route(rows, route)
        return Nest((route.feed(rows.positions * self.step + self.start), child), None)

    def lane_fields(self, lane: LaneTurn) -> dict[str, Any]:
        return {"start": self.start + lane.first, "step": lane.of}

    def placement(self, above: list[Tree]) -> Tree:
        return None if above[0] is None else (None, above[0])
