"""YAML to nodes and back. PyYAML only parses: no tag is ever constructed."""

import codecs
import pathlib
import re
from collections.abc import Callable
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
        return nodes.check_size(_Reader(text, place_of).document())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, place_of) from None
    except yaml.reader.ReaderError as error:
        label = place_of(text.count("\n", 0, error.position) + 1).label
        raise ConfigError(f"{label}: YAML allows no character {error.character:#x}.") from None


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


class _Reader:
    def __init__(self, text: str, place_of: Callable[[int], Location]) -> None:
        self._events, self._place_of = yaml.parse(text, yaml.SafeLoader), place_of
        self._anchors: dict[str, Node] = {}
        self._merged = 0

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        found = [node for event in starts if (node := self._node(event, 1)).typed != ""]
        if len(found) > 1:
            raise found[1].error("A second document begins here. A config is one.")
        return found[0] if found else Node(None, self._place_of(1))

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(getattr(event, "value", None), self._place_of(event.start_mark.line + 1))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in self._anchors:
                return self._anchors[event.anchor]
            fix = "If this is a glob, put quotes around it."
            raise node.error(f"No anchor &{event.anchor} ends before this. {fix}")
        if event.tag is not None:
            fix = "Name a function by its import path, as in my_module:my_function."
            raise node.error(f"A config takes no YAML tags. Got {event.tag}. {fix}")
        if depth > nodes.MOST_DEPTH:
            raise node.error(nodes.TOO_DEEP)
        if isinstance(event, yaml.CollectionStartEvent):
            items = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                items.append(self._node(inner, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = node.holding(items if is_list else self._mapping(items[::2], items[1::2]))
        elif event.style is None:
            if "\N{NO-BREAK SPACE}" in event.value:  # Text from a web page often has them.
                raise node.error("Here is a no-break space. Type a plain one, or add quotes.")
            node = Node(scalar(event.value), node.place, event.value)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, keys: list[Node], values: list[Node]) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for key, value in zip(keys, values, strict=True):
            name = key.value if key.typed is None else key.typed
            if not isinstance(name, str):
                raise key.error("A key must be a name, and not a list or a mapping.")
            if first := found.get(name):
                raise key.error(f"{name!r} is here twice. The first is at {first.place.label}.")
            found[name] = Node(value.value, key.place, value.typed)
        if any(key.typed == "<<" for key in keys):
            for part in (merge := found.pop("<<")).listed:
                if not isinstance(part.value, dict):
                    raise merge.error("<< takes a mapping, or a list of them.")
                self._merged += len(part.value)
                if self._merged > nodes.MOST_VALUES:
                    raise merge.error(nodes.TOO_MANY)
                found = part.value | found
        return found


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
