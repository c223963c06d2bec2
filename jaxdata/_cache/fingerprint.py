"""Digests of everything that a recipe's elements depend on, the same in every process.

Its parts have names such as `step 2, decode.size`, so that a stale cache can say what changed.
Saved caches hold fingerprints, so a change here makes users build theirs again.
"""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, MutableMapping
from typing import Any

import jax

from jaxdata._adapters.base import Wrapper
from jaxdata._cache.digests import Digests, Split
from jaxdata._elements import narrowing
from jaxdata._verbs import recipes
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.on_workers import OnWorkers
from jaxdata._verbs.prefetch import Prefetch
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Randomness, Stage

Recorded = dict[str, Any]
_EXCUSED: dict[tuple[str, str | None], set[str | None]] = {}


class Fingerprint(Digests):
    def __init__(self, stage: Stage, sources: MutableMapping[Any, str]) -> None:
        """`sources` keeps the digests of sources, which can take long to make."""
        super().__init__()
        self._stage = stage
        seeds = [_plain(random) for random in recipes.randomness(stage)]
        self.name("the order", (recipes.signature(stage), seeds))
        for name, step in _steps(stage):
            if isinstance(step, Read) and not step.origin:
                if step.source not in sources:
                    sources[step.source] = self.digest(_records(step))
                self.parts[f"{name}, the source"] = sources[step.source]
            else:
                for part, value in self._arguments(step):
                    self.name(f"{name}, {part}", value)
        if any(step.compiles for step in stage.lineage()):
            self.name("JAX's 64-bit mode", narrowing.x64())

    def _arguments(self, step: Stage) -> Iterator[tuple[str, Any]]:
        """A verb's are its fields, except those with `compare=False`. Their names do not count."""
        if isinstance(step, Read):
            yield "the version" if step.origin else "the source", _records(step)
        elif isinstance(step, Generate):
            yield "the source", step.stream.fingerprint()
        else:
            values = [getattr(step, f.name) for f in dataclasses.fields(step) if f.compare]
            verb = step.describe().partition("(")[0]
            yield "the verb", (verb, step.on_host, *map(_plain, values))
            for fn in (value.fn for value in values if isinstance(value, Function)):
                self.roots.add(id(fn))
                yield getattr(fn, "__name__", "its function"), fn

    def _split(self, value: Any) -> Split:
        """A Dataset that a function refers to counts by its recipe, too."""
        if _is_ours(value) and isinstance(stage := getattr(value, "_stage", None), Stage):
            return b"recipe", [pair for _, step in _steps(stage) for pair in self._arguments(step)]
        return super()._split(value)

    def record(self, after: "Fingerprint") -> Recorded:
        """What a manifest keeps. A build changes some values: a function may fill a table as it
        goes, or count its calls."""
        # A file that changed during the build makes the cache stale from the start.
        moved = [name for name in self._differing(after) if not name.endswith("the source")]
        counted = self.tallies.keys() & after.tallies.keys()
        return {
            "before": self.parts,
            "after": {name: after.parts.get(name) for name in moved},
            "counters": [n for n in moved if n in counted and self.tallies[n] != after.tallies[n]],
        }

    def changes(self, recorded: Recorded) -> list[str]:
        """The names that are neither as they were before the build, nor as they were after it."""
        before, after = recorded["before"], recorded["before"] | recorded["after"]
        names = sorted((before.keys() | self.parts.keys()) - set(recorded["counters"]))
        return [n for n in names if self._past(n).isdisjoint((before.get(n), after.get(n)))]

    def changes_from_version_1(self, recorded: Recorded, built_at: float) -> list[str]:
        """It digested objects and readers in another way, and may have numbered steps otherwise.

        So only the order and plain values are compared, and older files count as unchanged.
        """
        known = collections.defaultdict(set)
        for name, digest in [*recorded["before"].items(), *recorded["after"].items()]:
            known[_unnumbered(name)].add(digest)
        for name in recorded["counters"]:
            known.pop(_unnumbered(name), None)
        compared = {"the order", *self.plain}
        for name, step in _steps(self._stage):
            source = getattr(step, "stream", getattr(step, "source", None))
            files: Any = getattr(source, "files", tuple)() if is_reader(source) else ()
            if not (len(files) and all(_is_older(file, built_at) for file in files)):
                compared.add(f"{name}, the source")
        return [
            name
            for name, digest in self.parts.items()
            if name in compared and digest not in known.get(_unnumbered(name), {digest})
        ]

    def excuse(self, after: "Fingerprint") -> None:
        """Our own checks ran a function in between. That must not make its cache look stale."""
        for name in self._differing(after):
            _EXCUSED[name, after.parts.get(name)] = self._past(name) | after._past(name)

    def _past(self, name: str) -> set[str | None]:
        return _EXCUSED.get((name, self.parts.get(name)), {self.parts.get(name)})

    def _differing(self, other: "Fingerprint") -> list[str]:
        return sorted({name for name, _ in self.parts.items() ^ other.parts.items()})


def is_step(stage: Stage) -> bool:
    """The others change no element, so a later run may have more or fewer."""
    return not isinstance(stage, Prefetch | OnWorkers)


def is_reader(source: Any) -> bool:
    """Whether it is one of our readers, which run no code of the user's."""
    while isinstance(source, Wrapper):
        source = source.inner
    return type(source).__module__.startswith("jaxdata._sources.")


def _steps(stage: Stage) -> list[tuple[str, Stage]]:
    steps = filter(is_step, stage.lineage())
    return [(f"step {number}", step) for number, step in enumerate(steps, 1)]


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("jaxdata.")


def _plain(value: Any) -> Any:
    """A stage's field, without the names of our classes and of their fields."""
    if isinstance(value, Randomness):
        return value.seed if value.given else None
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value.unflatten([0] * value.num_leaves)
    if isinstance(value, Stage | Function):
        return None
    if type(value) is tuple or (isinstance(value, tuple) and _is_ours(value)):
        return tuple(map(_plain, value))
    is_object = _is_ours(value) and hasattr(value, "__dict__")
    return _plain(tuple(vars(value).values())) if is_object else value


def _records(read: Read) -> Any:
    fingerprint = read.source.fingerprint()
    return read.source.ends() if fingerprint is None else fingerprint


def _unnumbered(name: str) -> str:
    return re.sub(r"^step \d+", "", name)


def _is_older(file: str, time: float) -> bool:
    return os.path.exists(file) and os.stat(file).st_ctime <= time
