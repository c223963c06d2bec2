"""The shapes and dtypes of a recipe's elements, found by tracing wherever that is enough."""

import contextlib
import functools
import weakref

import jax
import numpy as np

from jaxdata._device import tracing
from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._iterator import fetch
from jaxdata._iterator.streaming import running
from jaxdata._threads.memo import Memo
from jaxdata._verbs import packing, padding, route, stages, streams, survey
from jaxdata._verbs.pad_to import PadTo
from jaxdata._verbs.stages import Rows, Stage

_PROBED_ELEMENTS = 8
_SAMPLED_ELEMENTS = 64
_BLANK = Spec((0,), np.dtype(np.float64))
_PROBED: "weakref.WeakKeyDictionary[Stage, Memo]" = weakref.WeakKeyDictionary()


def element(stage: Stage) -> Tree:
    """What iteration delivers: device dtypes, and None for each size that varies."""
    merged = _merge(variants(stage), "the dataset")
    return jax.tree.map(lambda s: Spec(s.shape, narrowing.device_dtype(s.dtype)), merged)


def variants(stage: Stage, epoch: int | None = None, start: int = 0) -> list[Tree]:
    """One tree of `Spec` for full batches and one for a short batch, if a pass meets them."""
    shorts = [batch for batch in survey.batches(stage) if batch.short]
    if stage.is_stream or not shorts:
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
    if stage.is_stream or any(isinstance(step, stages.Map) for step in stage.lineage()):
        return False
    return all(source.spec() is not None for source in survey.sources(stage))


def declared(stage: Stage) -> Tree | None:
    """One element, if no shape has to be guessed from a few elements."""
    for step in stage.walk():
        if isinstance(step, streams.Generate):
            if step.stream.spec() is None:
                return None
        elif isinstance(step, streams.Interleave | streams.IgnoreErrors):
            return None
        elif isinstance(step, stages.Map) and not step.function.beside:
            sizes = (n for spec in jax.tree.leaves(declared(step.parent)) for n in spec.shape)
            if step.host or None in sizes:
                return None
    if any(source.spec() is None for source in survey.sources(stage)):
        return None
    return _merge(variants(stage), stage.describe())


def likely(stage: Stage) -> Tree:
    """One element, with the sizes that a few elements share even where nothing promises them."""
    element = of(stage, False)
    open_ = any(None in spec.shape[1:] for spec in jax.tree.leaves(element))
    return _probe(stage, False) if open_ and stage.is_stream else element


def sampled(stage: Stage) -> Tree | None:
    """One element, if some of its sizes vary among the first few. The others may then be fixed."""

    def run() -> Tree | None:
        with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
            element = _common_element(_first(stage, _SAMPLED_ELEMENTS), stage)
            return element if any(None in spec.shape for spec in jax.tree.leaves(element)) else None
        return None

    return _PROBED.setdefault(stage, Memo()).get("sampled", run)


def of(stage: Stage, short: bool) -> Tree:
    """One element in its host dtypes. With `short`, each `batch` gives its short last batch."""
    match stage:
        case stages.Read():
            spec = stage.source.spec()
            if spec is None and stage.origin is not None:
                # What a function loads at its first call, the build will not see it load.
                with getattr(stage.source, "watched", contextlib.nullcontext)():
                    return _merge(variants(stage.origin), stage.describe())
            return _probe(stage, short) if spec is None else spec
        case streams.Generate():
            spec = stage.stream.spec()
            return jax.tree.map(_unsized, _probe(stage, short)) if spec is None else spec
        case streams.Interleave() | streams.IgnoreErrors():
            return _probe(stage, short)
        case stages.Map() if stage.function.beside:
            # Only the stage below sees the answer, and the function need not run for the rest.
            return of(stage.parent, short), Spec((), np.dtype(bool))
        case stages.Map():
            return _probe(stage, short) if stage.host else _traced(stage, short)
        case stages.Zip():
            return stage.treedef.unflatten([of(part, short) for part in stage.parts])
        case stages.Union():
            parts = [part for part in stage.parts if part.length != 0] or stage.parts[:1]
            return _merge([of(part, short) for part in parts], stage.describe())
        case streams.Sequential() if not stage.parent.is_stream:
            return _after(stage, _merge(variants(stage.parent), stage.describe()), short)
    assert isinstance(stage, stages.Unary)
    return _after(stage, of(stage.parent, short), short)


def _after(stage: stages.Unary, above: Tree, short: bool) -> Tree:
    match stage:
        case stages.Field():
            return route.pick_field(above, stage.name)
        case stages.Enumerate():
            return (Spec((), np.dtype(np.int64)), above)
        case PadTo():
            return stage.finish(above, 0)
        case packing.Pack() | streams.PackStream():
            return packing.spec(above, stage.size)
        case streams.Filter():
            return above[0]
        case streams.Unbatch():
            return jax.tree.map(lambda spec: Spec(spec.shape[1:], spec.dtype), above)
        case streams.Buckets():
            fixed = stage.sizes[0] if stage.drop and len(set(stage.sizes)) == 1 else None
            return (stage.padding or padding.Padding(None, None)).spec(above[0], fixed)
        case stages.Batch():
            return _batched(stage, above, short)
    return above


