"""Makes one checked config of a file, those that it extends, overrides and variables."""

import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from jaxdata._config import nodes, steps, yaml_text
from jaxdata._config.nodes import ConfigError, Location, Node
from jaxdata._config.signatures import Callee
from jaxdata._sources import messages
from jaxdata._storage import urls

VERSION = 2
MOST_FILES = 32
_REMOVE = object()
_SECTIONS = ("vars", "mesh", "datasets")
_KEYS = (*_SECTIONS, "extends", "version")
_IN_TEXT = re.compile(rf"\$\$\{{|{steps.VARIABLE.pattern}")
_NUMBER = re.compile(r"-?[0-9]{1,9}")
_SECRET_NAME = re.compile(rf"{nodes.OPTIONS}|(secret|token|key|password)$", re.IGNORECASE)


class Config:
    """Nothing here opens a source or looks at the devices."""

    def __init__(self, config: Any, changes: Any = ()) -> None:
        self.vars: dict[str, Node] = {}
        self.mesh: dict[str, Node] = {}
        self.datasets: dict[str, Node] = {}
        self.of_version_1: set[Location] = set()
        self._parser = steps.StepParser()
        self._files: set[str] = set()
        self._values: dict[str, Node] = {}

        if isinstance(config, str | os.PathLike):
            root = self._add_file(pathlib.Path(os.path.expanduser(config)), None, ())
        elif isinstance((root := nodes.from_python(config, "config")).value, dict):
            self._add(root, ())
        else:
            raise TypeError(f"from_config takes a path or a mapping. Got {type(config).__name__}.")
        # An override sets a variable in order to change something. So does an extending config.
        own = root.value["vars"].children if {"extends", "vars"} <= root.value.keys() else []
        may_be_unused = set(self.vars.values()) - set(own)
        if isinstance(changes, Mapping):
            for path, value in changes.items():
                self._override(str(path), nodes.from_python(value, f"override {path}"))
        else:
            for text in [changes] if isinstance(changes, str) else changes:
                self._override(*_parse_override(text))

        axes = nodes.check_size(self._filled(root.holding(self.mesh), ()))
        chains = nodes.check_size(self._filled(root.holding(self.datasets), ()))
        for name, node in self.vars.items():
            if name not in self._values and node not in may_be_unused:
                raise node.error(f"This changes nothing: no step uses ${{vars.{name}}}.")
        self.mesh = self._parser.axes = _sizes(axes)
        uses: dict[str, list[Node]] = {}
        for name, chain in chains.value.items():
            self._parser.used = uses[name] = []
            self.datasets[name] = self._parser.chain(chain)
        for name, chain in self.datasets.items():
            _check_uses(uses, chain.holding(name), ())
        if not self.names:
            raise root.error("The config has no dataset. Name one or more under `datasets`.")

    @property
    def names(self) -> list[str]:
        """A dataset whose name begins with an underscore is only there for others to use."""
        return [name for name in self.datasets if not name.startswith("_")]

    def _add_file(self, path: pathlib.Path, user: Node | None, trail: tuple[str, ...]) -> Node:
        fail: Any = user.error if user else ConfigError
        real = os.path.realpath(path)
        trail = nodes.following(trail, real, user, "configs extend") if user else (real,)
        try:
            root = yaml_text.read(path)
        except OSError as error:
            beside = [file.name for file in path.parent.glob("*.y*ml")]
            hint = messages.nearest(path.name, beside) * isinstance(error, FileNotFoundError)
            raise fail(f"Cannot read the config {path}: {error.strerror}.{hint}") from None
        # A base that two parents share comes once, or it would undo the first parent's changes.
        if real not in self._files:
            self._files.add(real)
            if len(self._files) > MOST_FILES:
                raise fail(f"A config may be made of at most {MOST_FILES} files.")
            self._add(root, trail)
        return root

    def _add(self, root: Node, trail: tuple[str, ...]) -> None:
        if not isinstance(root.value, dict):
            raise root.error(f"A config is a mapping with the key `datasets`. Got {root.shown()}.")
        version = root.value.get("version", root.holding(VERSION))
        if version.value not in (1, VERSION):
            raise version.error(
                f"This release reads configs of format versions 1 to {VERSION}. Got "
                f"{version.shown()}. If a later release wrote this one, upgrade jaxdata."
            )
        for key, node in root.value.items():
            if key not in (*_KEYS, "$schema"):
                under = " A dataset goes under `datasets`." * isinstance(node.value, list)
                raise node.error(messages.unknown("key", key, "A config", _KEYS) + under)
        bases = root.value.get("extends")
        for base in bases.listed if bases and bases.value is not None else ():
            if not isinstance(base.value, str | os.PathLike):
                raise base.error(f"extends takes a path or a list of them. Got {base.shown()}.")
            path, here = base.place.folder / os.path.expanduser(base.value), pathlib.Path.cwd()
            shortest = path.relative_to(here) if path.is_relative_to(here) else path
            self._add_file(shortest, base, trail)
        for section in filter(root.value.__contains__, _SECTIONS):
            self._merge(section, root.value[section])
        if version.value == 1:
            written = [*self.vars.values(), *self.datasets.values()]
            self.of_version_1 |= {node.place for top in written for node in top.walk()}

    def _merge(self, section: str, node: Node) -> None:
        if not isinstance(node.value, dict | None):
            raise node.error(f"{section} must be a mapping of names. Got {node.shown()}.")
        given = node.value or {}
        if section == "mesh":
            self.mesh = given  # Axes make sense only together.
        elif section == "vars":
            self.vars |= given
        else:
            for name, value in given.items():
                if name in self.datasets and value.value is None:
                    del self.datasets[name]
                elif name in self.datasets and isinstance(value.value, dict):
                    for path, change in value.value.items():
                        changed = _assign(self.datasets[name], path.split("."), change)
                        self.datasets[name] = self._parser.chain(changed)
                else:
                    self.datasets[name] = self._parser.chain(value)

    def _override(self, dotted: str, value: Node) -> None:
        """A path may leave out `datasets.` or `vars.`, and `*` is each dataset that fits."""
        path = dotted.split(".")
        if (head := path[0]) not in _SECTIONS:
            known = [*self.datasets, *self.vars, "mesh"]
            if head in self.datasets and head in self.vars:
                raise value.error(f"Write datasets.{head} or vars.{head}: there are both.")
            if head not in (*known, "*"):
                raise _no_match(value, messages.unknown("name", head, "The config", known))
            path = ["vars" if head in self.vars else "datasets", *path]
        section, *rest = path
        if not rest:
            self._merge(section, value)
            return
        held, misses = value.holding(getattr(self, section)), []
        names = list(self.datasets) if path[:2] == ["datasets", "*"] else rest[:1]
        for name in names:
            try:
                held = _assign(held, [name, *rest[1:]], value)
            except _NoMatch as miss:
                misses.append(miss)
        if misses and len(misses) == len(names):
            raise misses[0]
        setattr(self, section, held.value)
        self.datasets = {name: self._parser.chain(chain) for name, chain in self.datasets.items()}

    def _filled(self, node: Node, trail: tuple[str, ...]) -> Node:
        """With the value of each `${vars.name}` in its place."""
        if node.children:
            return node.holding(node.each(lambda child: self._filled(child, trail)))
        if not (isinstance(node.value, str) and "${" in node.value):
            return node
        if whole := steps.VARIABLE.fullmatch(node.value):
            return self._variable(whole[1], node, trail)
        place, length = node.place, 0

        def piece(match: re.Match[str]) -> str:
            nonlocal place, length
            if match[1] is None:
                return "${"
            found = self._variable(match[1], node, trail)
            if isinstance(found.value, list | dict | None):
                raise node.error(f"{match[0]} is {found.shown()}, which cannot be part of text.")
            if not match.start():  # A path is relative to where its beginning was written.
                place = place._replace(folder=found.place.folder)
            text = found.typed or str(found.value)
            if (length := length + len(text)) > nodes.MOST_BYTES:
                raise node.error(f"This expands to over {nodes.MOST_BYTES:,} characters.")
            return text

        text = _IN_TEXT.sub(piece, node.value)
        return Node(text, place)

    def _variable(self, reference: str, user: Node, trail: tuple[str, ...]) -> Node:
        section, _, name = reference.strip().partition(".")
        if section != "vars" or name not in self.vars:
            known = [f"vars.{name}" for name in self.vars]
            raise user.error(messages.unknown("variable", reference, "The config", known))
        if name not in self._values:
            trail = nodes.following(trail, name, user, "variables use")
            self._values[name] = nodes.check_size(self._filled(self.vars[name], trail))
        return self._values[name]


