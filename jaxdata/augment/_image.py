"""Takes the image out of an op's `x`, and puts results back."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._batch_check import is_batch
from jaxdata._image_fields import replaced
from jaxdata.augment._arguments import as_numbers
from jaxdata.augment._op import BadType, BadValue, describe

# An image or a dict; an op returns the same kind. `Any`, since a union would make callers cast.
Example = Any
# A random op with its other arguments bound: `step(key, x)`.
Step = Callable[[jax.Array, Example], Example]

_MOST_COLOUR_CHANNELS = 4
_MOST_USUAL_BANDS = 16
_BATCH_FIX = "Put the map before batch(), or use jax.vmap."


def get_pixels(x: Example) -> jax.Array:
    """The image of `x` in whatever shape it has, for ops that treat each value on its own."""
    if isinstance(x, tuple):
        raise BadType(
            "x must be an image or a dict, but is a tuple. Apply the op to the image alone: "
            "lambda image, label: (op(image), label)."
        )
    if isinstance(x, Mapping):
        if "image" not in x:
            raise BadValue(
                f"the dict has no field 'image', only {list(x)}. Rename the image's field, or "
                "apply the op to that field alone."
            )
        x = x["image"]
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise BadType("x must be an image or a dict, but is a key. The key comes first.")
    if isinstance(x, bytes | str) or (isinstance(x, np.ndarray) and x.dtype.kind in "OSU"):
        raise BadType(f"the image must hold pixels, but is {describe(x)}. Decode it first.")
    return jnp.asarray(as_numbers("the image", x))


def get_image(x: Example) -> jax.Array:
    """The one image of `x`, of shape (H, W, C) or (H, W)."""
    image = get_pixels(x)
    problem = layout_problem(image.shape)
    if is_batch(image.shape):
        problem = f", which is a batch. {_BATCH_FIX}"
    if problem:
        raise BadValue(
            f"expected one image of shape (height, width, channels), but got {image.shape}{problem}"
        )
    return image


def get_intensities(x: Example) -> jax.Array:
    """As `get_image`, for ops whose result a bool image could not hold."""
    image = get_image(x)
    if image.dtype == bool:
        raise BadType("the image must hold integers or floats, but is bool. Apply to_float first.")
    return image


def get_colours(x: Example) -> jax.Array:
    """As `get_intensities`, for ops that take the channels to be red, green and blue, or grey."""
    image = get_intensities(x)
    if image.shape[2:] not in ((), (1,), (3,)):
        raise BadValue(
            f"expected an RGB or a grey image, but got shape {image.shape}. Apply the op to the "
            "colour channels alone, as in image[..., :3]."
        )
    return image


def with_image(x: Example, image: jax.Array) -> Example:
    return replaced(x, {"image": image}) if isinstance(x, Mapping) else image


def layout_problem(shape: tuple[int, ...]) -> str | None:
    if len(shape) > 3:
        return f", which looks like a batch. {_BATCH_FIX}"
    if len(shape) < 2:
        return ". Reshape it first."
    if 0 in shape:
        return ", which has no pixels."
    # Multispectral images have many channels too, so only shapes unlikely for them are refused.
    height, width, channels = (*shape, 1)[:3]
    if channels <= _MOST_COLOUR_CHANNELS:
        return None
    if height != width and height <= _MOST_COLOUR_CHANNELS:
        return (
            ", which looks channels-first. Use jnp.moveaxis(image, 0, -1); or for a batch of "
            "grey images, jax.vmap."
        )
    signs = (height != width, width == channels, channels > _MOST_USUAL_BANDS)
    if sum(signs) > 1:
        return (
            f", which looks like a batch of grey images. {_BATCH_FIX} If these are the bands of "
            "one image, apply the op to a few at a time, with the same key."
        )
    return None
