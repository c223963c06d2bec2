"""A config, read and checked. Nothing here opens a source or looks at the devices."""

import dataclasses
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxdata._config import checking, layers, nodes, overrides, values
from jaxdata._config.nodes import Node, Place
from jaxdata._config.steps import Steps
from jaxdata._config.variables import Variables


@dataclasses.dataclass(frozen=True)
class Document:
    steps: Steps
    mesh: dict[str, Node]
    datasets: dict[str, Node]
    of_version_1: set[Place]

    @property
    def names(self) -> list[str]:
        """A dataset whose name begins with an underscore is only there for others to use."""
        return [name for name in self.datasets if not name.startswith("_")]


def read(config: Any, changes: Any = ()) -> Document:
    steps = Steps()
    stack = layers.Layers(steps)
    if isinstance(config, str | os.PathLike):
        root = stack.add_file(pathlib.Path(os.path.expanduser(config)))
    elif isinstance(config, Mapping) or nodes.is_config_dict(config):
        root = nodes.from_python(config, "config")
        stack.add(root)
    else:
        raise TypeError(f"from_config takes a path or a mapping. Got {type(config).__name__}.")
    declared = dict(stack.sections["vars"])
    for path, value in overrides.parse(changes):
        _override(stack, steps, path, value)

    variables = Variables(stack.sections["vars"])
    filled = {}
    for name in ("mesh", "datasets"):
        filled[name] = variables.fill(root.holding(stack.sections[name]))
        nodes.check_size(filled[name])
    own = root.value["vars"].value if "vars" in root.value else None
    for name, node in stack.sections["vars"].items():
        # A config that extends another sets variables in order to change it.
        misspelt = "extends" in root.value and isinstance(own, dict) and name in own
        if misspelt or node is not declared.get(name):
            variables.check_used(name)
    mesh = _mesh(filled["mesh"].value)
    chains = {name: steps.chain(node) for name, node in filled["datasets"].value.items()}
    checker = checking.Checker(steps, chains, list(mesh))
    datasets = {name: checker.dataset(name, root) for name in chains}
    document = Document(steps, mesh, datasets, stack.of_version_1)
    if not document.names:
        raise root.error("The config has no dataset. Name one or more under `datasets`.")
    return document


def _mesh(axes: dict[str, Node]) -> dict[str, Node]:
    integer = {"type": "integer"}
    sizes = {a: values.checked(n, integer, f"The size of the axis {a!r}") for a, n in axes.items()}
    free = 0
    for size in sizes.values():
        free += size.value == -1
        if size.value < -1 or size.value == 0 or free > 1:
            raise size.error(
                "An axis has a size of 1 or more, and one may have -1, for the devices that are "
                f"left. Got {size.value}."
            )
    return sizes


def _override(stack: layers.Layers, steps: Steps, path: list[str], value: Node) -> None:
    """A path may leave out `datasets.` or `vars.`, and `*` stands for each dataset that fits."""
    sections = stack.sections
    if path[0] not in layers.SECTIONS:
        owners = [name for name in ("datasets", "vars") if path[0] in sections[name]]
        if len(owners) > 1:
            raise value.error(f"Write datasets.{path[0]} or vars.{path[0]}: there are both.")
        if not owners and path[0] != "*":
            known = [*sections["datasets"], *sections["vars"], "mesh"]
            reason = nodes.unknown("name", path[0], "The config", known)
            raise value.error(f"This matches nothing. {reason}")
        path = [*(owners or ["datasets"]), *path]
    section, *rest = path
    if not rest:
        stack.change(section, value)
        return
    every = section == "datasets" and rest[0] == "*"
    held, misses = value.holding(sections[section]), []
    targets = list(held.value) if every else rest[:1]
    for name in targets:
        try:
            held = overrides.assign(held, [name, *rest[1:]], value)
        except overrides.NoMatch as miss:
            misses.append(miss)
    if misses and len(misses) == len(targets):
        raise misses[0]
    sections[section] = held.value
    if section == "datasets":
        sections[section] = {name: steps.chain(chain) for name, chain in held.value.items()}
