"""The folder of one cache: writes, opens and deletes it. docs/cache.md describes the format."""

import contextlib
import functools
import json
import os
import pathlib
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import BuiltinSource, top_field
from jaxdata._cache import checksums, field_files, inputs
from jaxdata._cache.inputs import Inputs
from jaxdata._elements import columns, pages, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree, TreeDef

Manifest = dict[str, Any]
VERSION = 2
MANIFEST = "manifest.json"
_INPUTS = "inputs.json"
_MARKER = "made-by-jaxdata"


class StaleError(Exception):
    """Says why a folder cannot be served."""


class SavedCache(BuiltinSource):
    """A whole cache, opened. It stays readable even if the folder is replaced afterwards."""

    name = "cache"

    def __init__(
        self, folder: pathlib.Path, manifest: Manifest, structure: Callable[[], TreeDef]
    ) -> None:
        """`structure` is asked for a tree that JSON could not hold."""
        self.manifest, self.inputs = manifest, Inputs({}, {}, {}, {})
        plain, has_sums = manifest["structure"], "inputs" in manifest
        treedef = structure() if plain is None else jax.tree.structure(_from_json(plain))
        condemn = functools.partial(_condemn, folder, manifest["build"])
        open_ = functools.partial(checksums.CheckedArray, has_sums=has_sums, on_damage=condemn)
        try:
            fields = [
                field_files.FieldReader(folder / str(number), entry, len(self), open_)
                for number, entry in enumerate(manifest["fields"])
            ]
            if has_sums:
                if zlib.crc32(data := (folder / _INPUTS).read_bytes()) != manifest["inputs"]:
                    raise ValueError(f"{_INPUTS} fails its checksum")
                self.inputs = Inputs(**json.loads(data))
        except (FileNotFoundError, ValueError) as error:
            raise StaleError(f"it is damaged ({error})") from error
        self._fields = treedef.unflatten(fields)
        self.instant = all(None not in field.spec.shape for field in fields)
        self.can_be_held = self.instant or any(pages.is_image(field.spec) for field in fields)

    def __len__(self) -> int:
        return self.manifest["length"]

    def read(self, indices: np.ndarray) -> Columns:
        return jax.tree.map(lambda field: field.read(indices), self._fields)

    def read_lazily(self, indices: np.ndarray) -> Columns:
        return jax.tree.map(lambda field: field.read_lazily(indices), self._fields)

    def spec(self) -> Tree:
        return jax.tree.map(lambda field: field.spec, self._fields)

    def only(self, field: str) -> "SavedCache":
        name = top_field(field, self._fields) if isinstance(self._fields, dict) else None
        return self if name is None else self.narrowed(_fields={name: self._fields[name]})

    def nbytes(self) -> int | None:
        return sum(f.nbytes for f in jax.tree.leaves(self._fields)) if self.can_be_held else None

    def columns(self) -> Columns:
        return self.memory.once(lambda: jax.tree.map(lambda field: field.whole(), self._fields))

    def sequences(self) -> Tree:
        return jax.tree.map(lambda field: field.sequences(), self._fields)


def _condemn(folder: pathlib.Path, build: str) -> None:
    """Has the next start build a damaged cache again, unless that has happened already."""
    with contextlib.suppress(OSError), inputs.unwatched():
        if build in (folder / MANIFEST).read_text():
            (folder / MANIFEST).unlink()


def read_manifest(folder: pathlib.Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, check = int(manifest["version"]), manifest.get("check")
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise StaleError("its manifest is missing or damaged") from error
    if version > VERSION:
        raise ValueError(
            f"The cache {folder} has format version {version}, and this jaxdata reads up "
            f"to {VERSION}. Upgrade jaxdata, or pass another path."
        )
    if check != _checksum(manifest):
        raise StaleError("its manifest is damaged")
    return manifest


def write(folder: pathlib.Path, blocks: Iterable[Columns]) -> Manifest:
    """Makes the folder and the files of all fields. It is served only once it is sealed."""
    folder.mkdir()
    (folder / _MARKER).touch()
    first, structure, writers, length = None, None, [], 0
    for rows in blocks:
        if first is None:
            first = jax.tree.map(lambda _: 0, rows)
            names = enumerate(trees.field_names(jax.tree.structure(rows)))
            writers = [field_files.FieldWriter(folder / str(n), name) for n, name in names]
        _, fields = columns.by_field([first, rows], "cache")
        for writer, (_, (_, column)) in zip(writers, fields, strict=True):
            writer.append(column)
        length += len(column)
    entries = [writer.finish() for writer in writers]
    with contextlib.suppress(TypeError):
        structure = _to_json(first)
    return {"build": uuid.uuid4().hex, "length": length, "structure": structure, "fields": entries}


def seal(folder: pathlib.Path, manifest: Manifest, read: Inputs) -> Manifest:
    data = json.dumps(read._asdict()).encode()
    manifest = {"version": VERSION, **manifest, "inputs": zlib.crc32(data)}
    sealed = json.dumps({**manifest, "check": _checksum(manifest)}, indent=1)
    checksums.write(folder / _INPUTS, data)
    checksums.write(folder / MANIFEST, sealed.encode())
    return manifest


def contents(folder: pathlib.Path) -> list[pathlib.Path]:
    """The files of a cache that may be deleted. Raises if the folder holds anything else."""
    if not os.path.lexists(folder):
        return []
    ours = folder.is_dir() and not folder.is_symlink()
    if not (ours and ((folder / _MARKER).exists() or not any(folder.iterdir()))):
        raise FileExistsError(f"cache needs the name {folder}, but did not make it. Move it away.")
    files = [f for f in folder.iterdir() if not (f.name.startswith(".") or f.name == _MARKER)]
    if not all(f.name in (MANIFEST, _INPUTS) or f.name.split(".")[0].isdigit() for f in files):
        raise FileExistsError(f"{folder} holds files that cache did not make. Move them away.")
    return files


def remove(folder: pathlib.Path) -> None:
    # The manifest goes first and the marker last, so that a kill here leaves nothing to serve.
    for file in sorted(contents(folder), key=lambda file: file.name != MANIFEST):
        file.unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)


def _checksum(manifest: Manifest) -> int:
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
