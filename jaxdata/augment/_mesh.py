"""Runs an op on arrays that are sharded over explicit mesh axes.

There JAX must work out the sharding of every step, and under `vmap` it cannot for a gather or a
branch. So inside an op the axes are automatic, and XLA works it out.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

R = TypeVar("R")


def call(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """`fn(*args, **kwargs)`. Leaves that are not traced reach it, and leave it, as they are."""
    if not any(map(_is_explicit, jax.tree.leaves((args, kwargs), is_opaque))):
        return fn(*args, **kwargs)
    leaves, structure = jax.tree.flatten((args, kwargs), is_opaque)
    chosen = {i: leaf for i, leaf in enumerate(leaves) if _is_explicit(leaf)}
    shardings = [jax.typeof(leaf).sharding for leaf in chosen.values()]
    if any(any(sharding.spec) for sharding in shardings):
        return fn(*args, **kwargs)  # A whole batch, which must stay split as it is.
    results: list[Any] = []

    def computed(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
        args, kwargs = structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves))
        origins = {id(arrays.get(i, leaf)): leaf for i, leaf in enumerate(leaves)}
        found, shape = jax.tree.flatten(fn(*args, **kwargs), is_opaque)
        results.extend([shape, [origins.get(id(leaf), leaf) for leaf in found]])
        new = (i for i, leaf in enumerate(found) if id(leaf) not in origins)
        return {i: found[i] for i in new if isinstance(found[i], jax.Array)}

    mesh = shardings[0].mesh
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.sharding.auto_axes(computed, out_sharding=jax.P())(chosen)
    shape, found = results
    return shape.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(found))


def _is_explicit(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def is_opaque(node: Any) -> bool:
    """Whether flattening would fail, as it does for a dict whose keys cannot be sorted."""
    return isinstance(node, dict) and not all(isinstance(name, str) for name in node)
