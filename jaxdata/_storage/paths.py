"""From what a user typed to files: strings, Paths, globs, lists of them, and fsspec URLs.

A *name* is a string: a local path, or a URL. Names can be pickled, and nothing here stays open.
"""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxdata._storage import faults, remote
from jaxdata._storage.remote import is_url as is_url

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_WILDCARD = re.compile(r"[*?[]")
# What desktops, archives and Spark leave beside data, apart from names that start with a dot.
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_LITTER |= {"_success", "_temporary", "lost+found"}


def items(paths: Any) -> list[str]:
    """Each path, glob or URL as it was typed."""
    if isinstance(paths, np.ndarray) and not paths.ndim:
        paths = paths.item()
    single = isinstance(paths, str | bytes | os.PathLike) or hasattr(paths, "read")
    given = list(paths) if isinstance(paths, Iterable) and not single else [paths]
    for item in given:
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(f"Expected a path, a glob, a URL or a list of them. Got {item!r}.")
    names = [str(os.fsdecode(item)) for item in given]
    if not names or not all(names):
        raise ValueError(f"Expected at least one path, and none empty. Got {paths!r}.")
    # These have no order of their own, or one that differs between machines.
    return sorted(names) if isinstance(paths, set | frozenset | Iterator) else names


def expand(paths: Paths, *, absolute: bool = True) -> list[str]:
    """The files and folders that `paths` names. A list keeps its order; a glob's are sorted.

    A name that exists is never a glob. `**` matches any depth, and no wildcard matches a hidden
    entry. Raises FileNotFoundError if any item matches nothing.
    """
    names = [name for typed in items(paths) for name in _matches(typed)]
    if not absolute:
        return names
    here = os.getcwd()  # Not `abspath`, which takes `link/..` to be the link's own folder.
    return [name if is_url(name) else os.path.join(here, name) for name in names]


def is_glob(typed: str, matches: list[str]) -> bool:
    """Whether `expand` found `matches` by wildcards, and not by a name that has such signs."""
    literal = typed.removeprefix("file://").lstrip("~")
    return bool(_WILDCARD.search(typed)) and not matches[0].endswith(literal)


def files(paths: Paths) -> list[str]:
    """Like `expand`, but each folder is replaced by all the files under it."""
    found = []
    for name in expand(paths):
        inside = [file for file, inner in _tree(name) if not inner] if is_folder(name) else [name]
        if not inside:
            raise FileNotFoundError(f"The folder {name} holds no files.")
        found += inside
    return found


def children(folder: str) -> list[tuple[str, bool]]:
    """Each entry's name, and whether it is a folder. Sorted, without litter; links are followed."""
    start, archive = _prefix(folder)
    entries = _entries(folder)
    return sorted((start + name + archive, inner) for name, inner in entries if not is_litter(name))


def base(name: str) -> str:
    """The last part of a name."""
    if not is_url(name):
        return os.path.basename(name.rstrip(os.sep))
    inner = split_archive(name)[0]
    inner = inner.partition("?")[0] if re.search("https?://", inner) else inner
    return inner.rstrip("/").rpartition("/")[2]


def split_archive(name: str) -> tuple[str, str]:
    """`zip://a.csv::b.zip` gives `zip://a.csv` and `::b.zip`. Other names have no second part."""
    end = name.find("::", name.index("://")) if is_url(name) and not remote.is_web(name) else -1
    return (name, "") if end < 0 else (name[:end], name[end:])


def is_folder(name: str) -> bool:
    if not is_url(name):
        return os.path.isdir(name)
    if remote.is_web(name):  # A web server answers for a page as for a file.
        return name.endswith("/")
    return _kind(name) == "directory"


def is_litter(base_name: str) -> bool:
    """Whether a folder's entry is hidden, or was left there by a tool."""
    return base_name.startswith((".", "~$")) or base_name.lower() in _LITTER


def _kind(name: str) -> str | None:
    """None if nothing has that name. A refusal or a dead server is raised, and is not a no."""
    try:
        if is_url(name):
            return remote.ask(name, lambda system, path: system.info(path)["type"])
        os.stat(name)
    except OSError as error:
        if not faults.is_damage(error):
            raise
        return None
    return "local"


