"""A user's own functions, by import path. Finding one runs its module."""

import functools
import importlib
import importlib.util
import os
import pathlib
import sys
import types
from typing import Any

from jaxdata._config import nodes
from jaxdata._config.nodes import ConfigError, Node


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


class Importer:
    """Runs each file once. Files are not left in `sys.modules`, where two of one name collide."""

    def __init__(self) -> None:
        self._files: dict[pathlib.Path, types.ModuleType] = {}

    def anchored(self, name: str, node: Node) -> str:
        """`name` as `module:function` or `/file.py:function`, which mean the same anywhere."""
        module, _, attribute = name.rpartition(":" if ":" in name else ".")
        if not (module and attribute) or name.endswith(".py"):
            raise node.error(
                f"Cannot read the import path {name!r}. Write module:function or file.py:function."
            )
        if not module.endswith(".py"):
            beside = f"{module.replace('.', '/')}.py"
            if _is_importable(module) or not os.path.isfile(node.place.folder / beside):
                return f"{module}:{attribute}"
            module = beside
        return f"{node.place.folder / os.path.expanduser(module)}:{attribute}"

    def find(self, anchored: str, node: Node) -> Any:
        where, _, attribute = anchored.rpartition(":")
        try:
            module = self._file(where, node) if where.endswith(".py") else _module(where, node)
        except ConfigError:
            raise
        except Exception as error:
            raise node.error(f"Cannot import {where}: {type(error).__name__}: {error}") from error
        try:
            return functools.reduce(getattr, attribute.split("."), module)
        except AttributeError:
            known = [name for name, x in vars(module).items() if callable(x) and name[0] != "_"]
            raise node.error(nodes.unknown("function", attribute, where, known)) from None

    def _file(self, where: str, node: Node) -> types.ModuleType:
        path = pathlib.Path(where)
        if not path.is_file():
            raise node.error(f"There is no file {path}.")
        if path not in self._files:
            module = types.ModuleType(f"_jaxdata_config_{path.stem}")
            module.__file__ = where
            sys.modules[module.__name__] = module  # A dataclass looks for its module there.
            sys.path.append(str(path.parent))
            try:
                exec(compile(path.read_bytes(), where, "exec"), vars(module))
            finally:
                sys.path.remove(str(path.parent))
                del sys.modules[module.__name__]
            self._files[path] = module
        return self._files[path]


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module.partition(".")[0]) is not None
    except (ImportError, ValueError):
        return module in sys.modules


def _module(name: str, node: Node) -> types.ModuleType:
    if not _is_importable(name):
        raise node.error(f"There is no module {name!r} on Python's path or in {node.place.folder}.")
    return importlib.import_module(name)
