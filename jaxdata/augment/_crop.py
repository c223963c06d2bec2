"""Crops."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxdata.augment import _draws
from jaxdata.augment._annotations import move
from jaxdata.augment._arguments import height_and_width
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._op import BadValue, op
from jaxdata.augment._pixels import as_rows


@op
def random_crop(key: jax.Array, x: Example, size: Sequence[int]) -> Example:
    """Cuts out a window, at any place where it fits with equal chance.

    Boxes are clipped to the window. Boxes and keypoints wholly outside it are cleared in
    "boxes_valid", "keypoints_valid" and `["objects"]["bbox_valid"]`, which are added if absent.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        size: The window's (height, width), at most (H, W). A third number must equal C.

    >>> random_crop(jax.random.key(0), jnp.zeros((32, 32, 3), jnp.uint8), (24, 24)).shape
    (24, 24, 3)
    """
    image = get_image(x)
    height, width = height_and_width(size, image)
    spare_rows, spare_columns = image.shape[0] - height, image.shape[1] - width
    if spare_rows < 0 or spare_columns < 0:
        raise BadValue(
            f"a crop of size {(height, width)} does not fit in an image of height and width "
            f"{image.shape[:2]}. Ask for a smaller size, or pad or resize the image first."
        )
    top = _draws.integer(key, "crop top", spare_rows + 1)
    left = _draws.integer(key, "crop left", spare_columns + 1)
    return _crop(x, image, top, left, height, width)


def _crop(
    x: Example, image: jax.Array, top: jax.Array, left: jax.Array, height: int, width: int
) -> Example:
    def move_points(y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (
            y * (image.shape[0] / height) - top.astype(y.dtype) / height,
            x * (image.shape[1] / width) - left.astype(x.dtype) / width,
        )

    def cut(pixels: jax.Array) -> jax.Array:
        return _window(pixels, top, left, height, width)

    return move(x, cut(image), cut, move_points, keeps_frame=False)


@functools.partial(jax.jit, static_argnames=("height", "width"))
def _window(
    pixels: jax.Array, top: jax.Array, left: jax.Array, height: int, width: int
) -> jax.Array:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    start = top, left * np.uint32(channels)
    rows = lax.dynamic_slice(as_rows(pixels), start, (height, width * channels))
    return rows.reshape(height, width, *pixels.shape[2:])
