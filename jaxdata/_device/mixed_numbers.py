"""Refuses a device map that would do integer arithmetic on a field of floats.

A batch of such a field may hold only Python's ints, and then their products could wrap around.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax.extend
import jax.numpy as jnp

from jaxdata._device.tracing import Traced
from jaxdata._verbs.function import Function

_SEEN: "weakref.WeakKeyDictionary[Function, set[tuple[Any, int, int]]]" = (
    weakref.WeakKeyDictionary()
)


def check(function: Function, traced: Traced) -> None:
    """Compares a trace that is about to run with those of the function's other batches."""
    inputs = traced.jaxpr.in_avals
    if not all(each.size for each in inputs):  # An empty Python list has no dtype of its own.
        return
    given, computed = _integers(inputs), _integers(_values(traced.jaxpr.jaxpr))
    seen = _SEEN.setdefault(function, set())
    seen.add((traced.takes, given, computed))
    for takes, other_given, other_computed in tuple(seen):
        if takes == traced.takes and (given - other_given) * (computed - other_computed) > 0:
            raise TypeError(
                f"The dtype of a field that {function.name} computes with is an integer in some "
                "batches and a float in others. Give all its values one dtype where they are "
                "made, as with 0.0 for 0, or float(x)."
            )


def _integers(values: Iterable[Any]) -> int:
    """How many have a dtype that Python's ints get."""
    return sum(getattr(value, "dtype", None) in (jnp.int32, jnp.int64) for value in values)


def _values(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield from (variable.aval for variable in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _values(inner)
