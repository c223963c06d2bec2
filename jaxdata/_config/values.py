"""Checks a value against the schema of its argument, and reads it as that type."""

import contextlib
import json
import os

from jaxdata._config.hints import Schema
from jaxdata._config.nodes import Node
from jaxdata._sources import wording
from jaxdata._storage import paths

_CLASSES: dict[str, tuple[type, ...]] = {
    "array": (list,),
    "boolean": (bool,),
    "integer": (int,),
    "null": (type(None),),
    "number": (int, float),
    "object": (dict,),
    "string": (str,),
}
_WORDS = {
    "array": ("a list", "lists"),
    "boolean": ("true or false", "true or false"),
    "integer": ("an integer", "integers"),
    "null": ("null", "null"),
    "number": ("a number", "numbers"),
    "object": ("a mapping", "mappings"),
    "string": ("text", "text"),
}


class _Mismatch(Exception):
    """Its text, if it has any, offers the nearest choice."""


def checked(node: Node, schema: Schema, what: str) -> Node:
    try:
        return _read(node, schema)
    except _Mismatch as hint:
        raise node.error(f"{what} must be {_words(schema)}. Got {node.shown()}.{hint}") from None


def _read(node: Node, schema: Schema) -> Node:
    value = node.value
    options = {o.get("type"): o for o in schema.get("anyOf", [schema])}
    if node.typed == "None" and options.keys() & {"null", None}:
        return node.holding(None)
    known = any(type(value) in classes for classes in _CLASSES.values())
    if not known:
        return node  # From Python, such as an array. The function that takes it is its judge.
    for kind, option in options.items():
        if kind is None or type(value) in _CLASSES[kind]:
            with contextlib.suppress(_Mismatch):
                return _inside(node, option)
    if "integer" in options and isinstance(value, float) and value.is_integer():
        return _inside(node.holding(int(value)), options["integer"])  # As in `take: 1e4`.
    text = value if isinstance(value, str) else node.typed
    if "string" in options and text and value is not None:
        return _inside(node.holding(text), options["string"])
    raise _Mismatch


def _inside(node: Node, schema: Schema) -> Node:
    if "enum" in schema and node.value not in schema["enum"]:
        is_text = isinstance(node.value, str)
        raise _Mismatch(wording.nearest(node.value, schema["enum"]) if is_text else "")
    if isinstance(node.value, list):
        return node.holding([_read(item, schema.get("items", {})) for item in node.value])
    if isinstance(node.value, dict):
        each = schema.get("additionalProperties", {})
        return node.holding({key: _read(item, each) for key, item in node.value.items()})
    return node.holding(node.value.replace("$${", "${")) if isinstance(node.value, str) else node


def _words(schema: Schema, plural: bool = False) -> str:
    if "anyOf" in schema:
        return " or ".join(_words(option, plural) for option in schema["anyOf"])
    if "enum" in schema:
        return " or ".join(repr(x) if isinstance(x, str) else json.dumps(x) for x in schema["enum"])
    inner = schema.get("items") or schema.get("additionalProperties")
    return _WORDS[schema["type"]][plural] + (f" of {_words(inner, True)}" if inner else "")


def absolute(node: Node) -> Node:
    """Paths as they are meant: from the folder of the file that they were written in."""
    if isinstance(node.value, list):
        return node.holding([absolute(item) for item in node.value])
    if not isinstance(node.value, str | os.PathLike):
        return node
    if str(node.value).lower() in ("true", "false"):
        raise node.error(f"{node.value} is no path. Give one, or remove the step to turn it off.")
    path = os.fspath(node.value)
    if not path or paths.is_url(path):
        return node.holding(path)
    return node.holding(str(node.place.folder / os.path.expanduser(path)))
