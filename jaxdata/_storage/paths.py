"""From what a user typed to files: strings, Paths, globs, lists of them, and fsspec URLs.

A *name* is a string: a local path, or a `Url`. Names can be pickled, and nothing here stays open.
"""

import collections
import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._storage import faults, remote, urls
from jaxdata._storage.urls import Found
from jaxdata._storage.urls import Options as Options
from jaxdata._storage.urls import is_url as is_url
from jaxdata._storage.urls import like as like

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_WILDCARD = re.compile(r"[*?[]")
_MANY = 32  # So many names in one folder are quicker to list than to ask for.
# What desktops, archives and Spark leave beside data, apart from names that start with a dot.
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_LITTER |= {"_success", "_temporary", "lost+found"}


def items(paths: Any, storage_options: Options = None) -> list[str]:
    """Each path, glob or URL that was typed. A URL hides its secrets, and carries the options."""
    if isinstance(paths, np.ndarray) and not paths.ndim:
        paths = paths.item()
    single = isinstance(paths, str | bytes | os.PathLike) or hasattr(paths, "read")
    given = list(paths) if isinstance(paths, Iterable) and not single else [paths]
    for item in given:
        if not isinstance(item, str | bytes | os.PathLike):
            got = urls.redacted(repr(item))
            raise TypeError(f"Expected a path, a glob, a URL or a list of them. Got {got}.")
    names = [os.fsdecode(item) for item in given]
    names = urls.with_options([n if is_url(n) else str(n) for n in names], storage_options)
    if not names or not all(names):
        raise ValueError(f"Expected at least one path, and none empty. Got {names!r}.")
    # These have no order of their own, or one that differs between machines.
    return sorted(names) if isinstance(paths, set | frozenset | Iterator) else names


def expand(paths: Paths, *, absolute: bool = True) -> list[str]:
    """The files and folders that `paths` names. A list keeps its order; a glob's are sorted.

    A name that exists is never a glob. `**` matches any depth, and no wildcard matches a hidden
    entry. Raises FileNotFoundError if any item matches nothing.
    """
    names = [name for typed in looked_up(items(paths), patterns=True) for name in _matches(typed)]
    if not absolute:
        return names
    here = os.getcwd()  # Not `abspath`, which takes `link/..` to be the link's own folder.
    return [name if is_url(name) else os.path.join(here, name) for name in names]


def looked_up(names: Sequence[str], patterns: bool = False) -> list[str]:
    """The names, of which each URL that exists now has `found`. `patterns` spares globs."""
    names = [urls.of(name) if is_url(name) and not hasattr(name, "url") else name for name in names]
    unknown = [n for n in names if isinstance(n, urls.Url) and not n.found]
    unknown = [n for n in unknown if not (patterns and _WILDCARD.search(_pattern(n)))]
    by_folder = collections.defaultdict(list)
    found: dict[int, Found | None] = {}
    for name in unknown:
        if not urls.is_web(name) and "::" not in name:
            by_folder[name.rpartition("/")[0], name.access].append(name)
    for (folder, _), inside in by_folder.items():
        if len(inside) >= _MANY:
            with contextlib.suppress(PermissionError):  # One may be allowed to read, and not list.
                entries = remote.ask([like(inside[0], folder)], "list")[0] or {}
                found |= {id(name): entries.get(base(name)) for name in inside}
    unknown = [name for name in unknown if not found.get(id(name))]
    found |= zip(map(id, unknown), remote.ask(unknown, "look"), strict=True)
    return [like(name, name, found[id(name)]) if id(name) in found else name for name in names]


def join(folder: str, base_name: str, found: Found | None = None) -> str:
    start, archive = _prefix(folder)
    return like(folder, start + base_name + archive, found)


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
    return sorted(entry for name, entry in _entries(folder).items() if not is_litter(name))


def list_ahead(folders: Iterable[str]) -> None:
    """Asks a store for all these listed folders at once, so that `children` need not wait."""
    known = ((folder, getattr(folder, "found", None)) for folder in folders)
    wanted = [(folder, found) for folder, found in known if found and found.inside is None]
    for (_, found), inside in zip(wanted, remote.ask([f for f, _ in wanted], "list"), strict=True):
        found.inside = inside


def base(name: str) -> str:
    """The last part of a name."""
    if not is_url(name):
        return os.path.basename(name.rstrip(os.sep))
    inner = split_archive(name)[0]
    inner = inner.partition("?")[0] if re.search("https?://", inner) else inner
    return inner.rstrip("/").rpartition("/")[2]


