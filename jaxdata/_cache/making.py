"""Runs a recipe for its cache, and later judges whether it would still make the same."""

import contextlib
import functools
import inspect
import os
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax

from jaxdata._cache import fingerprint, inputs, spot_checks
from jaxdata._cache.digests import Digests
from jaxdata._cache.folder import Mapped
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Tree, TreeDef
from jaxdata._iterator import specs
from jaxdata._iterator.streaming import running
from jaxdata._threads import progress
from jaxdata._verbs import remote, stages, streams, survey
from jaxdata._verbs.function import Function
from jaxdata._verbs.stages import Stage
from jaxdata.source import Source


def blocks(
    origin: Stage,
    name: str,
    head: spot_checks.Head | None = None,
    left_out: spot_checks.LeftOut | None = None,
) -> Generator[Columns, None, None]:
    bar, count = progress.Bar(total=origin.length, desc=f"Building {name}", unit=" elements"), 0
    settings = inputs.PoolSettings.current()
    with bar, running.context(settings, one_by_one=head or bool, on_left_out=left_out) as context:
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
    return {name for source in survey.sources(origin, cached=True) for name in source.files()}


class Recipe:
    """One opening of a cache on disk, under the folder `root`.

    `unseen` are the recipes of caches in memory above it that were built with nothing watching.
    """

    def __init__(
        self,
        origin: Stage,
        name: str,
        version: Any,
        root: str,
        watch: inputs.Watch,
        unseen: Sequence[Stage],
    ) -> None:
        self._watch, self._unseen = watch, unseen
        self._origin, self._name, self._version, self._root = origin, name, version, root
        self._sources: dict[Source, str] = {}
        self._digests = self._identify()
        # An earlier trace may hold other values than the fingerprint has just seen.
        self._fresh = survey.rebuilt(origin, _untraced)

    def _identify(self, version: int = 2) -> Digests:
        found = fingerprint.of(self._origin, self._sources, version)
        found.name("the version", repr(self._version))
        return found

    def structure(self) -> TreeDef:
        return jax.tree.structure(specs.of(self._origin, False))

    def blocks(self) -> Generator[Columns, None, None]:
        origin, start = self._fresh, time.monotonic()
        if not remote.remotes(origin):
            origin = survey.rebuilt(origin, _noting)
        self._head, self._left_out = spot_checks.Head.of(origin), spot_checks.LeftOut(origin)
        with inputs.watching(self._watch):
            for step in origin.lineage():
                inputs.note_paths(_mentioned(step))
            yield from blocks(origin, self._name, self._head, self._left_out)
        self._seconds = time.monotonic() - start

    def evidence(self, built: Source) -> tuple[dict[str, Any], inputs.Inputs]:
        """Once `blocks` has ended: fields for the manifest, and what was read."""
        with inputs.watching(self._watch):  # What workers opened is seen only here.
            first = spot_checks.plan(self._fresh, built, self._head.count, self._seconds)
            for above in self._unseen:
                with contextlib.suppress(Exception):  # Some generators can be read only once.
                    for _ in blocks(above, self._name):
                        pass
        fields = {
            "fingerprint": fingerprint.record(self._digests, self._identify()),
            "first": first,
            "left_out": self._left_out.kept(),
            "seconds": round(self._seconds, 1),
        }
        return fields, self._watch.inputs(known_files(self._origin), self._root)

    def change(self, manifest: dict[str, Any], open_: Callable[[], Mapped]) -> str | None:
        """Why the recipe would no longer make this cache, if it would not."""
        version = manifest["version"]
        digests = self._digests if version > 1 else self._identify(version)
        if names := fingerprint.changed(manifest["fingerprint"], digests):
            return f"this changed: {'; '.join(names[:3])}"
        cache = open_()
        if name := cache.inputs.change(self._root):
            return f"this changed: {name}"
        # A build may follow, and would not see what a function loads at its first call.
        with inputs.watching(self._watch):
            reason = spot_checks.difference(self._fresh, cache, manifest.get("first"))
            if not reason and manifest.get("left_out"):
                reason = spot_checks.success(self._fresh, manifest)
        if not reason and manifest["fingerprint"]["after"]:
            fingerprint.excuse(digests, self._identify(version))
        return reason


def _untraced(stage: Stage) -> dict[str, Any]:
    return {"function": stage.function.untraced()} if isinstance(stage, stages.Map) else {}


def _mentioned(step: Stage) -> list[Any]:
    """The text and paths that a step's own function holds. Those in a config may be outputs."""
    values: list[Any] = []
    fn: Any = getattr(getattr(step, "function", None), "fn", None)
    if isinstance(step, streams.Generate) and step.stream.identity() is None:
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
    if isinstance(stage, streams.Interleave) or (isinstance(stage, stages.Map) and stage.host):
        return {"function": _Noting(stage.function)}
    return {}
