"""Ops made of other ops."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxdata.augment import _draws
from jaxdata.augment._image import Example
from jaxdata.augment._op import BadType, describe, op


@op
def chain(*fns: Callable[..., Any]) -> Callable[[jax.Array, Example], Example]:
    """Makes one `(key, x)` function that applies `fns` in order.

    Args:
        *fns: Each is called as `fn(key, x)`, with a key of its own, if its first parameter is
            named `key`, and else as `fn(x)`. Bind other arguments by name, with
            `functools.partial`. Adding a step that takes no key leaves the others' keys alone.

    >>> distort = chain(functools.partial(random_crop, size=(2, 2)), flip_left_right, to_float)
    >>> distort(jax.random.key(0), jnp.full((4, 4), 255, jnp.uint8)).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    >>> distort.__name__
    'chain(random_crop, flip_left_right, to_float)'
    """
    steps = [(fn, _takes_key(fn)) for fn in fns]

    def chained(key: jax.Array, x: Example) -> Example:
        _draws.check_key(key)
        drawn = 0
        for fn, takes_key in steps:
            x = fn(_draws.derive(key, f"chain {drawn}"), x) if takes_key else fn(x)
            drawn += takes_key
        return x

    chained.__name__ = chained.__qualname__ = f"chain({', '.join(map(_name, fns))})"
    return op(chained)


def _takes_key(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is random. Raises if it could not be called as a step."""
    if not callable(fn):
        raise BadType(
            f"each step must be a function, but one is {describe(fn)}. Pass them one by one and "
            "uncalled: chain(random_flip_left_right, to_float), or chain(*steps)."
        )
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
    takes_key = next(iter(signature.parameters), None) == "key"
    arguments = ("key", "x") if takes_key else ("x",)
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise BadType(
            f"cannot call {_name(fn)}({', '.join(arguments)}): {error}. A random step's first "
            "parameter must be named `key`, and other arguments must be bound by name, as in "
            "functools.partial(random_crop, size=(24, 24))."
        ) from None
    return takes_key


def _name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)
