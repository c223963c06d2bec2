"""Brings each step to one form, a callee with its arguments by name, and checks them.

Nothing here opens a source or looks at the devices.
"""

import functools
import importlib.util
import json
import os
import re
import runpy
import sys
import types
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxdata._config import nodes, signatures
from jaxdata._config.nodes import Node
from jaxdata._config.signatures import ANYTHING, JSON_TYPES, Argument, Callee, Role, Schema, Syntax
from jaxdata._dataset import Dataset
from jaxdata._sources import messages
from jaxdata._storage import paths

VARIABLE = re.compile(r"\$\{([^{}]*)\}")
_ONE_PIXEL = b"P5 1 1 255 \0"
_WORDS = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "an integer",
    "object": "a mapping",
    "number": "a number",
    "string": "text",
}
_MISPLACED = {
    Role.SOURCE: "a source, which can only begin a dataset",
    Role.VERB: "a verb, which goes in a dataset's own list, after the source",
    Role.OP: "an op, which goes under map or random_map, as in `map: {{fn: {name}}}`",
}


class StepParser:
    """A step that is in form stays so, and so a chain can come back after each change."""

    def __init__(self) -> None:
        self._run_file = functools.cache(_run_file)
        self.axes: Collection[str] | None = None
        """Those of the mesh. Until they are set, variables may stand anywhere, and values pass."""
        self.used: list[Node] = []
        """The names of the datasets that the steps so far use."""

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
        return bool(self.axes is None and is_text and VARIABLE.fullmatch(node.value))

    def _step(self, node: Node, role: Role) -> Node:
        if self._waits(node):
            return node
        name, body = (node.callee.name, node) if node.callee else _name_and_body(node, role)
        callee = signatures.public(role).get(name) or self._own(name, role, node)
        given = {
            key: self._argument(callee, key, value) for key, value in by_name(callee, body).items()
        }
        step = Node(given, node.place, callee=callee)
        if self.axes is not None:
            _check_step(step, callee)
        return step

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
            fix = "Write module:function or file.py:function."
            raise node.error(f"Cannot read the import path {name!r}. {fix}")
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

    def _argument(self, callee: Callee, key: str, node: Node) -> Node:
        if key not in callee.arguments and not callee.takes_any:
            message = messages.unknown("argument", key, callee.short, callee.arguments)
            is_op = "fn" in callee.arguments and (key in signatures.public(Role.OP) or "." in key)
            raise node.error(message + " An op goes under fn, or after a dash." * is_op)
        argument = callee.arguments.get(key, ANYTHING)
        one = {Syntax.FUNCTION: self._function, Syntax.DATASET: self._dataset}.get(argument.syntax)
        if not one:
            what = f"{key} of {callee.short}"
            return node if self.axes is None else self._value(argument, key, what, node)
        if self._waits(node) or (node.value is None and not argument.required):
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
        node = node.holding(node.typed or node.value)
        self.used += [node] * isinstance(node.value, str)
        return node

    def _value(self, argument: Argument, key: str, what: str, node: Node) -> Node:
        """As its type, and with paths made absolute."""
        if key == "seed" and node.typed == "":
            raise node.error("seed has no value. Give a number, or null to have one drawn.")
        if key == nodes.OPTIONS and type(node.value) in (str, list):
            raise node.error(f"{what} must be a mapping, such as {{anon: true}}.")
        if argument.syntax is Syntax.SHARDING:
            return _sharding(node, what, self.axes or ())
        node = as_type(node, argument.schema, what)
        if argument.syntax is Syntax.CLASS_NAMES and isinstance(node.value, str):
            self.used.append(node)
        return _absolute(node) if argument.syntax is Syntax.PATH else node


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


def _check_step(step: Node, callee: Callee) -> None:
    given = step.value
    for key in callee.required:
        if key not in given:
            example = f"{callee.short}: {{{key}: ...}}"
            raise step.error(f"{callee.short} needs the argument {key!r}, as in `{example}`.")
    if callee.name in ("map", "random_map"):
        _check_ops(given["fn"], callee.name, "host" in given and given["host"].value)
    if _is_decoder(callee) and "path_or_bytes" in callee.fn.__annotations__:
        # A decoder of images judges its arguments when it is called, so it is tried on a tiny one.
        rng = [np.random.default_rng(0)] if callee.draws else []
        with nodes.errors_at(step):
            callee.fn(*rng, _ONE_PIXEL, **step.plain())