def split_archive(name: str) -> tuple[str, str]:
    """`zip://a.csv::b.zip` gives `zip://a.csv` and `::b.zip`. Other names have no second part."""
    end = name.find("::", name.index("://")) if is_url(name) and not urls.is_web(name) else -1
    return (name, "") if end < 0 else (name[:end], name[end:])


def is_folder(name: str) -> bool:
    if not is_url(name):
        return os.path.isdir(name)
    if urls.is_web(name):  # A web server answers for a page as for a file.
        return name.endswith("/")
    return _kind(name) == "directory"


def is_litter(base_name: str) -> bool:
    """Whether a folder's entry is hidden, or was left there by a tool."""
    return base_name.startswith((".", "~$")) or base_name.lower() in _LITTER


def _kind(name: str) -> str | None:
    """None if nothing has that name. A refusal or a dead server is raised, and is not a no."""
    try:
        if is_url(name):
            found = urls.of(looked_up([name])[0]).found
            return ("directory" if found.is_folder else "file") if found else None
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


def _entries(folder: str) -> dict[str, tuple[str, bool]]:
    """For each base name in a folder: the whole name, and whether it is a folder too."""
    if not is_url(folder):
        start = _prefix(folder)[0]
        with os.scandir(folder or os.curdir) as entries:
            return {entry.name: (start + entry.name, entry.is_dir()) for entry in entries}
    listed = own.inside if (own := urls.of(folder).found) else None
    if listed is None and (listed := remote.ask([folder], "list")[0]) is None:
        raise FileNotFoundError(f"{folder} does not exist.")
    return {
        name: (join(folder, name, found), bool(found and found.is_folder))
        for name, found in listed.items()
    }


def _tree(folder: str, above: frozenset[str] = frozenset()) -> Iterator[tuple[str, bool]]:
    """The folder, then its `children` at any depth. A link to a folder above is left out."""
    real = folder if is_url(folder) else os.path.realpath(folder)
    if real not in above:
        yield folder, True
        inside = children(folder)
        list_ahead(name for name, inner in inside if inner)
        for name, inner in inside:
            yield from _tree(name, above | {real}) if inner else [(name, False)]


def _pattern(name: str) -> str:
    """The part of a name in which a wildcard counts."""
    return name.partition("?")[0] if urls.is_web(name) else split_archive(name)[0]


def _matches(typed: str) -> list[str]:
    name = remote.call(typed, lambda _, path: path) if typed.startswith("file://") else typed
    name = name if is_url(name) or _kind(name) else os.path.expanduser(name)
    wildcard = _WILDCARD.search(_pattern(name))
    try:
        if not (is_url(name) and "*" in _pattern(name) and not urls.of(name).found):
            name = looked_up([name])[0]
            if urls.of(name).found if is_url(name) else _kind(name):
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
    pattern, archive = _pattern(name), split_archive(name)[1]
    *folders, last = re.split(rf"(?<=[/{re.escape(os.sep)}])", pattern)
    root = ""
    # The folders that exist are taken as they are, brackets and all.
    while folders and (not _WILDCARD.search(folders[0]) or os.path.isdir(root + folders[0])):
        root += folders.pop(0)
    parts = [part for part in (*(folder[:-1] for folder in folders), last) if part]
    found = dict(_descend(like(name, root + archive), parts)) if parts else {}
    # `**` can match both a folder and what is in it, which a reader would then read twice.
    kept = {name for name, inner in found.items() if name and (inner or last)}
    for folder in sorted(found) if "**" in parts and len(kept) > 1 else ():
        if found[folder] and folder in kept:
            below = dict(_tree(folder))
            whole = all(inner or name in kept for name, inner in below.items())
            kept -= {folder} if whole else below.keys() - {folder}
    return sorted(name if last else join(name, "") for name in kept)


def _descend(folder: str, parts: list[str]) -> Iterator[tuple[str, bool]]:
    """What matches the rest of a glob under a folder, and whether each is a folder."""
    part, *rest = parts
    try:
        if part == "**":
            found = list(_tree(folder))
        elif part in (".", ".."):
            found = [(join(folder, part), True)]
        else:
            entries = _entries(folder)
            literal = "[" in part and part in entries
            found = [
                entries[name]
                for name in ([part] if literal else fnmatch.filter(entries, part))
                if not is_litter(name) or name == part or part.startswith(".")
            ]
    except faults.ABSENT:
        return
    list_ahead(name for name, inner in found if inner and rest)
    for name, inner in found:
        if not rest:
            yield name, inner
        elif inner:
            yield from _descend(name, rest)
