"""From what a user typed to files: strings, Paths, globs, lists of them, and fsspec URLs.

A *name* is a string: a local path, or a URL. Names can be pickled, and nothing here stays open.
"""

import fnmatch
import glob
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


def is_litter(base_name: str) -> bool:
    """Whether a folder's entry is hidden, or was left there by a tool."""
    return base_name.startswith((".", "~$")) or base_name.lower() in _LITTER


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
    return bool(_WILDCARD.search(typed)) and not matches[0].endswith(
        typed.removeprefix("file://").lstrip("~")
    )


def files(paths: Paths) -> list[str]:
    """Like `expand`, but each folder is replaced by all the files under it."""
    found = []
    for name in expand(paths):
        inside = list(walk(name)) if is_folder(name) else [name]
        if not inside:
            raise FileNotFoundError(f"The folder {name} holds no files.")
        found += inside
    return found


def children(folder: str) -> list[tuple[str, bool]]:
    """Each entry's name, and whether it is a folder. Sorted, without litter; links are followed."""
    if not is_url(folder):
        with os.scandir(folder) as entries:
            return sorted((e.path, e.is_dir()) for e in entries if not is_litter(e.name))
    return [entry for entry in _listed(folder) if not is_litter(base(entry[0]))]


def _listed(url: str) -> list[tuple[str, bool]]:
    path, entries = remote.ask(url, lambda system, path: (path, system.ls(path, detail=True)))
    return sorted(
        (_url(url, path, entry["name"].rstrip("/")), entry["type"] == "directory")
        for entry in entries
        if entry["name"].rstrip("/") != path.rstrip("/")
    )


