"""Digests of everything that a recipe's elements depend on, the same in every process.

A fingerprint maps names such as `step 2, decode.size` to digests. So a stale cache can say what
changed, and values that the functions themselves change, such as counters, can be left out. Saved
caches hold fingerprints, so a change here makes users build theirs again.
"""

from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np

from jaxdata._plan import narrowing, order, remote, stages, streams
from jaxdata._plan.function import Function
from jaxdata._plan.stages import Stage
from jaxdata._runtime.caching.digests import Digests

Fingerprint = dict[str, str]
# The fields of stages that change elements, and not their order.
_OPTIONS = {"name", "start", "lengths", "value", "padding", "to_boundary"}


def of(stage: Stage, sources: MutableMapping[Any, str] | None = None) -> Fingerprint:
    """`sources` keeps the digests of sources, for a caller that accepts their not being fresh."""
    found, sources = Digests(), {} if sources is None else sources
    seeds = [random.seed if random.given else None for random in order.randomness(stage)]
    found.name("the order", (order.signature(stage, with_count=True), seeds))
    steps = [s for s in stage.lineage() if not isinstance(s, stages.Prefetch | remote.Remote)]
    for number, step in enumerate(steps):
        name = f"step {number + 1}"
        if isinstance(step, stages.Read) and step.origin is None:
            if step.source not in sources:
                sources[step.source] = found.digest(_records(step))
            found.parts[f"{name}, the source"] = sources[step.source]
        elif isinstance(step, stages.Read):
            found.name(f"{name}, the version", step.source.fingerprint())
        elif isinstance(step, streams.Generate):
            found.name(f"{name}, the source", step.stream.fingerprint())
        elif isinstance(function := getattr(step, "function", None), Function):
            found.roots.add(id(function.fn))
            found.name(f"{name}, the function", (step.on_host, function.beside))
            found.name(f"{name}, {getattr(function.fn, '__name__', 'its function')}", function.fn)
        elif options := {k: v for k, v in vars(step).items() if k in _OPTIONS}:
            found.name(name, (_options(options), isinstance(step, stages.Enumerate)))
    if any(isinstance(step, stages.Map) and not step.host for step in stage.lineage()):
        found.name("JAX's 64-bit mode", narrowing.x64())
    return found.parts


def _options(options: dict[str, Any]) -> dict[str, Any]:
    padding = options.get("padding")
    return options | {"padding": padding and (padding.shapes, padding.values)}


def _records(read: stages.Read) -> Any:
    fingerprint, length = read.source.fingerprint(), len(read.source)
    if fingerprint is None and length:
        return read.source.read(np.array([0, length - 1]))
    return fingerprint


def changed(first: Fingerprint, second: Fingerprint, ignored: Iterable[str] = ()) -> list[str]:
    """The outermost names that differ."""
    found = list(ignored)
    known = len(found)
    for name in sorted(first.keys() | second.keys()):
        inside = any(name == outer or name.startswith(f"{outer}.") for outer in found)
        if first.get(name) != second.get(name) and not inside:
            found.append(name)
    return found[known:]
