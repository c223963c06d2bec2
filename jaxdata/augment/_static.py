"""Checks of the arguments that shape a program: sizes, counts, flags and choices."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment._arguments import is_traced
from jaxdata.augment._op import BadType, BadValue, describe
from jaxdata.augment._pixels import channel_count, is_integer

Mode = Literal["constant", "reflect", "edge"]
ResizeMethod = Literal["nearest", "bilinear", "bicubic"]
WarpMethod = Literal["nearest", "bilinear"]


def whole_number(name: str, value: Any, minimum: float = -np.inf) -> int:
    """A Python integer, for an argument that shapes the program."""
    if is_traced(value):
        raise BadType(
            f"{name} sets a shape, so it cannot be traced. Pass a Python integer, and under "
            f"jax.jit bind it first: functools.partial(op, {name}=...)."
        )
    try:
        number = operator.index(value)
    except TypeError:
        raise BadType(f"{name} must be an integer, but is {describe(value)}.") from None
    if number < minimum:
        raise BadValue(f"{name} must be {minimum:g} or more, but is {number}.")
    return number


def traced_or_whole(name: str, value: Any, minimum: float = -np.inf) -> int | jax.Array:
    """An integer that may be traced, since it sets no shape."""
    if not is_traced(value):
        return whole_number(name, value, minimum)
    if value.shape != () or not is_integer(value):
        raise BadType(f"{name} must be an integer, but is {describe(value)}.")
    return value.astype(jnp.int32)


def target_size(height: Any, width: Any) -> tuple[int, int]:
    return whole_number("target_height", height, 1), whole_number("target_width", width, 1)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise BadType(f"{name} must be True or False, but is {describe(value)}.")
    return bool(value)


def option(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise BadValue(f"{name} must be one of {listed}, but is {describe(value)}.")
    return value


def height_and_width(size: Sequence[int], image: jax.Array) -> tuple[int, int]:
    """Reads a `size`: (height, width), or (height, width, channels) with the image's channels."""
    if any(map(is_traced, jax.tree.leaves(size))):
        raise BadType(
            "size sets a shape, so it cannot be traced. Pass Python integers, and under jax.jit "
            "bind them first: functools.partial(op, size=(24, 24))."
        )
    try:
        sides = tuple(operator.index(side) for side in size)
    except TypeError:
        raise BadType(
            f"size must be integers (height, width), such as (24, 24), but is {describe(size)}."
        ) from None
    channels = channel_count(image)
    if len(sides) < 2 or sides[2:] not in ((), (channels,)):
        raise BadValue(
            f"size must be (height, width), or (height, width, {channels}) for an image of shape "
            f"{image.shape}, but is {sides}."
        )
    if min(sides) < 1:
        raise BadValue(f"size must be at least (1, 1), but is {sides}.")
    return sides[0], sides[1]
