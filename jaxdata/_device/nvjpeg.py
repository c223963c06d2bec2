"""Sends canvases whose JPEGs are not decoded yet: each card decodes the rows that it will hold.

nvImageCodec writes straight into a new array of JAX's, which nothing else has seen. So the pixels
come out of JAX's pool of memory, and last as any array does.
"""

import concurrent.futures
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._device import sharding
from jaxdata._device.hosts import LocalRows, own_rows
from jaxdata._elements.columns import LazyGather
from jaxdata.io import _nvjpeg
from jaxdata.io._nvjpeg import JpegCanvases

_COMPARED = 4
# Decoders round differently, by about a level. Other pixels than the right ones differ by tens.
_MOST_MEAN_DIFFERENCE = 4

_trusted: set[Any] = set()
"""The devices whose first images were as the host's."""


def is_encoded(leaf: Any) -> bool:
    rows = own_rows(leaf)
    return isinstance(rows, LazyGather) and isinstance(rows.column, JpegCanvases)


def put(leaf: Any, layout: Any) -> jax.Array:
    """The pixels of a leaf that `is_encoded`. A `layout` of None is the default device."""
    rows = own_rows(leaf)

    def shard(device: Any, index: Any) -> jax.Array:
        index = leaf.share.local(index) if isinstance(leaf, LocalRows) else index
        return _decoded(rows.column, rows.indices[index[: rows.indices.ndim]], device)

    layout = layout or jax.sharding.make_single_device_sharding(sharding.default_device())
    wanted = layout.addressable_devices_indices_map(leaf.shape)
    # Cards work side by side. And a new thread is outside any mesh that the caller has set.
    with concurrent.futures.ThreadPoolExecutor(len(wanted)) as pool:
        shards = [*pool.map(shard, wanted, wanted.values())]
    return jax.make_array_from_single_device_arrays(leaf.shape, layout, shards)


def _decoded(canvases: JpegCanvases, rows: np.ndarray, device: Any) -> jax.Array:
    if not _nvjpeg.serves(device.platform):
        return jax.device_put(canvases[rows], device)
    flat, (_, height, width, _) = rows.ravel().tolist(), canvases.shape
    regions = {at: region for at, row in enumerate(flat) if (region := canvases.regions[row])}
    # Until the array is ready, an earlier program may still be using its memory.
    zero = jax.device_put(np.uint8(0), device)
    pixels = jnp.broadcast_to(zero, (*rows.shape, height, width, 3)).block_until_ready()
    done = []
    if regions:
        first = pixels.unsafe_buffer_pointer()
        addresses = [first + at * height * width * 3 for at in regions]
        card = None if device.platform == "cpu" else device.local_hardware_id
        made = _nvjpeg.decode([*regions.values()], addresses, width * 3, card)
        done = [at for at, succeeded in zip(regions, made, strict=True) if succeeded]
        if not done and device not in _trusted:
            warnings.warn(
                f"nvImageCodec decodes nothing on {device}, so the host does, slowly. Set "
                "PYNVIMGCODEC_VERBOSITY=2 to see why, or pass host=True.",
                stacklevel=1,
            )
    if done and device not in _trusted:
        _compare(pixels, {at: regions[at] for at in done[-_COMPARED:]})
        _trusted.add(device)
    for at in sorted(set(range(len(flat))) - set(done)):
        given = jax.device_put((np.int32(at), canvases[np.array(flat[at])]), device)
        pixels = _with_canvas(pixels, *given)
    return pixels


@functools.partial(jax.jit, donate_argnums=0)
def _with_canvas(pixels: jax.Array, at: jax.Array, canvas: jax.Array) -> jax.Array:
    rows = pixels.reshape(-1, *canvas.shape)
    return jax.lax.dynamic_update_index_in_dim(rows, canvas, at, 0).reshape(pixels.shape)


def _compare(pixels: jax.Array, regions: dict[int, _nvjpeg.Region]) -> None:
    """Reads as a program would, so that writes which came late or went astray show too."""
    places = jax.device_put(np.array([*regions], np.int32), pixels.device)
    found = jax.device_get(pixels.reshape(-1, *pixels.shape[-3:])[places])
    differences = [
        np.abs(canvas[: region.size[0], : region.size[1]].astype(int) - region.pixels()).mean()
        for canvas, region in zip(found, regions.values(), strict=True)
    ]
    if max(differences) > _MOST_MEAN_DIFFERENCE:
        raise RuntimeError(
            f"nvImageCodec's pixels on {pixels.device} differ from the host's by "
            f"{max(differences):.0f} levels on average, so they are not used. Pass host=True, or "
            "uninstall the extra nvjpeg, and please report it with your card and driver."
        )
