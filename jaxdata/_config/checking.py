"""The checks that need a whole config. All pass before any source is opened."""

import numpy as np

from jaxdata._config import api, nodes, steps, values
from jaxdata._config.api import Argument, Entry, Kind, Role
from jaxdata._config.blame import blamed
from jaxdata._config.nodes import Call, Node
from jaxdata._dataset import Dataset

_AXES = {
    "anyOf": [{"type": "string"}, {"type": "null"}, {"type": "array", "items": {"type": "string"}}]
}
SPEC = {"anyOf": [{"type": "string"}, {"type": "null"}, {"type": "array", "items": _AXES}]}
_MAPS = ("map", "random_map")
_ONE_PIXEL = b"P5 1 1 255 \0"


class Checker:
    """Gives each chain back with its values read as their types, and its paths absolute."""

    def __init__(self, known: steps.Steps, datasets: dict[str, Node], axes: list[str]) -> None:
        self._steps, self._datasets, self._axes = known, datasets, axes
        self._open: list[str] = []
        self._done: dict[str, Node] = {}

    def dataset(self, name: str, user: Node) -> Node:
        if name not in self._datasets:
            raise user.error(nodes.unknown("dataset", name, "The config", self._datasets))
        if name in self._open:
            raise user.error(f"These datasets use each other: {' -> '.join([*self._open, name])}.")
        if len(self._open) >= nodes.MOST_DEPTH:
            raise nodes.too_deep(user)
        if name not in self._done:
            self._open.append(name)
            self._done[name] = self._chain(self._datasets[name])
            self._open.pop()
        return self._done[name]

    def _chain(self, node: Node) -> Node:
        first, *rest = node.value
        return node.holding(
            [self._call(first, Role.SOURCE), *(self._call(s, Role.VERB) for s in rest)]
        )

    def _call(self, node: Node, role: Role) -> Node:
        entry, name = self._steps.entry(node, role), steps.short(node.value.name)
        arguments = {}
        for key, value in node.value.arguments.items():
            if key == "seed" and value.typed == "":
                raise value.error("seed has no value. Give a number, or null to have one drawn.")
            argument = entry.arguments.get(key, Argument(Kind.VALUE, {}))
            arguments[key] = self._argument(argument, value, f"{key} of {name}")
        for key, argument in entry.arguments.items():
            if argument.required and key not in arguments:
                raise node.error(
                    f"{name} needs the argument {key!r}, as in `{name}: {{{key}: ...}}`."
                )
        named = arguments.get("class_names")
        if named and isinstance(named.value, str) and api.is_ours(entry.fn):
            self.dataset(named.value, named)
        if node.value.name in _MAPS and role is Role.VERB:
            host = "host" in arguments and arguments["host"].value
            self._check_ops(arguments["fn"], name, bool(host))
        checked = node.holding(Call(node.value.name, arguments))
        if role is Role.OP and _is_decoder(entry):
            _rehearse(entry, checked)
        return checked

    def _argument(self, argument: Argument, node: Node, what: str) -> Node:
        if argument.kind is Kind.SHARDING:
            return self._sharding(node, what)
        if argument.kind in (Kind.VALUE, Kind.PATH):
            read = values.checked(node, argument.schema, what)
            return values.absolute(read) if argument.kind is Kind.PATH else read
        if node.value is None and not argument.required:
            return node
        one = self._function if argument.kind is Kind.FUNCTION else self._reference
        if argument.many and isinstance(node.value, dict):
            return node.holding({key: one(item, what) for key, item in node.value.items()})
        if argument.many and isinstance(node.value, list):
            return node.holding([one(item, what) for item in node.value])
        return one(node, what)

    def _function(self, node: Node, what: str) -> Node:
        if isinstance(node.value, list):
            return node.holding([self._function(item, what) for item in node.value])
        if isinstance(node.value, Call):
            return self._call(node, Role.OP)
        if not callable(node.value):
            raise node.error(f"{what} must be an op, or a list of them. Got {node.shown()}.")
        return node

    def _reference(self, node: Node, what: str) -> Node:
        if isinstance(node.value, list):
            return self._chain(node)
        if isinstance(node.value, Dataset):
            return node
        name = values.checked(node, {"type": "string"}, f"{what}, the name of a dataset,")
        self.dataset(name.value, node)
        return name

    def _sharding(self, node: Node, what: str) -> Node:
        if isinstance(node.value, dict):
            return node.holding({k: self._sharding(item, what) for k, item in node.value.items()})
        spec = values.checked(node, SPEC, what)
        for part in [spec, *nodes.children(spec)]:
            for axis in [part, *nodes.children(part)]:
                if isinstance(axis.value, str) and axis.value not in self._axes:
                    message = nodes.unknown("axis", axis.value, "The mesh", self._axes)
                    if not self._axes:
                        message = f"There is no mesh. Add `mesh: {{{axis.value}: -1}}` at the top."
                    raise axis.error(message)
        parts = spec.value if isinstance(spec.value, list) else [spec]
        named = [a.value for p in parts for a in (p.value if isinstance(p.value, list) else [p])]
        if twice := [axis for axis in named if axis and named.count(axis) > 1]:
            raise spec.error(f"The axis {twice[0]!r} is named twice. Each splits one dimension.")
        return spec

    def _check_ops(self, fn: Node, verb: str, host: bool) -> None:
        """Whether each op suits the verb: random or not, on the host or on the device."""
        while isinstance(fn.value, Call) and fn.value.name == api.WRAPPER:
            fn = fn.value.arguments["fn"]
        for op in _flattened(fn):
            entry, name = self._steps.entry(op, Role.OP), steps.short(op.value.name)
            ours = api.is_ours(entry.fn)
            if _is_decoder(entry) and not host:
                raise op.error(f"{name} runs on the host. Give its {verb} `host: true`.")
            if _draws(entry) and verb == "map" and (ours or isinstance(fn.value, list)):
                raise op.error(f"{name} is random, so it goes under random_map, and not map.")
            if _draws(entry) == "key" and host and ours:
                raise op.error(f"{name} runs on the device. Give it a random_map with no `host`.")
            if ours and not _draws(entry) and verb == "random_map" and op is fn:
                raise op.error(f"{name} is not random, so it goes under map, and not random_map.")


def _is_decoder(entry: Entry) -> bool:
    return api.is_ours(entry.fn) and entry.fn.__module__.startswith("jaxdata.io.")


def _rehearse(entry: Entry, node: Node) -> None:
    """A decoder judges its arguments when it is called, so it is called on a made-up file."""
    rng = [np.random.default_rng(0)] if entry.draws else []
    with blamed(node):
        entry.fn(*rng, _ONE_PIXEL, **nodes.plain(node.holding(node.value.arguments)))


def _draws(entry: Entry) -> str | None:
    return "key" if entry.makes_op else entry.draws


def _flattened(node: Node) -> list[Node]:
    if isinstance(node.value, list):
        return [op for item in node.value for op in _flattened(item)]
    if isinstance(node.value, Call) and node.value.name == api.WRAPPER:
        return _flattened(node.value.arguments["fn"])
    return [node] if isinstance(node.value, Call) else []