def _check_ops(op: Node, verb: str, host: bool, alone: bool = True) -> None:
    """Whether each op suits the verb: random or not, on the host or on the device."""
    if not op.callee or op.callee.name == signatures.WRAPPER:
        for inner in filter(None, [op.value.get("fn")] if op.callee else op.children):
            _check_ops(inner, verb, host, alone and bool(op.callee))
        return
    name, ours = op.callee.short, signatures.is_ours(op.callee.fn)
    draws = "key" if op.callee.makes_op else op.callee.draws
    if _is_decoder(op.callee) and not host:
        raise op.error(f"{name} runs on the host. Give its {verb} `host: true`.")
    if draws and verb == "map" and (ours or not alone):
        raise op.error(f"{name} is random, so it goes under random_map, and not map.")
    if draws == "key" and host and ours:
        raise op.error(f"{name} runs on the device. Give it a random_map with no `host`.")
    if not draws and verb == "random_map" and ours and alone:
        raise op.error(f"{name} is not random, so it goes under map, and not random_map.")


def _is_decoder(callee: Callee) -> bool:
    module = getattr(callee.fn, "__module__", None) or ""
    return callee.role is Role.OP and module.startswith("jaxdata.io.")


def _sharding(node: Node, what: str, axes: Collection[str]) -> Node:
    if isinstance(node.value, dict):
        return node.holding(node.each(lambda field: _sharding(field, what, axes)))
    spec = as_type(node, signatures.SHARDING, what)
    named = [axis.value for axis in spec.walk() if isinstance(axis.value, str)]
    for axis in named:
        if not axes:
            raise spec.error(f"There is no mesh. Add `mesh: {{{axis}: -1}}` at the top.")
        if axis not in axes:
            raise spec.error(messages.unknown("axis", axis, "The mesh", axes))
        if named.count(axis) > 1:
            raise spec.error(f"The axis {axis!r} is named twice. Each splits one dimension.")
    return spec


def _absolute(node: Node) -> Node:
    """Paths as they are meant: from the folder of the file that they were written in."""
    if not isinstance(node.value, str | os.PathLike):
        return node.holding(node.each(_absolute))
    path = os.fspath(node.value)
    if path.lower() in ("true", "false"):
        raise node.error(f"{path} is no path. Give one, or remove the step to turn it off.")
    if path and not paths.is_url(path):
        path = str(node.place.folder / os.path.expanduser(path))
    return node.holding(path)


class _Mismatch(Exception):
    """Its text, if it has any, offers the nearest choice."""


def as_type(node: Node, schema: Schema, what: str) -> Node:
    try:
        return _converted(node, schema)
    except _Mismatch as hint:
        raise node.error(f"{what} must be {_words(schema)}. Got {node.shown()}.{hint}") from None


def _converted(node: Node, schema: Schema) -> Node:
    value, options = node.value, {each.get("type"): each for each in schema.get("anyOf", [schema])}
    if type(value) not in JSON_TYPES:
        return node  # From Python, such as an array. The function that takes it is its judge.
    if isinstance(value, list | dict):
        option = options.get(JSON_TYPES[type(value)], options.get(None))
        if option is None:
            raise _Mismatch
        inner = option.get("items") or option.get("additionalProperties") or {}
        return node.holding(node.each(lambda child: _converted(child, inner)))
    readings = [("null", None)] * (node.typed == "None") + [(JSON_TYPES[type(value)], value)]
    if type(value) is int:
        readings.append(("number", value))
    if type(value) is float and value.is_integer():
        readings.append(("integer", int(value)))  # As in `take: 1e4`.
    if node.typed and value is not None:
        readings.append(("string", node.typed))
    for name, reading in readings:
        option = options.get(name, options.get(None))
        if option is not None and reading in option.get("enum", [reading]):
            return node.holding(reading)
    choices = options.get("string", {}).get("enum", [])
    raise _Mismatch(messages.nearest(value, choices) if isinstance(value, str) else "")


def _words(schema: Schema, plural: bool = False) -> str:
    if "anyOf" in schema:
        words = " or ".join(_words(option, plural) for option in schema["anyOf"])
        return f"({words})" if plural else words
    if "enum" in schema:
        return " or ".join(repr(x) if isinstance(x, str) else json.dumps(x) for x in schema["enum"])
    inner = schema.get("items") or schema.get("additionalProperties")
    one = _WORDS.get(schema["type"], "null")
    word = re.sub("^an? (.*)", r"\1s", one) if plural else one
    return f"{word} of {_words(inner, True)}" if inner else word
