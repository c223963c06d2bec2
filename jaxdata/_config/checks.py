"""Checks the values of steps. Nothing here opens a source or looks at the devices."""

import json
import os
from collections.abc import Collection, Iterator

import numpy as np

from jaxdata._config import nodes, signatures
from jaxdata._config.nodes import Node
from jaxdata._config.signatures import ANYTHING, JSON_TYPES, Callee, Role, Schema, Syntax
from jaxdata._sources import messages
from jaxdata._storage import paths

SHARDING = signatures.schema_of(str | list[str | list[str] | None] | None)
_ONE_PIXEL = b"P5 1 1 255 \0"
_WORDS = {
    "array": ("a list", "lists"),
    "boolean": ("true or false", "true or false"),
    "integer": ("an integer", "integers"),
    "null": ("null", "null"),
    "number": ("a number", "numbers"),
    "object": ("a mapping", "mappings"),
    "string": ("text", "text"),
}


def mesh(axes: Node) -> dict[str, Node]:
    sizes = axes.each(lambda size: _as_type(size, {"type": "integer"}, "The size of an axis"))
    free = [size for size in sizes.values() if size.value == -1]
    for size in sizes.values():
        if size.value < 1 and size not in free[:1]:
            raise size.error(
                "An axis has a size of 1 or more, and one may have -1, for the devices that are "
                f"left. Got {size.value}."
            )
    return sizes


def datasets(chains: dict[str, Node], axes: Collection[str]) -> None:
    """It also reads each value as its type and makes paths absolute, in place."""
    done: set[str] = set()

    def visit(name: str, user: Node, trail: tuple[str, ...]) -> None:
        if name not in chains:
            raise user.error(messages.unknown("dataset", name, "The config", chains))
        trail = nodes.following(trail, name, user, "datasets use")
        for step in () if name in done else chains[name].walk():
            for used in _check_step(step, step.callee, axes) if step.callee else ():
                visit(used.value, used, trail)
        done.add(name)

    for name, chain in chains.items():
        visit(name, chain, ())


def _check_step(step: Node, callee: Callee, axes: Collection[str]) -> list[Node]:
    """Gives the names of the datasets that it uses."""
    given = step.value
    used: list[Node] = []
    for key, node in given.items():
        if key == "seed" and node.typed == "":
            raise node.error("seed has no value. Give a number, or null to have one drawn.")
        argument, what = callee.arguments.get(key, ANYTHING), f"{key} of {callee.short}"
        if argument.syntax is Syntax.SHARDING:
            given[key] = _sharding(node, what, axes)
        elif argument.syntax is Syntax.DATASET:
            used += _dataset_names(node)
        elif key == nodes.OPTIONS and type(node.value) in (str, list):
            raise node.error(f"{what} must be a mapping, such as {{anon: true}}.")
        elif argument.syntax is not Syntax.FUNCTION:
            node = _as_type(node, argument.schema, what)
            given[key] = _absolute(node) if argument.syntax is Syntax.PATH else node
            used += [node] * (argument.syntax is Syntax.CLASS_NAMES and isinstance(node.value, str))
    for key in callee.required:
        if key not in given:
            example = f"{callee.short}: {{{key}: ...}}"
            raise step.error(f"{callee.short} needs the argument {key!r}, as in `{example}`.")
    if callee.name in ("map", "random_map"):
        _check_ops(given["fn"], callee.name, "host" in given and given["host"].value)
    if callee.role is Role.OP and _is_decoder(callee):
        # A decoder judges its arguments when it is called, so it is tried on a tiny image.
        rng = [np.random.default_rng(0)] if callee.draws else []
        with nodes.errors_at(step):
            callee.fn(*rng, _ONE_PIXEL, **step.plain())
    return used


def _dataset_names(node: Node) -> Iterator[Node]:
    if isinstance(node.value, str):
        yield node
    for child in () if node.callee else node.children:
        yield from _dataset_names(child)


def _check_ops(op: Node, verb: str, host: bool, alone: bool = True) -> None:
    """Whether each op suits the verb: random or not, on the host or on the device."""
    if not op.callee:
        for item in op.children:
            _check_ops(item, verb, host, alone=False)
    elif op.callee.name == signatures.WRAPPER:
        for inner in filter(None, [op.value.get("fn")]):
            _check_ops(inner, verb, host, alone)
    else:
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
    return signatures.is_ours(callee.fn) and callee.fn.__module__.startswith("jaxdata.io.")


def _sharding(node: Node, what: str, axes: Collection[str]) -> Node:
    if isinstance(node.value, dict):
        return node.holding(node.each(lambda field: _sharding(field, what, axes)))
    spec = _as_type(node, SHARDING, what)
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


def _as_type(node: Node, schema: Schema, what: str) -> Node:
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
    return _WORDS[schema["type"]][plural] + (f" of {_words(inner, True)}" if inner else "")
