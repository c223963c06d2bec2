"""Tells the user's code from libraries, and digests the files of a package.

Code in a checkout, or installed from one, is the user's: a fingerprint follows it function by
function. A package from an index may be the user's too, but its variables may differ in every
process, so it counts by its files. Only Python, JAX and NumPy do not count.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import pathlib
import site
import sys
import sysconfig
import types
from typing import Any

from jaxdata._verbs import function

_LARGEST_HASHED_BYTES = 1 << 22


def module_of(thing: Any) -> str:
    """The name of a module, or of the one that defines a function or class."""
    if isinstance(thing, types.FunctionType):  # A wrapper's `__module__` is not its own.
        return thing.__globals__.get("__name__", "")
    return getattr(thing, "__name__" if isinstance(thing, types.ModuleType) else "__module__") or ""


def is_users(thing: Any) -> bool:
    """Of a function, class or module."""
    name = module_of(thing)
    if name.partition(".")[0] == "jaxdata":
        return False
    if isinstance(thing, types.FunctionType):
        return is_users_file(thing.__code__.co_filename)
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(name)
    if found := _locations(module):
        return any(map(is_users_file, found))
    return not (function.is_platform(name) or getattr(module, "__spec__", None))


@functools.cache
def is_users_file(file: str) -> bool:
    return not is_installed(file) or _is_recorded(file, from_checkout=True)


@functools.cache
def is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    prefixes = ("<frozen", *(os.path.join(folder, "") for folder in folders))
    return file.startswith(prefixes) or _is_recorded(file, from_checkout=False)


def import_name(file: str) -> str:
    """The path below the nearest folder of `sys.path`, which is the same on any machine."""
    roots = (os.path.join(os.path.abspath(root), "") for root in sys.path)
    return min(map(file.removeprefix, roots), key=len, default=file)


def _is_recorded(file: str, from_checkout: bool) -> bool:
    name = import_name(file)
    root = file.removesuffix(name)
    return bool(root) and name.partition(os.sep)[0] in _recorded_in(root, from_checkout)


@functools.cache
def _recorded_in(folder: str, from_checkout: bool) -> set[str]:
    """The top-level names of the files that installers have put in a folder."""
    names: set[str] = set()
    for info in pathlib.Path(folder).glob("*.dist-info"):
        with contextlib.suppress(OSError):
            if not from_checkout or (
                '"file:' in (info / "direct_url.json").read_text("utf-8")
                and "conda" not in (info / "INSTALLER").read_text("utf-8")
            ):
                lines = (info / "RECORD").read_text("utf-8").splitlines()
                names.update(line.split(",")[0].split("/")[0] for line in lines)
    return names


def _locations(module: Any) -> list[str]:
    """A package's folders, or a module's file."""
    scope = getattr(module, "__dict__", {})
    return [at for at in scope.get("__path__") or [scope.get("__file__")] if isinstance(at, str)]


def locate(name: str) -> list[str]:
    """The locations of a module, or of its package if it is not imported yet."""
    top = name.partition(".")[0]
    if module := sys.modules.get(name, sys.modules.get(top)):
        return _locations(module)
    spec = importlib.util.find_spec(top)
    return list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []


def files(locations: list[str], pattern: str) -> list[pathlib.Path]:
    paths = list(map(pathlib.Path, locations))
    paths += sorted(file for path in paths for file in path.rglob(pattern))
    return [path for path in paths if "__pycache__" not in path.parts and path.is_file()]


def file_digests(package: str) -> list[str]:
    found = ((file, file.stat()) for file in files(locate(package), "*"))
    return [_file_digest(file, status.st_size, status.st_ctime_ns) for file, status in found]


@functools.lru_cache(1 << 14)
def _file_digest(file: pathlib.Path, size: int, changed: int) -> str:
    return content(file) if size <= _LARGEST_HASHED_BYTES else str(size)


def content(file: str | pathlib.Path) -> str:
    try:
        with open(file, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()[:24]
    except OSError:
        return "unreadable"