def _sizes(axes: Node) -> dict[str, Node]:
    sizes = axes.each(lambda size: steps.as_type(size, {"type": "integer"}, "The size of an axis"))
    free = [size for size in sizes.values() if size.value == -1]
    for size in sizes.values():
        if size.value < 1 and size not in free[:1]:
            raise size.error(
                "An axis has a size of 1 or more, and one may have -1, for the devices that are "
                f"left. Got {size.value}."
            )
    return sizes


def _check_uses(uses: dict[str, list[Node]], name: Node, trail: tuple[str, ...]) -> None:
    """That the dataset exists, and is not made of itself."""
    if name.value not in uses:
        raise name.error(messages.unknown("dataset", name.value, "The config", uses))
    trail = nodes.following(trail, name.value, name, "datasets use")
    for used in uses[name.value]:
        _check_uses(uses, used, trail)
    uses[name.value] = []  # It is sound, and need not be followed again.


class _NoMatch(ConfigError):
    """A path leads nowhere."""


def _no_match(new: Node, reason: str) -> _NoMatch:
    return _NoMatch(f"{new.place.label}: This matches nothing. {reason}")


def _parse_override(text: Any) -> tuple[str, Node]:
    path, equals, value = map(str.strip, text.partition("=") if isinstance(text, str) else [""] * 3)
    is_secret = _SECRET_NAME.search(path) or nodes.OPTIONS in value
    shown = f"{path}=***" if is_secret else urls.redacted(str(text))
    place = Location(f"override {shown}", pathlib.Path.cwd())
    if path.startswith("~") and not equals:
        return path[1:], Node(_REMOVE, place, text)
    if not (path and equals):
        raise Node(None, place).error("Write path=value, as in train.batch.batch_size=256.")
    # Only brackets and quotes call for YAML, so that `*.csv`, `a #1` and `C:\data` stay whole.
    if value.startswith(("[", "{", "'", '"')):
        return path, yaml_text.parse(value, lambda _: place)
    return path, Node(yaml_text.scalar(value), place, value)


