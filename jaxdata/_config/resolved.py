"""`from_config`, and writing out what it made."""

import os
import pathlib
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdata._config import api, document, layers, nodes, steps, yaml_text
from jaxdata._config.api import Role
from jaxdata._config.building import Builder
from jaxdata._config.nodes import Call, Node
from jaxdata._dataset import Dataset


class Datasets(dict[str, Dataset]):
    """The datasets of a config, by name."""

    def __init__(self, builder: Builder) -> None:
        super().__init__((name, builder.dataset(name)) for name in builder.document.names)
        self._builder = builder

    def __missing__(self, name: str) -> Dataset:
        raise KeyError(nodes.unknown("dataset", str(name), "The config", self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    @property
    def mesh(self) -> Mesh | None:
        """The config's mesh, for the model to use too."""
        return self._builder.mesh

    def resolved(self) -> dict[str, Any]:
        """A config that stands alone and gives these batches again.

        Extensions, overrides and variables are applied, paths are absolute, and the seeds that
        were drawn are written in.
        """
        return resolved(self._builder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `resolved()` as YAML."""
        save(self._builder, path)


def _flatten(datasets: Any) -> tuple[Any, Any]:
    return list(datasets.values()), tuple(datasets)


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
    return Datasets(Builder(document.read(path_or_mapping, overrides)))


def resolved(builder: Builder) -> dict[str, Any]:
    sections = {"mesh": builder.document.mesh, "datasets": builder.document.datasets}
    return {"version": layers.VERSION} | {
        name: {key: _written(node, builder) for key, node in section.items()}
        for name, section in sections.items()
        if section
    }


def save(builder: Builder, path: str | os.PathLike[str]) -> None:
    text = yaml_text.write(resolved(builder))
    pathlib.Path(path).expanduser().write_text(text, encoding="utf-8")


def _written(node: Node, builder: Builder) -> Any:
    value = node.value
    if isinstance(value, Call):
        arguments = _written(node.holding(value.arguments), builder) | _seed(node, builder)
        return {value.name: arguments} if arguments else value.name
    if isinstance(value, dict):
        return {key: _written(item, builder) for key, item in value.items()}
    if isinstance(value, list):
        return [_written(item, builder) for item in value]
    if isinstance(value, str):
        return value.replace("${", "$${")
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if callable(value) and getattr(sys.modules.get(module), name, None) is value:
        return name if api.is_ours(value) else f"{module}:{name}"
    raise node.error(
        f"A value of type {type(value).__name__} cannot be written out. Make it in a function of "
        "a module, and name that by its import path."
    )


def _seed(node: Node, builder: Builder) -> dict[str, int]:
    drawn, name = builder.drawn.get(node), node.value.name
    if not drawn:
        return {}
    entry = api.entries(Role.VERB).get(name) or api.entries(Role.SOURCE).get(name)
    if entry and "seed" in entry.arguments and len(drawn) == 1:
        return {"seed": drawn[0].seed}
    warnings.warn(
        f"{node.place.label}: {steps.short(name)} drew a seed that the config cannot record, so "
        "the saved config will give other batches. Give each of its random steps a seed.",
        stacklevel=1,
    )
    return {}
