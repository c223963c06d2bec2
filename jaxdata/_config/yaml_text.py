"""YAML to nodes and back. PyYAML only parses: no tag is ever constructed."""

import codecs
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from jaxdata._config import nodes
from jaxdata._config.nodes import ConfigError, Location, Node

# YAML 1.2's numbers, in which 1e-3 is one and 010 is ten, with the booleans that people type.
_SCALARS: list[tuple[str, Callable[[str], Any]]] = [
    (r"|~|null", lambda _: None),
    (r"true|yes|on", lambda _: True),
    (r"false|no|off", lambda _: False),
    (r"[-+]?[0-9]{1,100}(_[0-9]{1,100}){0,9}", int),
    (r"0x[0-9a-f]{1,100}", lambda text: int(text, 16)),
    (r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", float),
    (r"[-+]?\.inf|\.nan", lambda text: float(text.replace(".", ""))),
]


def scalar(text: str) -> Any:
    """What an unquoted value means."""
    for pattern, convert in _SCALARS:
        if re.fullmatch(pattern, text, re.IGNORECASE):
            return convert(text)
    return text


def read(path: pathlib.Path) -> Node:
    with path.open("rb") as file:
        data = file.read(nodes.MOST_BYTES + 1)
    if len(data) > nodes.MOST_BYTES:
        raise ConfigError(f"{path}: A config may have {nodes.MOST_BYTES:,} bytes. This has more.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: This is not UTF-8. Save the file as UTF-8.") from None
    if path.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    folder = path.absolute().parent
    return parse(text, lambda line: Location(f"{path}:{line}", folder))


def parse(text: str, place_of: Callable[[int], Location]) -> Node:
    try:
        root = _EventParser(yaml.parse(text, yaml.SafeLoader), place_of).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, place_of) from None
    except yaml.reader.ReaderError as error:
        label = place_of(text.count("\n", 0, error.position) + 1).label
        raise ConfigError(f"{label}: YAML allows no character {error.character:#x}.") from None
    return nodes.check_size(root)


def _syntax_error(error: Any, text: str, place_of: Callable[[int], Location]) -> ConfigError:
    line = error.problem_mark.line
    message = f"This is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    written = "".join(text.splitlines()[line : line + 1])
    if "\t" in written:
        message += ". Use spaces, not tabs"
    elif re.search(r"\{.*(\w\[|\$\{)|\[.*\$\{", written):
        message += ". Within { } or [ ], put quotes around a value that has brackets"
    return ConfigError(f"{place_of(line + 1).label}: {message}.")


class _EventParser:
    def __init__(self, events: Iterator[Any], place_of: Callable[[int], Location]) -> None:
        self._events, self._place_of = events, place_of
        self._anchors: dict[str, Node] = {}
        self._merged = 0

    def document(self) -> Node:
        found: list[Node] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                found.append(self._node(event, 1))
        found = [node for node in found if node.typed != ""]
        if len(found) > 1:
            raise found[1].error("A second document begins here. A config is one.")
        return found[0] if found else Node(None, self._place_of(1))

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(None, self._place_of(event.start_mark.line + 1))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(
                    f"No anchor &{event.anchor} ends before this. "
                    "If this is a glob, put quotes around it."
                )
            return self._anchors[event.anchor]
        if event.tag is not None:
            raise node.error(
                f"A config takes no YAML tags. Got {event.tag}. "
                "Name a function by its import path, as in my_module:my_function."
            )
        if depth > nodes.MOST_DEPTH:
            raise node.error(nodes.TOO_DEEP)
        if isinstance(event, yaml.SequenceStartEvent):
            node = node.holding([self._node(item, depth + 1) for item in self._until_end()])
        elif isinstance(event, yaml.MappingStartEvent):
            node = node.holding(self._mapping(depth + 1))
        elif event.style is None:
            if "\N{NO-BREAK SPACE}" in event.value:  # Text from a web page often has them.
                raise node.error("Here is a no-break space. Type a plain one, or add quotes.")
            node = Node(scalar(event.value), node.place, event.value)
        else:
            node = node.holding(event.value)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        found: dict[str, Node] = {}
        merges = False
        for event in self._until_end():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            name = key.value if key.typed is None else key.typed
            if not isinstance(name, str):
                raise key.error("A key must be a name, and not a list or a mapping.")
            if name in found:
                raise key.error(
                    f"The key {name!r} is here twice. The first is at {found[name].place.label}."
                )
            found[name] = Node(value.value, key.place, value.typed)
            merges |= key.typed == "<<"
        return self._inherited(found.pop("<<")) | found if merges else found

    def _inherited(self, merge: Node) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        for part in reversed(merge.listed):
            if not isinstance(part.value, dict):
                raise merge.error("<< takes a mapping, or a list of them.")
            self._merged += len(part.value)
            if self._merged > nodes.MOST_VALUES:
                raise merge.error(nodes.TOO_MANY)
            inherited |= part.value
        return inherited


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e-3` unquoted, which is text by its rules and a number by ours.
        style = None if isinstance(scalar(data), str) else "'"
        if not data.isprintable():  # Other styles fold some kinds of line break.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def write(value: Any) -> str:
    return yaml.dump(
        value, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
