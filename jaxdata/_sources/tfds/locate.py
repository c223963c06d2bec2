"""From a dataset's name to its folder, by the rules of `tfds.load`."""

import os
import pathlib
import re
from typing import Any

from jaxdata._sources import wording
from jaxdata._sources.sample import info as sample_info
from jaxdata._sources.store import Store
from jaxdata._sources.tfds import catalogue, made_up, metadata, mocked, names
from jaxdata._sources.tfds.names import Name
from jaxdata._sources.tfds.prepared import Prepared

Folder = str | os.PathLike[str] | None


def find_or_prepare(text: str, data_dir: Folder, download: bool, manual_dir: Folder) -> Store:
    name = names.parse(text)
    root = _local(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    manual = _local(manual_dir) if manual_dir else None
    if made_up.IN_FORCE:
        return made_up.MadeUp(text, _mocked_builder(name, root), made_up.IN_FORCE[-1])
    if mocked.in_force():
        return mocked.Mocked(text, _mocked_builder(name, root))
    _refuse_own_folder(root, name.dataset)
    if name.version and "*" not in name.version and not name.arguments:
        # Nothing is left for tfds to decide, and importing it takes a second.
        folder = root / name.dataset / (name.config or "") / name.version
        if (folder / metadata.FEATURES_FILE).exists():
            return Prepared(text, folder)
    try:
        found = _consult_catalogue(name, root)
    except ImportError:
        # Prepared data describes itself, so it can be read where its builder cannot even load.
        found = _newest(name, root / name.dataset / (_config(name, None, root) or ""))
        if found is None:
            raise
    if isinstance(found, pathlib.Path):
        return Prepared(text, found)
    return Prepared(text, _build(found, name, root, download, manual), found.info)


def _consult_catalogue(name: Name, root: pathlib.Path) -> Any:
    """A prepared folder where the files settle the question; else a draft of the builder."""
    cls = catalogue.builder_class(name.dataset)
    config = _config(name, cls, root)
    parent = root / name.dataset / (config or "")
    folder = _newest(name, parent)
    if cls is None or (config is not None and config not in catalogue.configs(cls)):
        if folder is None:
            raise _not_found(name, config, cls, root)
        return folder
    if name.version and folder and (folder / metadata.FEATURES_FILE).exists():
        return folder
    return catalogue.draft(cls, name, config, _versions(parent))


def _build(
    draft: Any, name: Name, root: pathlib.Path, download: bool, manual: pathlib.Path | None
) -> pathlib.Path:
    """The builder's folder, prepared now if need be."""
    folder = root / draft.info.full_name
    if not (folder / metadata.INFO_FILE).exists():
        if not download and not (folder.is_dir() and any(folder.iterdir())):
            stored = _versions(folder.parent)
            others = f" Prepared there: {wording.listing(stored)}." if stored else ""
            raise FileNotFoundError(
                f"{draft.info.full_name} is not prepared in {root}, and download=False.{others} "
                "Pass download=True, or the data_dir that holds it."
            )
        if download:
            # Imported here since reading needs none of it.
            from jaxdata._sources.tfds import prepare

            prepare.prepare(draft, name, root, manual)
    return folder


def _mocked_builder(name: Name, root: pathlib.Path) -> Any:
    cls = catalogue.builder_class(name.dataset)
    if cls is None or (name.config and name.config not in catalogue.configs(cls)):
        raise _not_found(name, name.config, cls, root)
    return catalogue.draft(cls, name, _config(name, cls, root), [])


def _local(path: str | os.PathLike[str]) -> pathlib.Path:
    if re.match(r"\w{2,}://", os.fspath(path)):
        raise ValueError(f"{path} is not a local folder. Copy or mount it, and pass that path.")
    folder = pathlib.Path(path).expanduser().absolute()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Pass the folder that holds it.")
    return folder


def _refuse_own_folder(root: pathlib.Path, dataset: str) -> None:
    """Else the dataset would be downloaded again, into its own folder."""
    if (root / dataset).is_dir():
        return
    if (
        (root / metadata.INFO_FILE).exists()
        or (dataset in (root.name, root.parent.name) and _versions(root))
        or (dataset == root.name and _stored_configs(root))
    ):
        raise ValueError(
            f"{root} is the folder of one dataset. As data_dir, pass the folder that holds "
            f"{dataset}/."
        )


def _subfolders(folder: pathlib.Path) -> list[str]:
    return sorted(child.name for child in folder.glob("*") if child.is_dir())


def _versions(folder: pathlib.Path) -> list[str]:
    """The versions that are prepared in `folder`, oldest first."""
    found = [name for name in _subfolders(folder) if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    found = [name for name in found if (folder / name / metadata.INFO_FILE).exists()]
    return sorted(found, key=lambda version: [int(number) for number in version.split(".")])


def _newest(name: Name, parent: pathlib.Path) -> pathlib.Path | None:
    matching = [version for version in _versions(parent) if names.matches(version, name.version)]
    return parent / matching[-1] if matching else None


def _stored_configs(folder: pathlib.Path) -> list[str]:
    return [name for name in _subfolders(folder) if _versions(folder / name)]


def _config(name: Name, cls: Any, root: pathlib.Path) -> str | None:
    if name.config:
        return name.config
    if cls is not None:
        return catalogue.default_config(cls)
    folder = root / name.dataset
    stored = _stored_configs(folder)
    only = stored[0] if len(stored) == 1 and not _versions(folder) else None
    return metadata.read_default_config(folder) or only


def _not_found(name: Name, config: str | None, cls: Any, root: pathlib.Path) -> ValueError:
    folder = root / name.dataset
    versions, configs = _versions(folder / (config or "")), _stored_configs(folder)
    if versions and name.version:
        return ValueError(wording.unknown("version", name.version, name.dataset, versions))
    if config and (cls is not None or configs or _versions(folder)):
        known = dict.fromkeys(configs + (catalogue.configs(cls) if cls else []))
        return ValueError(wording.unknown("config", config, name.dataset, known))
    if configs:
        return ValueError(
            f"{name.dataset} has the configs {wording.listing(configs)}, and no default. "
            f"Name one, as in '{name.dataset}/{configs[0]}'."
        )
    if name.dataset == sample_info.NAME:
        return ValueError(f"{name.dataset} has no configs and one version. Pass its plain name.")
    datasets = {sample_info.NAME, *_subfolders(root), *catalogue.dataset_names()} - {name.dataset}
    hint = wording.nearest(name.dataset, sorted(datasets))
    family = sorted(known for known in datasets if known.startswith(name.dataset))
    if len(family) > 1:
        hint += f" Names that begin so: {wording.listing(family)}."
    return ValueError(
        f"There is no dataset {name.dataset!r} in tfds' catalogue or in {root}.{hint} "
        "A builder of your own must be imported first."
    )
