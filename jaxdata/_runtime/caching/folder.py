"""A cache on disk. docs/cache.md describes the format.

It is written beside its place, under a lock, and renamed into it when whole.
"""

import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import pathlib
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import filelock
import jax
import numpy as np

from jaxdata._plan import columns, trees
from jaxdata._plan.columns import Columns
from jaxdata._plan.source import Source
from jaxdata._plan.trees import Tree, TreeDef
from jaxdata._runtime.caching import field_files, fingerprint
from jaxdata._runtime.caching.digests import Digests

VERSION = 1
_MANIFEST = "manifest.json"
_MARKER = "made-by-jaxdata"
_LOG = logging.getLogger("jaxdata")


class Stale(Exception):
    """Says why a folder cannot be served."""


class Mapped(Source):
    """A whole cache, opened. It stays readable even if the folder is replaced afterwards."""

    name = "cache"

    def __init__(self, folder: pathlib.Path, manifest: dict[str, Any], treedef: TreeDef) -> None:
        self._length, self._treedef = manifest["length"], treedef
        self._fields = [
            field_files.Reader(folder / str(number), entry, self._length)
            for number, entry in enumerate(manifest["fields"])
        ]
        self.instant = all(None not in field.spec.shape for field in self._fields)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Columns:
        return self._treedef.unflatten([field.read(indices) for field in self._fields])

    def spec(self) -> Tree:
        return self._treedef.unflatten([field.spec for field in self._fields])

    def nbytes(self) -> int | None:
        return sum(field.nbytes for field in self._fields) if self.instant else None

    def columns(self) -> Columns:
        return self._whole

    @functools.cached_property
    def _whole(self) -> Columns:
        every = np.arange(self._length)
        return self._treedef.unflatten(
            field.read(every) if field.dense is None else field.dense for field in self._fields
        )

    def sequences(self) -> Tree:
        return self._treedef.unflatten([field.sequences(self._length) for field in self._fields])


class Folder:
    """The place of one recipe's cache under `root`. Other recipes get other places there."""

    def __init__(
        self, root: pathlib.Path, names: list[str], structure: Callable[[], TreeDef]
    ) -> None:
        self.path = root / f"cache-{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:12]}"
        self._structure = structure

    def open_or_build(
        self, identify: Callable[[], Digests], blocks: Callable[[], Iterable[Columns]]
    ) -> Mapped:
        wanted = identify()
        with contextlib.suppress(Stale):  # No lock yet, so that a read-only cache opens.
            return self._open(wanted)
        if self.path.parent.is_file():
            raise NotADirectoryError(f"cache takes a folder, and {self.path.parent} is a file.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self.path.with_suffix(".lock")):
            try:
                return self._open(wanted)
            except Stale as stale:
                if self.path.exists():
                    _LOG.warning("Building the cache %s again, since %s.", self.path, stale)
            building = self.path.with_suffix(".building")
            for old in (self.path, building):
                _remove(old)
            try:
                manifest = _write(building, blocks())
                _seal(building, manifest | {"fingerprint": fingerprint.record(wanted, identify())})
                building.rename(self.path)
            except BaseException as error:
                _remove(building)
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    error.add_note(f"The cache {self.path} did not fit. Free space, or move it.")
                raise
            return self._open(wanted)

    def _open(self, wanted: Digests) -> Mapped:
        manifest = self._manifest()
        if changes := fingerprint.changed(manifest["fingerprint"], wanted):
            raise Stale(f"this changed: {'; '.join(changes[:3])}")
        plain = manifest["structure"]
        treedef = self._structure() if plain is None else jax.tree.structure(_from_json(plain))
        try:
            mapped = Mapped(self.path, manifest, treedef)
        except (FileNotFoundError, ValueError) as error:
            raise Stale(f"it is damaged ({error})") from error
        if self._manifest() != manifest:
            raise Stale("it was replaced while it was opened")
        return mapped

    def _manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            version, check = int(manifest["version"]), manifest.get("check")
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise Stale("its manifest is missing or damaged") from error
        if version > VERSION:
            raise ValueError(
                f"The cache {self.path} has format version {version}, and this jaxdata reads up "
                f"to {VERSION}. Upgrade jaxdata, or pass another path."
            )
        if check != _checksum(manifest):
            raise Stale("its manifest is damaged")
        return manifest


def _locked(path: pathlib.Path) -> Any:
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(timeout=1)
    except filelock.Timeout:
        _LOG.warning("Waiting for another process to build the cache %s.", path.with_suffix(""))
        return lock.acquire()


def _remove(folder: pathlib.Path) -> None:
    if not os.path.lexists(folder):
        return
    ours = folder.is_dir() and not folder.is_symlink()
    if not (ours and ((folder / _MARKER).exists() or not any(folder.iterdir()))):
        raise FileExistsError(f"cache needs the name {folder}, but did not make it. Move it away.")
    # The manifest goes first and the marker last, so that a kill here leaves nothing to serve.
    (folder / _MANIFEST).unlink(missing_ok=True)
    for file in folder.iterdir():
        if file.stem.isdigit():
            file.unlink()
    if [file.name for file in folder.iterdir() if not file.name.startswith(".")] not in (
        [],
        [_MARKER],
    ):
        raise FileExistsError(f"{folder} holds files that cache did not make. Move them away.")
    shutil.rmtree(folder)


def _write(folder: pathlib.Path, blocks: Iterable[Columns]) -> dict[str, Any]:
    folder.mkdir()
    (folder / _MARKER).touch()
    first, writers, length = None, [], 0
    with contextlib.ExitStack() as stack:
        for rows in blocks:
            if first is None:
                first = jax.tree.map(lambda _: 0, rows)
                for number, name in enumerate(trees.field_names(jax.tree.structure(rows))):
                    writers.append(field_files.Writer(folder / str(number), name))
                    stack.callback(writers[-1].close)
            _, fields = columns.by_field([first, rows], "cache")
            for writer, (_, (_, column)) in zip(writers, fields, strict=True):
                writer.append(column)
            length += len(column)
        entries = [writer.finish() for writer in writers]
    structure = None
    with contextlib.suppress(TypeError):
        structure = _to_json(first)
    return {"length": length, "structure": structure, "fields": entries}


def _seal(folder: pathlib.Path, manifest: dict[str, Any]) -> None:
    manifest = {"version": VERSION, "build": uuid.uuid4().hex, **manifest}
    with (folder / _MANIFEST).open("w") as file:
        json.dump({**manifest, "check": _checksum(manifest)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def _checksum(manifest: dict[str, Any]) -> int:
    fields = {name: value for name, value in manifest.items() if name != "check"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _to_json(tree: Tree) -> Any:
    """Raises TypeError for a class, such as a namedtuple's, which the recipe has to supply."""
    if type(tree) is dict and all(type(key) is str for key in tree):
        return {key: _to_json(value) for key, value in tree.items()}
    if type(tree) is tuple:
        return list(map(_to_json, tree))
    if tree is None or type(tree) is int:
        return "none" if tree is None else "array"
    raise TypeError(type(tree))


def _from_json(plain: Any) -> Tree:
    if isinstance(plain, dict):
        return {key: _from_json(value) for key, value in plain.items()}
    if isinstance(plain, list):
        return tuple(map(_from_json, plain))
    return None if plain == "none" else 0
