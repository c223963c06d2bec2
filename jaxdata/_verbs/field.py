"""`ds["name"]`: one field of each element."""

from jaxdata._elements.trees import Tree
from jaxdata._verbs.route import Expr, Pick, Route, Rows, pick_field
from jaxdata._verbs.stage import Elementwise, Specs


class OneField(Elementwise):
    name: str

    keeps_all = True

    def describe(self) -> str:
        return f"[{self.name!r}]"

    def spec(self, specs: Specs) -> Tree:
        return pick_field(specs.of(self.parent), self.name)

    def route(self, rows: Rows, route: Route) -> Expr:
        return Pick(self.parent.route(rows, route), self.name)

    def placement(self, above: list[Tree]) -> Tree:
        return above[0].get(self.name) if isinstance(above[0], dict) else above[0]
