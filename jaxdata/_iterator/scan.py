"""`jax.lax.scan` over the elements of a pass."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdata._device import kernel, notices, placement
from jaxdata._device.assemble import Assembly
from jaxdata._elements import trees
from jaxdata._elements.trees import Tree
from jaxdata._iterator import prefetch, specs
from jaxdata._iterator.scan_pieces import Piece
from jaxdata._verbs import function, recipes

Step = Callable[[Any, Any], tuple[Any, Any]]
_PIECES_IN_FLIGHT = 4
_EVEN = "For batches of one size, pass drop_remainder=True or pad_remainder=True to batch."


def _looped(step: Step, assembly: Assembly | None, carry: Any, tables: Any, xs: Any, n: int) -> Any:
    """The last result is there to be waited for, as the next call takes the carry away. It has
    the outcomes of the maps' checks."""
    scan = functools.partial(jax.lax.scan, length=n, unroll=2 if n == 1 else 1)  # One is no loop.
    ended = jnp.zeros((), bool)
    if assembly is None:
        return *scan(step, carry, jax.tree.map(lambda *rows: jnp.stack(rows), *xs)), (ended, [])
    program = assembly.program
    assert program is not None

    def body(carry: Any, row: Any) -> Any:
        # The caller's mesh may be explicit, and maps leave their layout to XLA.
        mesh = getattr(program.site.everywhere, "mesh", None)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else nullcontext():
            made = program.element(tables, row if n > 1 else [x[0] for x in xs])
        result = step(carry, assembly.arrays_only([*map(_laid_out, made, program.wanted)]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            return result  # For JAX to refuse in its own words.
        outcomes = [_laid_out(x, program.site.everywhere) for x in assembly.outcomes(made)]
        return result[0], (result[1], outcomes)

    carry, (output, outcomes) = scan(body, carry, xs if n > 1 else None)
    return carry, output, (ended, outcomes)


def _laid_out(array: jax.Array, sharding: Any) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        return array
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)
    return jax.lax.with_sharding_constraint(array, sharding)


@functools.lru_cache(maxsize=32)
def _compiled(step: Step, assembly: Assembly | None, treedef: Any, shardings: Any) -> Any:
    """The carry leaves as it came, so that the next epoch finds this program again."""
    options: Any = {"static_argnums": 3, "donate_argnums": 0}
    if any(shardings):
        options["out_shardings"] = treedef.unflatten(shardings), None, None
    return jax.jit(functools.partial(_looped, step, assembly), **options)


def run_pieces(
    step: Step, carry: Any, pieces: Iterable[Piece], run: prefetch.Run
) -> tuple[Any, Any]:
    step = _hashable(step)
    carry = jax.tree.map(functools.partial(_placed, run.target), carry)
    outputs: list[Any] = []
    layout: Any = None
    shapes: dict[Any, Any] = {}
    running: collections.deque[Any] = collections.deque()
    if run.target.device().platform == "cpu":
        pieces = _unlooped_if_convolving(step, carry, iter(pieces))
    seen: set[Any] = set()
    for assembly, tables, xs, size, kind in pieces:
        if layout is None:
            if any(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(carry)):
                with notices.compiling(_named(step)):
                    carry = _settled(carry, _compiled(step, assembly, None, ()), tables, xs, size)
            carry = jax.tree.map(jnp.copy, carry)  # It is donated, and the caller keeps `init`.
            leaves, treedef = jax.tree.flatten(carry)
            layout = treedef, tuple(leaf.sharding if leaf.committed else None for leaf in leaves)
        try:
            with _notice(step, seen, kind, size):
                carry, output, finished = _compiled(step, assembly, *layout)(
                    carry, tables, xs, size
                )
        except (TypeError, ValueError) as error:
            if outputs:
                error.add_note(f"The step worked on earlier batches. {_EVEN}")
            raise
        outputs.append(output)
        leaves, treedef = jax.tree.flatten(output)
        shapes.setdefault((treedef, *(leaf.shape[1:] for leaf in leaves)), output)
        if len(shapes) > 1:
            raise _uneven_error(*(jax.tree.map(lambda y: y.shape[1:], o) for o in shapes.values()))
        # Dispatch does not wait, so the data of every piece could pile up on the device.
        running.append((assembly, *finished))
        if len(running) > _PIECES_IN_FLIGHT:
            _finish(*running.popleft())
    for assembly, ended, outcomes in running:
        if outcomes:
            _finish(assembly, ended, outcomes)
    if not outputs:
        return carry, _nothing(step, carry, run)
    return carry, outputs[0] if len(outputs) == 1 else jax.tree.map(_joined, *outputs)


def _finish(assembly: Assembly | None, ended: jax.Array, outcomes: list[jax.Array]) -> None:
    jax.block_until_ready(ended)
    if assembly:
        assembly.check(outcomes)


def _notice(step: Step, seen: set[Any], kind: Any, size: int) -> AbstractContextManager[None]:
    """For a call that may compile. `seen` has the shapes and sizes of those before it."""
    if (kind, size) in seen:
        return nullcontext()
    shapes = {each for each, _ in seen}
    if kind not in shapes and len(shapes) + 1 == notices.MANY_SHAPES:
        notices.shapes_keep_changing(_named(step), str(kind))
    seen.add((kind, size))
    return notices.compiling(_named(step))


def _named(step: Step) -> str:
    return f"scan's step {function.name_of(step)}"


def _unlooped_if_convolving(step: Step, carry: Any, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """On a CPU, XLA runs a convolution's gradient about six times slower inside a loop."""
    for first in pieces:
        loop = _compiled(step, first.assembly, None, ())
        with notices.compiling(_named(step)):
            traced = loop.trace(carry, first.tables, first.xs, first.size)
        equations = kernel.equations(traced.jaxpr.jaxpr)
        convolves = any(each.primitive is jax.lax.conv_general_dilated_p for each in equations)
        for piece in itertools.chain([first], pieces):
            yield from piece.singly() if convolves else [piece]


def _hashable(step: Any) -> Step:
    try:
        hash(step)
    except TypeError:
        return step.__call__  # A bound method hashes by the identity of its object.
    return step


def _placed(target: placement.Target, leaf: Any) -> jax.Array:
    """What is on no device yet goes, replicated, to those of the batches."""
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


def _uneven_error(first: Any, other: Any) -> ValueError:
    return ValueError(
        f"scan cannot stack what the step returns: its shape is {first} for one batch and {other} "
        f"for another. {_EVEN} Or reduce over the batch in the step."
    )


def _abstract(element: Tree) -> Tree:
    arrays = trees.prune(element, lambda spec: trees.is_numeric(spec.dtype))
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, canonical(s.dtype)), arrays)


def check(step: Step, carry: Any, run: prefetch.Run) -> None:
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
            with notices.compiling(_named(step)):
                _, output = jax.eval_shape(_hashable(step), carry, _abstract(element))
        except Exception as error:
            if not shapes:  # It may need the batch's sharding. The real run will tell.
                return
            raise ValueError(f"The step fails on the short last batch. {_EVEN}") from error
        shapes.append(jax.tree.map(lambda leaf: leaf.shape, output))
    if shapes[0] != shapes[1]:
        raise _uneven_error(*shapes)


def _nothing(step: Step, carry: Any, run: prefetch.Run) -> Any:
    _, output = jax.eval_shape(step, carry, _abstract(specs.of(run.stage, False)))
    return jax.tree.map(lambda leaf: jnp.asarray(np.empty((0, *leaf.shape), leaf.dtype)), output)


def _joined(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts)
