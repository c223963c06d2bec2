"""Brings each step to one form, a callee with its arguments by name, and checks those names."""

import functools
import importlib.util
import os
import re
import runpy
import sys
import types
from typing import Any

from jaxdata._config import signatures
from jaxdata._config.nodes import Node
from jaxdata._config.signatures import ANYTHING, Argument, Callee, Role, Syntax
from jaxdata._dataset import Dataset
from jaxdata._sources import messages

VARIABLE = re.compile(r"\$\{([^{}]*)\}")
_MISPLACED = {
    Role.SOURCE: "a source, which can only begin a dataset",
    Role.VERB: "a verb, which goes in a dataset's own list, after the source",
    Role.OP: "an op, which goes under map or random_map, as in `map: {{fn: {name}}}`",
}


class StepParser:
    """A step that is in form stays so, and so a chain can come back after each change."""

    def __init__(self) -> None:
        self._run_file = functools.cache(_run_file)
        self.awaits_variables = True

    def chain(self, node: Node) -> Node:
        if self._waits(node):
            return node
        if not (isinstance(node.value, list) and node.value):
            raise node.error(
                "A dataset is a list: a source, then its steps, each after a dash, as in "
                f"`- load: {{name: mnist, split: train}}`. Got {node.shown()}."
            )
        roles = [Role.SOURCE, *[Role.VERB] * len(node.value)]
        return node.holding(list(map(self._step, node.value, roles)))

    def _waits(self, node: Node) -> bool:
        is_text = isinstance(node.value, str)
        return bool(self.awaits_variables and is_text and VARIABLE.fullmatch(node.value))

    def _step(self, node: Node, role: Role) -> Node:
        if self._waits(node):
            return node
        name, body = (node.callee.name, node) if node.callee else _name_and_body(node, role)
        callee = signatures.public(role).get(name) or self._own(name, role, node)
        given = by_name(callee, body)
        for key, value in given.items():
            if key not in callee.arguments and not callee.takes_any:
                message = messages.unknown("argument", key, callee.short, callee.arguments)
                if "fn" in callee.arguments and (key in signatures.public(Role.OP) or "." in key):
                    message += " An op goes under fn, or after a dash."
                raise value.error(message)
        arguments = {
            key: self._argument(callee.arguments.get(key, ANYTHING), given[key]) for key in given
        }
        return Node(arguments, node.place, callee=callee)

    def _own(self, name: str, role: Role, node: Node) -> Callee:
        if not re.search("[:.]", name):
            raise node.error(_unknown(name, role))
        name, found = self._import(name, node)
        if not (callable(found) or role is Role.SOURCE):
            raise node.error(f"{name} must be a function, but is of type {type(found).__name__}.")
        return signatures.describe(name, found if callable(found) else lambda: found, role)

    def _import(self, name: str, node: Node) -> tuple[str, Any]:
        """Runs its module. Gives `name` in a form that means the same anywhere, and its value."""
        where, _, attribute = name.rpartition(":" if ":" in name else ".")
        if not (where and attribute) or name.endswith(".py"):
            raise node.error(
                f"Cannot read the import path {name!r}. Write module:function or file.py:function."
            )
        folder, is_file = node.place.folder, where.endswith(".py")
        if is_file or not _is_importable(where):
            file = where if is_file else f"{where.replace('.', '/')}.py"
            path = folder / os.path.expanduser(file)
            if not os.path.isfile(path):
                absent = f"module {where!r} on Python's path or in {folder}"
                raise node.error(f"There is no {f'file {path}' if is_file else absent}.")
            where, is_file = str(path), True
        try:
            module = self._run_file(where) if is_file else importlib.import_module(where)
        except Exception as error:
            raise node.error(f"Cannot import {where}: {type(error).__name__}: {error}") from error
        try:
            return f"{where}:{attribute}", functools.reduce(getattr, attribute.split("."), module)
        except AttributeError:
            known = [name for name, x in vars(module).items() if callable(x) and name[0] != "_"]
            raise node.error(messages.unknown("function", attribute, where, known)) from None

    def _argument(self, argument: Argument, node: Node) -> Node:
        one = {Syntax.FUNCTION: self._function, Syntax.DATASET: self._dataset}.get(argument.syntax)
        if not one or self._waits(node) or (node.value is None and not argument.required):
            return node
        if argument.many and argument.syntax is Syntax.DATASET and isinstance(node.value, dict):
            return node.holding(node.each(one))
        return Node(list(map(one, node.listed)), node.place) if argument.many else one(node)

    def _function(self, node: Node) -> Node:
        if isinstance(node.value, list):
            return node.holding(node.each(self._function))
        return node if callable(node.value) else self._step(node, Role.OP)

    def _dataset(self, node: Node) -> Node:
        if isinstance(node.value, list | dict):
            return self.chain(node)
        if not isinstance(node.value, Dataset | str) and not node.typed:
            raise node.error(f"Expected a dataset's name, or a list of steps. Got {node.shown()}.")
        return node.holding(node.typed or node.value)


def by_name(callee: Callee, body: Node) -> dict[str, Node]:
    """A mapping holds arguments by name. Anything else is the first argument."""
    if isinstance(body.value, dict | None):
        return body.value or {}
    if not callee.arguments:
        raise body.error(f"{callee.short} takes no arguments. Got {body.shown()}.")
    return {next(iter(callee.arguments)): body}


def _name_and_body(node: Node, role: Role) -> tuple[str, Node]:
    if isinstance(node.value, str):
        return node.value, node.holding(None)
    if not (isinstance(node.value, dict) and node.value):
        raise node.error(f"Expected the {role}'s name, or `name: arguments`. Got {node.shown()}.")
    name, *others = node.value
    for other in others:
        raise node.value[other].error(
            f"A step has one name, but this has {name!r} and {other!r}. If {other!r} is an "
            f"argument, indent it further than {name!r}. If it is a step, put a dash before it."
        )
    return name, node.value[name]


def _unknown(name: str, role: Role) -> str:
    for other in Role:
        if name in signatures.public(other):
            start = " A dataset begins with a source, such as load." * (role is Role.SOURCE)
            return f"{name} is {_MISPLACED[other].format(name=name)}.{start}"
    if (head := re.split(r"[\s(=]", name)[0]) in signatures.public(role):
        return f"Cannot read {name!r}. Write arguments after a colon, as in `{head}: {{...}}`."
    hint = messages.nearest(name, signatures.public(role))
    own = " Name a function of your own as module:function or file.py:function."
    return f"There is no {role} {name!r}.{hint or own}"


def _run_file(path: str) -> Any:
    """It is not left in `sys.modules`, where two files of one name would collide."""
    folder, file = os.path.split(path)
    sys.path.append(folder)
    try:
        return types.SimpleNamespace(**runpy.run_path(path, None, f"_jaxdata_config_{file[:-3]}"))
    finally:
        sys.path.remove(folder)


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module.partition(".")[0]) is not None
    except (ImportError, ValueError):
        return module in sys.modules
