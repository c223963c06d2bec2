"""The shapes and dtypes of a recipe's elements, found by tracing wherever that is enough."""

import contextlib
import weakref

import jax
import numpy as np

from jaxdata._plan import columns, narrowing, route, stages, survey, tracing, trees
from jaxdata._plan.function import Memo
from jaxdata._plan.stages import Rows, Stage
from jaxdata._plan.trees import Spec, Tree
from jaxdata._runtime import fetch

_PROBED: "weakref.WeakKeyDictionary[Stage, Memo]" = weakref.WeakKeyDictionary()


def element(stage: Stage) -> Tree:
    """What iteration delivers: device dtypes, and None for each size that varies."""
    merged = _merge(variants(stage), "the dataset")
    return jax.tree.map(lambda s: Spec(s.shape, narrowing.device_dtype(s.dtype)), merged)


def variants(stage: Stage, epoch: int | None = None, start: int = 0) -> list[Tree]:
    """One tree of `Spec` for full batches and one for a short batch, if a pass meets them."""
    shorts = [batch for batch in survey.batches(stage) if batch.short]
    if not shorts:
        return [of(stage, False)]
    reordered = epoch is None and any(
        isinstance(s, stages.Shuffle) and set(shorts).intersection(s.walk()) for s in stage.walk()
    )
    if not (reordered or survey.delivers_short_batch(stage, epoch or 0, start)):
        return [of(stage, False)]
    if stage.length == 1 and not reordered:
        return [of(stage, True)]
    return [of(stage, False), of(stage, True)]


def is_cheap(stage: Stage) -> bool:
    """Whether the specs are known without reading or running the user's code."""
    mapped = any(isinstance(step, stages.Map) for step in stage.walk())
    return not mapped and all(source.spec() is not None for source in survey.sources(stage))


def of(stage: Stage, short: bool) -> Tree:
    """One element in its host dtypes. With `short`, each `batch` gives its short last batch."""
    match stage:
        case stages.Read():
            spec = stage.source.spec()
            return _probe(stage, short) if spec is None else spec
        case stages.Map():
            return _probe(stage, short) if stage.host else _traced(stage, short)
        case stages.Zip():
            return stage.treedef.unflatten([of(part, short) for part in stage.parts])
        case stages.Concatenate():
            parts = [part for part in stage.parts if part.length != 0] or stage.parts[:1]
            return _merge([of(part, short) for part in parts], "concatenate")
    assert isinstance(stage, stages.Unary)
    above = of(stage.parent, short)
    match stage:
        case stages.Field():
            return route.pick_field(above, stage.name)
        case stages.Enumerate():
            return (Spec((), np.dtype(np.int64)), above)
        case stages.Batch():
            size = stage.short if stage.short and (short or stage.length == 1) else stage.size
            batch = jax.tree.map(lambda spec: Spec((size, *spec.shape), spec.dtype), above)
            if stage.pad:
                valid = Spec((size,), np.dtype(bool))
                return route.with_valid(batch, valid, stages.is_padded(stage.parent))
            return batch
    return above


def _traced(stage: stages.Map, short: bool) -> Tree:
    specs, treedef = jax.tree.flatten(of(stage.parent, short))
    keyed = stage.random is not None
    try:
        traced = tracing.trace(stage.function, treedef, specs, keyed, stage.follows_padding)
    except Exception:
        if any(None in spec.shape for spec in specs):
            return _probe(stage, short)
        raise
    return traced.treedef.unflatten(
        [r if isinstance(r, Spec) else specs[r] for r in traced.results]
    )


def _probe(stage: Stage, short: bool) -> Tree:
    """Runs the recipe for its first and last elements. A size on which they agree is taken to
    be fixed."""
    if stage.length == 0:
        raise ValueError(f"{stage.describe()} has no element to learn shapes and dtypes from.")
    last = (stage.length or 1) - 1
    batched = any(batch.short for batch in survey.batches(stage))

    def at(position: int) -> Tree:
        made = fetch.inline().columns(stage, Rows.at(np.array([position])), 0).result()
        return jax.tree.map(lambda column: columns.spec_of(column, 1), made)

    def run() -> Tree:
        found = [at(last if batched and short else 0)]
        if last and not batched:
            with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
                found.append(at(last))
        return _merge(found, stage.describe())

    key = (batched and short, narrowing.x64())
    return _PROBED.setdefault(stage, Memo()).get(key, run)


def _merge(specs: list[Tree], origin: str) -> Tree:
    treedef, fields = columns.by_field(specs, origin)
    return treedef.unflatten(
        Spec(
            trees.common_shape(spec.shape for spec in each),
            columns.common_dtype({spec.dtype for spec in each}, name),
        )
        for name, each in fields
    )
