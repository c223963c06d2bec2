"""Mirror images."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdata.augment import _draws
from jaxdata.augment._annotations import move
from jaxdata.augment._forms import fastest
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._op import op


@op
def flip_left_right(x: Example) -> Example:
    """Reverses the columns. Keypoints need the `flip_pairs` of `with_fields`, as in any mirror.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> flip_left_right(jnp.array([[1, 2], [3, 4]])).tolist()
    [[2, 1], [4, 3]]
    """
    return flip(x, 1, True)


@op
def flip_up_down(x: Example) -> Example:
    """Reverses the rows.

    Args:
        x: An (H, W, C) or (H, W) image of any dtype, or a dict with one under "image".

    >>> flip_up_down(jnp.array([[1, 2], [3, 4]])).tolist()
    [[3, 4], [1, 2]]
    """
    return flip(x, 0, True)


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
    return flip(x, 1, _draws.coin(key, "flip left right"))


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
    return flip(x, 0, _draws.coin(key, "flip up down"))


def flip(x: Example, axis: int, chosen: jax.Array | bool, in_a_turn: bool = False) -> Example:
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
