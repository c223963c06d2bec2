"""A dataset's name, and the questions that only the code of tfds and its builders can answer."""

import fnmatch
import os
import pathlib
import re
from typing import Any, NamedTuple

from google.protobuf import json_format

from jaxdata._elements.trees import Tree
from jaxdata._sources import messages
from jaxdata._sources.tfds import features, tfds_import

# A data directory that cannot exist, for builders that must describe themselves from code alone.
_NOWHERE = os.path.join(os.devnull, "nowhere")
# With its version, a prepared name is read even if the catalogue has a builder of that name.
BY_FOLDERS = "data_dir and the name of its folders there, as in 'name/config:1.0.0'"
_NAME = re.compile(r"([a-zA-Z][\w-]*)(?:/([\w+.-]+))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){2}))?")


class Name(NamedTuple):
    dataset: str
    config: str | None
    version: str | None

    def allows(self, version: str) -> bool:
        """Whether a version fits this name's, which may be None or a pattern such as `3.*.*`."""
        return fnmatch.fnmatchcase(version, self.version or "*")


def parse_name(text: str) -> Name:
    if match := _NAME.fullmatch(text):
        return Name(*match.groups())
    if re.match(r"[\w-]+:[a-zA-Z]", text):
        raise ValueError(
            f"{text!r} names a community dataset, which jaxdata does not fetch. Prepare it with "
            f"tfds, and pass {BY_FOLDERS}."
        )
    raise ValueError(
        f"Cannot read the dataset name {text!r}. Write it like 'mnist', 'mnist:3.*.*' or "
        "'imdb_reviews/plain_text:1.0.0'. A folder goes in data_dir."
    )


def builder_class(dataset: str) -> Any:
    """The registered builder of that name, or None."""
    with tfds_import.patched(dataset) as tfds:
        try:
            return tfds.core.registered.imported_builder_cls(dataset)
        except tfds.core.registered.DatasetNotFoundError:
            return None


def is_described_in_a_bucket(cls: Any) -> bool:
    """Whether making the builder reads Google's bucket, as those of Open X-Embodiment do."""
    return hasattr(cls, "_GCS_BUCKET")


def dataset_names() -> list[str]:
    with tfds_import.patched("the catalogue") as tfds:
        return tfds.list_builders(with_community_datasets=False)


def configs(cls: Any) -> list[str]:
    """The configs of a builder's class, the default first."""
    if cls is None:
        return []
    names = [config.name for config in cls.BUILDER_CONFIGS]
    return sorted(names, key=lambda name: name != cls.DEFAULT_BUILDER_CONFIG_NAME)


def new_builder(cls: Any, config: Any, version: Any, root: str | pathlib.Path = _NOWHERE) -> Any:
    """A None is left for the builder to choose. Not every one takes both arguments."""
    choices = {"config": config, "version": version, "data_dir": os.fspath(root)}
    with tfds_import.patched(cls.name):
        return cls(**{key: value for key, value in choices.items() if value is not None})


def find_builder(cls: Any, name: Name, stored_versions: list[str]) -> Any:
    """A builder of the named config and version that has looked at no file."""
    known: list[str] = []
    # A config may be listed once for each of its versions.
    for config in [item for item in cls.BUILDER_CONFIGS if item.name == name.config] or [None]:
        builder = new_builder(cls, config, None)
        if name.version is None:
            return builder
        known += map(str, builder.versions)
        for version in filter(name.allows, known):
            return new_builder(cls, config, version)
    choices = dict.fromkeys(known + stored_versions)
    raise ValueError(messages.unknown("version", str(name.version), name.dataset, choices))


def declared_features(info: Any) -> Tree:
    """The tree of `Leaf` that a builder's `DatasetInfo` declares."""
    with tfds_import.patched(info.name):
        return features.parse(json_format.MessageToDict(info.features.to_proto()))


def declared_names(info: Any, leaf: features.Leaf) -> tuple[str, ...] | None:
    """The class names that a builder's `DatasetInfo`, if there is one, gives to a field."""
    try:
        feature = info.features
        for key in leaf.path:
            feature = feature[key]
        return tuple(feature.names) if feature.num_classes else None
    except (KeyError, AttributeError, TypeError):  # The code may have changed since it was run.
        return None
