"""The verbs `save` and `cache`, and the source that stands for a cache until it is needed."""

import contextlib
import os
import pathlib
import threading
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import psutil

from jaxdata._adapters.arrays import Arrays
from jaxdata._adapters.base import BuiltinSource
from jaxdata._cache import building, inputs, parts, saved, subfolders
from jaxdata._cache.folder import Folder
from jaxdata._cache.records import Judge
from jaxdata._elements import buffers, columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree
from jaxdata._iterator import streams
from jaxdata._storage import paths
from jaxdata._threads import machine, progress, user_lock
from jaxdata._verbs import recipes
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Randomness, Stage


def save(stage: Stage, path: Any, version: Any, storage_options: Any, overlap: Any) -> Stage:
    _check(stage, version, "save")
    folder = Folder(path, storage_options)
    inputs.install_hook()
    with user_lock.released(), inputs.unwatched():
        judge = Judge(folder, recipes.pinned(stage), version, inputs.Watch())
        built = building.Builder(judge, "save", _unseen(judge.origin), overlap).open_or_build()
        # By now another process may have put a set of its own there.
        return Read(saved.load(folder, built.manifest))


def load(path: Any, storage_options: Any) -> Stage:
    return Read(saved.load(Folder(path, storage_options)))


def cache(stage: Stage, path: Any, version: Any) -> Stage:
    _check(stage, version, "cache")
    if not (path is None or isinstance(path, str | os.PathLike)):
        raise TypeError(f"cache takes the path of a folder, or nothing. Got {path!r}.")
    if path and paths.is_url(os.fspath(path)):
        raise ValueError("A cache needs a local folder. To keep the elements in a store, use save.")
    if not stage.has_files and stage.length == 0:
        return stage
    if frozen := [step.describe() for step in stage.walk() if step.redraws]:
        warnings.warn(
            f"cache runs {frozen[-1]} once, so its draws are now frozen: every epoch gets the "
            "same ones. Put cache before it.",
            stacklevel=3,
        )
    folder = pathlib.Path(path).expanduser().absolute() if path else None
    return Read(Cached(stage, folder, version), origin=stage)


def _check(stage: Stage, version: Any, verb: str) -> None:
    if not (version is None or type(version) in (int, float, str)):
        raise TypeError(f"version must be a number or text. Got {version!r}.")
    if stage.endless:
        raise ValueError(f"{verb} needs a dataset that ends. Call it before repeat().")


def _unseen(origin: Stage) -> list[Stage]:
    above = (getattr(step, "source", None) for step in origin.lineage())
    return [c._origin for c in above if isinstance(c, Cached) and c._current()._was_unwatched]


