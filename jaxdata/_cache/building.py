"""Builds a cache on disk, and later judges whether its recipe would still make the same.

A cache is written beside its place, under a lock, and renamed into it when whole.
"""

import contextlib
import errno
import functools
import hashlib
import inspect
import json
import logging
import os
import pathlib
import shutil
import time
import zlib
from collections.abc import Generator, Sequence
from typing import Any

import filelock
import jax

from jaxdata._adapters.arrays import Arrays
from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache import checksums, folder, inputs, spot_checks
from jaxdata._cache.fingerprint import Fingerprint, is_reader, is_step
from jaxdata._cache.folder import Manifest, SavedCache, StaleError
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._iterator import addresses, specs, streams
from jaxdata._threads import progress
from jaxdata._verbs import recipes
from jaxdata._verbs.blocks import Place
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.interleave import Interleave
from jaxdata._verbs.map import Map
from jaxdata._verbs.read import Read
from jaxdata._verbs.select import Select
from jaxdata._verbs.slice import Slice
from jaxdata._verbs.stage import Stage

_LOG = logging.getLogger("jaxdata")
_MOST_LEFT_OUT = 10_000


def blocks(
    origin: Stage, name: str, head: spot_checks.Head | None = None, **options: Any
) -> Generator[Columns, None, None]:
    bar, count = progress.Bar(total=origin.length, desc=f"Building {name}", unit=" elements"), 0
    with bar, streams.context(one_by_one=head or bool, **options) as context:
        for block in context.blocks(origin, None):
            if head:
                head.saw(block)
            yield block.columns
            bar.update(block.size)
            count += block.size
    if head:
        head.saw_end()
    if not count:
        raise ValueError(f"{origin.describe()} gives no element, so there is no cache.")


def known_files(origin: Stage) -> set[str]:
    """Those that the fingerprint looks at, so that nothing else has to."""
    return {name for source in recipes.sources(origin, cached=True) for name in source.files()}


class Builder:
    """One opening of a recipe's cache under `root`. Other recipes get other folders there.

    `unseen` are the recipes of caches in memory above it that were built with nothing watching.
    """

    def __init__(
        self,
        origin: Stage,
        root: pathlib.Path,
        version: Any,
        watch: inputs.Watch,
        unseen: Sequence[Stage],
    ) -> None:
        self._origin, self._version, self._watch, self._unseen = origin, version, watch, unseen
        self._root, self._path = str(root), root / _folder_name(origin)
        self._sources: dict[BuiltinSource, Any] = {}
        self._now = self._fingerprint()
        # An earlier trace may hold other values than the fingerprint has just seen.
        self._fresh = recipes.rebuilt(origin, _untraced)
        self._refused: dict[str, str] = {}

    def _fingerprint(self) -> Fingerprint:
        found = Fingerprint.of(self._origin, self._sources)
        found.name("the version", repr(self._version))
        return found

    def _structure(self) -> TreeDef:
        return jax.tree.structure(specs.of(self._origin, False))

    def open_or_build(self) -> SavedCache:
        with contextlib.suppress(StaleError):  # No lock yet, so that a read-only cache opens.
            return self._open()
        if os.path.isfile(self._root):
            raise NotADirectoryError(f"cache takes a folder, and {self._root} is a file.")
        os.makedirs(self._root, exist_ok=True)
        with _locked(self._path):
            try:
                return self._open()
            except StaleError as stale:
                if self._path.exists():
                    _LOG.warning("Building the cache %s again, since %s.", self._path, stale)
            return self._build()

    def _open(self) -> SavedCache:
        manifest = folder.read_manifest(self._path)
        if reason := self._refused.get(manifest["build"]):  # To ask again could take as long.
            raise StaleError(reason)
        try:
            cache = self._checked(manifest)
        except (StaleError, checksums.ChecksumError) as error:
            reason = str(error) if isinstance(error, StaleError) else "it is damaged"
            raise StaleError(self._refused.setdefault(manifest["build"], reason)) from None
        if folder.read_manifest(self._path) != manifest:
            raise StaleError("it was replaced while it was opened")
        return cache

    def _checked(self, manifest: Manifest) -> SavedCache:
        """Raises if the recipe would no longer make this cache. The cheapest checks come first."""
        recorded = manifest["fingerprint"]
        if manifest["version"] == 1:
            built = os.path.getmtime(self._path / folder.MANIFEST)
            names = self._now.changes_from_version_1(recorded, self._origin, built)
        else:
            names = self._now.changes(recorded)
        if names:
            raise StaleError(f"this changed: {'; '.join(names[:3])}")
        cache = SavedCache(self._path, manifest, self._structure)
        if name := cache.inputs.change(self._root):
            raise StaleError(f"this changed: {name}")
        # A build may follow, and would not see what a function loads at its first call.
        with self._watch.active():
            reason = spot_checks.difference(self._fresh, cache, manifest.get("first"))
            if reason := reason or spot_checks.success(self._fresh, manifest):
                raise StaleError(reason)
        if recorded["after"]:
            self._now.excuse(self._fingerprint())
        return cache

    def _build(self) -> SavedCache:
        building = self._path.with_suffix(".building")
        folder.remove(building)
        # The old one stays if there is room, since this build may fail for want of its data.
        old_bytes = sum(file.stat().st_size for file in folder.contents(self._path))
        if 2 * old_bytes > shutil.disk_usage(self._root).free:
            folder.remove(self._path)
        try:
            with self._watch.active():
                manifest = self._write(building)
            manifest["fingerprint"] = self._now.record(self._fingerprint())
            read = self._watch.inputs(known_files(self._origin), self._root)
            manifest = folder.seal(building, manifest, read)
            folder.remove(self._path)
            building.rename(self._path)
        except BaseException as error:
            folder.remove(building)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(f"The cache {self._path} did not fit. Free space, or move it.")
            raise
        return SavedCache(self._path, manifest, self._structure)

    def _write(self, path: pathlib.Path) -> Manifest:
        origin, name, start = self._fresh, f"cache({self._root!r})", time.monotonic()
        if not recipes.remotes(origin):
            origin = recipes.rebuilt(origin, _noting)
        for step in origin.lineage():
            inputs.note_paths(_mentioned(step))
        head, left_out = spot_checks.Head.of(origin), []

        def note(place: Place) -> None:
            left_out.append(addresses.address(place, origin, is_step))

        with contextlib.closing(blocks(origin, name, head, on_left_out=note)) as made:
            manifest = folder.write(path, made)
        seconds = round(time.monotonic() - start, 1)
        with inputs.unwatched():
            built = SavedCache(path, manifest, self._structure)
        first = spot_checks.plan(self._fresh, built, head.count, seconds)
        for above in self._unseen:
            with contextlib.suppress(Exception):  # Some generators can be read only once.
                for _ in blocks(above, name):
                    pass
        some = left_out[:: len(left_out) // _MOST_LEFT_OUT + 1]
        return manifest | {"first": first, "left_out": some, "seconds": seconds}


def _locked(path: pathlib.Path) -> Any:
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=1)
    except filelock.Timeout:
        _LOG.warning("Waiting for another process to build the cache %s.", path)
        return lock.acquire()


