"""jaxdata, as the manual teaches it, with no setting to choose."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdata as jd
from benchmarks.compare.job import Batch, Batches, Job
from benchmarks.compare.sides import policies
from benchmarks.compare.workloads import CACHED, CLASSES, PHOTO, ROW, TFDS_NAME
from jaxdata import Dataset, augment

# Its import is not timed. Without its decoders, the workloads with no JPEGs still run.
with contextlib.suppress(ImportError):
    import jaxdata.io

PACKAGES = ("jaxdata", "jax")
_RESIDENT = {"transfer": False, "imagenet_policy": True}
_IN_THE_CACHE: dict[str, dict[str, Any]] = {
    "jpeg_cached": {"size": (PHOTO, PHOTO)},
    "imagenet_cached": {"short_side": CACHED},
    "imagenet_policy": {"size": (CACHED, CACHED)},
}
# A baseline may be 0.1.0, which decodes in host maps.
_HAS_VERBS = hasattr(Dataset, "decode_images")

jax.devices()  # Starting the back end is counted with the imports.


def settings(job: Job) -> dict[str, dict[str, Any]]:
    return {"": {}}


def batches(job: Job) -> Batches:
    ds = dataset(job)
    with ds.as_numpy_iterator() if job.recipe == "pack" else iter(ds) as iterator:
        yield from iterator


def scanner(job: Job, step: Callable[..., Any], count: int) -> Callable[[Any], Any]:
    ds = dataset(job).take(count)
    return lambda carry: jd.scan(step, carry, ds)[0]


def dataset(job: Job, endless: bool = True) -> Dataset:
    resident = job.options.get("resident", _RESIDENT.get(job.recipe))
    if job.recipe == "imagenet_cached" and "host" in job.options:
        resident = True
    if job.recipe == "tfds":
        form = "array_record" if job.options.get("array_record") else "tfrecord"
        ds = jd.load(TFDS_NAME, "train", data_dir=job.folder / "tfds" / form, download=False)
        return ds.shuffle(seed=0).batch(job.batch).prefetch_to_device(resident=resident)
    if job.recipe == "pack":
        ds = Dataset.from_tensor_slices(job.columns["tokens"]).shuffle(seed=0)
        ds = ds.take_while(lambda _: True) if job.options.get("stream") else ds
        return ds.pack(ROW).repeat().batch(job.batch)

    ds = Dataset.from_tensor_slices(job.columns)
    if job.recipe in _IN_THE_CACHE:
        ds = _decode(ds, **_IN_THE_CACHE[job.recipe]).cache()
    ds = ds.shuffle(seed=0).repeat() if endless else ds.shuffle(seed=0)
    if job.recipe == "cifar_filtered" and job.options.get("filter", True):
        ds = ds.filter(lambda example: example["label"] != 3)
    match job.recipe:
        case "mnist":
            ds = ds.map(_to_float)
        case "cifar" | "cifar_filtered":
            ds = ds.random_map(distort, seed=1)
        case "randaugment" | "imagenet_policy":
            ds = ds.random_map(policies.BY_RECIPE[job.recipe], seed=1)
        case "jpeg":
            ds = _decode(ds, size=(PHOTO, PHOTO)).map(_scale)
        case "jpeg_cached":
            ds = ds.map(_scale)
        case "imagenet" | "imagenet_cached":
            ds = _decode_crops(ds, job.options.get("host", True))
            ds = ds.random_map(augment.random_flip_left_right, seed=2).map(_scale)
    return ds.batch(job.batch, drop_remainder=True).prefetch_to_device(job.mesh, resident=resident)


def _to_float(example: Batch) -> Batch:
    image = example["image"].astype(jnp.float32) / 255
    return {"image": image, "label": jax.nn.one_hot(example["label"], CLASSES)}


def distort(key: jax.Array, example: Batch) -> Batch:
    crop, flip, light, contrast = jax.random.split(key, 4)
    image = augment.random_crop(crop, example["image"], (24, 24))
    image = augment.random_flip_left_right(flip, image).astype(jnp.float32)
    image = augment.random_brightness(light, image, 63)
    image = augment.random_contrast(contrast, image, 0.2, 1.8)
    image = augment.per_image_standardization(image)
    return {"image": image, "label": jax.nn.one_hot(example["label"], CLASSES)}


def _decode(ds: Dataset, **fit: Any) -> Dataset:
    if _HAS_VERBS:
        return ds.decode_images(**fit)

    def decode(example: Batch) -> Batch:
        if "size" in fit:
            return jd.io.decode_image(example, **fit)
        example = jd.io.decode_image(example)
        frame = np.array(example["image"].shape[:2])
        return jd.io.decode_image(example, (frame * fit["short_side"] // frame.min()).tolist())

    return ds.map(decode, host=True)


def _decode_crops(ds: Dataset, host: bool) -> Dataset:
    if _HAS_VERBS:
        return ds.decode_random_crops((PHOTO, PHOTO), seed=1, host=host)
    crop = partial(jd.io.decode_random_resized_crop, size=(PHOTO, PHOTO))
    return ds.random_map(crop, seed=1, host=True)


def _scale(example: Batch) -> Batch:
    return example | {"image": example["image"].astype(jnp.float32) / 127.5 - 1}
