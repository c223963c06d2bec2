"""Digests of everything that a recipe's elements depend on, the same in every process.

Its parts have names such as `step 2, decode.size`, so that a stale cache can say what changed.
Saved caches hold fingerprints, so a change here makes users build theirs again.
"""

import collections
import os
import re
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from jaxdata._adapters.arrays import Arrays
from jaxdata._cache.digests import Digests
from jaxdata._elements import narrowing
from jaxdata._verbs import recipes
from jaxdata._verbs.enumerate import Enumerate
from jaxdata._verbs.function import Function
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.map import Map
from jaxdata._verbs.on_workers import OnWorkers
from jaxdata._verbs.prefetch import Prefetch
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage
from jaxdata._verbs.zip import Zip

# The fields of stages that change elements, and not their order.
_OPTIONS = {"name", "start", "lengths", "value", "padding", "to_boundary", "encoder"}
_EXCUSED: dict[tuple[str, str | None], set[str | None]] = {}


def of(stage: Stage, sources: MutableMapping[Any, str] | None = None) -> Digests:
    """`sources` keeps the digests of sources, for a caller that accepts their not being fresh."""
    found, sources = Digests(), {} if sources is None else sources
    seeds = [random.seed if random.given else None for random in recipes.randomness(stage)]
    found.name("the order", (recipes.signature(stage), seeds))
    for name, step in _steps(stage):
        if isinstance(step, Read) and step.origin is None:
            if step.source not in sources:
                sources[step.source] = found.digest(_records(step))
            found.parts[f"{name}, the source"] = sources[step.source]
        elif isinstance(step, Read):
            found.name(f"{name}, the version", step.source.fingerprint())
        elif isinstance(step, Generate):
            found.name(f"{name}, the source", step.stream.fingerprint())
        elif isinstance(function := getattr(step, "function", None), Function):
            found.roots.add(id(function.fn))
            found.name(f"{name}, the function", (step.on_host, function.beside))
            found.name(f"{name}, {getattr(function.fn, '__name__', 'its function')}", function.fn)
        elif isinstance(step, Zip):
            found.name(f"{name}, the fields", step.treedef.unflatten([0] * len(step.parts)))
        elif options := {k: v for k, v in vars(step).items() if k in _OPTIONS}:
            found.name(name, (_options(options), isinstance(step, Enumerate)))
    if any(isinstance(step, Map) and not step.on_host for step in stage.lineage()):
        found.name("JAX's 64-bit mode", narrowing.x64())
    return found


def _steps(stage: Stage) -> list[tuple[str, Stage]]:
    steps = [s for s in stage.lineage() if not isinstance(s, Prefetch | OnWorkers)]
    return [(f"step {number}", step) for number, step in enumerate(steps, 1)]


def _options(options: dict[str, Any]) -> dict[str, Any]:
    padding = options.get("padding")
    return options | {"padding": padding and (padding.shapes, padding.values)}


def _records(read: Read) -> Any:
    fingerprint, length = read.source.fingerprint(), len(read.source)
    if fingerprint is None and length:
        return read.source.read(np.array([0, length - 1]))
    return fingerprint


def record(before: Digests, after: Digests) -> dict[str, Any]:
    """What a manifest keeps. Running changes some values: a function may fill a table as it goes,
    or count its calls."""
    names = sorted(before.parts.keys() | after.parts.keys())
    moved = [name for name in names if before.parts.get(name) != after.parts.get(name)]
    # A file that changed during the build makes the cache stale from the start.
    moved = [name for name in moved if not name.endswith("the source")]
    counters = [name for name in moved if before.tallies.get(name) != after.tallies.get(name)]
    return {
        "before": before.parts,
        "after": {name: after.parts.get(name) for name in moved},
        "counters": [name for name in counters if name in before.tallies and name in after.tallies],
    }


def changed(recorded: dict[str, Any], now: Digests) -> list[str]:
    """The names that are neither as they were before the build, nor as they were after it."""
    before, after = recorded["before"], recorded["after"]
    return [
        name
        for name in sorted(before.keys() | now.parts.keys())
        if _past(name, now).isdisjoint((before.get(name), after.get(name, before.get(name))))
        and name not in recorded["counters"]
    ]


def changed_in_version_1(
    recorded: dict[str, Any], now: Digests, stage: Stage, built_at: float
) -> list[str]:
    """It digested objects and readers in another way, and may have numbered the steps otherwise.

    So only the order and plain values are compared, and files that are older than it are as
    they were.
    """
    known = collections.defaultdict(set)
    for name, digest in [*recorded["before"].items(), *recorded["after"].items()]:
        known[_unnumbered(name)].add(digest)
    for name in recorded["counters"]:
        known.pop(_unnumbered(name), None)
    compared = {"the order", *now.plain}
    for name, step in _steps(stage):
        source = getattr(step, "source", None) or getattr(step, "stream", None)
        files = () if isinstance(source, Arrays) else getattr(source, "files", tuple)()
        if not (len(files) and all(_is_older(file, built_at) for file in files)):
            compared.add(f"{name}, the source")
    return [
        name
        for name, digest in now.parts.items()
        if name in compared and digest not in known.get(_unnumbered(name), {digest})
    ]


def _unnumbered(name: str) -> str:
    return re.sub(r"^step \d+", "", name)


def _is_older(file: str, time: float) -> bool:
    return os.path.exists(file) and os.stat(file).st_ctime <= time


def excuse(before: Digests, after: Digests) -> None:
    """Our own checks ran a function in between. That must not make its cache look stale."""
    for name in before.parts.keys() | after.parts.keys():
        if before.parts.get(name) != after.parts.get(name):
            _EXCUSED[name, after.parts.get(name)] = _past(name, before) | _past(name, after)


def _past(name: str, digests: Digests) -> set[str | None]:
    digest = digests.parts.get(name)
    return _EXCUSED.get((name, digest), {digest})
