"""From what a user typed to files: strings, Paths, globs, lists of them, and fsspec URLs.

A *name* is a string: a local path, or a URL. Names can be pickled, and nothing here stays open.
"""

import glob
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://")
_WILDCARD = re.compile(r"[*?[]")
# What desktops, archives and Spark leave beside data, apart from names that start with a dot.
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_LITTER |= {"_success", "_temporary"}
# Remote reads are mostly at random places, where fsspec's 5 to 50 MB of read-ahead is wasted.
_REMOTE_BLOCK = 1 << 16


def is_url(name: str) -> bool:
    return "://" in name and _URL.match(name) is not None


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
    system, path = _remote(folder)
    return sorted(
        (_url(folder, entry["name"].rstrip("/")), entry["type"] == "directory")
        for entry in system.ls(path, detail=True)
        if entry["name"].rstrip("/") != path.rstrip("/") and not is_litter(base(entry["name"]))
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
    link = link.partition("?")[0] if link.startswith("http") else link
    return link.rstrip("/").rpartition("/")[2]


def is_folder(name: str) -> bool:
    if not is_url(name):
        return os.path.isdir(name)
    system, path = _remote(name)
    # A web server answers for a page as for a file, so only the slash tells them apart.
    return name.endswith("/") if name.startswith("http") else system.isdir(path)


def open_file(name: str, *, buffered: bool = True) -> IO[bytes]:
    """Opens a file for reading and seeking."""
    if not is_url(name):
        if stat.S_ISFIFO(os.stat(name).st_mode):  # A second open would wait for ever.
            raise OSError(f"{name} is a pipe, which can be read only once. Save it as a file.")
        return open(name, "rb", buffering=-1 if buffered else 0)
    system, path = _remote(name)
    if system.protocol == "memory":  # It would hand every thread the same open file.
        return io.BytesIO(system.cat_file(path))
    file = system.open(path, "rb", **({} if buffered else {"block_size": _REMOTE_BLOCK}))
    file._owner = system  # An archive's file system closes its files when it is collected.
    return file


def open_stream(name: str) -> IO[bytes]:
    """Opens a file for reading from start to end, which even the simplest web server allows."""
    if name.startswith(("http://", "https://")):
        system, path = _remote(name)
        return system.open(path, "rb", block_size=0)
    return open_file(name)


def read_bytes(name: str) -> bytes:
    if is_url(name):
        system, path = _remote(name)
        return system.cat_file(path)
    with open(name, "rb") as file:
        return file.read()


def size(name: str) -> int:
    if not is_url(name):
        return os.stat(name).st_size
    system, path = _remote(name)
    found = system.size(path)
    if found is None:
        raise OSError(f"The server does not tell the size of {name}. Download the file first.")
    return found


def stamp(name: str) -> tuple[str, int, Any]:
    """A file's name, size and time of change as they are now, for `Source.fingerprint`."""
    if not is_url(name):
        status = os.stat(name)
        return name, status.st_size, status.st_mtime_ns
    system, path = _remote(name)
    system.invalidate_cache(path)
    info = {key.lower(): value for key, value in system.info(path).items()}
    marks = ("etag", "mtime", "lastmodified", "last-modified", "updated", "created", "crc")
    return name, info.get("size") or 0, [str(info[key]) for key in marks if key in info]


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
        typed = _remote(typed)[1]
    if is_url(typed):
        found = _remote_matches(typed)
    else:
        name = typed if os.path.exists(typed) else os.path.expanduser(typed)
        found = [name] if os.path.exists(name) else _local_matches(name)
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


def _local_matches(pattern: str) -> list[str]:
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    rest = pattern[len(root) :]  # The folders that exist are taken as they are, brackets and all.
    found = glob.glob(glob.escape(root) + rest, recursive=True)
    return sorted({name for name in found if not _wild_litter(name[len(root) :], rest)})


def _remote_matches(url: str) -> list[str]:
    system, path = _remote(url)
    if system.exists(path):
        return [url]
    if not _WILDCARD.search(path):
        try:
            system.info(path)  # `exists` hides a refusal or a dead server.
        except FileNotFoundError as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise FileNotFoundError(f"{url} does not exist{cause}.") from None
        return [url]
    return sorted(_url(url, name) for name in system.glob(path) if not _wild_litter(name, path))


def _wild_litter(name: str, pattern: str) -> bool:
    """Whether a wildcard matched litter. What the pattern spells out was asked for."""
    asked = re.split(r"[/\\]", pattern)
    hidden_too = any(part.startswith(".") and _WILDCARD.search(part) for part in asked)
    return any(
        is_litter(part) and part not in asked and not (hidden_too and part.startswith("."))
        for part in re.split(r"[/\\]", name)
    )


def _remote(url: str) -> tuple[Any, str]:
    import fsspec  # Slow to import, and local files do not need it.

    try:
        return fsspec.url_to_fs(url)
    except ValueError as error:
        raise ValueError(f"Cannot read {url}: {error}.") from None


def _url(like: str, path: str) -> str:
    """The URL of `path` on the file system of `like`, with its host and any chained URLs."""
    links = like.split("::")
    at = next(i for i, link in enumerate(links) if "://" in link)
    inner = _remote(like)[1].strip("/")
    link = links[at].rstrip("/")
    scheme = link.partition(":")[0]
    if "://" in path:
        links[at] = path
    elif inner and link.endswith(inner):
        links[at] = link.removesuffix(inner) + path.lstrip("/")
    else:
        links[at] = f"{scheme}://{path}"
    return "::".join(links)