def walk(folder: str, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files under a folder, at any depth, sorted. A link to a folder above it is left out."""
    real = folder if is_url(folder) else os.path.realpath(folder)
    if real in _above:
        return
    for name, inner in children(folder):
        if inner:
            yield from walk(name, _above | {real})
        else:
            yield name


def base(name: str) -> str:
    """The last part of a name."""
    if not is_url(name):
        return os.path.basename(name.rstrip(os.sep))
    link = next(part for part in name.split("::") if "://" in part)
    link = link.partition("?")[0] if remote.is_web(link) else link
    return link.rstrip("/").rpartition("/")[2]


def is_folder(name: str) -> bool:
    if not is_url(name):
        return os.path.isdir(name)
    if remote.is_web(name):  # A web server answers for a page as for a file.
        return name.endswith("/")
    try:
        return _kind(name) == "directory"
    except FileNotFoundError:
        return False


def _kind(url: str) -> str:
    """Not by fsspec's `exists` or `isdir`, which take a refusal or a dead server for a no."""
    return remote.ask(url, lambda system, path: system.info(path)["type"])


def items(paths: Any) -> list[str]:
    """Each path, glob or URL as it was typed."""
    if isinstance(paths, np.ndarray) and not paths.ndim:
        paths = paths.item()
    single = isinstance(paths, str | bytes | os.PathLike)
    if not single and (not isinstance(paths, Iterable) or hasattr(paths, "read")):
        raise TypeError(f"Expected a path, a glob, a URL or a list of them. Got {paths!r}.")
    given = [paths] if single else list(paths)
    for item in given:
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(f"Expected a path, a glob or a URL in the list. Got {item!r}.")
    names = [str(os.fsdecode(item)) for item in given]
    if not names or not all(names):
        raise ValueError(f"Expected at least one path, and none empty. Got {paths!r}.")
    # These have no order of their own, or one that differs between machines.
    return sorted(names) if isinstance(paths, set | frozenset | Iterator) else names


def _matches(typed: str) -> list[str]:
    if typed.startswith("file://"):
        typed = remote.connect(typed)[1]
    if is_url(typed):
        found = _remote_matches(typed)
    else:
        name = typed if _exists(typed) else os.path.expanduser(typed)
        found = [name] if _exists(name) else _local_matches(name)
    if "**" in typed and len(found) > 1:
        found = _each_once(found)
    if found:
        return found
    what = f"No file matches {typed}" if _WILDCARD.search(typed) else f"{typed} does not exist"
    relative = not is_url(typed) and not os.path.isabs(os.path.expanduser(typed))
    raise FileNotFoundError(f"{what}{f' in {os.getcwd()}' if relative else ''}.")


def _each_once(found: list[str]) -> list[str]:
    """`**` can match both a folder and what is in it, which a reader would then read twice."""
    kept = set(found)
    # Asking a server about each match is slow, and only a name above another can matter.
    above = {part for name in found if is_url(name) for part in name.split("/")[:-1]}
    for folder in found:
        if folder in kept and (not is_url(folder) or base(folder) in above) and is_folder(folder):
            inside = set(walk(folder))
            if inside <= kept:
                kept.remove(folder)
            else:
                prefix = folder.rstrip("/" + os.sep) + ("/" if is_url(folder) else os.sep)
                kept -= inside | {n for n in kept if n != folder and n.startswith(prefix)}
    return sorted(kept)


def _exists(name: str) -> bool:
    """Unlike `os.path.exists`, it does not take a refusal or a dead mount for a no."""
    try:
        os.stat(name)
    except OSError as error:
        if not faults.is_damage(error):
            raise
        return False
    return True


def _local_matches(pattern: str) -> list[str]:
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    rest = pattern[len(root) :]  # The folders that exist are taken as they are, brackets and all.

    def matches(part: str) -> list[str]:
        found = glob.glob(glob.escape(root) + part, recursive=True)
        return sorted({name for name in found if not _wild_litter(name[len(root) :], rest)})

    # `glob` passes over a folder that it cannot list, so each that it enters is tried.
    ends = [match.end() for match in re.finditer(r"[/\\]", rest)]
    entered = [rest[:end] for end in ends] + [rest + os.sep] * rest.endswith("**")
    for folder in {root or os.curdir, *(name for part in entered for name in matches(part))}:
        os.scandir(folder).close()
    return matches(rest)


def _remote_matches(url: str) -> list[str]:
    path = remote.ask(url, lambda _, path: path)
    try:
        _kind(url)
    except (FileNotFoundError, PermissionError) as error:  # Some servers forbid odd names.
        query = remote.is_web(url) and not re.search(r"[*[]", path.partition("?")[0])
        if _WILDCARD.search(path) and not query:
            found = remote.ask(url, lambda system, path: set(_glob(system, path)))
            return sorted(_url(url, path, name) for name in found if not _wild_litter(name, path))
        if isinstance(error, PermissionError):
            raise
        raise FileNotFoundError(f"{url} does not exist.") from None
    return [url]


def _glob(system: Any, pattern: str) -> Iterator[str]:
    """fsspec's own glob passes over a folder that it fails to list."""
    from fsspec.utils import glob_translate

    parts = pattern.rstrip("/").split("/")
    fixed = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    wanted = re.compile(glob_translate("/".join(parts)))
    folders = [("/".join(parts[:fixed]), parts[fixed:])]
    while folders:
        folder, (first, *rest) = folders.pop()
        try:
            entries = system.ls(folder + "/" * remote.is_web(folder), detail=True)
        except faults.ABSENT:
            continue
        for entry in entries:
            name, inner = entry["name"].rstrip("/"), entry["type"] == "directory"
            if name.strip("/") == folder.strip("/"):
                continue
            if wanted.match(name) and (inner or not pattern.endswith("/")):
                yield name
            if inner and first == "**":
                folders.append((name, [first]))
            elif inner and rest and fnmatch.fnmatchcase(name.rpartition("/")[2], first):
                folders.append((name, rest))


def _wild_litter(name: str, pattern: str) -> bool:
    """Whether a wildcard matched litter. What the pattern spells out was asked for."""
    asked = re.split(r"[/\\]", pattern)
    hidden_too = any(part.startswith(".") and _WILDCARD.search(part) for part in asked)
    return any(
        is_litter(part) and part not in asked and not (hidden_too and part.startswith("."))
        for part in re.split(r"[/\\]", name)
    )


def _url(like: str, own_path: str, path: str) -> str:
    """The URL of `path` on the file system of `like`, with its host and any chained URLs."""
    links = like.split("::")
    at = next(i for i, link in enumerate(links) if "://" in link)
    inner = own_path.strip("/")
    link = links[at].rstrip("/")
    scheme = link.partition(":")[0]
    if "://" in path:
        links[at] = path
    elif inner and link.endswith(inner):
        links[at] = link.removesuffix(inner) + path.lstrip("/")
    else:
        links[at] = f"{scheme}://{path}"
    return "::".join(links)
