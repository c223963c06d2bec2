"""A config as a tree in which every value remembers where it was written."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdata._config.signatures import Callee
from jaxdata._storage import urls

MOST_BYTES = 1 << 20
MOST_DEPTH = 64
MOST_VALUES = 100_000
TOO_DEEP = f"Values are nested over {MOST_DEPTH} deep."
TOO_MANY = f"This expands to over {MOST_VALUES:,} values. Keep data in files of its own."
OPTIONS = "storage_options"
"""The argument whose values may be secret."""
_LONGEST_SHOWN = 60


class ConfigError(ValueError):
    """A mistake in a config. The message begins with its place."""


class Location(NamedTuple):
    label: str
    """Such as `train.yaml:12`."""
    folder: pathlib.Path
    """What a path that is written here is relative to."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    value: Any
    """A list of nodes, a dict of nodes, or anything else as a single value."""
    place: Location
    typed: str | None = None
    """The characters of an unquoted value, for where `no` or `2024` is meant as text."""
    callee: Callee | None = None
    """What a step or an op calls. Its value is then its arguments, by name."""

    def holding(self, value: Any) -> "Node":
        return Node(value, self.place, callee=self.callee)

    @property
    def children(self) -> list["Node"]:
        if isinstance(self.value, dict):
            return list(self.value.values())
        return self.value if isinstance(self.value, list) else []

    @property
    def listed(self) -> list["Node"]:
        """The items of a list. Anything else is one item."""
        return self.value if isinstance(self.value, list) else [self]

    def each(self, fn: Callable[["Node"], Any]) -> Any:
        """The list or dict of what `fn` gives for each child. A single value is as it is."""
        if isinstance(self.value, dict):
            return {key: fn(child) for key, child in self.value.items()}
        return list(map(fn, self.value)) if isinstance(self.value, list) else self.value

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def plain(self) -> Any:
        """The value as ordinary lists and dicts."""
        return self.each(Node.plain)

    def shown(self) -> str:
        def public(node: Node) -> Any:
            value = node.each(public)
            has_options = isinstance(value, dict) and OPTIONS in value
            return value | {OPTIONS: "***"} if has_options else value

        text = urls.redacted(self.typed or repr(public(self)).replace("None", "null"))
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.place.label}: {urls.redacted(message)}")


def from_python(value: Any, label: str, depth: int = 1) -> Node:
    """Nodes of a mapping, an OmegaConf node or a ConfigDict. A key's path stands for its line."""
    place = Location(label, pathlib.Path.cwd())
    if depth > MOST_DEPTH:
        raise Node(value, place).error(TOO_DEEP)
    if any(cls.__module__.startswith("ml_collections.") for cls in type(value).__mro__):
        value = value.to_dict()
    if isinstance(value, Mapping):
        value = {str(key): from_python(value[key], f"{label}.{key}", depth + 1) for key in value}
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
        value = [from_python(item, f"{label}.{i}", depth + 1) for i, item in enumerate(value)]
    return Node(value, place)


def check_size(root: Node) -> Node:
    """Counts values as aliases and variables repeat them, and stops as soon as a limit is past."""
    pending = [(root, 1)]
    for _ in range(MOST_VALUES):
        node, depth = pending.pop()
        if depth > MOST_DEPTH:
            raise node.error(TOO_DEEP)
        pending += [(child, depth + 1) for child in node.children]
        if not pending:
            return root
    raise root.error(TOO_MANY)


def following(trail: tuple[str, ...], name: str, user: Node, cycle: str) -> tuple[str, ...]:
    """The trail of files, variables or datasets that use each other, with `name` added."""
    if name in trail:
        raise user.error(f"These {cycle} each other: {' -> '.join([*trail, name])}.")
    if len(trail) >= MOST_DEPTH:
        raise user.error(TOO_DEEP)
    return (*trail, name)


@contextlib.contextmanager
def errors_at(node: Node) -> Iterator[None]:
    """Puts a place on an error: that of the op and the argument that it names, if any."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        known = isinstance(error, ValueError | TypeError | OSError)
        message = rest = str(error) if known else f"{type(error).__name__}: {error}"
        named = [n for n in node.walk() if n.callee and message.startswith(f"{n.callee.name}: ")]
        if len(named) == 1:
            node, rest = named[0], message.partition(": ")[2]
        if node.callee:
            node = node.value.get(rest.partition(" ")[0], node)
        raise node.error(message) from error
