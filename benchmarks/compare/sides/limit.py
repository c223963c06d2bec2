"""The part of each recipe that no loader can leave out, done as fast as we know how."""

import collections
import functools
import itertools
import pathlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.compare.job import Batches, Job, on_threads
from benchmarks.compare.sides import photographs
from benchmarks.compare.workloads import CLASSES, PHOTO

PACKAGES = ("jax", "simplejpeg")

_BYTES_IN_A_CALL = 2**20
"""Small batches are made several at a time, so that Python's part is negligible."""


def settings(job: Job) -> dict[str, dict[str, Any]]:
    if job.recipe in ("jpeg", "imagenet", "transfer") or job.workload.consumer == "training":
        return {"": {}}
    return {"JAX": {}} if job.gpu or job.mesh else {"NumPy": {"numpy": True}, "JAX": {}}


def batches(job: Job, numpy: bool = False) -> Batches:
    images, split = job.columns["image"], job.sharding("data")
    if job.workload.consumer == "training":
        shape, label = (job.batch, 24, 24, 3), job.columns["label"][: job.batch]
        if job.workload.data == "photos":
            shape = (job.batch, PHOTO, PHOTO, 3)
        else:
            label = jax.nn.one_hot(label, CLASSES)
        image = np.random.default_rng(0).standard_normal(shape, np.float32)
        yield from itertools.repeat(jax.device_put({"image": image, "label": label}, split))
    elif job.recipe == "transfer":
        for part in itertools.cycle(np.split(images, job.length // job.batch)):
            yield {"image": jax.device_put(part, split, may_alias=False)}
    elif job.recipe in ("jpeg", "imagenet"):
        yield from _decode(job)
    else:
        images = photographs.images_in_memory(job)
        count = min(16, max(1, _BYTES_IN_A_CALL // (job.batch * images[0].nbytes)))
        order = (rows.reshape(count, -1) for rows in job.indices(count * job.batch))
        for parts in _with_numpy(images, order) if numpy else _with_jax(job, images, order):
            yield from ({"image": part} for part in parts)


def _with_jax(job: Job, images: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[Any]:
    shape = images.shape[1:]
    resident = jax.device_put(images.reshape(len(images), -1), job.sharding())

    @functools.partial(
        jax.jit, donate_argnums=2, keep_unused=True, out_shardings=job.sharding("data")
    )
    def make(data: jax.Array, rows: jax.Array, _spent: Any) -> list[jax.Array]:
        return [data[part].reshape(-1, *shape).astype(jnp.float32) for part in rows]

    # On one CPU a spent batch is written over, since fresh pages can cost more than the work.
    ahead = collections.deque(make(resident, next(order), None) for _ in range(2))
    for rows in order:
        yield (ready := ahead.popleft())
        ahead.append(make(resident, rows, None if job.gpu or job.mesh else ready))


def _with_numpy(images: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[Any]:
    own = threading.local()

    def make(rows: np.ndarray) -> np.ndarray:
        if not hasattr(own, "floats"):
            own.bytes = images[rows]
            own.floats = np.empty(own.bytes.shape, np.float32)
        np.copyto(own.floats, images.take(rows, 0, own.bytes, "clip"))
        return own.floats

    return on_threads(make, order)


def _decode(job: Job) -> Batches:
    import simplejpeg

    files = [*map(functools.cache(lambda x: pathlib.Path(x).read_bytes()), job.columns["image"])]

    def decode(rows: np.ndarray) -> np.ndarray:
        for row in rows:
            height, width, *_ = simplejpeg.decode_jpeg_header(files[row])
            # Other scales than these have no SIMD code, and are slower than the full size.
            ratio = next((r for r in (8, 4, 2) if min(height, width) >= r * PHOTO), 1)
            simplejpeg.decode_jpeg(files[row], min_height=height // ratio, min_width=width // ratio)
        return rows

    pieces = on_threads(decode, job.indices(photographs.PIECE))
    while True:
        yield {"label": np.concatenate([*itertools.islice(pieces, job.batch // photographs.PIECE)])}
