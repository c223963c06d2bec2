"""Lets one computation take the form that is fast where it runs.

A function is traced before anyone knows its back end, or whether it will be mapped over a batch.
So every form goes into the trace, and batching and lowering each drop those that do not apply.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Form = Callable[..., jax.Array]

_CACHED_BYTES = 1 << 18
SHARDED = jax.make_user_context(False)
"""Set by a loader while it batches functions that were traced with no mesh in their types."""


def fastest(*args: Any, single: Form, cpu: Form | None, default: Form) -> jax.Array:
    """Calls one of three functions of one example. They must agree, and close over no tracer.

    Args:
        *args: Arrays, or pytrees of them.
        single: Runs where there is no `vmap`, as in the loader's loop on a CPU: branches are real.
        cpu: Runs under `vmap` on a CPU. None takes the examples through `single`, one by one.
        default: Runs under `vmap` elsewhere, and gives the derivatives.
    """
    call = jax.custom_batching.custom_vmap(lambda *args: single(*args))

    @call.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[jax.Array, bool]:
        axes = tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, batched))
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
        # A loop over a sharded batch would send each device all the rows.
        sharded = any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes)
        if cpu is None and (sharded or SHARDED.value):
            return jax.vmap(default, axes)(*args), True
        on_cpu = jax.vmap(cpu, axes) if cpu else _one_by_one(single, jax.tree.leaves(batched))
        return lax.platform_dependent(*args, cpu=on_cpu, default=jax.vmap(default, axes)), True

    # A custom_vmap has no reverse-mode derivative of its own.
    differentiable = jax.custom_jvp(lambda *args: call(*args))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(default, primals, tangents))
    return differentiable(*args)


@jax.jit
def settled(array: jax.Array) -> jax.Array:
    """`array` unchanged, but on a CPU written to memory before anything reads it.

    XLA:CPU fuses cheap arithmetic into whatever reads it, and then repeats it for each read: in a
    blur or a warp, that costs ten times the time. It fuses through an optimization barrier too,
    but not through a branch, so the array passes through one that is never taken.
    """

    def behind(never: Callable[[jax.Array], jax.Array]) -> Form:
        # XLA would turn a branch into a select if it held nothing dearer than a copy.
        return lambda array: lax.cond(never(array), lambda: jnp.flip(array), lambda: array)

    def single(array: jax.Array) -> jax.Array:
        # One CPU kernel cannot hold a barrier, and a batch must not branch on one device's data.
        never = behind(lambda array: array.ravel()[0].astype(jnp.float32) > jnp.inf)
        return lax.platform_dependent(array, cpu=never, default=lambda array: array)

    if array.size == 0:
        return array
    batched = behind(lambda _: lax.optimization_barrier(jnp.array(False)))
    return fastest(array, single=single, cpu=batched, default=lambda array: array)


def settled_singly(array: jax.Array) -> jax.Array:
    """As `settled`, for one example that stays in the cache. A batch is left as it is."""
    if array.size * array.dtype.itemsize > _CACHED_BYTES:
        return array
    return fastest(array, single=settled, cpu=jnp.asarray, default=jnp.asarray)


def _one_by_one(fn: Form, batched: list[bool]) -> Form:
    def looped(*args: Any) -> jax.Array:
        leaves, structure = jax.tree.flatten(args)

        def one(rows: dict[int, jax.Array]) -> jax.Array:
            return fn(*structure.unflatten(rows.get(i, leaf) for i, leaf in enumerate(leaves)))

        return lax.map(one, {i: leaf for i, leaf in enumerate(leaves) if batched[i]})

    return looped
