"""The subfolders of a cache's path: one for each set of sources, slices and selections."""

import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import zlib

from jaxdata._adapters.arrays import Arrays
from jaxdata._cache import saved
from jaxdata._cache.fingerprint import is_reader
from jaxdata._cache.folder import Folder
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.read import Read
from jaxdata._verbs.select import Select
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage

_SOURCES = "sources.json"


def name(origin: Stage) -> str:
    return f"cache-{hashlib.sha256(json.dumps(_kind(origin)).encode()).hexdigest()[:12]}"


def _kind(origin: Stage, with_files: bool = True) -> list[str]:
    """What tells two recipes under one path apart. Any other change replaces a cache."""
    kind = []
    for step in origin.lineage():
        if not with_files and step.by_file():
            kind.append(step.describe().partition("(")[0])
        elif isinstance(step, Read):
            nameless = isinstance(step.source, Arrays) and not is_reader(step.source)
            length = f" of {step.length}" if nameless else ""
            kind.append("cache" if step.origin else step.source.name + length)
        elif isinstance(step, Select):
            kind.append(f"select({zlib.crc32(step.indices.astype('<i8').tobytes())})")
        elif isinstance(step, Slice | Generate):
            kind.append(step.describe())
    return kind


def borrow(path: pathlib.Path, keys: set[str]) -> None:
    """A recipe with other shards has another folder. It starts with links to the nearest one's."""
    with contextlib.suppress(OSError):  # Whatever is missing is built.
        others = sorted(path.parent.glob("cache-*/parts"), key=os.path.getmtime, reverse=True)
        shared = {other: len(keys.intersection(os.listdir(other))) for other in others}
        if any(shared.values()):
            Folder(path).adopt()
            nearest, spare = (
                max(shared, key=shared.__getitem__),
                shutil.ignore_patterns("lock", ".*"),
            )
            shutil.copytree(nearest, path / "parts", ignore=spare, copy_function=os.link)
            os.link(nearest.parent / saved.MANIFEST, path / saved.MANIFEST)


def supersede(path: pathlib.Path, origin: Stage) -> None:
    """Deletes what the same recipe made before some of its local shards came or went.

    A folder stays if it has a shard that still exists and that this one lacks, or if it lacks one
    that existed then. It is of another choice of files, such as one split of several.
    """
    shards = {str(shard.name) for step in origin.lineage() for shard in step.by_file() or ()}
    if (path / _SOURCES).exists() or not (shards and all(map(os.path.isfile, shards))):
        return
    kind = _kind(origin, with_files=False)
    for note in list(path.parent.glob(f"cache-*/{_SOURCES}")):
        with contextlib.suppress(OSError, ValueError):
            other_kind, others = json.loads(note.read_bytes())
            is_alike = other_kind == kind and not shards.isdisjoint(others)
            came = (os.path.getctime(new) > note.stat().st_mtime for new in shards - {*others})
            if is_alike and all(came) and not any(map(os.path.exists, {*others} - shards)):
                shutil.rmtree(note.parent)
    Folder(path).write(_SOURCES, json.dumps([kind, sorted(shards)]).encode())
