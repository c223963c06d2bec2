"""A saved set or a cache, opened. docs/reference/formats.md describes the format."""

import collections
import contextlib
import functools
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdata._adapters.base import LABELLING, BuiltinSource, top_field
from jaxdata._adapters.stream import EVERY_RECORD, FileStream, LaneTurn, Piece
from jaxdata._cache import arrow_files
from jaxdata._cache.checksums import CheckedFiles
from jaxdata._cache.fields import Field
from jaxdata._cache.folder import MARKER, Folder, Json, unsealed
from jaxdata._elements import columns, pages, trees
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._threads.memo import Memo

VERSION = 2
MANIFEST = "manifest.json"
_PIECE_ROWS, _PIECE_BYTES = 1024, 1 << 20


def load(folder: Folder, manifest: Json | None = None) -> "Saved":
    if manifest := manifest or read_manifest(folder):
        return Saved(folder, manifest, f"Dataset.load({str(folder)!r})", None)
    if folder.read([MARKER]) == [None]:
        raise FileNotFoundError(f"{folder} is not a folder that save wrote.")
    raise OSError(f"{folder} is unfinished or damaged. Run its save again, which goes on with it.")


def read_manifest(folder: Folder) -> Json | None:
    (data,), version = folder.read([MANIFEST]), 0
    with contextlib.suppress(ValueError, KeyError, TypeError):
        version = int(json.loads(data or b"")["version"])
    if version > VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this jaxdata reads up to {VERSION}. "
            "Upgrade jaxdata, or pass another path."
        )
    manifest = unsealed(data)
    return manifest if manifest and (version == 1 or "files" in manifest) else None


class Saved(BuiltinSource):
    def __init__(
        self, folder: Folder, manifest: Json, name: str, structure: Callable[[], TreeDef] | None
    ) -> None:
        """`structure` is asked for a tree that JSON could not hold."""
        self.name, self.manifest, self._sequences = name, manifest, Memo()
        if manifest["structure"] is not None:
            treedef = jax.tree.structure(from_json(manifest["structure"]))
        elif structure:
            treedef = structure()
        else:
            raise ValueError(f"{folder} is a cache that only its recipe can open.")
        if is_old := manifest["version"] == 1:
            files, entries = _version_1(folder, manifest)
        else:
            files = CheckedFiles(folder, entries := manifest["files"])
        index = np.dtype("<i8") if is_old else arrow_files.INDEX
        self._starts = np.cumsum([0, *(entry["rows"] for entry in entries)])
        fields = [
            Field(files, self._starts, [e["fields"][n] for e in entries], index, f"{own} of {name}")
            for n, own in enumerate(trees.field_names(treedef))
        ]
        self._fields, self._is_near = treedef.unflatten(fields), bool(files.maps)
        is_dense = all(None not in field.spec.shape for field in fields)
        self.instant = is_dense and self._is_near
        self.can_be_held = is_dense or any(pages.is_image(field.spec) for field in fields)
        self.is_mapped = any(field.is_large and not field.stays_put for field in fields)
        self.in_class_order = manifest.get("in_class_order", False)
        overlap: Any = float(manifest.get("overlap", 0))
        self.overlap = overlap if overlap == math.inf else int(overlap)
        for key in LABELLING:
            if (told := manifest.get(key)) is not None:
                setattr(self, key, tuple(tuple(x) if isinstance(x, list) else x for x in told))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> Columns:
        return jax.tree.map(lambda field: field.read(indices), self._fields)

    def read_lazily(self, indices: np.ndarray) -> Columns:
        return jax.tree.map(lambda field: field.read_lazily(indices), self._fields)

    def spec(self) -> Tree:
        return jax.tree.map(lambda field: field.spec, self._fields)

    def fingerprint(self) -> Any:
        return self.manifest["build"]

    def only(self, field: str) -> "Saved":
        if not isinstance(self._fields, dict) or (name := top_field(field, self._fields)) is None:
            return self
        return self.narrowed(_fields={name: self._fields[name]}, _sequences=Memo())

    def nbytes(self) -> int | None:
        sizes = (field.nbytes for field in jax.tree.leaves(self._fields))
        return sum(sizes) if self.can_be_held and self._is_near else None

    def columns(self) -> Columns:
        return self.memory.once(lambda: jax.tree.map(lambda field: field.held(), self._fields))

    def sequences(self) -> Tree:
        of_field = functools.partial(Field.sequences, shared={})
        return self._sequences.get(None, lambda: jax.tree.map(of_field, self._fields))

    def by_file(self) -> list[FileStream] | None:
        pairs = zip(self.manifest.get("files", ()), self._starts.tolist(), strict=False)
        return [_OneFile(self, entry, start) for entry, start in pairs] or None


