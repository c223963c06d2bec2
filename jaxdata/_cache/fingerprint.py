"""Digests of everything that a recipe's elements depend on, the same in every process.

Its parts have names such as `step 2, decode.size`, so that a stale cache can say what changed.
Saved caches hold fingerprints, so a change here makes users build theirs again.
"""

import dataclasses
import os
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
    @staticmethod
    def of(stage: Stage, sources: MutableMapping[Any, Any]) -> "Fingerprint":
        """`sources` keeps the digests of sources, which can take long to make."""
        found = Fingerprint()
        seeds = [_plain(random) for random in recipes.randomness(stage)]
        found.name("the order", (recipes.signature(stage), seeds))
        for name, step in _steps(stage):
            if isinstance(step, Read) and not step.origin:
                if step.source not in sources:
                    apart = Fingerprint()
                    sources[step.source] = apart.digest(_records(step)), apart.parts
                found.parts[f"{name}, the source"], packages = sources[step.source]
                found.parts |= packages
            else:
                for part, value in found._arguments(step):
                    found.name(f"{name}, {part}", value)
        if any(step.compiles for step in stage.lineage()):
            found.name("JAX's 64-bit mode", narrowing.x64())
        return found

    def _arguments(self, step: Any) -> Iterator[tuple[str, Any]]:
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

    def learnt(self, since: "Fingerprint") -> set[str]:
        """What functions have changed, but for noting a warning as Hugging Face's tokenizers do."""
        return {n for n in self._differing(since) if not (n.endswith("the source") or "warn" in n)}

    def changes_from_version_1(self, recorded: Recorded, stage: Stage, built: float) -> list[str]:
        """It had other names for verbs, and other digests of readers, whose files' ages tell."""
        shared = recorded["before"].keys() & self.parts.keys()
        for name, step in _steps(stage):
            source = getattr(step, "stream", getattr(step, "source", None))
            files: Any = getattr(source, "files", tuple)() if is_reader(source) else ()
            if len(files) and all(
                os.path.exists(f) and os.stat(f).st_ctime <= built for f in files
            ):
                shared.discard(f"{name}, the source")
        return [name for name in self.changes(recorded) if name in shared]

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
