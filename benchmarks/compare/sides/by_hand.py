"""What an expert writes in place of a loader: the data on the device, and for each step one
jitted gather and vmapped function. Files are decoded by a pool of threads, with Pillow."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.compare.job import Batch, Batches, Job, on_threads
from benchmarks.compare.sides import photographs, policies
from benchmarks.compare.workloads import CLASSES

PACKAGES = ("jax",)

jax.devices()  # Starting the back end is counted with the imports.


def settings(job: Job) -> dict[str, dict[str, Any]]:
    return {"": {}}


def batches(job: Job) -> Batches:
    if job.recipe == "imagenet":
        yield from _from_files(job)
    resident = _resident(job)
    make = jax.jit(partial(_make, job), out_shardings=job.sharding("data"))
    for step, rows in enumerate(job.indices()):
        yield make(resident, rows, np.int32(step))


def scanner(job: Job, step: Callable[..., Any], count: int) -> Callable[[Any], Any]:
    resident, order = _resident(job), job.indices()

    @jax.jit
    def loop(carry: Any, resident: Batch, rows: jax.Array) -> Any:
        def body(carry: Any, x: Any) -> Any:
            return step(carry, _make(job, resident, *x))

        return jax.lax.scan(body, carry, (rows, jnp.arange(count)))[0]

    def draw() -> np.ndarray:
        return np.stack([*itertools.islice(order, count)])

    def scan(carry: Any) -> Any:
        nonlocal rows
        carry, rows = loop(carry, resident, rows), draw()  # It draws while the device runs.
        return carry

    rows = draw()
    return scan


def _resident(job: Job) -> Batch:
    columns = job.columns | {"image": photographs.images_in_memory(job)}
    return jax.device_put(columns, job.sharding())


def _make(job: Job, resident: Batch, rows: jax.Array, step: jax.Array) -> Batch:
    keys = jax.random.split(jax.random.fold_in(jax.random.key(1), step), job.batch)
    if job.mesh:
        rows, keys = jax.lax.with_sharding_constraint((rows, keys), job.sharding("data"))
    batch = {name: column[rows] for name, column in resident.items()}
    if job.recipe in policies.BY_RECIPE:
        return jax.vmap(policies.BY_RECIPE[job.recipe])(keys, batch)
    if job.recipe == "jpeg_cached":
        return _scale(batch)
    image = batch["image"]
    image = image / jnp.float32(255) if job.recipe == "mnist" else jax.vmap(_distort)(keys, image)
    return {"image": image, "label": jax.nn.one_hot(batch["label"], CLASSES)}


def _distort(key: jax.Array, image: jax.Array) -> jax.Array:
    top, left, flip, light, contrast = jax.random.uniform(key, (5,))
    corner = (top * 9).astype(jnp.int32), (left * 9).astype(jnp.int32), 0
    image = jax.lax.dynamic_slice(image, corner, (24, 24, 3))
    image = jnp.where(flip < 0.5, image[:, ::-1], image) + (light * 126 - 63)
    mean = image.mean((0, 1))
    image = (image - mean) * (0.2 + 1.6 * contrast) + mean
    return (image - image.mean()) / jnp.maximum(image.std(), image.size**-0.5)


@jax.jit
def _scale(batch: Batch) -> Batch:
    return batch | {"image": batch["image"].astype(jnp.float32) / 127.5 - 1}


def _from_files(job: Job) -> Batches:
    def decode(piece: tuple[int, np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        rng, rows = np.random.default_rng(piece[0]), piece[1]
        images = [photographs.decode(job.columns["image"][row], rng) for row in rows]
        return images, job.columns["label"][rows]

    pieces = on_threads(decode, enumerate(job.indices(photographs.PIECE)))
    while True:
        images, labels = zip(*itertools.islice(pieces, job.batch // photographs.PIECE), strict=True)
        batch = {"image": np.stack([*itertools.chain(*images)]), "label": np.concatenate(labels)}
        yield _scale(jax.device_put(batch, job.sharding("data")))
