"""`Dataset.zip`."""

import dataclasses
import functools
from collections.abc import Iterator

from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._verbs.blocks import Block, Context, Mark, Marks, strict
from jaxdata._verbs.route import Expr, Nest, Route, Rows
from jaxdata._verbs.stage import Join, Rounds, Specs


class Zip(Join):
    treedef: TreeDef

    distinct = keeps_order = True

    def describe(self) -> str:
        return f"zip({len(self.parts)} datasets)"

    def signature(self) -> str:
        return f"zip({len(self.parts)})"

    def count_elements(self) -> int | None:
        return min((part.length for part in self.parts if part.length is not None), default=None)

    def never_ends(self) -> bool:
        return all(part.endless for part in self.parts)

    @property
    def rounds(self) -> Rounds | None:
        rounds = [part.rounds for part in self.parts]
        if self.length is None:
            return max(filter(None, rounds), key=lambda r: r.period / r.step)
        return rounds[0] if len(set(rounds)) == 1 else None

    def uses(self, count: int) -> list[float]:
        return [count] * len(self.parts)

    def spec(self, specs: Specs) -> Tree:
        return self.treedef.unflatten([specs.of(part) for part in self.parts])

    def route(self, rows: Rows, route: Route) -> Expr:
        return Nest(tuple(part.route(rows, route) for part in self.parts), self.treedef)

    def blocks(self, context: Context, mark: Mark) -> Iterator[Block]:
        """Under `ignore_errors`, an element that fails takes its partners with it."""
        if context.report is not strict:
            context = dataclasses.replace(context, report=_unpairable, report_hole=context.report)
        places = mark or [None] * len(self.parts)
        readers = [context.reader(*pair) for pair in zip(self.parts, places, strict=True)]
        while all(reader.wait() for reader in readers):
            size = min(reader.available for reader in readers)
            rows, _, marks = zip(*(reader.some(size) for reader in readers), strict=True)
            if not any(part is None for part in rows):
                yield Block(self.treedef.unflatten(rows), size, functools.partial(_each, marks))

    def dealt(self) -> None:
        return None

    def placement(self, above: list[Tree]) -> Tree:
        return None if all(each is None for each in above) else self.treedef.unflatten(above)


def _each(marks: tuple[Marks, ...], row: int) -> Mark:
    return tuple(own(row) for own in marks)


def _unpairable(error: Exception) -> None:
    error.add_note(
        "ignore_errors cannot leave this out from below a zip, whose parts would fall out of step. "
        "Zip first, and map afterwards."
    )
    raise error
