"""Questions that only tfds' own code can answer."""

import os
import pathlib
from typing import Any

from google.protobuf import json_format

from jaxdata._sources import wording
from jaxdata._sources.tfds import borrow, metadata, names
from jaxdata._sources.tfds.features import Leaf
from jaxdata._sources.tfds.names import Name

# A data directory that cannot exist, for builders that must describe themselves from code alone.
_NOWHERE = os.path.join(os.devnull, "nowhere")


def builder_class(dataset: str) -> Any:
    """The registered builder of that name, or None."""
    with borrow.tfds(dataset) as tfds:
        try:
            return tfds.core.registered.imported_builder_cls(dataset)
        except tfds.core.registered.DatasetNotFoundError:
            return None


def dataset_names() -> list[str]:
    with borrow.tfds("The catalogue") as tfds:
        return tfds.list_builders(with_community_datasets=False)


def configs(cls: Any) -> list[str]:
    return [config.name for config in cls.BUILDER_CONFIGS]


def default_config(cls: Any) -> str | None:
    return cls.DEFAULT_BUILDER_CONFIG_NAME or next(iter(configs(cls)), None)


def construct(cls: Any, name: Name, root: str | pathlib.Path, **choices: Any) -> Any:
    """A builder. `choices` are its config and version; a None is left for it to choose."""
    with borrow.tfds(name.dataset) as tfds:
        text = f"{name.dataset}/{name.arguments}" if name.arguments else name.dataset
        _, arguments = tfds.core.naming.parse_builder_name_kwargs(text)
        given = {key: value for key, value in choices.items() if value is not None}
        return cls(**arguments | given | {"data_dir": os.fspath(root)})


def draft(cls: Any, name: Name, config: str | None, stored_versions: list[str]) -> Any:
    """A builder of the wanted config and version that has looked at no file."""
    candidates = [item for item in cls.BUILDER_CONFIGS if item.name == config] or [None]
    known = []
    for candidate in candidates:  # A config may be listed once for each of its versions.
        builder = construct(cls, name, _NOWHERE, config=candidate)
        if name.version is None:
            return builder
        known += [str(version) for version in builder.versions]
        for version in known:
            if names.matches(version, name.version):
                return construct(cls, name, _NOWHERE, config=candidate, version=version)
    choices = dict.fromkeys(known + stored_versions)
    raise ValueError(wording.unknown("version", str(name.version), name.dataset, choices))


def describe_features(declared: Any) -> dict[str, Any]:
    """What `features.json` would hold."""
    with borrow.tfds(declared.name):
        return json_format.MessageToDict(declared.features.to_proto())


def declared_names(declared: Any, leaf: Leaf) -> tuple[str, ...] | None:
    """The class names that a builder's code gives to a field."""
    feature = declared.features
    try:
        for key in leaf.path:
            feature = feature[key]
        return tuple(feature.names) if feature.num_classes else None
    except (KeyError, AttributeError, TypeError):  # The code has changed since it was prepared.
        return None


def with_splits(declared: Any, sizes: dict[str, int]) -> Any:
    """A builder's `DatasetInfo`, with splits of these sizes."""
    with borrow.tfds(declared.name) as tfds:
        splits = [tfds.core.SplitInfo(name, [size], 0) for name, size in sizes.items()]
        declared.set_splits(tfds.core.SplitDict(splits))
    return declared


def read_info(folder: pathlib.Path, declared: Any) -> Any:
    """tfds' own `DatasetInfo` of a prepared folder."""
    with borrow.tfds(str(folder)) as tfds:
        try:
            if declared is None:
                return tfds.builder_from_directory(folder).info
            declared.read_from_directory(folder)
        except (ValueError, AssertionError, json_format.ParseError) as error:
            raise ValueError(
                f"with_info=True has tfds read the metadata in {folder}, and it cannot: {error} "
                f"{metadata.remedy(folder)}"
            ) from error
        declared.update_data_dir(os.fspath(folder))
        return declared
