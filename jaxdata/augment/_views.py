"""Runs steps that do the same work in one loop, so that a compiler sees that work once.

Steps are compared by what they trace to, since equal lambdas and partials are different objects.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params

from jaxdata._image_fields import replaced
from jaxdata.augment._check import is_traced
from jaxdata.augment._op import Example, Lifted, Step

# Fewer compile in about a second, which does not repay the copy that a loop makes of each result.
_FEWEST_SPARED_EQUATIONS = 2000


def apply_each(steps: Sequence[Step], keys: Sequence[jax.Array], x: Example) -> tuple[Example, ...]:
    if not is_traced(keys[0]):
        return tuple(step(key, _own(x)) for step, key in zip(steps, keys, strict=True))

    @functools.cache
    def traced(step: Step) -> tuple[Lifted, ClosedJaxpr, Hashable]:
        lifted = Lifted(lambda key, x: step(key, _own(x)), x)
        jaxpr = jax.make_jaxpr(lifted)({}, keys[0])
        return lifted, jaxpr, _outline(jaxpr)

    groups: dict[Hashable, list[int]] = {}
    for i, step in enumerate(steps):
        groups.setdefault(traced(step)[2], []).append(i)
    made: dict[int, list[jax.Array]] = {}
    for members in groups.values():
        jaxpr = traced(steps[members[0]])[1]
        if (len(members) - 1) * _length(jaxpr.jaxpr) >= _FEWEST_SPARED_EQUATIONS:
            stacked = jax.lax.map(jaxpr_as_fun(jaxpr), jnp.stack([keys[i] for i in members]))
            made |= {i: [array[row] for array in stacked] for row, i in enumerate(members)}
        else:
            made |= {i: jaxpr_as_fun(jaxpr)(keys[i]) for i in members}
    return tuple(traced(step)[0].result(made[i]) for i, step in enumerate(steps))


def _own(x: Example) -> Example:
    """`x` in dicts of its own, so that a step which assigns to a field changes no other view."""
    return replaced(x, {name: _own(x[name]) for name in x}) if isinstance(x, dict) else x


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

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _outline(np.asarray(atom.val))
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (eqn.primitive, _outline([*eqn.params.items()]), *map(name, [*eqn.invars, *eqn.outvars]))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, *map(name, jaxpr.outvars)
