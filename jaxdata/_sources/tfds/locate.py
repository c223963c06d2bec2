"""From a dataset's name to its folder, by the rules of `tfds.load`."""

import os
import pathlib
import posixpath
import re
from typing import Any

from jaxdata._sources import messages, sample
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, metadata, mock
from jaxdata._sources.tfds.catalogue import Name
from jaxdata._sources.tfds.data_path import DataPath
from jaxdata._sources.tfds.prepared import PreparedStore
from jaxdata._storage import paths

Folder = str | os.PathLike[str] | None


def find_or_prepare(
    text: str, data_dir: Folder, download: bool, manual_dir: Folder, options: paths.Options
) -> Store:
    if text.startswith("huggingface:"):
        return _on_the_hub(text, download, options)
    name = catalogue.parse_name(text)
    typed = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    [place] = paths.items(typed, options)
    root = DataPath(place if paths.is_url(place) else str(_local(place)))
    manual = _local(manual_dir) if manual_dir else None
    if mock.is_active():
        return mock.MockStore(text, _builder(catalogue.builder_class(name.dataset), name, root))
    folder = root / name.dataset / name.config / name.version
    if name.version and "*" not in name.version and (folder / metadata.FEATURES_FILE).is_file():
        return PreparedStore(text, folder)  # Nothing is left to decide, and tfds is slow to import.
    _refuse_own_folder(root, name.dataset)
    download = download and not root.is_remote
    try:
        cls = catalogue.builder_class(name.dataset)
        in_bucket = catalogue.is_described_in_a_bucket(cls)
        if found := _settled_by_files(None if in_bucket else cls, name, root):
            return PreparedStore(text, found)
        if in_bucket and not download:
            raise _not_prepared(text, root / name.dataset, root)
        builder = _builder(cls, name, root)
    except ImportError:
        # Prepared data describes itself, so it can be read where its builder cannot even load.
        if found := _settled_by_files(None, name, root):
            return PreparedStore(text, found)
        raise
    full_name = builder.info.full_name
    if not (root / full_name / metadata.INFO_FILE).is_file():
        if download:
            from jaxdata._sources.tfds import prepare  # Reading needs none of its imports.

            prepare.prepare(builder, pathlib.Path(root.path), manual)
        elif not (root / full_name).children():
            raise _not_prepared(full_name, root / posixpath.dirname(full_name), root)
    return PreparedStore(text, root / full_name, builder.info)


def _on_the_hub(text: str, download: bool, options: paths.Options) -> Store:
    if mock.is_active():
        raise ValueError(f"mock_data cannot make up {text}, whose fields only the Hub knows.")
    if not download:
        raise ValueError(
            f"{text} is read from the Hub, and download=False. For a copy that tfds prepared, "
            f"pass {catalogue.BY_FOLDERS}."
        )
    from jaxdata._sources.hub.store import HubStore  # pyarrow is slow to import.

    return HubStore(text, options)


def _not_prepared(name: str, parent: DataPath, root: DataPath) -> FileNotFoundError:
    stored = _versions(parent)
    others = f" Prepared there: {messages.listing(stored)}." if stored else ""
    if root.is_remote:
        return FileNotFoundError(
            f"{name} is not prepared in {root}.{others} Prepare it in a local data_dir, and copy "
            "its folder there."
        )
    return FileNotFoundError(
        f"{name} is not prepared in {root}, and download=False.{others} "
        "Pass download=True, or the data_dir that holds it."
    )


def _settled_by_files(cls: Any, name: Name, root: DataPath) -> DataPath | None:
    """The newest prepared folder that fits, unless it is for the builder `cls` to choose."""
    name = _with_config(cls, name, root)
    parent = root / name.dataset / name.config
    fitting = [parent / version for version in _versions(parent) if name.allows(version)]
    if not fitting:
        return None
    asked_for = name.version and (fitting[-1] / metadata.FEATURES_FILE).is_file()
    return fitting[-1] if asked_for or not _builds(cls, name) else None


def _builder(cls: Any, name: Name, root: DataPath) -> Any:
    name = _with_config(cls, name, root)
    if not _builds(cls, name):
        raise _not_found(cls, name, root)
    return catalogue.find_builder(cls, name, _versions(root / name.dataset / name.config))


def _builds(cls: Any, name: Name) -> bool:
    return cls is not None and name.config in (None, *catalogue.configs(cls))


def _with_config(cls: Any, name: Name, root: DataPath) -> Name:
    """Fills in the default config: the builder's, or else the one that the files point to."""
    if name.config:
        return name
    if cls is not None:
        return name._replace(config=next(iter(catalogue.configs(cls)), None))
    folder = root / name.dataset
    stored = _stored_configs(folder)
    only = stored[0] if len(stored) == 1 and not _versions(folder) else None
    return name._replace(config=metadata.read_default_config(folder) or only)


def _local(path: str | os.PathLike[str]) -> pathlib.Path:
    if paths.is_url(os.fspath(path)):
        raise ValueError("manual_dir is not a local folder. Copy or mount it, and pass that path.")
    folder = pathlib.Path(path).expanduser().absolute()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Pass the folder that holds it.")
    return folder


def _refuse_own_folder(root: DataPath, dataset: str) -> None:
    """Else the dataset would be downloaded again, into its own folder."""
    if not (root / dataset).children() and (
        (root / metadata.INFO_FILE).is_file()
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
    found = [child.name for child in named if (child / metadata.INFO_FILE).is_file()]
    return sorted(found, key=lambda version: [int(number) for number in version.split(".")])


def _stored_configs(folder: DataPath) -> list[str]:
    return sorted(child.name for child in folder.children() if _versions(child))


def _not_found(cls: Any, name: Name, root: DataPath) -> ValueError:
    dataset, config, version = name
    folder = root / dataset
    versions, configs = _versions(folder / config), _stored_configs(folder)
    if versions and version:
        return ValueError(messages.unknown("version", version, dataset, versions))
    if config and (cls is not None or configs or _versions(folder)):
        known = dict.fromkeys(configs + catalogue.configs(cls))
        return ValueError(messages.unknown("config", config, dataset, known))
    if configs:
        return ValueError(
            f"{dataset} has the configs {messages.listing(configs)}, and no default. "
            f"Name one, as in '{dataset}/{configs[0]}'."
        )
    if dataset == sample.NAME:
        return ValueError(f"{dataset} has no configs and one version. Pass its plain name.")
    stored = [child.name for child in root.children()]
    datasets = sorted({sample.NAME, *stored, *catalogue.dataset_names()} - {dataset})
    hint = messages.nearest(dataset, datasets)
    family = [other for other in datasets if other.startswith(dataset)]
    if len(family) > 1:
        hint += f" Names that begin so: {messages.listing(family)}."
    return ValueError(
        f"There is no dataset {dataset!r} in tfds' catalogue or in {root}.{hint} "
        "A builder of your own must be imported first."
    )
