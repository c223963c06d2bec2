"""From a dataset's name to its folder, by the rules of `tfds.load`."""

import fnmatch
import os
import pathlib
import posixpath
import re
from typing import Any

from jaxdata._sources import messages, sample
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, mock
from jaxdata._sources.tfds.prepared import FEATURES_FILE, INFO_FILE, DataPath, PreparedStore
from jaxdata._storage import paths

_NAME = re.compile(r"([a-zA-Z][\w-]*)(?:/([\w+.-]+))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){2}))?")
# With its version, a prepared name is read even if the catalogue has a builder of that name.
_BY_FOLDERS = "data_dir and the name of its folders there, as in 'name/config:1.0.0'"


def find_or_prepare(
    text: str, data_dir: Any, download: bool, manual_dir: Any, options: paths.Options
) -> Store:
    if text.startswith("huggingface:"):
        return _on_the_hub(text, download, options)
    dataset, config, version = _parse(text)
    typed = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    [place] = paths.items(typed, options)
    root = DataPath(place if paths.is_url(place) else str(_local(place)))
    manual, download = manual_dir and _local(manual_dir), download and not root.is_remote

    def search(cls: Any) -> _Search:
        return _Search(root, cls, dataset, config, version)

    if mock.is_active():
        return mock.MockStore(text, search(catalogue.builder_class(dataset)).builder())
    folder = root / dataset / config / version
    if version and "*" not in version and (folder / FEATURES_FILE).is_file():
        return PreparedStore(text, folder)  # Nothing is left to decide, and tfds is slow to import.
    _refuse_own_folder(root, dataset)
    try:
        cls = catalogue.builder_class(dataset)
        in_bucket = hasattr(cls, "_GCS_BUCKET")  # To make such a builder reads Google's bucket.
        if found := search(None if in_bucket else cls).settled_by_files():
            return PreparedStore(text, found)
        if in_bucket and not download:
            raise _not_prepared(text, root / dataset, root)
        builder = search(cls).builder()
    except ImportError:
        # Prepared data describes itself, so it can be read where its builder cannot even load.
        if found := search(None).settled_by_files():
            return PreparedStore(text, found)
        raise
    folder = root / (full_name := builder.info.full_name)
    if download and not (folder / INFO_FILE).is_file():
        from jaxdata._sources.tfds import prepare  # Reading needs none of its imports.

        prepare.prepare(builder, pathlib.Path(root.path), manual)
    elif not ((folder / INFO_FILE).is_file() or folder.children()):
        raise _not_prepared(full_name, root / posixpath.dirname(full_name), root)
    return PreparedStore(text, folder, builder.info)


def _on_the_hub(text: str, download: bool, options: paths.Options) -> Store:
    if mock.is_active():
        raise ValueError(f"mock_data cannot make up {text}, whose fields only the Hub knows.")
    if not download:
        raise ValueError(
            f"{text} is read from the Hub, and download=False. For a copy that tfds prepared, "
            f"pass {_BY_FOLDERS}."
        )
    from jaxdata._sources.hub.store import HubStore  # pyarrow is slow to import.

    return HubStore(text, options)


def _parse(text: str) -> tuple[Any, ...]:
    """The dataset, and any config and version. That may be a pattern such as `3.*.*`."""
    if match := _NAME.fullmatch(text):
        return match.groups()
    if re.match(r"[\w-]+:[a-zA-Z]", text):
        raise ValueError(
            f"{text!r} names a community dataset, which jaxdata does not fetch. Prepare it with "
            f"tfds, and pass {_BY_FOLDERS}."
        )
    raise ValueError(
        f"Cannot read the dataset name {text!r}. Write it like 'mnist', 'mnist:3.*.*' or "
        "'imdb_reviews/plain_text:1.0.0'. A folder goes in data_dir. To open what Dataset.save "
        "wrote, call jd.Dataset.load."
    )


