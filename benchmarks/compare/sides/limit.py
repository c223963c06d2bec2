"""The part of each recipe that no loader can leave out, done as fast as we know how."""

import collections
import concurrent.futures
import functools
import itertools
import pathlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.compare.job import CORES, Batch, Batches, Job
from benchmarks.compare.sides import photographs
from benchmarks.compare.workloads import CLASSES, PHOTO

PACKAGES = ("jax", "simplejpeg")

_BYTES_IN_A_CALL = 2**20
"""Small batches are made several at a time, so that Python's part is negligible."""


def settings(job: Job) -> dict[str, dict[str, Any]]:
    if job.recipe in ("jpeg", "imagenet", "transfer") or job.workload.consumer == "training":
        return {"": {}}
    return {"JAX": {}} if job.gpu else {"NumPy": {"numpy": True}, "JAX": {}}


def batches(job: Job, numpy: bool = False) -> Batches:
    images = job.columns["image"]
    if job.workload.consumer == "training":
        image = np.random.default_rng(0).standard_normal((job.batch, 24, 24, 3), np.float32)
        label = jax.nn.one_hot(job.columns["label"][: job.batch], CLASSES)
        yield from itertools.repeat(jax.device_put({"image": image, "label": label}))
    elif job.recipe == "transfer":
        for part in itertools.cycle(np.split(images, job.length // job.batch)):
            yield {"image": jax.device_put(part, may_alias=False)}
    elif job.recipe in ("jpeg", "imagenet"):
        yield from _decode(job)
    else:
        if job.recipe == "jpeg_cached":
            images = np.stack([photographs.decode(path) for path in images])
        count = min(16, max(1, _BYTES_IN_A_CALL // (job.batch * images[0].nbytes)))
        order = (rows.reshape(count, -1) for rows in job.indices(count * job.batch))
        for parts in (_with_numpy if numpy else _with_jax)(images, order):
            yield from ({"image": part} for part in parts)


def _with_jax(images: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[Any]:
    resident = jax.device_put(images)

    @functools.partial(jax.jit, donate_argnums=2, keep_unused=True)
    def make(data: jax.Array, rows: jax.Array, _spent: Any) -> list[jax.Array]:
        return [data[part].astype(jnp.float32) for part in rows]

    # A spent batch is written over, since fresh pages can cost more than the work.
    ahead = collections.deque(make(resident, next(order), None) for _ in range(2))
    for rows in order:
        yield (ready := ahead.popleft())
        ahead.append(make(resident, rows, ready))


def _with_numpy(images: np.ndarray, order: Iterator[np.ndarray]) -> Iterator[Any]:
    own = threading.local()

    def make(rows: np.ndarray) -> np.ndarray:
        if not hasattr(own, "floats"):
            own.bytes = images[rows]
            own.floats = np.empty(own.bytes.shape, np.float32)
        np.copyto(own.floats, images.take(rows, 0, own.bytes, "clip"))
        return own.floats

    return _on_threads(make, order)


def _decode(job: Job) -> Batches:
    import simplejpeg

    files = [pathlib.Path(path).read_bytes() for path in job.columns["image"]]

    def decode(rows: np.ndarray) -> Batch:
        for row in rows:
            height, width, *_ = simplejpeg.decode_jpeg_header(files[row])
            # Other scales than these have no SIMD code, and are slower than the full size.
            ratio = next((r for r in (8, 4, 2) if min(height, width) >= r * PHOTO), 1)
            simplejpeg.decode_jpeg(files[row], min_height=height // ratio, min_width=width // ratio)
        return {"label": rows}

    return _on_threads(decode, job.indices())


def _on_threads(fn: Callable[[np.ndarray], Any], order: Iterator[np.ndarray]) -> Iterator[Any]:
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        pending = collections.deque(pool.submit(fn, next(order)) for _ in range(2 * CORES))
        for rows in order:
            pending.append(pool.submit(fn, rows))
            yield pending.popleft().result()
