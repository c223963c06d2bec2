"""Boxes as polygons, for geometry that does not keep them upright."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment._pixels import quotient


@functools.partial(jax.jit, static_argnames="count")
def trace_outline(boxes: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The y and x of `count` points on each side of boxes (..., 4), in order round each box."""
    rising, shape = np.arange(count) / count, (1,) * (boxes.ndim - 1) + (-1,)
    down = np.concatenate([np.zeros(count), rising, np.ones(count), 1 - rising])

    def between(low: jax.Array, high: jax.Array, steps: np.ndarray) -> jax.Array:
        steps = steps.astype(boxes.dtype).reshape(shape)
        return low * (1 - steps) + high * steps

    top, left, bottom, right = jnp.split(boxes, 4, axis=-1)
    return between(top, bottom, down), between(left, right, np.roll(down, -count))


@jax.jit
def visible_hull(y: jax.Array, x: jax.Array) -> jax.Array:
    """The upright hull (..., 4) of the part of each polygon (..., P) that lies from 0 to 1.

    Clipping the hull of the whole polygon would be too loose, and would keep a tilted box that has
    passed a corner of the frame. A polygon with no part in the frame gives zeros.
    """
    start = jnp.stack([y, x])
    step = jnp.roll(start, -1, axis=-1) - start
    # Each side is in the frame from `enter` to `leave`, as fractions of its length.
    level = jnp.abs(step) < 1e-12
    to_zero, to_one = quotient(-start, step), quotient(1 - start, step)
    enter = jnp.where(level, 0, jnp.clip(jnp.minimum(to_zero, to_one), 0, 2)).max(0)
    leave = jnp.where(level, 1, jnp.clip(jnp.maximum(to_zero, to_one), -1, 1)).min(0)
    seen = (enter <= leave) & ~(level & ((start < 0) | (start > 1))).any(0)
    ends = start + enter[None] * step, start + leave[None] * step
    low = jnp.where(seen[None], jnp.minimum(*ends), 2).min(-1)
    high = jnp.where(seen[None], jnp.maximum(*ends), -1).max(-1)

    # A corner of the frame is in the polygon if a ray from it to the right crosses an odd number
    # of sides.
    for corner in np.ndindex(2, 2):
        beyond = y > corner[0]
        crossing = x + (to_one if corner[0] else to_zero)[0] * step[1]
        crosses = (beyond != jnp.roll(beyond, -1, axis=-1)) & (crossing > corner[1])
        covered = (crosses.sum(-1) % 2 == 1)[None]
        point = np.array(corner, y.dtype).reshape(2, *[1] * (y.ndim - 1))
        low = jnp.where(covered, jnp.minimum(low, point), low)
        high = jnp.where(covered, jnp.maximum(high, point), high)
    hull = jnp.stack([*low, *high], axis=-1)
    return jnp.where((low[0] < 2)[..., None], hull, 0)
