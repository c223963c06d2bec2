"""Checks of ops' arguments. Shapes are always checked; values where they are known."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata.augment._pixels import channel_count, full_scale, is_integer, store, work_dtype

Array = jax.Array | np.ndarray
Numbers = ArrayLike | Sequence[ArrayLike]
Fill = Numbers
Mode = Literal["constant", "reflect", "edge"]
ResizeMethod = Literal["nearest", "bilinear", "bicubic"]
WarpMethod = Literal["nearest", "bilinear"]
Range = tuple[jax.Array, jax.Array]


class BadValue(Exception):
    """Leaves an op as a ValueError that begins with the op's name."""


class BadType(Exception):
    """Leaves an op as a TypeError that begins with the op's name."""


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


def describe(value: object) -> str:
    """A few words for an error to say what arrived, however large it is."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of dtype {value.dtype} and shape {tuple(value.shape)}"
    text = repr(value) if isinstance(value, int | float | str | tuple | list | None) else ""
    return text if 0 < len(text) <= 40 else f"a value of type {type(value).__name__}"


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def one_key(key: Any) -> None:
    """Accepts a typed key or a legacy one."""
    if isinstance(key, jax.Array | np.ndarray):
        legacy = key.dtype == np.uint32 and key.shape[-1:] in ((2,), (4,))
        if legacy or jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if keys := key.shape[:-1] if legacy else key.shape:
                raise BadValue(
                    f"key must be one key, but is {keys} keys. For a batch, use jax.vmap."
                )
            return
    fix = "The key comes first; make one from a seed with jax.random.key(seed)."
    if isinstance(key, int | np.integer):
        fix = f"Make a key from the seed: jax.random.key({key})."
    elif isinstance(key, np.random.Generator):
        fix = "Ops run on the device: drop host=True from random_map."
    raise BadType(f"key must be a JAX key, but is {describe(key)}. {fix}")


def numbers(name: str, value: Any) -> Array:
    """`value` as an array. Host data stays in NumPy, where a trace still knows its values."""
    array = value
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        array = jnp.asarray(value)
    elif not isinstance(value, jax.Array):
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


def finite(name: str, value: Any, within: Limits = ANY) -> Array:
    """Finite numbers of any shape."""
    array = numbers(name, value)
    if (values := known(array)) is not None:
        if not np.isfinite(values).all():
            raise BadValue(f"{name} must be finite, but is {values}.")
        if ((values < within.lowest) | (values > within.highest)).any():
            shown = values.round(6).tolist() if values.ndim else f"{values:g}"
            raise BadValue(f"{name} must be {within.words}, but is {shown}.{within.fix}")
    return array


def shaped(
    name: str,
    value: Any,
    shape: tuple[int, ...],
    form: str,
    image: Any = None,
    within: Limits = ANY,
) -> jax.Array:
    """Finite numbers of a shape that `form` describes, in the dtype that `image` is computed in."""
    if (found := numbers(name, value).shape) != shape:
        fix = "" if shape else " To give each image of a batch its own, use jax.vmap."
        raise BadValue(f"{name} must be {form}, of shape {shape}, but has shape {found}.{fix}")
    dtype = np.float32 if image is None else work_dtype(image)
    return jnp.asarray(finite(name, value, within), dtype)


def amount(name: str, value: Any, image: Any = None, within: Limits = ANY) -> jax.Array:
    return shaped(name, value, (), "one number", image, within)


def level(name: str, value: Any, image: jax.Array, within: Limits = ANY) -> jax.Array:
    """An `amount` of intensity."""
    not_in_levels(name, value, image)
    return amount(name, value, image, within)


def untraced(name: str, value: Any, within: Limits) -> float:
    amount(name, value, within=within)
    if (number := known(value)) is None:
        raise BadType(f"{name} sets a shape, so it cannot be traced. Pass a Python number.")
    return float(number)


def interval(lower: Any, upper: Any, image: Any = None, within: Limits = ANY) -> Range:
    """Two amounts in order. They may be equal, so that a schedule can start from no change."""
    ends = amount("lower", lower, image, within), amount("upper", upper, image, within)
    _in_order([lower, upper], "lower={:g}, upper={:g}")
    return ends


def span(name: str, value: Any, image: jax.Array, within: Limits) -> Range:
    """An `interval` given as one argument."""
    ends = shaped(name, value, (2,), "a range (lower, upper)", image, within)
    _in_order(value, name + "=({:g}, {:g})")
    return ends[0], ends[1]


def _in_order(ends: Any, form: str) -> None:
    if (values := known(ends)) is not None and np.float32(values[0]) > np.float32(values[1]):
        given, wanted = form.format(*values), form.format(*values[::-1])
        raise BadValue(f"the range is reversed: {given}. Pass {wanted}.")


def box_in_pixels(box: Any, image: jax.Array) -> jax.Array:
    """One box (ymin, xmin, ymax, xmax) from 0 to 1, in pixels. If traced, it is clipped."""
    form = "(ymin, xmin, ymax, xmax)"
    limits = Limits(-1e-5, 1 + 1e-5, "from 0 to 1", " Divide pixels by the height and width.")
    corners = shaped("box", box, (4,), form, image, limits)
    if (values := known(box)) is not None and (values[:2] > values[2:]).any():
        raise BadValue(f"box is reversed: it is {values}. Put it in the order {form}.")
    return jnp.clip(corners, 0, 1) * np.array(image.shape[:2] * 2, corners.dtype)


def not_in_levels(name: str, value: Any, image: jax.Array, largest: float = 1) -> None:
    values = known(numbers(name, value))
    if is_integer(image) and values is not None and (np.abs(values) > largest).any():
        worst, scale = values.flat[np.abs(values).argmax()], jnp.iinfo(image.dtype).max
        raise BadValue(
            f"for an image of dtype {image.dtype}, {name} is a fraction of full scale, at most 1 "
            f"in size, but it has the value {worst:g}. Pass {worst:g} / {scale}, or work in levels "
            "on image.astype(jnp.float32)."
        )


def white(max_value: ArrayLike, image: jax.Array) -> jax.Array:
    """The value of white: `max_value` for a float image, and full scale for an integer one."""
    given = amount("max_value", max_value, image, POSITIVE)
    if not is_integer(image):
        return given
    if (value := known(max_value)) is not None and value not in (1, full_scale(image)):
        raise BadValue(
            f"max_value is {value:g}, but an image of dtype {image.dtype} is white at "
            f"{full_scale(image):.0f}. For another range, pass image.astype(jnp.float32)."
        )
    return jnp.asarray(full_scale(image), given.dtype)


def colour(fill: Any, image: jax.Array) -> jax.Array:
    """One value for each channel, of shape (C,) in the image's dtype."""
    channels = channel_count(image)
    shape = (channels,) if numbers("fill", fill).shape else ()
    form = f"one number, or one for each of the image's {channels} channels"
    levels = shaped("fill", fill, shape, form, image) * full_scale(image)
    not_in_levels("fill", fill, image)
    return jnp.broadcast_to(store(levels, image.dtype), (channels,))


