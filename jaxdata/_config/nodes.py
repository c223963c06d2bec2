"""A config as a tree in which every value remembers where it was written."""

import dataclasses
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdata._sources import wording

MOST_BYTES = 1 << 20
MOST_DEPTH = 64
MOST_VALUES = 100_000
_LONGEST_SHOWN = 60


class ConfigError(ValueError):
    """A mistake in a config. The message begins with its place."""


class Place(NamedTuple):
    label: str
    """Such as `train.yaml:12`."""
    folder: pathlib.Path
    """What a path that is written here is relative to."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    value: Any
    """A list of nodes, a dict of nodes, a `Call`, or anything else as a single value."""
    place: Place
    typed: str | None = None
    """The characters of an unquoted value, for where `no` or `2024` is meant as text."""

    def holding(self, value: Any) -> "Node":
        return Node(value, self.place)

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.place.label}: {message}")

    def shown(self) -> str:
        text = self.typed or repr(plain(self)).replace("None", "null")
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A source, a verb or an op, with its arguments by name."""

    name: str
    arguments: dict[str, Node]


def plain(node: Node) -> Any:
    """The value as ordinary lists and dicts."""
    value = node.value
    if isinstance(value, Call):
        return {value.name: plain(node.holding(value.arguments))} if value.arguments else value.name
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def children(node: Node) -> list[Node]:
    value = node.value.arguments if isinstance(node.value, Call) else node.value
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def check_size(root: Node) -> None:
    """Counts values as aliases and variables repeat them, and stops as soon as a limit is past."""
    pending, count = [(root, 1)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MOST_VALUES:
            raise root.error(
                f"This expands to over {MOST_VALUES:,} values. Keep data in files of its own."
            )
        if depth > MOST_DEPTH:
            raise too_deep(node)
        pending += [(child, depth + 1) for child in children(node)]


def too_deep(node: Node) -> ConfigError:
    return node.error(f"Values are nested over {MOST_DEPTH} deep.")


def from_python(value: Any, label: str, depth: int = 1) -> Node:
    """Nodes of a mapping, an OmegaConf node or a ConfigDict. A key's path stands for its line."""
    node = Node(value, Place(label, pathlib.Path.cwd()))
    if depth > MOST_DEPTH:
        raise too_deep(node)
    if is_config_dict(value):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return node.holding(
            {str(key): from_python(value[key], f"{label}.{key}", depth + 1) for key in value}
        )
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return node.holding(
            [from_python(item, f"{label}.{i}", depth + 1) for i, item in enumerate(value)]
        )
    return node


def is_config_dict(value: Any) -> bool:
    return any(cls.__module__.startswith("ml_collections.") for cls in type(value).__mro__)


def unknown(kind: str, wrong: str, owner: str, known: Collection[str]) -> str:
    return wording.unknown(kind, wrong, owner, list(known))
