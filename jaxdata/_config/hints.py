"""Reads a function's annotations as JSON Schema."""

import collections.abc
import os
import types
import typing
from typing import Any

Schema = dict[str, Any]
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_LISTS = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)


def of(fn: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(fn)
    except Exception:  # A user's annotations may name what only a type checker imports.
        return {}


def options(hint: Any) -> tuple[Any, ...]:
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if union else (hint,)


def is_function(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) is collections.abc.Callable


def is_path(hint: Any) -> bool:
    cls = typing.get_origin(hint) or hint
    return isinstance(cls, type) and issubclass(cls, os.PathLike)


def as_schema(hint: Any) -> Schema:
    """An empty schema takes anything."""
    if Any in options(hint):
        return {}
    found: list[Schema] = []
    choices: list[Any] = []
    for option in options(hint):
        cls, inner = typing.get_origin(option) or option, typing.get_args(option)
        if cls is typing.Literal and all(type(choice) in _TYPES for choice in inner):
            choices += inner
            continue
        if cls in _LISTS:
            alike = inner and (cls is not tuple or len(set(inner) - {...}) == 1)
            schema = {"type": "array", "items": as_schema(inner[0]) if alike else {}}
        elif cls in (dict, collections.abc.Mapping):
            schema = {
                "type": "object",
                "additionalProperties": as_schema(inner[1]) if inner else {},
            }
        elif cls in _TYPES or is_path(option):
            schema = {"type": _TYPES.get(cls, "string")}
        elif cls is complex or getattr(cls, "__module__", "").startswith(("jax", "numpy")):
            continue  # The other members of `ArrayLike` cover what YAML can write.
        else:
            return {}
        found += [schema] * (schema not in found)
    if complex in options(hint):  # `ArrayLike` takes a flag only by accident.
        found = [schema for schema in found if schema["type"] not in ("boolean", "integer")]
    for cls, name in _TYPES.items():
        listed = [choice for choice in choices if type(choice) is cls]
        if listed and {"type": name} not in found:
            found.append({"type": name, "enum": listed})
    # Python may reorder a union, and null reads best at the end.
    found.sort(
        key=lambda schema: (schema["type"] == "null", schema["type"] == "array", str(schema))
    )
    return {"anyOf": found} if len(found) > 1 else found[0] if found else {}
