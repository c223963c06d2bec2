"""Flips, quarter turns and transposition."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdata.augment import _random
from jaxdata.augment._arguments import traced_or_whole
from jaxdata.augment._backends import fastest
from jaxdata.augment._geometry.annotations import move
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._op import BadValue, op


@op
def flip_left_right(x: Example) -> Example:
    """Reverses the columns. Keypoints need the `flip_pairs` of `with_fields`, as in any mirror.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> flip_left_right(jnp.array([[1, 2], [3, 4]])).tolist()
    [[2, 1], [4, 3]]
    """
    return _flip(x, 1, True)


@op
def flip_up_down(x: Example) -> Example:
    """Reverses the rows.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> flip_up_down(jnp.array([[1, 2], [3, 4]])).tolist()
    [[3, 4], [1, 2]]
    """
    return _flip(x, 0, True)


@op
def random_flip_left_right(key: jax.Array, x: Example) -> Example:
    """Applies `flip_left_right` half the time.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> random_flip_left_right(jax.random.key(0), jnp.array([[1, 2]])).tolist() in (
    ...     [[1, 2]], [[2, 1]])
    True
    """
    return _flip(x, 1, _random.coin(key, "flip left right"))


@op
def random_flip_up_down(key: jax.Array, x: Example) -> Example:
    """Applies `flip_up_down` half the time.

    Args:
        key: One JAX key.
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> random_flip_up_down(jax.random.key(0), jnp.array([[1], [2]])).tolist() in (
    ...     [[1], [2]], [[2], [1]])
    True
    """
    return _flip(x, 0, _random.coin(key, "flip up down"))


@op
def rot90(x: Example, k: int | jax.Array = 1) -> Example:
    """Turns counter-clockwise by `k` quarter turns.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".
        k: Any integer. It may be traced if the image is square.

    >>> rot90(jnp.array([[1, 2], [3, 4]])).tolist()
    [[2, 4], [1, 3]]
    """
    return _turn(x, traced_or_whole("k", k) % 4)


@op
def random_rot90(key: jax.Array, x: Example) -> Example:
    """Applies 0, 1, 2 or 3 quarter turns with equal chance.

    Args:
        key: One JAX key.
        x: A square image of any dtype, or a dict with one under "image".

    >>> int(random_rot90(jax.random.key(0), jnp.array([[1, 2], [3, 4]])).trace())
    5
    """
    return _turn(x, _random.integer(key, "quarter turns", 4))


@op
def transpose(x: Example) -> Example:
    """Swaps rows and columns.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> transpose(jnp.array([[1, 2]])).tolist()
    [[1], [2]]
    """
    return _transpose(x, True)


@op
def random_transpose(key: jax.Array, x: Example) -> Example:
    """Applies `transpose` half the time.

    Args:
        key: One JAX key.
        x: A square image of any dtype, or a dict with one under "image".

    >>> random_transpose(jax.random.key(0), jnp.array([[1, 2], [3, 4]])).diagonal().tolist()
    [1, 4]
    """
    return _transpose(x, _random.coin(key, "transpose"))


def _flip(x: Example, axis: int, chosen: jax.Array | bool, in_a_turn: bool = False) -> Example:
    def move_points(y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (y, jnp.where(chosen, 1 - x, x)) if axis else (jnp.where(chosen, 1 - y, y), x)

    def mirror(pixels: jax.Array, _: object) -> jax.Array:
        if isinstance(chosen, bool):
            return jnp.flip(pixels, axis) if chosen else pixels
        return _reverse_if(chosen, pixels, axis)

    mirrored = False if in_a_turn else chosen
    return move(x, get_image(x), mirror, move_points, keeps_frame=True, mirrored=mirrored)


@functools.partial(jax.jit, static_argnames="axis")
def _reverse_if(chosen: jax.Array, pixels: jax.Array, axis: int) -> jax.Array:
    """`where(chosen, flip(pixels, axis), pixels)`, in the form that is fast where it runs.

    One image at a time, a branch is fastest. A batch needs a select, but XLA:CPU may fuse that with
    a crop before it and arithmetic after it into a loop ten times slower, so a CPU gets a gather.
    """

    def select(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
        return jnp.where(chosen, jnp.flip(pixels, axis), pixels)

    def gather(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
        order = jnp.arange(pixels.shape[axis], dtype=jnp.uint32)
        return jnp.take(pixels, jnp.where(chosen, order[::-1], order), axis, mode="clip")

    def branch(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
        return lax.cond(chosen, lambda: jnp.flip(pixels, axis), lambda: pixels)

    return fastest(chosen, pixels, single=branch, cpu=gather, default=select)


def _turn(x: Example, k: int | jax.Array) -> Example:
    # Flipping first keeps a result with few rows from being checked as a new input.
    x = _flip(_flip(x, 0, k >= 2, in_a_turn=True), 1, (k == 1) | (k == 2), in_a_turn=True)
    return _transpose(x, k % 2 == 1, in_a_turn=True)


def _transpose(x: Example, chosen: jax.Array | bool, in_a_turn: bool = False) -> Example:
    image = get_image(x)
    if not isinstance(chosen, bool) and image.shape[0] != image.shape[1]:
        raise BadValue(
            f"the image must be square, since the result's shape cannot depend on a draw or a "
            f"traced value, but its height and width are {image.shape[:2]}. Crop or pad it first, "
            "or use flips."
        )

    def swap(pixels: jax.Array, _: object) -> jax.Array:
        if isinstance(chosen, bool):
            return pixels.swapaxes(0, 1) if chosen else pixels
        return _swap_if(chosen, pixels)

    def move_points(y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(chosen, x, y), jnp.where(chosen, y, x)

    mirrored = False if in_a_turn else chosen
    return move(x, image, swap, move_points, keeps_frame=True, mirrored=mirrored)


@jax.jit
def _swap_if(chosen: jax.Array, pixels: jax.Array) -> jax.Array:
    return lax.cond(chosen, functools.partial(jnp.swapaxes, axis1=0, axis2=1), lambda p: p, pixels)
