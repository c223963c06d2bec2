"""Quarter turns and transposition."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxdata.augment import _draws
from jaxdata.augment._annotations import move
from jaxdata.augment._flip import flip
from jaxdata.augment._image import Example, get_image
from jaxdata.augment._op import BadValue, op
from jaxdata.augment._static import traced_or_whole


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
    return _turn(x, _draws.integer(key, "quarter turns", 4))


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
    return _transpose(x, _draws.coin(key, "transpose"))


def _turn(x: Example, k: int | jax.Array) -> Example:
    # Flipping first keeps a result with few rows from being checked as a new input.
    x = flip(flip(x, 0, k >= 2, in_a_turn=True), 1, (k == 1) | (k == 2), in_a_turn=True)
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
