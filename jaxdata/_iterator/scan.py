"""`jax.lax.scan` over the elements of a pass."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._device import compiling, loops, program, residency
from jaxdata._device.loops import LoopInputs, Step
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import prefetch, specs
from jaxdata._iterator.prefetch import Run
from jaxdata._verbs import recipes

# One loop covers this many records' indices and keys, of resident data.
_ROWS_AT_ONCE = 1 << 22
# Of other data in memory, it covers this many of the chunks that iteration makes.
_CHUNKS_AT_ONCE = 4


def scan(step: Step, init: Any, run: Run, elements: Iterable[Tree]) -> tuple[Any, Any]:
    """Scans the rest of a pass. `elements` are iterated only if loops cannot make their own."""
    try:
        fused = _fused(run)
    except residency.DidNotFit as error:
        if run.forced:
            raise
        error.give_up()
        fused = None
    with jax.transfer_guard("allow"):
        found = fused or loops.stacked(elements, run.target)
        carry, outputs = loops.run(_hashable(step), init, found, run.target)
        return carry, loops.joined(outputs) if outputs else _nothing(step, carry, run)


def _fused(run: Run) -> Iterator[LoopInputs] | None:
    """The rest of a pass as loops that make their own batches, if no read can block."""
    stage, target = run.stage, run.target
    if stage.is_stream or recipes.maps(stage, host=True) or run.progress.position == stage.length:
        return None
    if len({frozenset(s.device_set) for s in target.shardings if s is not None}) > 1:
        return None
    held = run.hold()
    pace = prefetch.choose_pace(stage, target, held)
    if residency.is_all(stage, held):
        most = max(_ROWS_AT_ONCE // pace.rows, 1)
    elif pace.chunk > 1 and not run.hosts:
        most = pace.chunk * _CHUNKS_AT_ONCE
    else:
        return None

    def programs(size: int) -> Iterator[tuple[Any, list[Any]]]:
        for expr, inputs in prefetch.fetched_inline(run, held, size):
            leaves, treedef = jax.tree.flatten(inputs)
            with jax.set_mesh(None):
                found = program.find(expr, leaves, treedef, target, None)
            yield found, leaves

    first, _ = next(programs(1))
    if first is None or not first.form.fuses:
        return None
    fused = (run.stats.timed("transfer_seconds", loops.fused, *each) for each in programs(most))
    # The first puts the tables on the device, so data that does not fit is noticed before a step.
    return itertools.chain([next(fused)], fused)


def _hashable(step: Any) -> Step:
    try:
        hash(step)
    except TypeError:
        return step.__call__  # A bound method hashes by the identity of its object.
    return step


def _abstract(element: Tree) -> Tree:
    arrays = trees.prune(element, lambda spec: trees.is_numeric(spec.dtype))
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, canonical(s.dtype)), arrays)


def check(step: Step, carry: Any, run: Run) -> None:
    """Refuses before the first step what would fail after the last."""
    stage, progress = run.stage, run.progress
    staged = jax.device_put(np.zeros((), np.int32))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((carry, staged))):
        raise TypeError("scan reads data, so call it outside jit, grad and vmap.")
    if stage.endless:
        raise ValueError("scan needs a dataset that ends. Use take(steps), or repeat(n).")
    if not any(batch.short for batch in recipes.batches(stage)):
        return
    variants = specs.variants(stage, progress.epoch, progress.position)
    if len(variants) < 2 or any(None in spec.shape for spec in jax.tree.leaves(variants)):
        return
    shapes: list[Any] = []
    for element in variants:
        try:
            with compiling.notice(loops.named(step)):
                _, output = jax.eval_shape(_hashable(step), carry, _abstract(element))
        except Exception as error:
            if not shapes:  # It may need the batch's sharding. The real run will tell.
                return
            raise ValueError(f"The step fails on the short last batch. {loops.EVEN}") from error
        shapes.append(jax.tree.map(lambda leaf: leaf.shape, output))
    loops.check_stackable(*shapes)


def _nothing(step: Step, carry: Any, run: Run) -> Any:
    _, output = jax.eval_shape(step, carry, _abstract(specs.of(run.stage, False)))
    return jax.tree.map(lambda leaf: jnp.asarray(np.empty((0, *leaf.shape), leaf.dtype)), output)