def _batched(stage: stages.Batch, above: Tree, short: bool) -> Tree:
    size: int | None = stage.short if stage.short and (short or stage.length == 1) else stage.size
    if stage.is_stream and not (stage.drop or stage.pad or stage.parent.endless):
        size = None
    if isinstance(stage, padding.PaddedBatch):
        return stage.padding.spec(above, size)
    batch = jax.tree.map(lambda spec: Spec((size, *spec.shape), spec.dtype), above)
    if not stage.pad:
        return batch
    return route.with_valid(batch, Spec((size,), np.dtype(bool)), stages.is_padded(stage.parent))


def _unsized(spec: Spec) -> Spec:
    return Spec((None,) * len(spec.shape), spec.dtype)


def trace(stage: stages.Map, element: Tree) -> tracing.Traced:
    specs, treedef = jax.tree.flatten(element)
    keyed = stage.random is not None
    return tracing.trace(stage.function, treedef, specs, keyed, stage.follows_padding)


def _traced(stage: stages.Map, short: bool) -> Tree:
    element = of(stage.parent, short)
    specs = jax.tree.leaves(element)
    try:
        traced = trace(stage, element)
    except Exception:
        if any(None in spec.shape for spec in specs):
            return _probe(stage, short)
        raise
    return traced.treedef.unflatten(
        [r if isinstance(r, Spec) else specs[r] for r in traced.results]
    )


def _probe(stage: Stage, short: bool) -> Tree:
    """Runs the recipe for a few elements. A size on which they agree is taken to be fixed."""
    short = short and any(batch.short for batch in survey.batches(stage))

    def run() -> Tree:
        made = _first_few(stage) if stage.is_stream else _ends(stage, short)
        if not made:
            raise ValueError(f"{stage.describe()} has no element to learn shapes and dtypes from.")
        if not (stage.is_stream or short) and stage.length and any(map(_is_blank, made)):
            made += _spread(stage)
        merged = _common_element(made, stage)
        loose = [b.size for b in survey.batches(stage) if b.is_stream and not (b.drop or b.pad)]
        # A few elements of a stream do not show its short last batch.
        return jax.tree.map(functools.partial(_loosened, loose), merged)

    return _PROBED.setdefault(stage, Memo()).get((short, narrowing.x64()), run)


def _is_blank(rows: Columns) -> bool:
    """Whether a field is an empty Python list, which says nothing of its dtype or other axes."""
    return any(columns.spec_of(column, 1) == _BLANK for column in jax.tree.leaves(rows))


def _spread(stage: Stage) -> list[Columns]:
    made = []
    for position in np.unique(np.linspace(0, (stage.length or 1) - 1, _PROBED_ELEMENTS, dtype=int)):
        with contextlib.suppress(Exception):  # Iteration reports it, when it gets there.
            made.append(_at(stage, position))
    return made


def _common_element(made: list[Columns], stage: Stage) -> Tree:
    treedef, fields = columns.by_field(made, stage.describe())
    return treedef.unflatten(_common(name, pieces) for name, pieces in fields)


def _common(name: str, pieces: list[Column]) -> Spec:
    specs = {columns.spec_of(row) for piece in pieces for row in columns.rows_of(piece)}
    known = {spec for spec in specs if spec.shape != (0,)} or specs
    shape = trees.common_shape(spec.shape for spec in known)
    dtype = columns.common_dtype({spec.dtype for spec in known}, name)
    return Spec((None, *shape[1:]) if known != specs or shape == (0,) else shape, dtype)


def _at(stage: Stage, position: int) -> Columns:
    return fetch.inline().columns(stage, Rows.at(np.array([position])), 0).result()


def _loosened(sizes: list[int], spec: Spec) -> Spec:
    return (
        Spec((None, *spec.shape[1:]), spec.dtype) if spec.shape and spec.shape[0] in sizes else spec
    )


def _ends(stage: Stage, short: bool) -> list[Columns]:
    if stage.length == 0:
        return []
    last = (stage.length or 1) - 1
    if any(batch.short for batch in survey.batches(stage)):
        return [_at(stage, last if short else 0)]
    made, failure = [], None
    for position in sorted({0, last}):
        try:
            made.append(_at(stage, position))
        except Exception as error:  # Iteration reports it, when it gets there.
            failure = failure or error
    if failure and not made:
        raise failure
    return made


def _first(stage: Stage, count: int) -> list[Columns]:
    with running.blocks(stages.Slice(stage, "take", stop=count)) as blocks:
        return [block.columns for block in blocks]


def _first_few(stage: Stage) -> list[Columns]:
    if not isinstance(stage, streams.Generate):
        return _first(stage, _PROBED_ELEMENTS)
    made = _first(stage, 1)
    return _first(stage, _PROBED_ELEMENTS) if any(map(_is_blank, made)) else made


def _merge(specs: list[Tree], origin: str) -> Tree:
    treedef, fields = columns.by_field(specs, origin)
    return treedef.unflatten(
        Spec(
            trees.common_shape(spec.shape for spec in each),
            columns.common_dtype({spec.dtype for spec in each}, name),
        )
        for name, each in fields
    )
