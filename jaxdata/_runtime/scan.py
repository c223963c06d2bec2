"""`jax.lax.scan` over the elements of a pass."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata._plan import survey, trees
from jaxdata._plan.trees import Tree
from jaxdata._runtime import assemble, feed, fetch, pacing, placement, specs
from jaxdata._runtime.assemble import Assembly
from jaxdata._runtime.threads import Pool, Settings

Step = Callable[[Any, Any], tuple[Any, Any]]
# One compiled loop covers this many records' indices and keys, of resident data.
_ROWS_AT_ONCE = 1 << 22
# Other data is stacked on the device, so its chunks are small.
_STACKED_BYTES = 1 << 26
_MOST_STACKED = 16

Piece = tuple[Assembly | None, Any, Any, int]
"""How elements are made, the tables, the arguments to scan over, and how many elements."""


def resident_pieces(run: feed.Run) -> Iterator[Piece] | None:
    """The rest of a pass as loops that make their own batches, if all its data is resident."""
    stage, target = run.stage, run.target
    if stage.is_stream or any(step.on_host and step.parents for step in stage.walk()):
        return None
    if len({frozenset(s.device_set) for s in target.shardings if s is not None}) > 1:
        return None
    held = run.hold()
    if not all(s in held and held[s].dense and any(held[s].tables) for s in survey.sources(stage)):
        return None
    fetcher = fetch.Fetcher(Pool(0, Settings.current()), run.stats, held)
    most = max(_ROWS_AT_ONCE // pacing.choose(stage, target, held).rows, 1)

    def piece(found: Any) -> Piece | None:
        leaves, treedef = jax.tree.flatten(tuple(f.result() for f in fetcher.inputs(found, 0)))
        assembly = assemble.find(found.expr, leaves, treedef, target, None)
        if assembly is None or assembly.program is None:
            return None
        ((tables, arguments),) = assembly.program.send(leaves, found.even, found.even)
        return assembly, tables, arguments, found.even

    routes = feed.routes(stage, run.progress.epoch, run.progress.position, 1, most, most)
    pieces: Iterator[Any] = (piece(found) for _, found in routes)
    first = next(pieces, None)
    return first and itertools.chain([first], pieces)


def stacked_pieces(elements: Iterable[Tree]) -> Iterator[Piece]:
    """Runs of elements of one shape. What does not fill a run goes one by one, so that each
    shape compiles twice at most."""
    arrays = (trees.prune(x, lambda leaf: isinstance(leaf, jax.Array)) for x in elements)
    for _, alike in itertools.groupby(arrays, lambda x: jax.tree.map(jax.typeof, x)):
        group = []
        for element in alike:
            group.append(element)
            nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(element))
            if len(group) == _MOST_STACKED or len(group) * nbytes >= _STACKED_BYTES:
                yield None, (), group, len(group)
                group = []
        yield from ((None, (), [element], 1) for element in group)


def _loop(step: Step, assembly: Assembly | None, carry: Any, tables: Any, xs: Any, n: int) -> Any:
    if assembly is None:
        return jax.lax.scan(step, carry, jax.tree.map(lambda *rows: jnp.stack(rows), *xs))
    program = assembly.program
    assert program is not None

    def body(carry: Any, row: Any) -> Any:
        arrays = map(_laid_out, program.element(tables, row), program.wanted)
        return step(carry, assembly.arrays_only(list(arrays)))

    return jax.lax.scan(body, carry, xs, n)


def _laid_out(array: jax.Array, sharding: Any) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return array
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)
    return jax.lax.with_sharding_constraint(array, sharding)


@functools.lru_cache(maxsize=32)
def _compiled(step: Step, assembly: Assembly | None, treedef: Any, shardings: Any) -> Any:
    """The carry leaves as it came, so that the next epoch finds this program again."""
    options: Any = {"out_shardings": (treedef.unflatten(shardings), None)} if any(shardings) else {}
    return jax.jit(functools.partial(_loop, step, assembly), static_argnums=3, **options)


def run_pieces(step: Step, carry: Any, pieces: Iterable[Piece], run: feed.Run) -> tuple[Any, Any]:
    if not isinstance(step, Hashable):
        step = step.__call__  # A bound method hashes by the identity of its object.
    carry = jax.tree.map(functools.partial(_placed, run.target), carry)
    outputs: list[Any] = []
    for assembly, tables, xs, count in pieces:
        if any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry)):
            carry = _settled(carry, _compiled(step, assembly, None, ()), tables, xs, count)
        leaves, treedef = jax.tree.flatten(carry)
        shardings = tuple(leaf.sharding if leaf.committed else None for leaf in leaves)
        carry, output = _compiled(step, assembly, treedef, shardings)(carry, tables, xs, count)
        if outputs:
            _check_alike(outputs[0], output)
        outputs.append(output)
    if not outputs:
        return carry, _nothing(step, carry, run)
    return carry, outputs[0] if len(outputs) == 1 else jax.tree.map(_joined, *outputs)


def _placed(target: placement.Target, leaf: Any) -> jax.Array:
    """What is on no device yet goes, replicated, to those of the batches."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("scan reads data, so call it outside jit, grad and vmap.")
    sharding = next(filter(None, target.shardings), None)
    if sharding is None or getattr(leaf, "committed", False):
        return jnp.asarray(leaf)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(leaf, sharding)


def _settled(carry: Any, loop: Any, *arguments: Any) -> Any:
    """Gives Python numbers the types that the loop will give them."""

    def settle(leaf: jax.Array, after: Any) -> jax.Array:
        return leaf if after.weak_type else jax.lax.convert_element_type(leaf, after.dtype)

    return jax.tree.map(settle, carry, loop.eval_shape(carry, *arguments)[0])


def _check_alike(first: Any, other: Any) -> None:
    shapes = [jax.tree.map(lambda leaf: leaf.shape[1:], output) for output in (first, other)]
    if shapes[0] != shapes[1]:
        raise _uneven_error(*shapes)


def _uneven_error(first: Any, other: Any) -> ValueError:
    return ValueError(
        f"scan cannot stack what the step returns: its shape is {first} for one batch and {other} "
        "for another. For a short last batch, pass drop_remainder=True or pad_remainder=True to "
        "batch, or reduce over the batch in the step."
    )


def _abstract(element: Tree) -> Tree:
    arrays = trees.prune(element, lambda spec: trees.is_numeric(spec.dtype))
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, canonical(s.dtype)), arrays)


def check_short_batch(step: Step, carry: Any, run: feed.Run) -> None:
    """Refuses before the first step what would fail after the last."""
    stage, progress = run.stage, run.progress
    if not any(batch.short for batch in survey.batches(stage)) or not isinstance(step, Hashable):
        return
    variants = specs.variants(stage, progress.epoch, progress.position)
    if len(variants) == 2 and all(None not in s.shape for s in jax.tree.leaves(variants)):
        try:
            outputs = [jax.eval_shape(step, carry, _abstract(element))[1] for element in variants]
        except Exception:  # It may need the batch's sharding. The real run will tell.
            return
        shapes = [jax.tree.map(lambda leaf: leaf.shape, output) for output in outputs]
        if shapes[0] != shapes[1]:
            raise _uneven_error(*shapes)


def _nothing(step: Step, carry: Any, run: feed.Run) -> Any:
    _, output = jax.eval_shape(step, carry, _abstract(specs.of(run.stage, False)))
    return jax.tree.map(lambda leaf: jnp.asarray(np.empty((0, *leaf.shape), leaf.dtype)), output)


def _joined(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts)
