"""Finds the files of one dataset, and refuses a folder or a glob that holds more or less."""

import re

from jaxdata._sources.formats import compression
from jaxdata._storage import file_names, paths
from jaxdata._storage.versions import Pinned


def find(pattern: paths.Paths, usual: str) -> list[str]:
    """The files of `pattern`, pinned. Of a folder's, those whose name matches `usual`, if any does.

    Files that are named one by one are taken as they are.
    """
    found: list[str] = []
    for typed in paths.items(pattern):
        matches = paths.expand(typed)
        folders = set(filter(paths.is_folder, matches))
        names = [n for m in matches for n in (_inside(m, usual) if m in folders else [m])]
        if folders or paths.is_glob(typed, matches):
            _check_twins(typed, names)
            file_names.check_shards(typed, names, "*" if folders else paths.base(typed))
            file_names.check_splits(typed, names)
        found += map(Pinned, names)
    return found


def _inside(folder: str, usual: str) -> list[str]:
    inside = list(paths.walk(folder))
    if not inside:
        raise FileNotFoundError(f"The folder {folder} holds no files.")
    return [file for file in inside if re.search(usual, paths.base(file), re.I)] or inside


def _check_twins(typed: str, names: list[str]) -> None:
    forms: dict[str, str] = {}
    for name in names:
        plain = re.sub(compression.SUFFIX + "$", "", name, flags=re.IGNORECASE)
        if (twin := forms.setdefault(plain, name)) != name:
            raise ValueError(
                f"{typed} holds both {twin} and {paths.base(name)}, whose records would be read "
                "twice. Pass a glob that matches one form, or a list of the files."
            )
