"""Puts the value of each `${vars.name}` in its place."""

import re

from jaxdata._config import nodes, steps
from jaxdata._config.nodes import Call, Node


class Variables:
    def __init__(self, declared: dict[str, Node]) -> None:
        self._declared = declared
        self._values: dict[str, Node] = {}
        self._open: list[str] = []

    def check_used(self, name: str) -> None:
        if name not in self._values:
            raise self._declared[name].error(
                f"This changes nothing: no step uses ${{vars.{name}}}."
            )

    def fill(self, node: Node) -> Node:
        value = node.value
        if isinstance(value, Call):
            return node.holding(Call(value.name, self.fill(node.holding(value.arguments)).value))
        if isinstance(value, dict):
            return node.holding({key: self.fill(item) for key, item in value.items()})
        if isinstance(value, list):
            return node.holding([self.fill(item) for item in value])
        if steps.is_variable(node):
            return self._value(value[2:-1], node)
        return self._text(node) if isinstance(value, str) and "${" in value else node

    def _text(self, node: Node) -> Node:
        place, length = node.place, 0

        def piece(match: re.Match[str]) -> str:
            nonlocal place, length
            if match[1] is None:
                return "$${"  # Unescaped when it is used, so that it cannot pass for a variable.
            found = self._value(match[1], node)
            if isinstance(found.value, list | dict | None):
                raise node.error(f"{match[0]} is {found.shown()}, which cannot be part of text.")
            if not match.start():  # A path is relative to where its beginning was written.
                place = place._replace(folder=found.place.folder)
            text = found.typed or str(found.value)
            if (length := length + len(text)) > nodes.MOST_BYTES:
                raise node.error(f"This expands to over {nodes.MOST_BYTES:,} characters.")
            return text

        text = steps.VARIABLE.sub(piece, node.value)
        return Node(text, place)

    def _value(self, reference: str, user: Node) -> Node:
        section, _, name = reference.strip().partition(".")
        if section != "vars" or name not in self._declared:
            known = [f"vars.{name}" for name in self._declared]
            raise user.error(nodes.unknown("variable", reference, "The config", known))
        if name in self._open:
            raise user.error(f"These variables use each other: {' -> '.join([*self._open, name])}.")
        if len(self._open) >= nodes.MOST_DEPTH:
            raise nodes.too_deep(user)
        if name not in self._values:
            self._open.append(name)
            self._values[name] = self.fill(self._declared[name])
            nodes.check_size(self._values[name])
            self._open.pop()
        return self._values[name]
