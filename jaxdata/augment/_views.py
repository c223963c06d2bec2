"""Runs steps that do the same work in one loop, so that a compiler sees that work once.

Steps are compared by what they trace to, since equal lambdas and partials are different objects.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxdata._image_fields import replaced
from jaxdata.augment._image import Example, Step
from jaxdata.augment._op import is_opaque, is_traced

# Fewer compile in about a second, which does not repay the copy that a loop makes of each result.
_FEWEST_SPARED_EQUATIONS = 2000


@dataclasses.dataclass(frozen=True, eq=False)
class _View:
    jaxpr: ClosedJaxpr
    """From a key to the leaves in `computed`."""
    structure: Any
    leaves: list[Any]
    computed: list[int]

    def run(self, key: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, key)

    def result(self, arrays: Sequence[jax.Array]) -> Example:
        made = dict(zip(self.computed, arrays, strict=True))
        return self.structure.unflatten(made.get(i, leaf) for i, leaf in enumerate(self.leaves))


def apply_each(steps: Sequence[Step], keys: Sequence[jax.Array], x: Example) -> tuple[Example, ...]:
    if not is_traced(keys[0]):
        return tuple(step(key, _own(x)) for step, key in zip(steps, keys, strict=True))
    traced = functools.cache(lambda step: _trace(step, keys[0], x))
    views = [traced(step) for step in steps]
    groups: dict[Hashable, list[int]] = {}
    outline = functools.cache(lambda view: _outline(view.jaxpr))
    for i, view in enumerate(views):
        groups.setdefault(outline(view), []).append(i)
    made: dict[int, list[jax.Array]] = {}
    for members in groups.values():
        run, length = views[members[0]].run, _length(views[members[0]].jaxpr.jaxpr)
        if (len(members) - 1) * length >= _FEWEST_SPARED_EQUATIONS:
            stacked = jax.lax.map(run, jnp.stack([keys[i] for i in members]))
            made |= {i: [array[row] for array in stacked] for row, i in enumerate(members)}
        else:
            made |= {i: run(keys[i]) for i in members}
    return tuple(view.result(made[i]) for i, view in enumerate(views))


def _own(x: Example) -> Example:
    """`x` in dicts of its own, so that a step which assigns to a field changes no other view."""
    return replaced(x, {name: _own(x[name]) for name in x}) if isinstance(x, dict) else x


def _trace(step: Step, key: jax.Array, x: Example) -> _View:
    """What the step passes through may be anything, even text."""
    given = set(map(id, jax.tree.leaves(x, is_opaque)))
    found: list[Any] = []

    def arrays(key: jax.Array) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(step(key, _own(x)), is_opaque)
        computed = [i for i, leaf in enumerate(leaves) if is_traced(leaf) and id(leaf) not in given]
        kept = [None if i in computed else leaf for i, leaf in enumerate(leaves)]
        found.extend([structure, kept, computed])
        return [leaves[i] for i in computed]

    return _View(jax.make_jaxpr(arrays)(key), *found)


def _length(jaxpr: Jaxpr) -> int:
    inner = (each for eqn in jaxpr.eqns for each in jaxprs_in_params(eqn.params))
    return len(jaxpr.eqns) + sum(map(_length, inner))


def _outline(value: Any) -> Hashable:
    """Equal for two jaxprs, or parts of them, only if they compute the same."""
    if isinstance(value, ClosedJaxpr):  # In newer JAX, every jaxpr is one.
        return _outline_of_equations(value.jaxpr), _outline(value.consts)
    if isinstance(value, Jaxpr):
        return _outline_of_equations(value)
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if isinstance(value, jax.Array | np.ndarray):
        if is_traced(value) or jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return id(value)
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value if isinstance(value, Hashable) else id(value)


def _outline_of_equations(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def named(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (a.aval, _outline(np.asarray(a.val)))
            if isinstance(a, Literal)
            else (a.aval, numbers.setdefault(a, len(numbers)))
            for a in atoms
        )

    inputs = named([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (eqn.primitive, _outline([*eqn.params.items()]), named([*eqn.invars, *eqn.outvars]))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, named(jaxpr.outvars)
