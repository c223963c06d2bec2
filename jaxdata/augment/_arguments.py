"""Checks of ops' arguments. Shapes are always checked; values where they are known."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment._op import Array, BadType, BadValue, describe, is_traced
from jaxdata.augment._pixels import channel_count, full_scale, is_integer, store, work_dtype

Numbers = ArrayLike | Sequence[ArrayLike]
# A colour: one number, or one for each channel.
Fill = Numbers
Mode = Literal["constant", "reflect", "edge"]
ResizeMethod = Literal["nearest", "bilinear", "bicubic"]
WarpMethod = Literal["nearest", "bilinear"]


class Limits(NamedTuple):
    """The values that an amount may take, ends included, and the words for them."""

    lowest: float
    highest: float
    words: str
    fix: str = ""


ANY = Limits(-np.inf, np.inf, "finite")
NOT_NEGATIVE = Limits(0, np.inf, "0 or more")
POSITIVE = Limits(1e-30, np.inf, "above 0")
UNIT = Limits(0, 1, "from 0 to 1")
AREA = Limits(0, 1, "shares of the image's area, from 0 to 1")


def as_numbers(name: str, value: Any) -> Array:
    """`value` as an array of real numbers.

    Host data stays in NumPy: inside a trace, its values would no longer be known as a JAX array.
    """
    array: Array
    if isinstance(value, jax.Array):
        array = value
    elif isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        array = jnp.asarray(value)
    else:
        try:
            array = np.asarray(value)
        except ValueError:
            raise BadValue(f"{name} must have rows of one length: {describe(value)}.") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating, bool)):
        raise BadType(f"{name} must hold real numbers, but is {describe(value)}.")
    return array


def known(numbers: Any) -> np.ndarray | None:
    """The values of checked `numbers` in float64, or None if any is traced."""
    traced = any(map(is_traced, jax.tree.leaves(numbers)))
    return None if traced else np.asarray(numbers).astype(np.float64)


def amounts(name: str, value: Any) -> Array:
    """Finite numbers of any shape."""
    array = as_numbers(name, value)
    values = known(array)
    if values is not None and not np.isfinite(values).all():
        raise BadValue(f"{name} must be finite, but is {values}.")
    return array


def amount(
    name: str, value: Any, image: jax.Array | None = None, *, within: Limits = ANY
) -> jax.Array:
    """One finite number, as a scalar of the dtype in which `image` is computed."""
    if (shape := as_numbers(name, value).shape) != ():
        raise BadValue(
            f"{name} must be one number, but has shape {shape}. "
            "To give each image of a batch its own, use jax.vmap."
        )
    return shaped(name, value, image, (), "one number", within)


def shaped(
    name: str,
    value: Any,
    image: jax.Array | None,
    shape: tuple[int, ...],
    form: str,
    within: Limits = ANY,
) -> jax.Array:
    """Finite numbers of one shape, which `form` describes to the user."""
    array = amounts(name, value)
    if array.shape != shape:
        raise BadValue(f"{name} must be {form}, of shape {shape}, but has shape {array.shape}.")
    values = known(array)
    if values is not None and ((values < within.lowest) | (values > within.highest)).any():
        shown = values.round(6).tolist() if values.ndim else f"{values:g}"
        raise BadValue(f"{name} must be {within.words}, but is {shown}.{within.fix}")
    return jnp.asarray(array, np.float32 if image is None else work_dtype(image))


def per_axis(name: str, value: Any, image: jax.Array, within: Limits) -> jax.Array:
    """A pair (y, x), for which one number may stand."""
    if amounts(name, value).shape == ():
        value = [value, value]
    return shaped(name, value, image, (2,), "one number or a pair (y, x)", within)


def interval(
    lower: ArrayLike, upper: ArrayLike, image: jax.Array, *, within: Limits = ANY
) -> tuple[jax.Array, jax.Array]:
    """Two amounts in order. They may be equal, so that a schedule can start from no change."""
    ends = amount("lower", lower, image, within=within), amount("upper", upper, image)
    low, high = known(lower), known(upper)
    if low is not None and high is not None and np.float32(low) > np.float32(high):
        raise BadValue(
            f"the range is reversed: lower is {low:g} and upper is {high:g}. "
            f"Pass lower={high:g}, upper={low:g}."
        )
    amount("upper", upper, image, within=within)
    return ends


def span(name: str, value: Any, image: jax.Array, within: Limits) -> tuple[jax.Array, jax.Array]:
    """An `interval` given as one argument."""
    ends = shaped(name, value, image, (2,), "a range (lower, upper)", within)
    values = known(value)
    if values is not None and values[0] > values[1]:
        raise BadValue(
            f"the range is reversed: {name} is ({values[0]:g}, {values[1]:g}). "
            f"Pass {name}=({values[1]:g}, {values[0]:g})."
        )
    return ends[0], ends[1]


def box_in_frame(box: Any, image: jax.Array) -> jax.Array:
    """One box (ymin, xmin, ymax, xmax). If traced, it is clipped to the frame."""
    form = "(ymin, xmin, ymax, xmax)"
    limits = Limits(-1e-5, 1 + 1e-5, "from 0 to 1", " Divide pixels by the height and width.")
    corners = shaped("box", box, image, (4,), form, limits)
    values = known(box)
    if values is not None and (values[:2] > values[2:]).any():
        raise BadValue(f"box is reversed: it is {values}. Put it in the order {form}.")
    return jnp.clip(corners, 0, 1)


def check_fraction(name: str, value: Any, image: jax.Array, largest: float = 1) -> None:
    """Refuses an amount in levels for an integer image, whose amounts are fractions."""
    values = known(as_numbers(name, value))
    if is_integer(image) and values is not None and (np.abs(values) > largest).any():
        worst, scale = values.flat[np.abs(values).argmax()], jnp.iinfo(image.dtype).max
        raise BadValue(
            f"for an image of dtype {image.dtype}, {name} is a fraction of full scale, at most 1 "
            f"in size, but it has the value {worst:g}. Pass {worst:g} / {scale}, or work in levels "
            "on image.astype(jnp.float32)."
        )


def white_level(max_value: ArrayLike, image: jax.Array) -> jax.Array:
    """The value of white: `max_value` for a float image, and full scale for an integer one."""
    white = amount("max_value", max_value, image, within=POSITIVE)
    if not is_integer(image):
        return white
    value = known(max_value)
    if value is not None and value not in (1, full_scale(image)):
        raise BadValue(
            f"max_value is {value:g}, but an image of dtype {image.dtype} is white at "
            f"{full_scale(image):.0f}. For another range, pass image.astype(jnp.float32)."
        )
    return jnp.asarray(full_scale(image), white.dtype)


def fill_colour(fill: Any, image: jax.Array) -> jax.Array:
    """One value for each channel, of shape (C,) in the image's dtype."""
    array, channels = amounts("fill", fill), channel_count(image)
    if array.shape not in ((), (channels,)):
        raise BadValue(
            f"fill must be one number, or one for each of the image's {channels} channels, but "
            f"has shape {array.shape}."
        )
    check_fraction("fill", array, image)
    levels = jnp.asarray(array, work_dtype(image)) * full_scale(image)
    return jnp.broadcast_to(store(levels, image.dtype), (channels,))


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
