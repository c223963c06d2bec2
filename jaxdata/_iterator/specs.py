"""The shapes and dtypes of a recipe's elements, found by tracing wherever that is enough."""

import contextlib
import dataclasses
import functools
import weakref
from typing import Any

import jax
import numpy as np

from jaxdata._device import tracing
from jaxdata._elements import columns, narrowing, trees
from jaxdata._elements.columns import Column, Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._iterator import streams
from jaxdata._iterator.fetch import Fetcher
from jaxdata._threads.memo import Memo
from jaxdata._verbs import recipes
from jaxdata._verbs.map import Map
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage

_PROBED_ELEMENTS = 8
_SAMPLED_ELEMENTS = 64
_BLANK = Spec((0,), np.dtype(np.float64))
_PROBED: "weakref.WeakKeyDictionary[Stage, Memo]" = weakref.WeakKeyDictionary()


def of(stage: Stage, short: bool = False) -> Tree:
    """One element in its host dtypes. With `short`, each `batch` gives its short last batch."""
    return _Specs(short).of(stage)


@dataclasses.dataclass
class _Specs:
    """Answers what a stage's `spec` asks."""

    short: bool
    for_stream: bool = False

    def of(self, stage: Stage) -> Tree:
        if self.for_stream and not stage.is_stream:
            return self.of_any(stage)
        return stage.spec(_Specs(self.short, stage.is_stream))

    def of_any(self, stage: Stage) -> Tree:
        return columns.common_spec(variants(stage), stage.describe())

    def probe(self, stage: Stage, least: bool = False) -> Tree:
        return _probe(stage, self.short, least)

    def trace(self, stage: Any, element: Tree) -> Tree:
        specs = jax.tree.leaves(element)
        try:
            traced = trace(stage, element)
        except Exception:
            if any(None in spec.shape for spec in specs):
                return self.probe(stage)
            raise
        return traced.treedef.unflatten(
            [r if isinstance(r, Spec) else specs[r] for r in traced.results]
        )


def trace(stage: Map, element: Tree) -> tracing.Traced:
    specs, treedef = jax.tree.flatten(element)
    keyed = stage.random is not None
    return tracing.trace(stage.function, treedef, specs, keyed, stage.parent.is_padded)


def element(stage: Stage) -> Tree:
    """What iteration delivers: device dtypes, and None for each size that varies."""
    merged = columns.common_spec(variants(stage), "the dataset")
    return jax.tree.map(lambda s: Spec(s.shape, narrowing.device_dtype(s.dtype)), merged)


def variants(stage: Stage, epoch: int | None = None, start: int = 0) -> list[Tree]:
    """One tree of `Spec` for full batches and one for a short batch, if a pass meets them."""
    shorts = [batch for batch in recipes.batches(stage) if batch.short]
    if stage.is_stream or not shorts:
        return [of(stage)]
    reordered = epoch is None and any(
        s.selects and s.randomness and set(shorts).intersection(s.walk()) for s in stage.walk()
    )
    if not (reordered or recipes.delivers_short_batch(stage, epoch or 0, start)):
        return [of(stage)]
    if stage.length == 1 and not reordered:
        return [of(stage, True)]
    return [of(stage), of(stage, True)]


def checked(stage: Stage) -> Stage:
    """Raises what its `spec` does, if that is known without reading or running the user's code."""
    runs = stage.is_stream or any(step.transforms for step in stage.lineage())
    counts = stage.has_files and recipes.batches(stage)  # The last batch's size takes an index.
    if not (runs or counts) and all(source.spec() is not None for source in recipes.sources(stage)):
        of(stage)
    return stage


def declared(stage: Stage) -> Tree | None:
    """One element, if no shape has to be guessed from a few elements."""
    specs = _Specs(False)
    return None if any(step.guesses(specs) for step in stage.walk()) else specs.of_any(stage)


def likely(stage: Stage) -> Tree:
    """One element, with the sizes that a few elements share even where nothing promises them."""
    element = of(stage)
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


def _probe(stage: Stage, short: bool, least: bool = False) -> Tree:
    """Runs the recipe for a few elements. A size on which they agree is taken to be fixed."""
    short = short and any(batch.short for batch in recipes.batches(stage))

    def run() -> Tree:
        made = _first_few(stage, least) if stage.is_stream else _ends(stage, short)
        if not made:
            raise ValueError(f"{stage.describe()} has no element to learn shapes and dtypes from.")
        varies = any(map(_is_blank, made)) or not all(b.in_order for b in recipes.batches(stage))
        if not (stage.is_stream or short) and varies:
            made += _spread(stage)
        merged = _common_element(made, stage)
        loose = [b.batch_size for b in recipes.batches(stage) if may_be_short(b)]
        # A few elements of a stream do not show its short last batch.
        return jax.tree.map(functools.partial(_loosened, loose), merged)

    return _PROBED.setdefault(stage, Memo()).get((short, narrowing.x64()), run)


def may_be_short(batch: Stage) -> bool:
    """Whether some of these batches may be short, and their positions do not say which."""
    return (batch.is_stream or not batch.in_order) and len(batch.batch_sizes or ()) > 1


def _is_blank(rows: Columns) -> bool:
    """Whether a field is an empty Python list, which says nothing of its dtype or other axes."""
    return any(columns.spec_of(column, 1) == _BLANK for column in jax.tree.leaves(rows))


def _spread(stage: Stage) -> list[Columns]:
    made = []
    even = np.linspace(0, (stage.length or 1) - 1, _PROBED_ELEMENTS, dtype=int)
    for position in np.union1d(even, recipes.unlike(stage)):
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
    return Fetcher.inline().submit(stage, Rows.at(np.array([position])), 0).result()


def _loosened(sizes: list[Any], spec: Spec) -> Spec:
    return (
        Spec((None, *spec.shape[1:]), spec.dtype) if spec.shape and spec.shape[0] in sizes else spec
    )


def _ends(stage: Stage, short: bool) -> list[Columns]:
    if stage.length == 0:
        return []
    last = (stage.length or 1) - 1
    if any(batch.short for batch in recipes.batches(stage)):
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
    with streams.blocks(recipes.head(stage, count)) as blocks:
        return [block.columns for block in blocks]


def _first_few(stage: Stage, least: bool) -> list[Columns]:
    made = _first(stage, 1) if least else []
    return made if least and not any(map(_is_blank, made)) else _first(stage, _PROBED_ELEMENTS)
