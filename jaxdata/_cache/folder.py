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
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import filelock
import jax
import numpy as np

from jaxdata._cache import checksums, field_files, inputs
from jaxdata._cache.inputs import Inputs
from jaxdata._elements import columns, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree, TreeDef
from jaxdata.source import Source

if TYPE_CHECKING:
    from jaxdata._cache.making import Recipe

VERSION = 2
_MANIFEST = "manifest.json"
_INPUTS = "inputs.json"
_MARKER = "made-by-jaxdata"
_LOG = logging.getLogger("jaxdata")


class Stale(Exception):
    """Says why a folder cannot be served."""


class Mapped(Source):
    """A whole cache, opened. It stays readable even if the folder is replaced afterwards."""

    name = "cache"

    def __init__(self, folder: pathlib.Path, manifest: dict[str, Any], treedef: TreeDef) -> None:
        self.manifest, self._length, self._treedef = manifest, manifest["length"], treedef
        self.inputs = _inputs(folder, manifest)
        open_ = functools.partial(
            checksums.Reader,
            has_sums=manifest["version"] > 1,
            on_damage=functools.partial(_condemn, folder, manifest["build"]),
        )
        self._fields = [
            field_files.Reader(folder / str(number), entry, self._length, open_)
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
        return self._treedef.unflatten([field.whole() for field in self._fields])

    def sequences(self) -> Tree:
        return self._treedef.unflatten([field.sequences() for field in self._fields])


def _inputs(folder: pathlib.Path, manifest: dict[str, Any]) -> Inputs:
    if manifest["version"] == 1:
        return Inputs({}, {}, {}, {})
    data = (folder / _INPUTS).read_bytes()
    if zlib.crc32(data) != manifest["inputs"]:
        raise ValueError(f"{_INPUTS} fails its checksum")
    return Inputs(**json.loads(data))


def _condemn(folder: pathlib.Path, build: str) -> None:
    """Has the next start build a damaged cache again, unless that has happened already."""
    with contextlib.suppress(OSError), inputs.unwatched():
        if build in (folder / _MANIFEST).read_text():
            (folder / _MANIFEST).unlink()


class Folder:
    """The place of one recipe's cache under `root`. Other recipes get other places there."""

    def __init__(self, root: pathlib.Path, names: list[str], recipe: "Recipe") -> None:
        self.path = root / f"cache-{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:12]}"
        self._recipe = recipe
        self._refused: tuple[dict[str, Any], Stale] | None = None

    def open_or_build(self) -> Mapped:
        with contextlib.suppress(Stale):  # No lock yet, so that a read-only cache opens.
            return self._open()
        if self.path.parent.is_file():
            raise NotADirectoryError(f"cache takes a folder, and {self.path.parent} is a file.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self.path.with_suffix(".lock")):
            try:
                return self._open()
            except Stale as stale:
                if self.path.exists():
                    _LOG.warning("Building the cache %s again, since %s.", self.path, stale)
            return self._build()

    def _build(self) -> Mapped:
        building = self.path.with_suffix(".building")
        _remove(building)
        free = shutil.disk_usage(self.path.parent).free
        # The old one stays if there is room, since this build may fail for want of its data.
        if 2 * sum(f.stat().st_size for f in _contents(self.path)) > free:
            _remove(self.path)
        try:
            with contextlib.closing(self._recipe.blocks()) as blocks:
                manifest = {"build": uuid.uuid4().hex, **_write(building, blocks)}
            unsealed = self._mapped(building, manifest | {"version": 1})
            fields, read = self._recipe.evidence(unsealed)
            data = json.dumps(read._asdict()).encode()
            manifest = {"version": VERSION, **manifest, **fields, "inputs": zlib.crc32(data)}
            sealed = json.dumps({**manifest, "check": _checksum(manifest)}, indent=1)
            _save(building / _INPUTS, data)
            _save(building / _MANIFEST, sealed.encode())
            _remove(self.path)
            building.rename(self.path)
        except BaseException as error:
            _remove(building)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(f"The cache {self.path} did not fit. Free space, or move it.")
            raise
        return self._mapped(self.path, manifest)

    def _open(self) -> Mapped:
        manifest = self._manifest()
        if self._refused and self._refused[0] == manifest:  # To ask again could take as long.
            raise self._refused[1]
        open_ = functools.cache(lambda: self._mapped(self.path, manifest))
        try:
            reason = self._recipe.change(manifest, open_)
        except checksums.Damaged:
            reason = "it is damaged"
        if reason:
            self._refused = manifest, Stale(reason)
            raise self._refused[1]
        mapped = open_()
        if self._manifest() != manifest:
            raise Stale("it was replaced while it was opened")
        return mapped

    def _mapped(self, folder: pathlib.Path, manifest: dict[str, Any]) -> Mapped:
        plain = manifest["structure"]
        tree = None if plain is None else jax.tree.structure(_from_json(plain))
        treedef = self._recipe.structure() if tree is None else tree
        try:
            return Mapped(folder, manifest, treedef)
        except (FileNotFoundError, ValueError) as error:
            raise Stale(f"it is damaged ({error})") from error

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


def _contents(folder: pathlib.Path) -> list[pathlib.Path]:
    """The files of a cache that may be deleted. Raises if the folder holds anything else."""
    if not os.path.lexists(folder):
        return []
    ours = folder.is_dir() and not folder.is_symlink()
    if not (ours and ((folder / _MARKER).exists() or not any(folder.iterdir()))):
        raise FileExistsError(f"cache needs the name {folder}, but did not make it. Move it away.")
    files = [f for f in folder.iterdir() if not (f.name.startswith(".") or f.name == _MARKER)]
    if not all(f.name in (_MANIFEST, _INPUTS) or f.name.split(".")[0].isdigit() for f in files):
        raise FileExistsError(f"{folder} holds files that cache did not make. Move them away.")
    return files


def _remove(folder: pathlib.Path) -> None:
    # The manifest goes first and the marker last, so that a kill here leaves nothing to serve.
    for file in sorted(_contents(folder), key=lambda file: file.name != _MANIFEST):
        file.unlink(missing_ok=True)
    if folder.exists():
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


def _save(path: pathlib.Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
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