class Cached(BuiltinSource):
    def __init__(self, origin: Stage, path: pathlib.Path | None, version: Any) -> None:
        self.name = "cache()" if path is None else f"cache({str(path)!r})"
        self._origin, self._path, self._version = origin, path, version
        self.class_names = recipes.class_names(origin)
        self.skipped = tuple(recipes.skipped(origin))
        self._lock = threading.Lock()
        self._built: BuiltinSource | None = None
        self._inputs = inputs.Inputs({}, {}, {}, {})
        self._watch = inputs.Watch()
        self._was_unwatched = False
        if path:
            inputs.install_hook()
        self._randoms = recipes.randomness(origin)
        # A restore can change drawn seeds, so such a recipe is built from a copy that keeps them.
        self._is_pinned = all(random.given for random in self._randoms)
        self._copy: Cached | None = None
        self._narrows: tuple[Cached, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, (self._origin, self._path, self._version)

    def of(self, origin: Stage) -> "Cached":
        """The same cache, made by a recipe that gives the same elements."""
        return Cached(origin, self._path, self._version)

    def reseeded(self, origin: Stage) -> "Cached":
        seeds = _seeds(recipes.randomness(origin))
        with self._lock:
            if self._is_pinned and seeds == _seeds(self._randoms):
                return self
            if self._copy is None or seeds != _seeds(self._copy._randoms):
                self._copy = self.of(origin)
                self._copy._is_pinned, self._copy._watch = True, self._watch
            return self._copy

    def _current(self) -> "Cached":
        """The cache of the seeds as they are now."""
        if self._is_pinned:
            return self
        if (copy := self._copy) is not None and _seeds(copy._randoms) == _seeds(self._randoms):
            return copy
        return self.reseeded(recipes.pinned(self._origin))

    def only(self, field: str) -> "Cached":
        """All fields are still built, but the files of the others are not read."""
        is_plain = self._path and self._is_pinned
        return self.narrowed(_narrows=(self, field), _built=None) if is_plain else self

    def build(self) -> BuiltinSource:
        if self._narrows:
            whole = self._narrows[0].build()
            self._built = self._built or whole.only(self._narrows[1])
            return self._built
        cache = self._current()
        if cache._built is None:
            with user_lock.released(), cache._lock, inputs.unwatched():
                if cache._built is None:
                    cache._built = cache._on_disk() if self._path else cache._in_memory()
                    cache._watch = inputs.Watch()
        inputs.adopt(cache._inputs, lambda: building.known_files(self._origin))
        return cache._built

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.active()

    def _on_disk(self) -> BuiltinSource:
        assert self._path is not None
        if self._path.is_file():
            raise NotADirectoryError(f"cache takes a folder, and {self._path} is a file.")
        path = self._path / subfolders.name(self._origin)
        judge = Judge(Folder(path), self._origin, self._version, self._watch)
        if not path.exists():
            subfolders.borrow(path, {part.key for part in judge.parts if part.shard})
        built = building.Builder(judge, "cache", _unseen(judge.origin)).open_or_build()
        if built.manifest is not judge.manifest:  # This process has written it.
            subfolders.supersede(path, self._origin)
        needed = judge.of_same_runs(judge.records[n] for n in built.manifest.get("records", ()))
        self._inputs = inputs.Inputs.joined(record["inputs"] for record in needed)
        return built

    def frozen_seeds(self) -> list[str]:
        """The drawn seeds in a folder, which are those of the run that happened to build it."""
        if not (self._path and parts.has_drawn_seed(self._origin)):
            return []
        built = self.build()
        assert isinstance(built, saved.Saved)
        return built.manifest.get("first", {}).get("seeds", [])

    def _in_memory(self) -> BuiltinSource:
        self._was_unwatched = not inputs.is_hooked
        with self.watched():
            whole = Arrays(_gathered(self._origin), self.name)
        self._inputs = self._watch.news(building.known_files(self._origin), "")
        return whole

    @property
    def instant(self) -> bool:  # type: ignore[override]
        return self.build().instant

    @property
    def can_be_held(self) -> bool:  # type: ignore[override]
        return self.nbytes() is not None

    def __len__(self) -> int:
        length = self._origin.length
        return len(self.build()) if length is None else length

    def read(self, indices: np.ndarray) -> Columns:
        return self.build().read(indices)

    def read_lazily(self, indices: np.ndarray) -> Columns:
        return self.build().read_lazily(indices)

    def spec(self) -> Tree | None:
        built = self._current()._built
        return None if built is None else built.spec()

    def locate(self, index: int) -> str:
        return f"element {index} of {self.name}"

    def fingerprint(self) -> Any:
        return repr(self._version)

    def sequences(self) -> Tree | None:
        return self.build().sequences()

    def nbytes(self) -> int | None:
        return self.build().nbytes()

    def columns(self) -> Columns:
        return self.build().columns()


def _seeds(randoms: Iterable[Randomness]) -> list[int]:
    return [random.seed for random in randoms]


def _gathered(origin: Stage) -> Columns:
    """Rows go straight into their place while they are alike, since joining doubles the memory."""
    free, pieces, whole, count, nbytes = psutil.virtual_memory().available, [], None, 0, 0
    bar = progress.Bar(total=origin.length, desc="Building cache()", unit=" elements")
    with bar, streams.blocks(origin) as blocks:
        for block in blocks:
            rows, form = block.columns, _form(block.columns)
            if origin.length and not count and form:
                specs, treedef = form
                _check_room(sum(spec.nbytes for spec in specs) * origin.length, free)
                whole = treedef.unflatten([buffers.rows(origin.length, spec) for spec in specs])
            _check_room(nbytes := nbytes + columns.nbytes(rows), free)
            if whole is not None and form != _form(whole):
                pieces, whole = [columns.part(whole, 0, count)], None
            if whole is None:
                pieces.append(rows)
            else:
                for target, column in zip(*map(jax.tree.leaves, (whole, rows)), strict=True):
                    target[count : count + block.size] = column
            count += block.size
            bar.update(block.size)
    if not count:
        raise building.no_element(origin)
    return columns.merge(pieces, None, "cache") if pieces else whole


def _form(rows: Columns) -> tuple[list[Any], Any] | None:
    """The spec of each field and their structure, if all are plain arrays."""
    leaves, treedef = jax.tree.flatten(rows)
    are_plain = all(type(leaf) is np.ndarray for leaf in leaves)
    return ([columns.spec_of(leaf, 1) for leaf in leaves], treedef) if are_plain else None


def _check_room(nbytes: int, free: int) -> None:
    if nbytes > free:
        needed, left = map(machine.readable_bytes, (nbytes, free))
        raise MemoryError(
            f"cache() needs {needed} or more, and {left} of memory is free. "
            "Keep it on disk with cache(path)."
        )
