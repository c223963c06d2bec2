"""The JSON Schema of a config, for editors."""

import inspect

from jaxdata._config import compose, signatures
from jaxdata._config.signatures import Argument, Callee, Role, Schema, Syntax

_IMPORT_PATH = "[.:]"
_STRING = {"type": "string"}


def schema() -> Schema:
    chain = {"minItems": 1, "additionalItems": _ref("verb")} | _list([_ref("source")])
    definitions = {role.value: _step(role) for role in Role} | {
        "variable": _STRING | {"pattern": r"^\$\{.+\}$"},
        "function": _any(_ref("op"), _list(_ref("function"))),
        "chain": {"description": "A source, then steps in order."} | chain,
    }
    changes = {"type": "object", "description": "Changes to the steps of an extended config."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A jaxdata config",
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "$schema": _STRING,
            "version": {"enum": [1, compose.VERSION], "description": "Absent, it is the latest."},
            "extends": _any(_STRING, _list(_STRING)),
            "vars": {"type": "object", "description": "Values to use as ${vars.name}."},
            "mesh": _mapping(_any({"type": "integer", "minimum": -1}, _ref("variable"))),
            "datasets": _mapping(_any(_ref("chain"), changes, {"type": "null"}, _ref("variable"))),
        },
        "definitions": definitions,
    }


def _step(role: Role) -> Schema:
    callees = dict(sorted(signatures.public(role).items()))
    bare = [name for name, callee in callees.items() if not callee.required]
    with_arguments = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": 1,
        "properties": {name: _body(callee) for name, callee in callees.items()},
        "patternProperties": {_IMPORT_PATH: {}},
        "additionalProperties": False,
    }
    return _any({"enum": bare}, {"type": "string", "pattern": _IMPORT_PATH}, with_arguments)


def _body(callee: Callee) -> Schema:
    values = {name: _value(argument) for name, argument in callee.arguments.items()}
    required = callee.required
    forms = [
        {"type": "object", "properties": values, "additionalProperties": False}
        | ({"required": required} if required else {})
    ]
    if not required:
        forms.append({"type": "null"})
    if values and required in ([], list(values)[:1]):
        forms.append({"not": {"type": "object"}, "allOf": list(values.values())[:1]})
    summary = (inspect.getdoc(callee.fn) or "").partition("\n\n")[0]
    return {"description": " ".join(summary.split()), "anyOf": forms}


def _value(argument: Argument) -> Schema:
    if argument.syntax is Syntax.SHARDING:
        return _any(signatures.SHARDING, {"type": "object"})
    if argument.syntax is Syntax.FUNCTION:
        return _ref("function") if argument.required else _any(_ref("function"), {"type": "null"})
    if argument.syntax is Syntax.DATASET:
        one = _any(_STRING, _ref("chain"))
        return _any(_STRING, _list(one), _mapping(one)) if argument.many else one
    return _or_variable(argument.schema)


def _or_variable(schema: Schema) -> Schema:
    if not schema:
        return schema
    inner = ("items", "additionalProperties")
    options = [
        {key: _or_variable(value) if key in inner else value for key, value in option.items()}
        for option in schema.get("anyOf", [schema])
    ]
    return _any(*options, _ref("variable"))


def _any(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _list(items: Schema | list[Schema]) -> Schema:
    return {"type": "array", "items": items}


def _mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
