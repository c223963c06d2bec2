"""Brings each step to one form, a `Call` with its arguments by name, and checks those names."""

import re
from typing import Any

from jaxdata._config import api, imports, nodes
from jaxdata._config.api import Argument, Entry, Kind, Role
from jaxdata._config.nodes import Call, Node
from jaxdata._sources import wording

VARIABLE = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
FIRST = ""
"""Stands for the name of a step's first argument, until the step is put in form."""
_MISPLACED = {
    Role.SOURCE: "a source, which can only begin a dataset",
    Role.VERB: "a verb, which goes in a dataset's own list, after the source",
    Role.OP: "an op, which goes under map or random_map, as in `map: {{fn: {name}}}`",
}


class Steps:
    """What has been put in form stays as it is, so a tree can come back after each change."""

    def __init__(self) -> None:
        self._importer = imports.Importer()

    def entry(self, node: Node, role: Role) -> Entry:
        name = node.value.name
        if name in api.entries(role):
            return api.entries(role)[name]
        fn = self._importer.find(name, node)
        if callable(fn):
            return api.describe(fn, role)
        if role is Role.SOURCE:
            return Entry(lambda: fn, {})
        raise node.error(f"{name} must be a function, but is of type {type(fn).__name__}.")

    def chain(self, node: Node) -> Node:
        if is_variable(node):
            return node
        if not (isinstance(node.value, list) and node.value):
            raise node.error(
                "A dataset is a list: a source, then its steps, each after a dash, as in "
                f"`- load: {{name: mnist, split: train}}`. Got {node.shown()}."
            )
        first, *rest = node.value
        return node.holding(
            [self.call(first, Role.SOURCE), *(self.call(s, Role.VERB) for s in rest)]
        )

    def call(self, node: Node, role: Role) -> Node:
        if is_variable(node):
            return node
        name, body = _name_and_body(node, role)
        if name not in api.entries(role):
            if not imports.is_import_path(name):
                raise node.error(_unknown(name, role))
            name = self._importer.anchored(name, node)
        entry = self.entry(node.holding(Call(name, {})), role)
        arguments = {}
        for key, value in _by_name(name, entry, body).items():
            if key not in entry.arguments and not entry.takes_any:
                message = nodes.unknown("argument", key, short(name), entry.arguments)
                is_op = key in api.entries(Role.OP) or imports.is_import_path(key)
                hint = " An op goes under fn, or after a dash." * (
                    is_op and "fn" in entry.arguments
                )
                raise value.error(message + hint)
            known = entry.arguments.get(key)
            arguments[key] = value if known is None else self._argument(known, value)
        return node.holding(Call(name, arguments))

    def _argument(self, argument: Argument, node: Node) -> Node:
        if node.value is None or argument.kind not in (Kind.FUNCTION, Kind.DATASET):
            return node
        one = self._function if argument.kind is Kind.FUNCTION else self._dataset
        if argument.many and isinstance(node.value, list):
            return node.holding([one(item) for item in node.value])
        if argument.many and argument.kind is Kind.DATASET and isinstance(node.value, dict):
            return node.holding({key: one(item) for key, item in node.value.items()})
        return node.holding([one(node)]) if argument.many and not is_variable(node) else one(node)

    def _function(self, node: Node) -> Node:
        if callable(node.value):
            return node
        if isinstance(node.value, list):
            return node.holding([self._function(item) for item in node.value])
        return self.call(node, Role.OP)

    def _dataset(self, node: Node) -> Node:
        return self.chain(node) if isinstance(node.value, list | dict) else node


def is_variable(node: Node) -> bool:
    match = isinstance(node.value, str) and VARIABLE.fullmatch(node.value)
    return bool(match and match[1] is not None)


def short(name: str) -> str:
    """What a step is called in errors and overrides: an import path's last part."""
    return re.split("[:.]", name)[-1]


def _name_and_body(node: Node, role: Role) -> tuple[str, Node]:
    value: Any = node.value
    if isinstance(value, Call):
        return value.name, node.holding(value.arguments)
    if isinstance(value, str):
        return value, node.holding(None)
    if isinstance(value, dict) and len(value) == 1:
        return next(iter(value.items()))
    if isinstance(value, dict) and value:
        first, second, *_ = value
        raise value[second].error(
            f"A step has one name, but this has {first!r} and {second!r}. If {second!r} is an "
            f"argument, indent it further than {first!r}. If it is a step, put a dash before it."
        )
    raise node.error(
        f"Expected the name of a {role.value}, or `name: arguments`. Got {node.shown()}."
    )


def _by_name(name: str, entry: Entry, body: Node) -> dict[str, Node]:
    """A mapping holds arguments by name. Anything else is the first argument."""
    if body.value is None:
        return {}
    given = dict(body.value) if isinstance(body.value, dict) else {FIRST: body}
    if first := given.pop(FIRST, None):
        if not entry.arguments:
            raise first.error(f"{short(name)} takes no arguments. Got {first.shown()}.")
        given[next(iter(entry.arguments))] = first
    return given


def _unknown(name: str, role: Role) -> str:
    for other in Role:
        if name in api.entries(other):
            start = " A dataset begins with a source, such as load." * (role is Role.SOURCE)
            return f"{name} is {_MISPLACED[other].format(name=name)}.{start}"
    if (head := re.split(r"[\s(=]", name)[0]) in api.entries(role):
        return f"Cannot read {name!r}. Write arguments after a colon, as in `{head}: {{...}}`."
    hint = wording.nearest(name, api.entries(role))
    own = " Name a function of your own as module:function or file.py:function."
    return f"There is no {role.value} {name!r}.{hint or own}"