class _OneFile(FileStream):
    """A mark is the number of a row."""

    replay = None

    def __init__(self, source: Saved, entry: Json, start: int) -> None:
        self.name = f"{entry['name']} of {source.name}"
        self._source, self._entry, self._start = source, entry, start

    def spec(self) -> Tree:
        return self._source.spec()

    def identity(self) -> Any:
        return self._entry["bytes"]

    def fingerprint(self) -> Any:
        return self._entry["name"]

    def count(self) -> int:
        return self._entry["rows"]

    def pieces(self, mark: Any, report: Any, turn: LaneTurn = EVERY_RECORD) -> Iterator[Piece]:
        rows = range(mark or 0, self._entry["rows"])[turn.among(mark or 0)]
        size = min(_PIECE_BYTES * self._entry["rows"] // self._entry["bytes"] + 1, _PIECE_ROWS)
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            made = self._source.read(self._start + np.array(some))
            yield Piece(made, some, columns.nbytes(made))


def _version_1(folder: Folder, manifest: Json) -> tuple[CheckedFiles, list[Json]]:
    """It has a file for each buffer, which are read as if they were parts of the first."""
    fields = manifest["fields"]
    sizes = {f"{n}{end}": size for n, f in enumerate(fields) for end, size in f["bytes"].items()}
    files = CheckedFiles(folder, [{"name": name, "bytes": size} for name, size in sizes.items()])
    bases, entries = iter(files.bases.tolist()), []
    for field in fields:
        at = {suffix[1:]: next(bases) for suffix in field["bytes"]}
        if None in field["shape"]:
            last = np.array([at["bounds"] + field["bytes"][".bounds"] - 8])
            items = files.rows(last, 8).view("<i8").item()
        else:
            items = manifest["length"] * math.prod(field["shape"])
        entries.append(field | {"at": at, "items": items})
    return files, [{"rows": manifest["length"], "fields": entries}]


def to_json(tree: Tree) -> Any:
    """A tuple is a list, unless that begins with the name of another kind of node."""
    if tree is None or type(tree) is int:
        return "none" if tree is None else "array"
    if type(tree) is tuple:
        return list(map(to_json, tree))
    if type(tree) is dict and all(type(key) is str for key in tree):
        return {key: to_json(value) for key, value in tree.items()}
    if type(tree) in (dict, collections.OrderedDict) and {*map(type, tree)} <= {str, int}:
        return [type(tree).__name__, list(tree), *map(to_json, tree.values())]
    if isinstance(tree, tuple) and (names := getattr(tree, "_fields", None)):
        kind = [type(tree).__module__, type(tree).__name__, *names]
        return ["namedtuple", kind, *map(to_json, tree)]
    raise TypeError(
        f"A saved element is made of dicts, tuples and namedtuples, and this has a "
        f"{type(tree).__name__} that cannot be written. Turn it into a dict with text for keys."
    )


def from_json(plain: Any) -> Tree:
    if isinstance(plain, dict):
        return {key: from_json(value) for key, value in plain.items()}
    if not isinstance(plain, list):
        return None if plain == "none" else 0
    if not (plain and plain[0] in ("dict", "OrderedDict", "namedtuple")):
        return tuple(map(from_json, plain))
    kind, keys, *items = plain
    if kind != "namedtuple":
        pairs = zip(keys, map(from_json, items), strict=True)
        return dict(pairs) if kind == "dict" else collections.OrderedDict(pairs)
    # Nothing is imported for a file's sake. A class that is not there has a stand-in.
    cls: Any = getattr(sys.modules.get(keys[0]), keys[1], None)
    is_tuple = isinstance(cls, type) and issubclass(cls, tuple)
    if not is_tuple or [*getattr(cls, "_fields", ())] != keys[2:]:
        cls = _stand_in(*keys[1:])
    return cls._make(map(from_json, items))


@functools.cache
def _stand_in(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)
