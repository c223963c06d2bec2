"""`from_config`: makes the calls that a checked config spells out, and writes it out again."""

import dataclasses
import functools
import math
import os
import pathlib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdata import augment
from jaxdata._config import nodes, signatures, yaml_text
from jaxdata._config.compose import VERSION, Config
from jaxdata._config.nodes import Node, errors_at
from jaxdata._config.signatures import ANYTHING, Callee, Role, Syntax
from jaxdata._dataset import Dataset
from jaxdata._inspect import fields
from jaxdata._iterator import specs
from jaxdata._sources import messages
from jaxdata._storage import urls
from jaxdata._verbs import checks
from jaxdata._verbs.map import DeviceMap
from jaxdata._verbs.stage import Randomness

_DIVIDING = ("select", "shard", "skip", "split")


class ConfigBuilder:
    """Builds each dataset when it is first asked for."""

    def __init__(self, config: Config, *, sharded: bool = True, skip_bad: bool = False) -> None:
        """Without `sharded` there is no mesh. With `skip_bad`, sources leave out what is bad."""
        self.config, self._sharded, self._skip_bad = config, sharded, skip_bad
        self.failed_to_open = False
        """Whether the last error was a source's, which may be the fault of its files."""
        self.drawn: dict[Randomness, Node] = {}
        """The step that drew each seed, for lack of a given one."""
        self._steps: dict[Any, Node] = {}
        self._built: dict[str, Dataset] = {}

    @functools.cached_property
    def mesh(self) -> Mesh | None:
        axes = self.config.mesh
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
            self._built[name] = self._datasets(self.config.datasets[name])
        return self._built[name]

    def checked(self, name: str) -> Dataset:
        """Finds the step at fault if a device map refuses its input. It runs host maps."""
        for stage in self.dataset(name)._stage.lineage():
            if isinstance(stage, DeviceMap) and stage.length != 0:
                specs.of(stage.parent)
                with errors_at(self._steps[stage.function]):
                    specs.of(stage)
                    fields.check_coordinates(stage)
        return self.dataset(name)

    def _datasets(self, node: Node) -> Any:
        """Of a name, a list of steps, or several of those."""
        if isinstance(node.value, str):
            return self.dataset(node.value)
        if not any(child.callee for child in node.children):
            return node.each(self._datasets)
        above: list[Dataset] = []
        for step in node.value:
            above = [self._step(step, step.callee, above)]
        return above[0]

    def _step(self, node: Node, callee: Callee, above: list[Dataset]) -> Dataset:
        name, of_version_1 = callee.name, node.place in self.config.of_version_1
        if name == "pad_to" and of_version_1:  # It cut anything.
            node.value.setdefault("cut", Node(True, node.place))
        host = bool(above and "host" in node.value and node.value["host"].value)
        spread, named = self._arguments(node, callee, name == "random_map", host)
        part = named.pop("part") if name == "split" else None
        seed = named.pop("seed", None) if name in signatures.NESTING else None
        if self._skip_bad and "skip_bad" in callee.arguments:
            named["skip_bad"] = True
        call = functools.partial(callee.fn, *above, *spread, **named)
        unchecked = of_version_1 and name in _DIVIDING and "allow_overlap" not in named
        self.failed_to_open = not above
        with errors_at(node):
            result = _as_version_1(node, call) if unchecked else call()
            if part is not None:
                if not 0 <= part < len(result):
                    raise ValueError(f"part must be from 0 to {len(result) - 1}. Got {part}.")
                result = result[part]
            if seed is not None:
                result = Dataset(dataclasses.replace(result._stage, random=checks.randomness(seed)))
            if not (above or signatures.is_ours(callee.fn)):
                result = Dataset.from_source(result)
        self.failed_to_open = False
        if not isinstance(result, Dataset):
            raise node.error(
                f"Each step must give one Dataset, but with these arguments {callee.short} gives "
                f"a value of type {type(result).__name__}."
            )
        for stage in result._stage.lineage():
            if stage.randomness and not stage.randomness.given:
                self.drawn.setdefault(stage.randomness, node)
            if stage not in self._steps:
                self._steps[stage] = node
                self._steps.setdefault(getattr(stage, "function", None), node)  # Lanes copy a map.
                if stage.transforms and not (stage.is_stream or fields.has_cache(stage)):
                    with errors_at(node):
                        specs.declared(stage)  # It traces a map, if that needs no read.
        return result

    def _arguments(self, node: Node, callee: Callee, random: bool, host: bool) -> tuple[Any, Any]:
        """Those by place and by name. `random` and `host` say what a list of ops makes."""
        spread, named = [], {}
        for key, given in node.value.items():
            argument = callee.arguments.get(key, ANYTHING)
            function = functools.partial(self._function, random=random, host=host)
            if argument.syntax is Syntax.FUNCTION:
                value = given.each(function) if argument.many else function(given)
            elif argument.syntax is Syntax.DATASET:
                value = self._datasets(given)
            elif argument.syntax is Syntax.SHARDING:
                value = self._sharding(given)
            elif argument.syntax is Syntax.CLASS_NAMES and isinstance(given.value, str):
                value = self.dataset(given.value).class_names
            else:
                value = given.plain()
            if argument.spread:
                spread = value if isinstance(value, list) else [value]
            else:
                named[key] = value
        return spread, named

    def _function(self, node: Node, random: bool, host: bool) -> Any:
        if not (callee := node.callee):
            if not isinstance(node.value, list):
                return node.value
            fns = [self._function(item, random, host) for item in node.value]
            with errors_at(node):
                return augment.chain(*fns) if random and not host else _in_order(fns, random)
        if callee.name != signatures.WRAPPER:
            random, host = True, False
        spread, named = self._arguments(node, callee, random, host)
        if callee.makes_op:
            with errors_at(node):
                return callee.fn(*spread, **named)
        if spread:
            raise node.error("An op takes its arguments by name, so it cannot be given *args.")
        return functools.partial(callee.fn, **named) if named else callee.fn

    def _sharding(self, node: Node) -> Any:
        if not isinstance(node.value, str | list):
            return node.each(self._sharding)
        axes = [tuple(x) if isinstance(x, list) else x for x in map(Node.plain, node.listed)]
        return None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec(*axes))

    def resolved(self) -> dict[str, Any]:
        sections = {"mesh": self.config.mesh, "datasets": self.config.datasets}
        return {"version": VERSION} | {
            name: {key: self._written(node) for key, node in section.items()}
            for name, section in sections.items()
            if section
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        text = yaml_text.write(self.resolved())
        pathlib.Path(path).expanduser().write_text(text, encoding="utf-8")

    def _written(self, node: Node) -> Any:
        if callee := node.callee:
            given = {key: _without_secrets(callee, key, each) for key, each in node.value.items()}
            arguments = node.holding(given).each(self._written) | self._seed(node, callee)
            return {callee.name: arguments} if arguments else callee.name
        value = node.each(self._written)
        if isinstance(value, str):
            return value.replace("${", "$${")
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return value.item()
        if type(value) in signatures.JSON_TYPES:
            return value
        module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if callable(value) and getattr(sys.modules.get(module), name, None) is value:
            return name if signatures.is_ours(value) else f"{module}:{name}"
        raise node.error(
            f"A value of type {type(value).__name__} cannot be written out. Make it in a "
            "function of a module, and name that by its import path."
        )

    def _seed(self, node: Node, callee: Callee) -> dict[str, int]:
        drawn = [random.seed for random, step in self.drawn.items() if step is node]
        if len(drawn) == 1 and signatures.is_ours(callee.fn) and "seed" in callee.arguments:
            return {"seed": drawn[0]}
        if drawn:
            warnings.warn(
                f"{node.place.label}: {callee.short} drew a seed that the config cannot record, so "
                "it will give other batches once saved. Give each of its random steps a seed.",
                stacklevel=1,
            )
        return {}


def _without_secrets(callee: Callee, key: str, argument: Node) -> Node:
    """Of storage options, flags stay, and what says where the store is."""

    def redacted(node: Node) -> Node:
        value = node.each(redacted)
        return node.holding(urls.redacted(value) if isinstance(value, str) else value)

    def public(node: Node) -> Node:
        kept = {
            name: public(each) if isinstance(each.value, dict) else each
            for name, each in node.value.items()
            if isinstance(each.value, dict | bool)
            or (type(each.value) in (str, int) and urls.Access({name: each.value}).place())
        }
        return node.holding({name: each for name, each in kept.items() if each.value != {}})

    if key == nodes.OPTIONS and isinstance(argument.value, dict):
        return redacted(public(argument))
    is_path = callee.arguments.get(key, ANYTHING).syntax is Syntax.PATH
    return redacted(argument) if is_path else argument


def _in_order(fns: list[Any], random: bool) -> Callable[..., Any]:
    """One function of a list. If it is random, those that take a generator share it."""
    steps = [(fn, random and bool(signatures.describe("", fn, Role.OP).draws)) for fn in fns]

    def in_order(*arguments: Any) -> Any:
        rng, element = arguments[:random], arguments[random:]
        x = element[0] if len(element) == 1 else element
        for fn, draws in steps:
            x = fn(*rng[:draws], *(x if type(x) is tuple else (x,)))
        return x

    inner = [fn.func if isinstance(fn, functools.partial) else fn for fn in fns]
    in_order.__name__ = ", ".join(getattr(fn, "__name__", type(fn).__name__) for fn in inner)
    return in_order


def _as_version_1(node: Node, divide: Callable[..., Any]) -> Any:
    """Version 1 divided a dataset unchecked, and a saved run must give its batches again."""
    unchecked = divide(allow_overlap=True)
    try:
        checked = divide()
    except ValueError as error:
        otherwise = f"it is an error: {error}"
    else:
        if isinstance(checked, Dataset) or [*map(len, checked)] == [*map(len, unchecked)]:
            return unchecked
        otherwise = "it leaves out the windows that overlap the part before."
    warnings.warn(
        f"{node.place.label}: This step runs as it was saved, since the config has "
        f"`version: 1`. Without that line {otherwise}",
        stacklevel=1,
    )
    node.value["allow_overlap"] = Node(True, node.place)  # For `resolved()` to write.
    return unchecked


class Datasets(dict[str, Dataset]):
    """The datasets of a config, by name."""

    def __init__(self, builder: ConfigBuilder) -> None:
        super().__init__((name, builder.dataset(name)) for name in builder.config.names)
        self._builder = builder

    def __missing__(self, name: str) -> Dataset:
        raise KeyError(messages.unknown("dataset", str(name), "The config", self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    @property
    def mesh(self) -> Mesh | None:
        """The config's mesh, for the model to use too."""
        return self._builder.mesh

    def resolved(self) -> dict[str, Any]:
        """A config that stands alone and gives these batches again.

        Extensions, overrides and variables are applied, paths are absolute, and the seeds that
        were drawn are written in. Credentials are left out.
        """
        return self._builder.resolved()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `resolved()` as YAML."""
        self._builder.save(path)


def _flatten(datasets: Any) -> tuple[Any, Any]:
    return datasets.values(), tuple(datasets)


def _unflatten(names: Any, items: Any) -> Any:
    return dict(zip(names, items, strict=True))


# So that `as_numpy` and `jax.tree.map` treat it as the dict that it is.
jax.tree_util.register_pytree_node(Datasets, _flatten, _unflatten)


def from_config(
    path_or_mapping: str | os.PathLike[str] | Mapping[str, Any] | Any,
    overrides: Iterable[str] | Mapping[str, Any] = (),
) -> Datasets:
    """Builds the datasets of a config: a dict by name, with `.mesh`, `.resolved()` and `.save()`.

    A mistake is a ValueError that gives its file and line. An import path in a config runs that
    module, so trust a config as you would a script.

    >>> config = {"datasets": {"train": [{"range": 10}, {"batch": 4}]}}
    >>> from_config(config, ["train.batch.drop_remainder=true"])["train"]
    <Dataset: 2 elements of int32[4]>

    Args:
        path_or_mapping: A YAML file, a mapping, an OmegaConf node or a ConfigDict.
        overrides: Such as `["train.batch.batch_size=256"]` or `{"train.batch.batch_size": 256}`.
    """
    return Datasets(ConfigBuilder(Config(path_or_mapping, overrides)))
