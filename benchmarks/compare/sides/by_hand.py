"""What an expert writes in place of a loader: the data on the device, and for each step one
jitted gather and vmapped function, with dm_pix's ops."""

from typing import Any

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.compare.job import Batch, Batches, Job
from benchmarks.compare.sides import photographs
from benchmarks.compare.workloads import CLASSES

PACKAGES = ("jax", "dm-pix")

jax.devices()  # Starting the back end is counted with the imports.


def settings(job: Job) -> dict[str, dict[str, Any]]:
    return {"": {}}


def batches(job: Job) -> Batches:
    columns = job.columns
    if job.recipe == "jpeg_cached":
        columns = columns | {"image": np.stack([photographs.decode(p) for p in columns["image"]])}
    resident = jax.device_put(columns)

    @jax.jit
    def make(resident: Batch, rows: jax.Array, step: jax.Array) -> Batch:
        image, label = resident["image"][rows], resident["label"][rows]
        if job.recipe == "jpeg_cached":
            return {"image": image.astype(jnp.float32) / 127.5 - 1, "label": label}
        if job.recipe == "mnist":
            image = image.astype(jnp.float32) / 255
        else:
            keys = jax.random.split(jax.random.fold_in(jax.random.key(1), step), job.batch)
            image = jax.vmap(_distort)(keys, image)
        return {"image": image, "label": jax.nn.one_hot(label, CLASSES)}

    for step, rows in enumerate(job.indices()):
        yield make(resident, rows, np.int32(step))


def _distort(key: jax.Array, image: jax.Array) -> jax.Array:
    crop, flip, light, contrast = jax.random.split(key, 4)
    image = dm_pix.random_crop(crop, image, (24, 24, 3))
    image = dm_pix.random_flip_left_right(flip, image).astype(jnp.float32)
    image = dm_pix.random_brightness(light, image, 63)
    image = dm_pix.random_contrast(contrast, image, 0.2, 1.8)
    return (image - image.mean()) / jnp.maximum(image.std(), image.size**-0.5)
