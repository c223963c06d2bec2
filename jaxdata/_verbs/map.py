"""`map` and `random_map`, on the device. `host_map` has those on the host."""

import dataclasses
from collections.abc import Container
from typing import NamedTuple

import jax
import numpy as np

from jaxdata import _batch_check
from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._elements.trees import Spec, Tree
from jaxdata._image_fields import shape_of
from jaxdata._threads.memo import cached_property
from jaxdata._verbs import hashing
from jaxdata._verbs.function import Function
from jaxdata._verbs.route import Apply, Expr, Route, Rows
from jaxdata._verbs.stage import Elementwise, Randomness, Specs, Stage, Unary


class Map(Elementwise, kind=True):
    function: Function
    random: Randomness | None = None
    threads: int | None = dataclasses.field(default=None, compare=False)
    """`num_parallel_calls`. With None or 1, a host function runs under the users' lock."""

    def describe(self) -> str:
        verb = self.function.beside or ("random_map" if self.random else "map")
        return f"{verb}({self.function.name}{', host=True' if self.on_host else ''})"

    def signature(self) -> str | None:
        return "random_map" if self.random else None

    def spec(self, specs: Specs) -> Tree:
        if self.function.beside:
            # Only the stage below sees the answer, and the function need not run for the rest.
            return specs.of(self.parent), Spec((), np.dtype(bool))
        return specs.probe(self) if self.on_host else specs.trace(self, specs.of(self.parent))

    def guesses(self, specs: Specs) -> bool:
        if self.function.beside or self.on_host:
            return not self.function.beside
        return any(None in spec.shape for spec in jax.tree.leaves(specs.of_any(self.parent)))

    @property
    def transforms(self) -> bool:  # type: ignore[override]
        return not self.function.beside

    @property
    def keeps_all(self) -> bool:  # type: ignore[override]
        return self.random is None

    @cached_property
    def _salt(self) -> list[int]:
        """It keeps apart the keys of maps that share a seed, and those of shards."""
        upstream = list(self.parent.lineage())
        draws = sum(isinstance(step, Map) and step.random is not None for step in upstream)
        shards = [step.shard for step in upstream if getattr(step, "shard", None)]  # type: ignore[attr-defined]
        return [draws, len(shards), *(number for shard in shards for number in shard)]

    def key_bits(self, rows: Rows) -> np.ndarray:
        assert self.random is not None
        epochs = hashing.collapse(rows.epochs)
        return hashing.fold(hashing.KEY, self.random.seed, *self._salt, epochs, rows.positions)


class DeviceMap(Map):
    compiles = True

    def route(self, rows: Rows, route: Route) -> Expr:
        child = self.parent.route(rows, route)
        key = route.feed(hashing.key_data(self.key_bits(rows))) if self.random else None
        return Apply(child, self.function, key, len(rows.shape), self.parent.is_padded)

    def role(self) -> str:
        return "on the device, in the program"


def answers(stage: Unary, pairs: Columns, kinds: str, wanted: str) -> tuple[Columns, np.ndarray]:
    """Parts the elements from the one number that the function above `stage` gave for each."""
    rows, said = pairs[0], columns.gathered(pairs[1])
    if not (isinstance(said, np.ndarray) and said.ndim == 1 and said.dtype.kind in kinds):
        found = jax.tree.map(lambda column: columns.spec_of(column, 1), said)
        raise TypeError(f"{stage.parent.describe()} must return one {wanted}. Got {found}.")
    return rows, said


class Batching(NamedTuple):
    """The elements that reach a map are batches, of these sizes."""

    sizes: Container[int]
    untouched: bool
    """Whether every field is as `batch` made it."""

    def given(self, element: Tree) -> _batch_check.Given:
        shapes = map(shape_of, jax.tree.leaves(element))
        batched = frozenset(shape for shape in shapes if shape and shape[0] in self.sizes)
        return _batch_check.Given(batched, self.untouched)


def batching(stage: Stage, undone: int = 0) -> Batching | None:
    """`undone` counts the calls of `unbatch` below."""
    if stage.batch_sizes and not undone:
        return Batching(stage.batch_sizes, True)
    above = [batching(parent, undone - stage.axes) for parent in stage.made_from]
    found = next(filter(None, above), None)
    if found and (stage.transforms or not all(above)):
        return found._replace(untouched=False)
    return found
