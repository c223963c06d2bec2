"""The functions that a config can name, and what each takes. All is read off their signatures."""

import collections.abc
import enum
import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import jaxdata
from jaxdata._dataset import Dataset

Schema = dict[str, Any]
"""JSON Schema. An empty one takes anything."""

JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    type(None): "null",
    list: "array",
    dict: "object",
}
NESTING = ("flat_map", "interleave")
"""They draw a seed for the inner datasets that lack one, and a config has to record it."""
WRAPPER = "with_fields"
"""It makes an op of the same kind as its own: random or not, for the host or the device."""

Role = enum.StrEnum("Role", "SOURCE VERB OP")
Syntax = enum.Enum("Syntax", "VALUE PATH FUNCTION DATASET CLASS_NAMES SHARDING")
"""How an argument is written."""


class Argument(NamedTuple):
    syntax: Syntax
    schema: Schema
    required: bool = False
    many: bool = False
    """Whether it is several functions, datasets or values."""
    spread: bool = False
    """Whether it is `*args`."""


ANYTHING = Argument(Syntax.VALUE, {})


class Callee(NamedTuple):
    """A source, a verb or an op."""

    name: str
    role: Role
    fn: Callable[..., Any]
    arguments: dict[str, Argument]
    """Those that a config gives: not the dataset, the key or the element."""
    draws: str | None = None
    """For a random op, its first parameter: `key` on the device, and `rng` on the host."""
    makes_op: bool = False
    takes_any: bool = False

    @property
    def short(self) -> str:
        """What it is called in errors and overrides: an import path's last part."""
        return re.split("[:.]", self.name)[-1]

    @property
    def required(self) -> list[str]:
        return [name for name, argument in self.arguments.items() if argument.required]


@functools.cache
def public(role: Role) -> dict[str, Callee]:
    """jaxdata's own sources, verbs or ops."""
    found = {name: describe(name, fn, role) for name, fn in _public_functions(role).items()}
    if role is Role.VERB:
        # A chain goes on with one dataset, and `split` gives several.
        found["split"].arguments["part"] = Argument(Syntax.VALUE, schema_of(int), required=True)
        for name in NESTING:
            found[name].arguments["seed"] = Argument(Syntax.VALUE, schema_of(int | None))
    return found


def _public_functions(role: Role) -> dict[str, Any]:
    if role is Role.OP:
        modules = (jaxdata.augment, jaxdata.audio, jaxdata.io)
        return {name: getattr(module, name) for module in modules for name in module.__all__}
    found = {"from": _from} if role is Role.SOURCE else {}
    for owner in (Dataset, jaxdata):
        for name, fn in inspect.getmembers(owner, inspect.isfunction):
            is_verb = next(iter(inspect.signature(fn).parameters), None) == "self"
            returns = str(fn.__annotations__.get("return"))
            gives_dataset = name in ("apply", "load") or re.search(r"\b(Self|Dataset)\b", returns)
            if gives_dataset and is_verb == (role is Role.VERB) and not name.startswith("_"):
                found["Dataset.load" if fn is Dataset.load else name] = fn
    return found


def _from(dataset: Dataset) -> Dataset:
    """Goes on from another dataset of this config."""
    return dataset


def is_ours(fn: Any) -> bool:
    return (getattr(fn, "__module__", None) or "").startswith("jaxdata.")


def describe(name: str, fn: Callable[..., Any], role: Role) -> Callee:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return Callee(name, role, fn, {}, takes_any=True)
    try:
        hints = typing.get_type_hints(fn)
    except Exception:  # A user's annotations may name what only a type checker imports.
        hints = {}
    ours, is_op = is_ours(fn), role is Role.OP
    makes_op = is_op and ours and _class(hints.get("return")) is Callable
    first = parameters[0].name if parameters else None
    draws = first if is_op and first in ("key", "rng") else None
    supplied = 0 if role is Role.SOURCE or makes_op else 1 + bool(draws)
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
    arguments = {
        each.name: _argument(each, hints.get(each.name, Any), ours, is_op)
        for each in parameters[supplied : len(parameters) - takes_any]
    }
    return Callee(name, role, fn, arguments, draws, makes_op, takes_any)


def _argument(parameter: Parameter, hint: Any, ours: bool, of_op: bool) -> Argument:
    name, classes = parameter.name if ours else "", list(map(_class, _options(hint)))
    spread = parameter.kind is Parameter.VAR_POSITIONAL
    syntax, schema = Syntax.VALUE, schema_of(hint)
    if Callable in classes:
        syntax = Syntax.FUNCTION
    elif name in ("dataset", "datasets") or hint is Dataset:
        syntax = Syntax.DATASET
    elif name == "sharding":
        syntax = Syntax.SHARDING
    elif name == "path" or any(map(_is_path, classes)):
        syntax, schema = Syntax.PATH, schema or schema_of(str | None)
    elif name == "class_names":  # Or the dataset to take them from.
        syntax, schema = Syntax.CLASS_NAMES, schema_of(hint | str)
    elif name == "seed":
        schema = schema_of(int | None)
    elif name == "split":  # One split, since a chain is one dataset.
        schema = schema_of(str)
    elif spread:
        schema = {"anyOf": [schema, {"type": "array", "items": schema}]}
    required = parameter.default is Parameter.empty or (name, parameter.default) == ("split", None)
    if of_op and not ours and parameter.kind is not Parameter.KEYWORD_ONLY:
        required = False  # A tuple is spread over a user's op, so this may be part of the element.
    if parameter.default is None and schema and not required and "anyOf" not in schema:
        schema = {"anyOf": [schema, {"type": "null"}]}
    return Argument(syntax, schema, required, spread or name == "datasets", spread)


def schema_of(hint: Any) -> Schema:
    """The values of an annotation that YAML can write."""
    found: dict[str, Schema] = {}
    items: list[Any] = []
    for option in _options(hint):
        cls, inner = _class(option), typing.get_args(option)
        if cls is typing.Literal and all(type(choice) in JSON_TYPES for choice in inner):
            for choice in inner:
                name = JSON_TYPES[type(choice)]
                found.setdefault(name, {"enum": []}).get("enum", []).append(choice)
        elif cls in (list, tuple, collections.abc.Sequence, collections.abc.Iterable):
            items += [item for item in inner if item is not ...] or [Any]
            found["array"] = {"items": schema_of(typing.Union[*items])}
        elif cls in (dict, collections.abc.Mapping):
            found["object"] = {"additionalProperties": schema_of(inner[1]) if inner else {}}
        elif cls in JSON_TYPES or _is_path(cls):
            found[JSON_TYPES.get(cls, "string")] = {}
        elif cls is not complex and not getattr(cls, "__module__", "").startswith(("jax", "numpy")):
            return {}
    if complex in _options(hint):  # `ArrayLike` takes a flag only by accident.
        found = {name: rest for name, rest in found.items() if name not in ("boolean", "integer")}
    # Python may reorder a union, and null reads best at the end.
    names = sorted(found, key=lambda name: (name == "null", name == "array", name))
    options = [{"type": name} | found[name] for name in names]
    return {"anyOf": options} if len(options) > 1 else options[0] if options else {}


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if _class(hint) in (typing.Union, types.UnionType) else (hint,)


def _class(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _is_path(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, os.PathLike)


SHARDING = schema_of(str | list[str | list[str] | None] | None)
