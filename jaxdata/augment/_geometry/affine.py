"""Rotation, translation, scale and shear."""

import jax
from jax.typing import ArrayLike

from jaxdata.augment._arguments import Fill, Mode, Numbers, WarpMethod
from jaxdata.augment._geometry.motion import apply_given, apply_random
from jaxdata.augment._geometry.warp import canvas
from jaxdata.augment._image import Example
from jaxdata.augment._op import op


@op
def affine(
    x: Example,
    degrees: ArrayLike = 0,
    offset: Numbers = (0, 0),
    scale: ArrayLike = 1,
    shear: Numbers = (0, 0),
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Shears, scales and rotates about the centre, then translates, in one resampling.

    The size is kept, and there is no antialiasing. A box becomes the upright hull of what is left
    of it in the frame, so it is loose around a round object.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        degrees: The angle, counter-clockwise. (torchvision's `affine` turns the other way.)
        offset: How far to move (down, right), as fractions of the height and the width.
        scale: Above 0; more than 1 enlarges.
        shear: The angles (y, x) of `shear`.
        method: "bilinear" or "nearest". A mask is always sampled nearest.
        mode, fill, mask_fill: What lies beyond the edge, as in `pad`.

    >>> import jax.numpy as jnp
    >>> affine(jnp.array([[1, 2], [3, 4]]), degrees=180, offset=(0, 0.5)).tolist()
    [[0, 4], [0, 2]]
    """
    return apply_given(canvas(x, method, mode, fill, mask_fill), degrees, offset, scale, shear)


@op
def random_affine(
    key: jax.Array,
    x: Example,
    max_degrees: ArrayLike = 0,
    max_offset: Numbers = 0,
    scale: Numbers = (1, 1),
    max_shear: Numbers = 0,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `affine` with each amount drawn evenly and independently.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        max_degrees: The largest angle, either way.
        max_offset: The largest move either way, as a fraction: one number, or (y, x).
        scale: The range (lower, upper) of the scale.
        max_shear: The largest angle of shear either way: one number, or (y, x).
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> random_affine(jax.random.key(0), jnp.ones((1, 4)), scale=(2, 3)).round(3).tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    return apply_random(key, "affine", source, max_degrees, max_offset, scale, max_shear)


@op
def rotate(
    x: Example,
    degrees: ArrayLike,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Rotates about the centre, keeping the size.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        degrees: The angle, counter-clockwise.
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> rotate(jnp.array([[1, 2], [3, 4]]), 90).tolist()
    [[2, 4], [1, 3]]
    """
    return apply_given(canvas(x, method, mode, fill, mask_fill), degrees=degrees)


@op
def random_rotate(
    key: jax.Array,
    x: Example,
    max_degrees: ArrayLike,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `rotate` with an angle drawn evenly from `-max_degrees` to `max_degrees`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        max_degrees: A scalar, 0 or more.
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> int(random_rotate(jax.random.key(0), jnp.arange(9).reshape(3, 3), 180)[1, 1])
    4
    """
    source = canvas(x, method, mode, fill, mask_fill)
    return apply_random(key, "rotate", source, max_degrees=max_degrees)


@op
def translate(
    x: Example,
    offset: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Moves the picture within its frame.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        offset: How far (down, right), as fractions of the height and the width.
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> translate(jnp.array([[1, 2, 3, 4]]), (0, 0.25)).tolist()
    [[0, 1, 2, 3]]
    """
    return apply_given(canvas(x, method, mode, fill, mask_fill), offset=offset)


@op
def random_translate(
    key: jax.Array,
    x: Example,
    max_offset: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `translate` with an offset drawn evenly. For whole pixels, pad in `random_crop`.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        max_offset: The largest move either way, as a fraction: one number, or (y, x).
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> random_translate(jax.random.key(0), jnp.array([[1, 1]]), 0.3, mode="edge").tolist()
    [[1, 1]]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    return apply_random(key, "translate", source, max_offset=max_offset)


@op
def shear(
    x: Example,
    degrees: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Slants the picture about its centre: along x, and then along y.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        degrees: Angles (y, x) between -90 and 90. A positive x slides the top to the right, and a
            positive y slides the left side down.
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> shear(jnp.array([[0, 1, 0], [0, 2, 0], [0, 3, 0]]), (0, 45)).tolist()
    [[0, 0, 1], [0, 2, 0], [3, 0, 0]]
    """
    return apply_given(canvas(x, method, mode, fill, mask_fill), shear=degrees, name="degrees")


@op
def random_shear(
    key: jax.Array,
    x: Example,
    max_degrees: Numbers,
    *,
    method: WarpMethod = "bilinear",
    mode: Mode = "constant",
    fill: Fill = 0,
    mask_fill: float = 0,
) -> Example:
    """Applies `shear` with each angle drawn evenly.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        max_degrees: The largest angle either way, below 90: one number, or (y, x).
        method, mode, fill, mask_fill: As in `affine`.

    >>> import jax.numpy as jnp
    >>> random_shear(jax.random.key(0), jnp.arange(9).reshape(3, 3), (0, 30))[1].tolist()
    [3, 4, 5]
    """
    source = canvas(x, method, mode, fill, mask_fill)
    return apply_random(key, "shear", source, max_shear=max_degrees, name="max_degrees")