class _Search:
    """What a data directory, and the builder's class `cls` if there is one, have of a name."""

    def __init__(self, root: DataPath, cls: Any, dataset: str, config: Any, version: Any) -> None:
        self.root, self.cls, self.dataset, self.version = root, cls, dataset, version
        self.configs = [each.name for each in cls.BUILDER_CONFIGS] if cls else []
        self.configs.sort(key=lambda name: name != cls.DEFAULT_BUILDER_CONFIG_NAME)
        folder = root / dataset
        if not config and cls:
            config = next(iter(self.configs), None)
        elif not config:
            stored = _stored_configs(folder)
            only = stored[0] if len(stored) == 1 and not _versions(folder) else None
            config = _default_config(folder) or only
        self.config, self.stored = config, _versions(folder / config)
        self.can_build = cls and config in (None, *self.configs)

    def settled_by_files(self) -> DataPath | None:
        """The newest prepared folder that fits, unless it is for the builder to choose."""
        if not (fitting := fnmatch.filter(self.stored, self.version or "*")):
            return None
        newest = self.root / self.dataset / self.config / fitting[-1]
        asked_for = self.version and (newest / FEATURES_FILE).is_file()
        return newest if asked_for or not self.can_build else None

    def builder(self) -> Any:
        """One of the named config and version that has looked at no file."""
        if not self.can_build:
            raise ValueError(self._why_not_found())
        known: list[str] = []
        # A config may be listed once for each of its versions.
        for config in [c for c in self.cls.BUILDER_CONFIGS if c.name == self.config] or [None]:
            builder = catalogue.new_builder(self.cls, config, None)
            if self.version is None:
                return builder
            known += map(str, builder.versions)
            if fitting := fnmatch.filter(known, self.version):
                return catalogue.new_builder(self.cls, config, fitting[0])
        choices = dict.fromkeys(known + self.stored)
        raise ValueError(messages.unknown("version", self.version, self.dataset, choices))

    def _why_not_found(self) -> str:
        root, dataset = self.root, self.dataset
        if self.stored and self.version:
            return messages.unknown("version", self.version, dataset, self.stored)
        configs = dict.fromkeys(_stored_configs(root / dataset) + self.configs)
        if self.config and (self.cls or configs or _versions(root / dataset)):
            return messages.unknown("config", self.config, dataset, configs)
        if configs:
            return messages.no_default(dataset, configs)
        if dataset == sample.NAME:
            return f"{dataset} has no configs and one version. Pass its plain name."
        with catalogue.patched("the catalogue") as tfds:
            listed = tfds.list_builders(with_community_datasets=False)
        names = sorted({sample.NAME, *listed, *(each.name for each in root.children())} - {dataset})
        hint = messages.nearest(dataset, names)
        if len(family := [other for other in names if other.startswith(dataset)]) > 1:
            hint += f" Names that begin so: {messages.listing(family)}."
        return (
            f"There is no dataset {dataset!r} in tfds' catalogue or in {root}.{hint} "
            "A builder of your own must be imported first."
        )


def _not_prepared(name: str, parent: DataPath, root: DataPath) -> FileNotFoundError:
    stored = _versions(parent)
    others = f" Prepared there: {messages.listing(stored)}." if stored else ""
    rest = f", and download=False.{others} Pass download=True, or the data_dir that holds it."
    if root.is_remote:
        rest = f".{others} Prepare it in a local data_dir, and copy its folder there."
    return FileNotFoundError(f"{name} is not prepared in {root}{rest}")


def _local(path: Any) -> pathlib.Path:
    if paths.is_url(os.fspath(path)):
        raise ValueError("manual_dir is not a local folder. Copy or mount it, and pass that path.")
    if (folder := pathlib.Path(path).expanduser().absolute()).is_file():
        raise NotADirectoryError(f"{folder} is a file. Pass the folder that holds it.")
    return folder


def _refuse_own_folder(root: DataPath, dataset: str) -> None:
    """Else the dataset would be downloaded again, into its own folder."""
    if not (root / dataset).children() and (
        (root / INFO_FILE).is_file()
        or (dataset in (root.name, paths.base(os.path.dirname(root.path))) and _versions(root))
        or (dataset == root.name and _stored_configs(root))
    ):
        raise ValueError(
            f"{root} is the folder of one dataset. As data_dir, pass the folder that holds "
            f"{dataset}/."
        )


def _versions(folder: DataPath) -> list[str]:
    """The versions that are prepared in `folder`, oldest first."""
    named = [child for child in folder.children() if re.fullmatch(r"\d+\.\d+\.\d+", child.name)]
    found = [child.name for child in named if (child / INFO_FILE).is_file()]
    return sorted(found, key=lambda version: [int(number) for number in version.split(".")])


def _stored_configs(folder: DataPath) -> list[str]:
    return sorted(child.name for child in folder.children() if _versions(child))


def _default_config(dataset: DataPath) -> str | None:
    folder = dataset / ".config"
    return folder.parsed("metadata.json", lambda own: str(own["default_config_name"]), True)
