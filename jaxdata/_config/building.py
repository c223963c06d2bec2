"""Makes the calls that a checked config spells out."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata._config import api, functions, nodes, steps
from jaxdata._config.api import Argument, Kind, Role
from jaxdata._config.blame import blamed
from jaxdata._config.document import Document
from jaxdata._config.nodes import Call, Node
from jaxdata._dataset import Dataset
from jaxdata._inspect import coordinates
from jaxdata._iterator import specs
from jaxdata._verbs import checks, stages
from jaxdata._verbs.stages import Randomness, Stage

_DIVIDING = ("select", "shard", "skip", "split")
_ALLOW = "allow_overlap"


class Builder:
    """Builds each dataset when it is first asked for."""

    def __init__(self, document: Document, *, sharded: bool = True, skip_bad: bool = False) -> None:
        """Without `sharded` there is no mesh. With `skip_bad`, sources leave out what is bad."""
        self.document, self._sharded, self._skip_bad = document, sharded, skip_bad
        self.failed_to_open = False
        """Whether the last error was a source's, which may be the fault of its files."""
        self._built: dict[str, Dataset] = {}
        self._origins: dict[Stage, Node] = {}
        self._seen: set[Randomness] = set()
        self.drawn: dict[Node, list[Randomness]] = {}
        """The seeds that each step drew for lack of a given one."""

    @functools.cached_property
    def mesh(self) -> Mesh | None:
        axes = self.document.mesh
        if not (axes and self._sharded):
            return None
        devices, sizes = jax.devices(), [node.value for node in axes.values()]
        fixed = abs(math.prod(sizes))
        if fixed > len(devices) or (-1 in sizes and len(devices) % fixed):
            needs = f"{'a multiple of ' * (-1 in sizes)}{fixed}"
            raise max(axes.values(), key=lambda node: node.value).error(
                f"The mesh needs {needs} devices, and there are {len(devices)}. To try it on a "
                f"CPU, set JAX_NUM_CPU_DEVICES={fixed}."
            )
        shape = [len(devices) // fixed if size == -1 else size for size in sizes]
        return Mesh(mesh_utils.create_device_mesh(shape, devices[: math.prod(shape)]), tuple(axes))

    def dataset(self, name: str) -> Dataset:
        if name not in self._built:
            self._built[name] = self._chain(self.document.datasets[name])
        return self._built[name]

    def _chain(self, node: Node) -> Dataset:
        first, *rest = node.value
        dataset = self._step(first, Role.SOURCE)
        for step in rest:
            dataset = self._step(step, Role.VERB, dataset)
        return dataset

    def _step(self, node: Node, role: Role, *above: Dataset) -> Dataset:
        entry, name = self.document.steps.entry(node, role), node.value.name
        if name == "pad_to" and node.place in self.document.of_version_1:  # It cut anything.
            node.value.arguments.setdefault("cut", node.holding(True))
        spread, named = self._arguments(node, role)
        part = named.pop("part") if name == "split" else None
        seed = named.pop("seed", None) if name in api.NESTING else None
        if self._skip_bad and "skip_bad" in entry.arguments:
            named["skip_bad"] = True
        if isinstance(named.get("class_names"), str) and api.is_ours(entry.fn):
            named["class_names"] = self.dataset(named["class_names"]).class_names
        self.failed_to_open = role is Role.SOURCE
        with blamed(node):
            build = functools.partial(entry.fn, *above, *spread, **named)
            unchecked = node.place in self.document.of_version_1 and name in _DIVIDING
            result = _as_saved(node, build) if unchecked and _ALLOW not in named else build()
            if part is not None:
                if not 0 <= part < len(result):
                    raise ValueError(f"part must be from 0 to {len(result) - 1}. Got {part}.")
                result = result[part]
            if seed is not None:
                result = Dataset(dataclasses.replace(result._stage, random=checks.randomness(seed)))
            if role is Role.SOURCE and not api.is_ours(entry.fn):
                result = Dataset.from_source(result)
        self.failed_to_open = False
        if not isinstance(result, Dataset):
            raise node.error(
                f"Each step must give one Dataset, but with these arguments {steps.short(name)} "
                f"gives a value of type {type(result).__name__}."
            )
        self._note(node, result._stage)
        return result

    def _note(self, node: Node, made: Stage) -> None:
        for stage in made.lineage():
            random = stage.randomness
            if random and not random.given and random not in self._seen:
                self._seen.add(random)
                self.drawn.setdefault(node, []).append(random)
            if stage not in self._origins:
                self._origins[stage] = node
                if isinstance(stage, stages.Map) and _is_traceable(stage):
                    with blamed(node):
                        specs.of(stage, False)

    def check_shapes(self, dataset: Dataset) -> None:
        """Finds the step at fault if a device map refuses its input. It runs host maps."""
        for stage in dataset._stage.lineage():
            if isinstance(stage, stages.Map) and not stage.host and stage.length != 0:
                specs.of(stage.parent, False)
                with blamed(self._origins[stage]):
                    specs.of(stage, False)
                    coordinates.check(stage)

    def _arguments(
        self, node: Node, role: Role, random: bool = True, host: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        entry, call = self.document.steps.entry(node, role), node.value
        if role is not Role.OP:
            random = call.name == "random_map"
            host = role is Role.VERB and "host" in call.arguments and call.arguments["host"].value
        spread: list[Any] = []
        named = {}
        for key, given in call.arguments.items():
            argument = entry.arguments.get(key, Argument(Kind.VALUE, {}))
            value = self._value(argument, given, random, bool(host))
            if argument.spread:
                spread = value if isinstance(value, list) else [value]
            else:
                named[key] = value
        return spread, named

    def _value(self, argument: Argument, node: Node, random: bool, host: bool) -> Any:
        if argument.kind is Kind.SHARDING:
            return self._sharding(nodes.plain(node))
        if argument.kind in (Kind.VALUE, Kind.PATH) or node.value is None:
            return nodes.plain(node)
        one: Any = self._reference
        if argument.kind is Kind.FUNCTION:
            one = functools.partial(self._function, random=random, host=host)
        if argument.many and isinstance(node.value, dict):
            return {key: one(item) for key, item in node.value.items()}
        return [one(item) for item in node.value] if argument.many else one(node)

    def _reference(self, node: Node) -> Dataset:
        if isinstance(node.value, Dataset):
            return node.value
        return self.dataset(node.value) if isinstance(node.value, str) else self._chain(node)

    def _function(self, node: Node, random: bool, host: bool) -> Any:
        if isinstance(node.value, list):
            fns = [self._function(item, random, host) for item in node.value]
            with blamed(node):
                return functions.joined(fns, random=random, host=host)
        if not isinstance(node.value, Call):
            return node.value
        entry = self.document.steps.entry(node, Role.OP)
        around = (random, host) if node.value.name == api.WRAPPER else ()
        spread, named = self._arguments(node, Role.OP, *around)
        if entry.makes_op:
            with blamed(node):
                return entry.fn(*spread, **named)
        if spread:
            raise node.error("An op takes its arguments by name, so it cannot be given *args.")
        return functools.partial(entry.fn, **named) if named else entry.fn

    def _sharding(self, spec: Any) -> Any:
        if isinstance(spec, dict):
            return {field: self._sharding(each) for field, each in spec.items()}
        if not isinstance(spec, str | list):
            return spec
        axes = [spec] if isinstance(spec, str) else spec
        if self.mesh is None:
            return None
        parts = (tuple(axis) if isinstance(axis, list) else axis for axis in axes)
        return NamedSharding(self.mesh, PartitionSpec(*parts))


def _as_saved(node: Node, build: Callable[..., Any]) -> Any:
    """Version 1 divided a dataset unchecked, and a saved run must give its batches again."""
    unchecked = build(allow_overlap=True)
    try:
        checked = build()
    except ValueError as error:
        otherwise = f"it is an error: {error}"
    else:
        if node.value.name != "split" or [*map(len, checked)] == [*map(len, unchecked)]:
            return unchecked
        otherwise = "it leaves out the windows that overlap the part before."
    warnings.warn(
        f"{node.place.label}: This step runs as it was saved, since the config has "
        f"`version: 1`. Without that line {otherwise}",
        stacklevel=1,
    )
    node.value.arguments[_ALLOW] = node.holding(True)  # For `resolved()` to write.
    return unchecked


def _is_traceable(stage: Stage) -> bool:
    """Whether the shapes follow from the sources' own, with nothing read and no host map run."""
    for step in stage.walk():
        if step.is_stream or (isinstance(step, stages.Map) and step.host):
            return False
        if isinstance(step, stages.Read):
            spec = None if step.origin else step.source.spec()
            if spec is None or any(None in leaf.shape for leaf in jax.tree.leaves(spec)):
                return False
    return True
