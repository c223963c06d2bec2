"""Resizes a window of an image inside a program, with the filters of `jaxdata.io`.

The program reads a *canvas* of one size, which holds the part of the image that the filter reaches.
Where that part lies comes as data, so images of any size share one compile. Weights are integers,
so sums are exact and every program on every device gives the same pixels.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.augment._backends import fastest, settled
from jaxdata.augment._exact import divide, unfused
from jaxdata.augment._pixels import take
from jaxdata.io._picture import Size
from jaxdata.io._resize import METHODS

# The weights of a pixel sum to 2**_BITS. Even for uint16 and Lanczos, a sum then fits an int32.
_BITS = 14
# A filter is looked up, at this many places to a pixel.
_FINENESS = 1024


class Resampling(NamedTuple):
    """All that the program knows of one view beforehand.

    The host's methods take `places` (..., 8): the `frame`, `window` and `inner` of `Layout`s.
    """

    size: Size
    step: float
    """At most how many of the image's rows, or columns, go to one of the result. At least 1."""
    method: str = "bilinear"
    fill: tuple[float, ...] | None = None
    """The padding's colour in fractions of full scale, if there may be any."""

    @property
    def margin(self) -> int:
        """How far beyond a window the filter may reach."""
        return math.ceil(METHODS[self.method][1] * self.step)

    @property
    def canvas(self) -> Size:
        height, width = (math.ceil(side * self.step) + 2 * self.margin + 1 for side in self.size)
        return height, width

    def regions(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first (row, column) that each window needs, and the one past the last."""
        frames, starts, extents = places[..., :2], places[..., 2:4], places[..., 4:6]
        stops = np.minimum(np.ceil(starts + extents) + self.margin, frames)
        return np.maximum(starts.astype(np.int64) - self.margin, 0), stops.astype(np.int64)

    def geometry(self, places: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """(..., 2, 6) float32 for `resample`.

        A canvas begins at the pixel `origins` of its image, and must cover the window's region.
        What else it holds does not matter.
        """
        frames, corners, extents, inners = np.split(places, 4, axis=-1)
        # Counted from the window's first pixel, places are precise and do not depend on the canvas.
        zeros, starts = np.divmod(corners, 1)
        parts = starts, extents / inners, inners, -zeros, frames - zeros, origins - zeros
        return np.stack(parts, axis=-1).astype(np.float32)

    def resample(self, canvas: jax.Array, geometry: jax.Array) -> jax.Array:
        """One (H, W, C) canvas of uint8 or uint16 to an image of `size`."""
        image = canvas
        # Each pass rounds and saturates, so they go in the order that the host's resizer has.
        for axis in (0, 1) if canvas.dtype == np.uint8 else (1, 0):
            taps = self._taps(axis, geometry[axis])
            if axis == 0:  # Whole rows are read faster than their pixels.
                rows = _across(image.reshape(1, len(image), -1), *taps)
                image = rows.reshape(-1, *image.shape[1:])
            elif image.dtype == np.uint8 and image.shape[2] == 3:
                image = fastest(image, *taps, single=_packed, cpu=_packed, default=_across)
            else:
                image = _across(image, *taps)
        if self.fill is None:
            return image
        rows, columns = (self._places(axis, geometry[axis, 2]) for axis in (0, 1))
        inside = ((rows >= 0) & (rows < geometry[0, 2]))[:, None, None]
        inside &= ((columns >= 0) & (columns < geometry[1, 2]))[None, :, None]
        fill = np.rint(np.multiply(self.fill, np.iinfo(image.dtype).max)).astype(image.dtype)
        return jnp.where(inside, image, fill[None, None])

    def _places(self, axis: int, inner: jax.Array) -> jax.Array:
        """Each new pixel's number, counted from the end of the padding."""
        count = self.size[axis]
        return jnp.arange(count, dtype=np.float32) - jnp.floor((count - inner) * 0.5)

    def _taps(self, axis: int, geometry: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which of the canvas's pixels make each new one, and how much: both (taps, count)."""
        start, step, inner, low, high, origin = geometry
        radius, stretch = METHODS[self.method][1], jnp.maximum(step, 1)
        new = jnp.clip(self._places(axis, inner), 0, inner - 1)
        centres = unfused(unfused(start + unfused((new + 0.5) * step)) - 0.5)[None]
        taps = np.arange(1, math.ceil(2 * radius * self.step) + 1, dtype=np.float32)
        places = jnp.floor(centres - unfused(radius * stretch)) + taps[:, None]
        distances = jnp.abs(places - centres) * unfused(divide(_FINENESS, stretch))
        weights = take(jnp.asarray(_filter(self.method)), jnp.round(distances), 0)
        weights = settled(jnp.where((places >= low) & (places < high), weights, 0))
        total = settled(_added(weights))
        shares = settled((weights * (1 << _BITS) + total // 2) // total)
        # The nearest pixel makes up for the rounding, so that an even colour stays as it is.
        nearest = places == jnp.clip(jnp.floor(centres + 0.5), low, high - 1)
        shares += jnp.where(nearest, (1 << _BITS) - _added(shares), 0)
        return settled(jnp.maximum(places - origin, 0).astype(np.int32)), settled(shares)


def _across(image: jax.Array, places: jax.Array, weights: jax.Array) -> jax.Array:
    """Resamples the second of three axes."""
    taps = zip(places, weights, strict=True)
    total = sum(take(image, at, 1).astype(np.int32) * weight[None, :, None] for at, weight in taps)
    return settled(_levels(total, image.dtype).astype(image.dtype))


def _packed(image: jax.Array, places: jax.Array, weights: jax.Array) -> jax.Array:
    """`_across` for RGB in uint8. A CPU is far faster on rows of one word for each pixel."""
    wide, shifts = image.astype(np.int32), (0, 8, 16)
    words = settled(settled(sum(wide[..., c] << shift for c, shift in enumerate(shifts))).T)
    taps = [(take(words, at, 0), w[:, None]) for at, w in zip(places, weights, strict=True)]
    totals = [sum((word >> shift & 255) * weight for word, weight in taps) for shift in shifts]
    words = sum(_levels(t, np.uint8) << shift for t, shift in zip(totals, shifts, strict=True))
    words = settled(settled(words).T)
    return settled((words[..., None] >> np.array([[shifts]], np.int32)).astype(np.uint8))


def _levels(total: Any, dtype: Any) -> jax.Array:
    return jnp.clip((total + (1 << _BITS - 1)) >> _BITS, 0, np.iinfo(dtype).max)


def _added(rows: jax.Array) -> jax.Array:
    """The sum, as one row. Unlike a reduction, it fuses with what is around it."""
    return functools.reduce(jnp.add, rows)[None]


def _filter(method: str) -> np.ndarray:
    """Its weight at each distance from 0 to its radius, where it is 0."""
    radius = METHODS[method][1]
    d = np.arange(radius * _FINENESS + 1) / _FINENESS
    cubic = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (2 - d) ** 2 * (1 - d) / 2)
    curve = {"bilinear": 1 - d, "bicubic": cubic, "lanczos": np.sinc(d) * np.sinc(d / 3)}[method]
    return np.rint(curve * (1 << _BITS)).astype(np.int32)
