"""What every public op shares: its name, in profiles and in errors."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxdata._fields import BadField
from jaxdata.augment import _mesh

P = ParamSpec("P")
R = TypeVar("R")


class BadValue(Exception):
    """Leaves an op as a ValueError that begins with the op's name."""


class BadType(Exception):
    """Leaves an op as a TypeError that begins with the op's name."""


def op(fn: Callable[P, R]) -> Callable[P, R]:
    """Runs `fn` in a scope of its name, and puts that name on the errors of the shared checks."""

    @functools.wraps(fn)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with jax.named_scope(fn.__name__):
                return _mesh.call(fn, *args, **kwargs)
        except (BadValue, BadField) as error:
            raise ValueError(f"{fn.__name__}: {error}") from None
        except BadType as error:
            raise TypeError(f"{fn.__name__}: {error}") from None

    return named


def describe(value: object) -> str:
    """A few words for an error to say what arrived, however large it is."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of dtype {value.dtype} and shape {tuple(value.shape)}"
    text = repr(value) if isinstance(value, int | float | str | tuple | list | None) else ""
    return text if 0 < len(text) <= 40 else f"a value of type {type(value).__name__}"
