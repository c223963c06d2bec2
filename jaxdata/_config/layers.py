"""Lays a config over those that it extends."""

import os
import pathlib
from typing import Any

from jaxdata._config import nodes, overrides, yaml_text
from jaxdata._config.nodes import ConfigError, Node, Place
from jaxdata._config.steps import Steps
from jaxdata._sources import wording

SECTIONS = ("vars", "mesh", "datasets")
VERSION = 2
MOST_FILES = 32
_IGNORED = "$schema"


class Layers:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._open: list[pathlib.Path] = []
        self._applied: set[pathlib.Path] = set()
        self.sections: dict[str, dict[str, Node]] = {name: {} for name in SECTIONS}
        self.of_version_1: set[Place] = set()

    def add_file(self, path: pathlib.Path, asker: Node | None = None) -> Node:
        fail: Any = asker.error if asker else ConfigError
        real = pathlib.Path(os.path.realpath(path))
        if real in self._open:
            cycle = [*self._open[self._open.index(real) :], real]
            raise fail(f"These configs extend each other: {' -> '.join(map(str, cycle))}.")
        if len(self._applied) + len(self._open) >= MOST_FILES:
            raise fail(f"A config may be made of at most {MOST_FILES} files.")
        try:
            root = yaml_text.read(path)
        except OSError as error:
            beside = [file.name for file in path.parent.glob("*.y*ml")]
            hint = wording.nearest(path.name, beside) * isinstance(error, FileNotFoundError)
            raise fail(f"Cannot read the config {path}: {error.strerror}.{hint}") from None
        # A base that two parents share comes once, or it would undo the first parent's changes.
        if real not in self._applied:
            self._open.append(real)
            self.add(root)
            self._applied.add(self._open.pop())
        return root

    def add(self, root: Node) -> None:
        if not isinstance(root.value, dict):
            raise root.error(f"A config is a mapping with the key `datasets`. Got {root.shown()}.")
        if (stated := root.value.get("version")) and stated.value not in (1, VERSION):
            raise stated.error(
                f"This release reads configs of format versions 1 to {VERSION}. Got "
                f"{stated.shown()}. If a later release wrote this one, upgrade jaxdata."
            )
        for key, node in root.value.items():
            if key not in (*SECTIONS, "extends", "version", _IGNORED):
                message = nodes.unknown("key", key, "A config", [*SECTIONS, "extends", "version"])
                under = " A dataset goes under `datasets`." * isinstance(node.value, list)
                raise node.error(message + under)
        if (bases := root.value.get("extends")) and bases.value is not None:
            for base in bases.value if isinstance(bases.value, list) else [bases]:
                if not isinstance(base.value, str | os.PathLike):
                    raise base.error(f"extends takes a path or a list of them. Got {base.shown()}.")
                self.add_file(_shortened(base.place.folder / os.path.expanduser(base.value)), base)
        for name in filter(root.value.__contains__, SECTIONS):
            self.change(name, root.value[name])
        if stated and stated.value == 1:
            held = [node for section in self.sections.values() for node in section.values()]
            while held:
                node = held.pop()
                self.of_version_1.add(node.place)
                held += nodes.children(node)

    def change(self, section: str, node: Node) -> None:
        if not isinstance(node.value, dict | None):
            raise node.error(f"{section} must be a mapping of names. Got {node.shown()}.")
        given, held = node.value or {}, self.sections[section]
        if section == "mesh":
            self.sections[section] = given  # Axes make sense only together.
        elif section == "vars":
            held |= given
        else:
            for name, value in given.items():
                if value.value is None and name in held:
                    del held[name]
                elif isinstance(value.value, dict) and name in held:
                    held[name] = self._patched(held[name], value)
                else:
                    held[name] = self._steps.chain(value)

    def _patched(self, chain: Node, changes: Node) -> Node:
        """A mapping in place of a list changes the inherited steps that it names."""
        for path, value in changes.value.items():
            chain = self._steps.chain(overrides.assign(chain, path.split("."), value))
        return chain


def _shortened(path: pathlib.Path) -> pathlib.Path:
    here = pathlib.Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path
