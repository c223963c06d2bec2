"""From positions to a route: what to fetch, and an expression that makes elements of it.

Order verbs vanish here, since they only change which rows are fetched. So device maps on either
side of a `shuffle`, `repeat` or `batch` end up in one expression, and then in one program.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._verbs.function import Function

VALID = "valid"


class Rows(NamedTuple):
    """A request for elements. The three arrays have one shape, with an axis for each `batch`."""

    positions: np.ndarray
    epochs: np.ndarray
    """uint64. The epoch belongs to the row, since a batch can straddle a repeat."""
    live: np.ndarray
    """False where the row only pads a batch."""

    @classmethod
    def at(cls, positions: np.ndarray, epoch: int = 0) -> "Rows":
        shape = positions.shape
        return cls(positions, np.full(shape, epoch, np.uint64), np.ones(shape, bool))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions.shape

    def moved(self, positions: np.ndarray) -> "Rows":
        return Rows(positions, self.epochs, self.live)

    def pick(self, index: Any) -> "Rows":
        return Rows(*(array[index] for array in self))

    def flat(self) -> "Rows":
        return Rows(*(array.ravel() for array in self))


@dataclasses.dataclass(frozen=True)
class Input:
    index: int


@dataclasses.dataclass(frozen=True)
class Apply:
    """A device map, over the first `depth` axes."""

    child: "Expr"
    function: Function
    key: Input | None
    depth: int
    follows_padding: bool


@dataclasses.dataclass(frozen=True)
class Group:
    """A `batch`. Its axis is there already: it is axis `depth`, which later maps see whole."""

    child: "Expr"
    depth: int
    valid: Input | None
    follows_padding: bool


@dataclasses.dataclass(frozen=True)
class Pick:
    child: "Expr"
    name: str


@dataclasses.dataclass(frozen=True)
class Nest:
    children: tuple["Expr", ...]
    treedef: TreeDef | None
    """None makes a tuple."""


Expr = Input | Apply | Group | Pick | Nest


class Fetch(NamedTuple):
    """Rows that a stage makes on the host."""

    stage: Any
    rows: Rows


@dataclasses.dataclass
class Route:
    expr: Expr
    inputs: list[Fetch | np.ndarray]
    """All have the requested elements as their first axis."""
    even: int
    """How many elements, from the first, are alike in having or lacking a short batch."""
    short: bool
    """Whether the first element has a short batch."""
    groups: tuple[int, ...] = ()
    """Those of the first element's batches, where each group may have shapes of its own."""

    @classmethod
    def to(cls, stage: Any, rows: Rows) -> "Route":
        """The route to the elements of `stage` at `rows`, which have one axis."""
        route = cls(Input(0), [], len(rows.positions), False)
        route.expr = stage.route(rows, route)
        return route

    def feed(self, value: Fetch | np.ndarray) -> Input:
        self.inputs.append(value)
        return Input(len(self.inputs) - 1)

    def pick(self, index: Any) -> "Route":
        """The route of some of the elements."""
        inputs = [
            Fetch(x.stage, x.rows.pick(index)) if isinstance(x, Fetch) else x[index]
            for x in self.inputs
        ]
        return Route(self.expr, inputs, self.even, self.short, self.groups)


def evaluate(
    expr: Expr,
    inputs: Sequence[Tree],
    apply: Callable[[Apply, Tree, Any], Tree],
    group: Callable[[Group, Tree], Tree],
) -> Tree:
    """Builds the tree that `expr` stands for, out of whatever leaves `inputs` have.

    `apply(node, element, keys)` gives the result of a map, and `group(node, rows)` of a batch.
    """

    def visit(node: Expr) -> Tree:
        match node:
            case Input():
                return inputs[node.index]
            case Apply():
                return apply(node, visit(node.child), node.key and visit(node.key))
            case Group():
                batch = group(node, visit(node.child))
                if node.valid is None:
                    return batch
                return with_valid(batch, visit(node.valid), node.follows_padding)
            case Pick():
                return pick_field(visit(node.child), node.name)
            case Nest():
                children = tuple(map(visit, node.children))
                return children if node.treedef is None else node.treedef.unflatten(children)

    return visit(expr)


def functions(expr: Expr) -> list[Function]:
    """The device maps of an expression, in the order they run."""
    match expr:
        case Input():
            return []
        case Nest():
            return [function for child in expr.children for function in functions(child)]
    return functions(expr.child) + ([expr.function] if isinstance(expr, Apply) else [])


def has_batch(expr: Expr) -> bool:
    if isinstance(expr, Nest):
        return any(map(has_batch, expr.children))
    return not isinstance(expr, Input) and (isinstance(expr, Group) or has_batch(expr.child))


def with_valid(batch: Tree, valid: Any, follows_padding: bool) -> Tree:
    if not isinstance(batch, dict):
        return (*batch, valid) if isinstance(batch, tuple) else (batch, valid)
    if VALID not in batch:
        return {**batch, VALID: valid}
    if follows_padding:
        return batch  # The inner batches' `valid` is already False in the rows padded here.
    raise ValueError(
        f"pad_remainder adds a field {VALID!r}, but the elements already have one. "
        "Rename yours in a map before batch."
    )


def pick_field(element: Tree, name: str) -> Tree:
    fields = element._asdict() if hasattr(element, "_asdict") else element
    if not isinstance(fields, dict):
        raise KeyError(
            f"The elements have no named fields, so there is no {name!r}. "
            "To take one item of a tuple, use a map such as `lambda x, y: x`."
        )
    if name not in fields:
        raise KeyError(f"There is no field {name!r}. The fields are {list(fields)}.")
    return fields[name]


def loses_valid(element: Tree, result: Tree, leaves: Sequence[Any]) -> bool:
    """Whether a map of a padded dict neither returned a field `valid` nor moved it elsewhere."""
    masks = _masks(element)
    kept = _masks(result) or any(leaf is mask for leaf in leaves for mask in masks)
    return bool(masks) and not kept


def _masks(tree: Tree) -> list[Any]:
    if isinstance(tree, dict):
        return [tree[VALID]] if VALID in tree else _masks(tuple(tree.values()))
    return [mask for item in tree for mask in _masks(item)] if isinstance(tree, tuple) else []


def lost_valid_error(function: Function) -> ValueError:
    return ValueError(
        f"{function.name} drops the field {VALID!r} that pad_remainder added, so padding would "
        "count as data. Return it too, as in `{**batch, 'image': image}`, or map before batch."
    )