def _folder_name(stage: Stage) -> str:
    """From what tells two recipes under one path apart. Any other change replaces a cache."""
    kind = []
    for step in stage.lineage():
        if isinstance(step, Read):
            nameless = isinstance(step.source, Arrays) and not is_reader(step.source)
            length = f" of {step.length}" if nameless else ""
            kind.append("cache" if step.origin else step.source.name + length)
        elif isinstance(step, Select):
            kind.append(f"select({zlib.crc32(step.indices.astype('<i8').tobytes())})")
        elif isinstance(step, Slice | Generate):
            kind.append(step.describe())
    return f"cache-{hashlib.sha256(json.dumps(kind).encode()).hexdigest()[:12]}"


def _untraced(stage: Stage) -> dict[str, Any]:
    return {"function": stage.function.untraced()} if isinstance(stage, Map) else {}


def _mentioned(step: Stage) -> list[Any]:
    """The text and paths that a step's own function holds. Those in a config may be outputs."""
    values: list[Any] = []
    fn: Any = getattr(getattr(step, "function", None), "fn", None)
    if isinstance(step, Generate) and step.stream.identity() is None:
        generator = step.stream.fingerprint()
        fn, values = generator["generator"], [*generator["args"]]
    if isinstance(fn, functools.partial):
        values += [*fn.args, *fn.keywords.values()]
        fn = fn.func
    with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable is unset.
        used = inspect.getclosurevars(fn)
        values += [*used.nonlocals.values(), *used.globals.values()]
        values += [*fn.__code__.co_consts, *(fn.__defaults__ or ())]
    return [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]


class _Noting(Function):
    """The same function, whose arguments are looked through for the paths of files."""

    def __init__(self, function: Function) -> None:
        vars(self).update(vars(function))

    def __call__(self, keys: Sequence[Any], element: Tree) -> Tree:
        inputs.note_paths(element)
        return super().__call__(keys, element)


def _noting(stage: Stage) -> dict[str, Any]:
    if isinstance(stage, Interleave) or (isinstance(stage, Map) and stage.on_host):
        return {"function": _Noting(stage.function)}
    return {}
