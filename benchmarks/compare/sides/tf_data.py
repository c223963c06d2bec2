"""tf.data: ordinary, and vectorised by hand, which batches indices and augments whole batches."""

import sys
from functools import partial
from typing import Any

from benchmarks.compare.job import CORES, Batch, Batches, Job
from benchmarks.compare.workloads import CACHED, CLASSES, PHOTO

# TensorFlow imports JAX if it can, which would count against its memory. Training has it already.
sys.modules.setdefault("jax", None)  # type: ignore[arg-type]
import tensorflow as tf  # noqa: E402

PACKAGES = ("tensorflow", "tensorflow-cpu")

tf.config.set_visible_devices([], "GPU")
tf.constant(0)  # Starting the runtime is counted with the imports.


def settings(job: Job) -> dict[str, dict[str, Any]]:
    if job.workload.data != "photos":
        calls = {"autotuned": tf.data.AUTOTUNE, f"{CORES} calls": CORES, "a serial map": None}
        return {name: {"calls": number} for name, number in calls.items()}
    if _cached(job):
        return {"caching bytes": {}}  # Floats can win a short trial, but are no faster after it.
    part = "the window" if job.recipe.startswith("imagenet") else "the whole"
    return {f"decoding {part}": {}, f"decoding {part}, scaled": {"scaled": True}}


def batches(job: Job, calls: int | None = tf.data.AUTOTUNE, scaled: bool = False) -> Batches:
    def mapped(ds: tf.data.Dataset, fn: Any) -> tf.data.Dataset:
        return ds.map(fn, calls, deterministic=False) if calls else ds.map(fn)

    def shuffled(ds: tf.data.Dataset) -> tf.data.Dataset:
        return ds.shuffle(job.length, seed=0).repeat()

    if job.options.get("vectorised"):
        columns = {name: tf.constant(column) for name, column in job.columns.items()}
        whole = _to_float if job.recipe == "mnist" else _distort_batch
        ds = shuffled(tf.data.Dataset.range(job.length)).batch(job.batch, drop_remainder=True)
        ds = mapped(ds, lambda rows: whole({k: tf.gather(v, rows) for k, v in columns.items()}))
    else:
        ds = tf.data.Dataset.from_tensor_slices(job.columns)
        if job.workload.data != "photos":
            ds = mapped(shuffled(ds), _to_float if job.recipe == "mnist" else _distort)
        else:
            window, exact = job.recipe.startswith("imagenet"), job.options.get("exact", False)
            decode = partial(_decode, window=window, scaled=scaled, exact=exact)
            if _cached(job) and window:
                ds = mapped(shuffled(mapped(ds, _shrink).cache()), lambda x: _scale(_crop(x)))
            elif _cached(job):
                ds = mapped(shuffled(mapped(ds, lambda x: _to_bytes(decode(x))).cache()), _scale)
            else:
                ds = mapped(shuffled(ds), lambda x: _scale(decode(x)))
        ds = ds.batch(job.batch, drop_remainder=True)
    yield from ds.prefetch(tf.data.AUTOTUNE)


def _cached(job: Job) -> bool:
    return job.recipe.endswith("_cached") and job.options.get("cache", True)


def _to_float(example: Batch) -> Batch:
    image = tf.cast(example["image"], tf.float32) / 255
    return {"image": image, "label": tf.one_hot(example["label"], CLASSES)}


def _distort(example: Batch) -> Batch:
    image = tf.image.random_crop(example["image"], (24, 24, 3))
    image = tf.cast(tf.image.random_flip_left_right(image), tf.float32)
    image = tf.image.random_contrast(tf.image.random_brightness(image, 63), 0.2, 1.8)
    image = tf.image.per_image_standardization(image)
    return {"image": image, "label": tf.one_hot(example["label"], CLASSES)}


def _distort_batch(batch: Batch) -> Batch:
    """Each example has its own draws, as in `_distort`."""
    size = batch["image"].shape[0]
    top, left = tf.unstack(tf.cast(tf.random.uniform((2, size), 0, 9, tf.int32), tf.float32))
    flip = tf.cast(tf.random.uniform((size,)) < 0.5, tf.float32)
    # One op crops, flips and casts: a box whose sides are swapped is mirrored.
    boxes = tf.stack([top, left + 23 * flip, top + 23, left + 23 * (1 - flip)], 1) / 31
    image = tf.image.crop_and_resize(batch["image"], boxes, tf.range(size), (24, 24), "nearest")
    # Rows are flat, since TensorFlow broadcasts and reduces slowly over three channels.
    image = tf.reshape(image, (size, -1)) + tf.random.uniform((size, 1), -63, 63)
    channel = tf.tile(tf.eye(3), (24 * 24, 1))
    factor = tf.random.uniform((size, 1), 0.2, 1.8)
    shift = tf.matmul(image, channel) / (24 * 24) * (1 - factor)
    image = image * factor + tf.matmul(shift, channel, transpose_b=True)
    image -= tf.reduce_mean(image, 1, keepdims=True)
    deviation = tf.sqrt(tf.reduce_mean(tf.square(image), 1, keepdims=True))
    image *= 1 / tf.maximum(deviation, (24 * 24 * 3) ** -0.5)
    image = tf.reshape(image, (size, 24, 24, 3))
    return {"image": image, "label": tf.one_hot(batch["label"], CLASSES)}


def _decode(example: Batch, window: bool, scaled: bool, exact: bool) -> Batch:
    data, dct = tf.io.read_file(example["image"]), "INTEGER_ACCURATE" if exact else ""
    if window:
        start, extent = _window(tf.image.extract_jpeg_shape(data))
        box = tf.concat([start[:2], extent[:2]], 0)

    def at(ratio: int) -> tf.Tensor:
        if window:
            return tf.image.decode_and_crop_jpeg(data, box // ratio, 3, ratio=ratio, dct_method=dct)
        return tf.io.decode_jpeg(data, 3, ratio=ratio, dct_method=dct)

    if scaled:
        side = tf.reduce_min((extent if window else tf.image.extract_jpeg_shape(data))[:2])
        halvings = tf.reduce_sum(tf.cast(side >= [2 * PHOTO, 4 * PHOTO, 8 * PHOTO], tf.int32))
        image = tf.switch_case(halvings, [partial(at, ratio) for ratio in (1, 2, 4, 8)])
    else:
        image = at(1)
    image = tf.image.resize(image, (PHOTO, PHOTO), antialias=exact)
    if window:
        image = tf.image.random_flip_left_right(image)
    return {"image": image, "label": example["label"]}


def _window(shape: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The start and the extent along three axes."""
    return tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        min_object_covered=0.0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )[:2]


def _shrink(example: Batch) -> Batch:
    image = tf.io.decode_jpeg(tf.io.read_file(example["image"]), 3)
    frame = tf.shape(image)[:2]
    image = tf.image.resize(image, frame * CACHED // tf.reduce_min(frame))
    return _to_bytes(example | {"image": image})


def _crop(example: Batch) -> Batch:
    window = tf.slice(example["image"], *_window(tf.shape(example["image"])))
    image = tf.image.resize(tf.ensure_shape(window, (None, None, 3)), (PHOTO, PHOTO))
    return example | {"image": tf.image.random_flip_left_right(image)}


def _to_bytes(example: Batch) -> Batch:
    return example | {"image": tf.cast(example["image"] + 0.5, tf.uint8)}


def _scale(example: Batch) -> Batch:
    return example | {"image": tf.cast(example["image"], tf.float32) / 127.5 - 1}