def _prefix(folder: str) -> tuple[str, str]:
    """What comes before and after an entry's base name."""
    inner, archive = split_archive(folder)
    return inner if not inner or inner.endswith(("/", os.sep)) else inner + "/", archive


def _entries(folder: str) -> list[tuple[str, bool]]:
    """The base names in a folder, and whether each is a folder too."""
    if not is_url(folder):
        with os.scandir(folder or os.curdir) as entries:
            return [(entry.name, entry.is_dir()) for entry in entries]
    url = _prefix(folder)[0] if remote.is_web(folder) else folder
    own, listed = remote.ask(url, lambda system, path: (path, system.ls(path, detail=True)))
    found = {entry["name"].strip("/"): entry["type"] == "directory" for entry in listed}
    found.pop(own.strip("/"), None)
    # A web page may link to files that lie deeper.
    return [
        (name.removeprefix(url) if name.startswith(url) else name.rpartition("/")[2], inner)
        for name, inner in found.items()
    ]


def _tree(folder: str, above: frozenset[str] = frozenset()) -> Iterator[tuple[str, bool]]:
    """The folder, then its `children` at any depth. A link to a folder above is left out."""
    real = folder if is_url(folder) else os.path.realpath(folder)
    if real not in above:
        yield folder, True
        for name, inner in children(folder):
            yield from _tree(name, above | {real}) if inner else [(name, False)]


def _matches(typed: str) -> list[str]:
    name = remote.connect(typed)[1] if typed.startswith("file://") else typed
    name = name if is_url(name) or _kind(name) else os.path.expanduser(name)
    pattern = name.partition("?")[0] if remote.is_web(name) else split_archive(name)[0]
    wildcard = _WILDCARD.search(pattern)
    try:
        if _kind(name):
            return [name]
    except PermissionError:
        if not (wildcard and is_url(name)):  # Some servers forbid odd names.
            raise
    if wildcard and (found := _glob(name)):
        return found
    what = f"No file matches {name}" if wildcard else f"{name} does not exist"
    relative = not is_url(name) and not os.path.isabs(name)
    raise FileNotFoundError(f"{what}{f' in {os.getcwd()}' if relative else ''}.")


def _glob(name: str) -> list[str]:
    """Python's glob and fsspec's both pass over a folder that they fail to list."""
    pattern, archive = split_archive(name)
    *folders, last = re.split(rf"(?<=[/{re.escape(os.sep)}])", pattern)
    root = ""
    # The folders that exist are taken as they are, brackets and all.
    while folders and (not _WILDCARD.search(folders[0]) or os.path.isdir(root + folders[0])):
        root += folders.pop(0)
    parts = [part for part in (*(folder[:-1] for folder in folders), last) if part]
    found = dict(_descend(root + archive, parts)) if parts else {}
    # `**` can match both a folder and what is in it, which a reader would then read twice.
    kept = {name for name, inner in found.items() if name and (inner or last)}
    for folder in sorted(found) if "**" in parts and len(kept) > 1 else ():
        if found[folder] and folder in kept:
            below = dict(_tree(folder))
            whole = all(inner or name in kept for name, inner in below.items())
            kept -= {folder} if whole else below.keys() - {folder}
    return sorted(name if last else "".join(_prefix(name)) for name in kept)


def _descend(folder: str, parts: list[str]) -> Iterator[tuple[str, bool]]:
    """What matches the rest of a glob under a folder, and whether each is a folder."""
    part, *rest = parts
    start, archive = _prefix(folder)
    try:
        if part == "**":
            found = list(_tree(folder))
        elif part in (".", ".."):
            found = [(start + part + archive, True)]
        else:
            entries = dict(_entries(folder))
            literal = "[" in part and part in entries
            found = [
                (start + name + archive, entries[name])
                for name in ([part] if literal else fnmatch.filter(entries, part))
                if not is_litter(name) or name == part or part.startswith(".")
            ]
    except faults.ABSENT:
        return
    for name, inner in found:
        if not rest:
            yield name, inner
        elif inner:
            yield from _descend(name, rest)