def whole(name: str, value: Any, minimum: float = -np.inf) -> int:
    """A Python integer, for an argument that shapes the program."""
    _refuse_tracers(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        raise BadType(f"{name} must be an integer, but is {describe(value)}.") from None
    if number < minimum:
        raise BadValue(f"{name} must be {minimum:g} or more, but is {number}.")
    return number


def traced_or_whole(name: str, value: Any, minimum: float = -np.inf) -> int | jax.Array:
    if not is_traced(value):
        return whole(name, value, minimum)
    if value.shape != () or not is_integer(value):
        raise BadType(f"{name} must be an integer, but is {describe(value)}.")
    return value.astype(jnp.int32)


def target(height: Any, width: Any) -> tuple[int, int]:
    return whole("target_height", height, 1), whole("target_width", width, 1)


def size(given: Any, image: Any) -> tuple[int, int]:
    """Reads (height, width), or (height, width, channels) with the image's channels."""
    _refuse_tracers("size", given)
    try:
        sides, channels = tuple(map(operator.index, given)), channel_count(image)
    except TypeError:
        raise BadType(
            f"size must be integers (height, width), such as (24, 24), but is {describe(given)}."
        ) from None
    if len(sides) < 2 or sides[2:] not in ((), (channels,)) or min(sides) < 1:
        raise BadValue(
            f"size must be at least (1, 1), and (height, width) or (height, width, {channels}) for "
            f"an image of shape {image.shape}, but is {sides}."
        )
    return sides[0], sides[1]


def _refuse_tracers(name: str, value: Any) -> None:
    if any(map(is_traced, jax.tree.leaves(value))):
        raise BadType(
            f"{name} sets a shape, so it cannot be traced. Pass Python integers, and under "
            f"jax.jit bind them first: functools.partial(op, {name}=...)."
        )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise BadType(f"{name} must be True or False, but is {describe(value)}.")
    return bool(value)


def option(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise BadValue(f"{name} must be one of {listed}, but is {describe(value)}.")
    return value
