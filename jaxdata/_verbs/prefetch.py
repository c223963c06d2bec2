"""`prefetch` and `prefetch_to_device`, which say how elements are delivered and change none."""

from typing import Any

from jaxdata._elements.trees import Tree
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Elementwise, Reorder, Stage


class Prefetch(Reorder, Elementwise):
    size: int

    keeps_all = True

    def describe(self) -> str:
        return f"prefetch({self.size})"

    def locate(self, rows: Rows) -> Rows:
        return rows

    @property
    def ahead(self) -> int:
        return self.size

    def role(self) -> str:
        return "sets the delivery"


class PrefetchToDevice(Prefetch):
    sharding: Any
    resident: bool | None

    places = True

    def describe(self) -> str:
        return f"prefetch_to_device(size={self.size})"

    def placement(self, above: list[Tree]) -> Tree:
        return self.sharding

    def only(self, field: str) -> Stage:
        return self  # The shardings may name the other fields.
