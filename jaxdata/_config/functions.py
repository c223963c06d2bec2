"""The function that an op, or a list of ops, stands for."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jaxdata import augment

Function = Callable[..., Any]


def joined(fns: Sequence[Function], *, random: bool, host: bool) -> Function:
    """One function of a list. On the device, a random one is `augment.chain`, keys and all."""
    if random and not host:
        return augment.chain(*fns)
    steps = [(fn, random and _takes_rng(fn)) for fn in fns]

    def in_order(*arguments: Any) -> Any:
        rng, element = arguments[:random], arguments[random:]
        x = element[0] if len(element) == 1 else element
        for fn, draws in steps:
            x = fn(*rng[:draws], *(x if type(x) is tuple else (x,)))
        return x

    in_order.__name__ = ", ".join(map(_name, fns))
    return in_order


def _takes_rng(fn: Function) -> bool:
    try:
        return next(iter(inspect.signature(fn).parameters), None) in ("rng", "key")
    except (TypeError, ValueError):
        return False


def _name(fn: Function) -> str:
    inner = fn.func if isinstance(fn, functools.partial) else fn
    return getattr(inner, "__name__", type(inner).__name__)