def _assign(node: Node, path: list[str], new: Node) -> Node:
    """A copy of `node` with `new` at `path`. Only a step's argument may be absent beforehand."""
    if not path:
        return _changed(node, node.callee, new) if node.callee else new
    (head, *rest), callee = path, node.callee
    removes = new.value is _REMOVE and not rest
    if not isinstance(node.value, list | dict):
        raise _no_match(new, f"{node.shown()} is one value, with no {head!r} in it.")
    items: Any = node.value.copy()
    if callee and head == callee.short and head not in items and not removes:
        return _assign(node, rest, new)  # An op that stands alone is named like one in a list.
    key = _index(items, head, new) if isinstance(items, list) else head
    if isinstance(items, dict) and key not in items and (rest or removes or not callee):
        raise _no_match(new, messages.unknown("key", head, callee.short if callee else "It", items))
    if removes:
        del items[key]
    elif rest or (isinstance(items, list) and not _NUMBER.fullmatch(head)):
        items[key] = _assign(items[key], rest, new)
    elif isinstance(items, dict) and key in items and _names_ops_of(new, items[key]):
        items[key] = _patched(items[key], new)
    else:
        items[key] = new
    return node.holding(items)


def _changed(old: Node, callee: Callee, new: Node) -> Node:
    """A value given to a step is its first argument, as in a file. The others are kept."""
    if isinstance(new.value, dict):
        return _patched(old, new)
    if new.value is None:
        raise new.error(f"To remove {callee.short}, override it with ~ before its path.")
    return old.holding(old.value | steps.by_name(callee, new))


def _patched(node: Node, changes: Node) -> Node:
    for path, value in changes.value.items():
        node = _assign(node, path.split("."), value)
    return node


def _names_ops_of(new: Node, old: Node) -> bool:
    """Whether `new` names ops that `old` holds, and so changes them in place."""
    names = {op.callee.short for op in old.listed if op.callee}
    if not (names and isinstance(new.value, dict)):
        return False
    return len(old.listed) > 1 or any(path.split(".")[0] in names for path in new.value)


def _index(items: list[Node], head: str, new: Node) -> int:
    """A number stands for a place in the list, and a name for the step that is there."""
    if _NUMBER.fullmatch(head):
        if not -len(items) <= int(head) < len(items):
            raise _no_match(new, f"The list has {len(items)} items, counted from 0. Got {head}.")
        return int(head)
    names = {index: item.callee.short for index, item in enumerate(items) if item.callee}
    found = [index for index, name in names.items() if name == head]
    if len(found) > 1:
        raise new.error(
            f"{len(found)} steps are called {head}. In place of the name, write the number of the "
            f"one that you mean: {messages.listing(map(str, found))}."
        )
    if not found:
        raise _no_match(new, messages.unknown("step", head, "The list", names.values()))
    return found[0]
