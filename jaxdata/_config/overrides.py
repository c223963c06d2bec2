"""Dotted overrides, such as `train.batch.batch_size=256`."""

import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdata._config import nodes, steps, yaml_text
from jaxdata._config.nodes import Call, ConfigError, Node, Place
from jaxdata._sources import wording

REMOVE = object()


class NoMatch(ConfigError):
    """A path leads nowhere."""


def parse(given: Any) -> Iterator[tuple[list[str], Node]]:
    """The path and the value of each override."""
    if isinstance(given, Mapping):
        for path, value in given.items():
            yield str(path).split("."), nodes.from_python(value, f"override {path}")
        return
    for text in [given] if isinstance(given, str) else given:
        place = Place(f"override {text}", pathlib.Path.cwd())
        path, equals, value = text.partition("=") if isinstance(text, str) else ("", "", "")
        if path.startswith("~") and not equals:
            yield path[1:].split("."), Node(REMOVE, place)
        elif path and equals:
            yield path.strip().split("."), _value(value.strip(), place)
        else:
            raise Node(None, place).error("Write path=value, as in train.batch.batch_size=256.")


def _value(text: str, place: Place) -> Node:
    # Only brackets and quotes call for YAML, so that `*.csv`, `a #1` and `C:\data` stay whole.
    if text.startswith(("[", "{", "'", '"')):
        return yaml_text.parse(text, lambda _: place)
    return Node(yaml_text.scalar(text), place, text)


def _changed(old: Node, new: Node) -> Node:
    """A value given to a step is its first argument, as in a file. The others are kept."""
    call = old.value
    if not isinstance(call, Call):
        return new
    if isinstance(new.value, dict):
        for path, value in new.value.items():
            old = assign(old, path.split("."), value)
        return old
    if new.value is None:
        raise new.error(f"To remove {steps.short(call.name)}, override it with ~ before its path.")
    return old.holding(Call(call.name, call.arguments | {steps.FIRST: new}))


def assign(node: Node, path: list[str], new: Node) -> Node:
    """A copy of `node` with `new` at `path`. Only a step's argument may be absent beforehand."""
    if not path:
        return _changed(node, new)
    (head, *rest), value = path, node.value
    removes = new.value is REMOVE and not rest
    if isinstance(value, list):
        index = _index(value, head, new)
        if removes:
            return node.holding(value[:index] + value[index + 1 :])
        # A number stands for a place in the list, and a name for the step that is there.
        whole = not rest and _is_number(head)
        item = new if whole else assign(value[index], rest, new)
        return node.holding([*value[:index], item, *value[index + 1 :]])
    if isinstance(value, Call):
        if head == steps.short(value.name) and head not in value.arguments and not removes:
            return assign(node, rest, new)
        if not rest and not removes and not _is_changed_within(value.arguments.get(head), new):
            return node.holding(Call(value.name, value.arguments | {head: new}))
        inner = _in_mapping(value.arguments, path, new, steps.short(value.name))
        return node.holding(Call(value.name, inner))
    if isinstance(value, dict):
        return node.holding(_in_mapping(value, path, new, "It"))
    raise _no_match(new, f"{node.shown()} is one value, with no {head!r} in it.")


def _is_changed_within(old: Node | None, new: Node) -> bool:
    """Whether `new` names ops that `old` holds, and so changes them in place."""
    if old is None or not isinstance(new.value, dict):
        return False
    held = [item.value for item in (old.value if isinstance(old.value, list) else [old])]
    names = {steps.short(call.name) for call in held if isinstance(call, Call)}
    return bool(names) and (len(held) > 1 or any(key.split(".")[0] in names for key in new.value))


def _in_mapping(held: dict[str, Node], path: list[str], new: Node, owner: str) -> dict[str, Node]:
    head, *rest = path
    if head not in held:
        raise _no_match(new, nodes.unknown("key", head, owner, held))
    if rest:
        return held | {head: assign(held[head], rest, new)}
    if new.value is REMOVE:
        return {key: value for key, value in held.items() if key != head}
    if _is_changed_within(held[head], new):
        for inner, value in new.value.items():
            held = held | {head: assign(held[head], inner.split("."), value)}
        return held
    return held | {head: new}


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,9}", text) is not None


def _index(items: list[Node], head: str, new: Node) -> int:
    if _is_number(head):
        if not -len(items) <= int(head) < len(items):
            raise _no_match(new, f"The list has {len(items)} items, counted from 0. Got {head}.")
        return int(head) % len(items)
    names = [steps.short(item.value.name) if isinstance(item.value, Call) else "" for item in items]
    found = [index for index, name in enumerate(names) if name == head]
    if len(found) > 1:
        raise new.error(
            f"{len(found)} steps are called {head}. In place of the name, write the number of the "
            f"one that you mean: {wording.listing(map(str, found))}."
        )
    if not found:
        raise _no_match(new, nodes.unknown("step", head, "The list", list(filter(None, names))))
    return found[0]


def _no_match(new: Node, reason: str) -> NoMatch:
    return NoMatch(f"{new.place.label}: This matches nothing. {reason}")
