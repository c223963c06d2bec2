"""What a config can name. All of it is read off the public functions and their signatures."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

import jaxdata
from jaxdata._config import hints
from jaxdata._config.hints import Schema
from jaxdata._dataset import Dataset
from jaxdata._dataset.reading import Readable

FROM = "from"
WRAPPER = "with_fields"
"""It makes an op of the same kind as its own: random or not, for the host or the device."""
NESTING = ("flat_map", "interleave")
"""They draw a seed for the inner datasets that lack one, and a config has to record it."""


class Role(enum.Enum):
    SOURCE = "source"
    VERB = "verb"
    OP = "op"


class Kind(enum.Enum):
    """How an argument is written."""

    VALUE = enum.auto()
    PATH = enum.auto()
    FUNCTION = enum.auto()
    DATASET = enum.auto()
    SHARDING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Argument:
    kind: Kind
    schema: Schema
    """The values that it takes, as JSON Schema. For `many`, each of them."""
    required: bool = False
    many: bool = False
    """A list, with one item for each function or dataset, or for each of `*args`."""
    spread: bool = False


@dataclasses.dataclass(frozen=True)
class Entry:
    fn: Callable[..., Any]
    arguments: dict[str, Argument]
    """Those that a config gives: not the dataset, the key or the element."""
    draws: str | None = None
    """For a random op, its first parameter: `key` on the device, and `rng` on the host."""
    makes_op: bool = False
    takes_any: bool = False


@functools.cache
def entries(role: Role) -> dict[str, Entry]:
    found = {name: describe(fn, role) for name, fn in _functions(role)}
    if role is Role.SOURCE:
        found[FROM] = describe(_from, role)
    if role is Role.VERB:
        # A chain goes on with one dataset, and `split` gives several.
        part = Argument(Kind.VALUE, {"type": "integer"}, required=True)
        split = found["split"]
        found["split"] = dataclasses.replace(split, arguments=split.arguments | {"part": part})
        seed = Argument(Kind.VALUE, hints.as_schema(int | None))
        for name in NESTING:
            arguments = found[name].arguments | {"seed": seed}
            found[name] = dataclasses.replace(found[name], arguments=arguments)
    return found


def _from(dataset: Dataset) -> Dataset:
    """Goes on from another dataset of this config."""
    return dataset


def _functions(role: Role) -> Iterator[tuple[str, Callable[..., Any]]]:
    if role is Role.OP:
        for module in (jaxdata.augment, jaxdata.io):
            yield from ((name, getattr(module, name)) for name in module.__all__)
        return
    for name, fn in inspect.getmembers(Dataset, inspect.isfunction):
        static = isinstance(inspect.getattr_static(Dataset, name), staticmethod)
        if name.startswith("_") or static != (role is Role.SOURCE):
            continue
        if static or name == "apply" or "Self" in str(fn.__annotations__.get("return")):
            yield name, fn
    if role is Role.SOURCE:
        for name in dir(jaxdata):
            fn = getattr(jaxdata, name)
            if inspect.isfunction(fn) and (name == "load" or hints.of(fn).get("return") is Dataset):
                yield name, fn


def describe(fn: Callable[..., Any], role: Role) -> Entry:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return Entry(fn, {}, takes_any=True)
    annotations, ours = hints.of(fn), is_ours(fn)
    makes_op = role is Role.OP and ours and hints.is_function(annotations.get("return"))
    first = parameters[0].name if parameters else None
    draws = first if role is Role.OP and first in ("key", "rng") else None
    supplied = 0 if role is Role.SOURCE or makes_op else 1 + bool(draws)
    arguments = {}
    for parameter in parameters[supplied:]:
        if parameter.kind is Parameter.VAR_KEYWORD:
            continue
        argument = _argument(parameter, annotations.get(parameter.name, Any), ours)
        # A tuple is spread over a user's op, so its other parameters may be part of the element.
        spreads = role is Role.OP and not ours and parameter.kind is not Parameter.KEYWORD_ONLY
        arguments[parameter.name] = (
            dataclasses.replace(argument, required=False) if spreads else argument
        )
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    return Entry(fn, arguments, draws, makes_op, takes_any)


def is_ours(fn: Any) -> bool:
    return (getattr(fn, "__module__", None) or "").startswith("jaxdata.")


def _argument(parameter: Parameter, hint: Any, ours: bool) -> Argument:
    name = parameter.name if ours else ""
    spread = many = parameter.kind is Parameter.VAR_POSITIONAL
    kind, schema = Kind.VALUE, hints.as_schema(hint)
    if any(map(hints.is_function, hints.options(hint))):
        kind = Kind.FUNCTION
    elif name == "datasets" or hint in (Dataset, Readable):
        kind, many = Kind.DATASET, name == "datasets"
    elif name == "sharding":
        kind = Kind.SHARDING
    elif name == "path" or any(map(hints.is_path, hints.options(hint))):
        kind, schema = Kind.PATH, schema or hints.as_schema(str | None)
    elif name == "seed":
        schema = hints.as_schema(int | None)
    elif name == "split":  # One split, since a chain is one dataset.
        schema = hints.as_schema(str)
    elif name == "class_names":  # Or the dataset to take them from.
        schema = {"anyOf": [*schema["anyOf"], hints.as_schema(str)]}
    if many and kind is Kind.VALUE:
        schema = {"anyOf": [schema, {"type": "array", "items": schema}]}
    required = parameter.default is Parameter.empty or (name, parameter.default) == ("split", None)
    if parameter.default is None and schema and not required and "anyOf" not in schema:
        schema = {"anyOf": [schema, hints.as_schema(type(None))]}
    return Argument(kind, schema, required, many, spread)
