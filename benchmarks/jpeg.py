"""Photographs to batches of 32 at 224x224 in [-1, 1], against tf.data.

    python benchmarks/jpeg.py FOLDER_OF_JPEGS [--workloads jpeg imagenet jpeg_cached] [--json FILE]

It needs TensorFlow beside jaxdata. The loaders take turns in one process, each on a new iterator
that has already delivered some batches, and each ratio is the median over the rounds of ours to
the faster form of tf.data. The consumer waits for every batch and does nothing else.

Where the work differs:
- Only jaxdata antialiases, and uses the accurate inverse DCT. tf.data keeps its faster defaults.
- tf.data draws windows with `sample_distorted_bounding_box`, and jaxdata as torchvision does.
- tf.data stops below the window in every file. jaxdata does so only in a file that it has once
  read to the end, so "first epoch" shows it without that.
"""

import argparse
import functools
import json
import pathlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

import jaxdata as jd
from jaxdata.io import _jpeg

SIZE = (224, 224)
BATCH = 32
TARGETS = {"jpeg": 0.9, "imagenet": 0.9, "jpeg_cached": 25.0}
WARM_BATCHES = 10

Loader = Callable[[], Iterator[Any]]


def scale(image: jax.Array) -> jax.Array:
    return image.astype(jnp.float32) / 127.5 - 1


def ours(paths: list[str], workload: str, first_epoch: bool = False) -> Loader:
    def crop(rng: Any, path: str) -> Any:
        return jd.io.decode_random_resized_crop(rng, path, SIZE)

    def flip(key: jax.Array, image: jax.Array) -> jax.Array:
        return scale(jd.augment.random_flip_left_right(key, image))

    files = jd.Dataset.from_tensor_slices(paths)
    resize = functools.partial(jd.io.decode_image, size=SIZE)
    if workload == "jpeg":
        ds = files.shuffle(seed=0).map(resize, host=True).map(scale)
    elif workload == "imagenet":
        ds = files.shuffle(seed=0).random_map(crop, seed=1, host=True).random_map(flip, seed=2)
    else:
        ds = files.map(resize, host=True).cache().shuffle(seed=0).map(scale)
    ds = ds.repeat().batch(BATCH)

    def batches() -> Iterator[Any]:
        usual = _jpeg._WORTH_STOPPING
        _jpeg._WORTH_STOPPING = 0 if first_epoch else usual
        try:
            with iter(ds) as iterator:
                yield from map(jax.block_until_ready, iterator)
        finally:
            _jpeg._WORTH_STOPPING = usual

    return batches


def whole(data: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_jpeg(data, 3)


def halved_if_large(data: tf.Tensor) -> tf.Tensor:
    large = tf.reduce_min(tf.image.extract_jpeg_shape(data)[:2]) >= 2 * SIZE[0]
    return tf.cond(large, lambda: tf.io.decode_jpeg(data, 3, ratio=2), lambda: whole(data))


def window(data: tf.Tensor) -> tf.Tensor:
    start, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(data),
        tf.zeros([1, 0, 4]),
        min_object_covered=0.0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return tf.image.decode_and_crop_jpeg(data, tf.concat([start[:2], extent[:2]], 0), 3)


def peer(paths: list[str], decode: Callable[[tf.Tensor], tf.Tensor]) -> Loader:
    def load(path: tf.Tensor) -> tf.Tensor:
        image = tf.image.resize(decode(tf.io.read_file(path)), SIZE)
        if decode is window:
            image = tf.image.random_flip_left_right(image)
        return image / 127.5 - 1

    ds = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths), seed=0).repeat()
    ds = ds.map(load, tf.data.AUTOTUNE, deterministic=False).batch(BATCH, drop_remainder=True)
    ds = ds.prefetch(tf.data.AUTOTUNE)
    return lambda: (batch for batch in ds)


def run(loader: Loader, seconds: float) -> tuple[float, float]:
    """Images a second, and microseconds of CPU time for each."""
    batches = loader()
    for _ in range(WARM_BATCHES):
        batch = next(batches)
        assert tuple(batch.shape) == (BATCH, *SIZE, 3)
    count, start, busy = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += len(next(batches))
    busy = time.process_time() - busy
    batches.close()
    time.sleep(0.1)  # Work that was under way must not count against the next loader.
    return count / elapsed, busy / count * 1e6


def measure(paths: list[str], workload: str, rounds: int, seconds: float) -> dict[str, Any]:
    loaders = {"jaxdata": ours(paths, workload)}
    if workload == "imagenet":
        loaders["jaxdata, first epoch"] = ours(paths, workload, first_epoch=True)
        peers = {"tf.data": peer(paths, window)}
    else:
        peers = {"tf.data": peer(paths, whole), "tf.data, scaled": peer(paths, halved_if_large)}
    rates: dict[str, list[float]] = {name: [] for name in loaders | peers}
    costs: dict[str, list[float]] = {name: [] for name in rates}
    for _ in range(rounds):
        for name, loader in (loaders | peers).items():
            rate, cost = run(loader, seconds)
            rates[name].append(rate)
            costs[name].append(cost)
    best = max((rates[name] for name in peers), key=statistics.median)
    ratios = {
        name: statistics.median(a / b for a, b in zip(rates[name], best, strict=True))
        for name in loaders
    }
    return {"rates": rates, "cpu_us": costs, "ratios": ratios, "target": TARGETS[workload]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each loader in each round")
    parser.add_argument("--json", type=pathlib.Path)
    args = parser.parse_args()
    paths = sorted(str(p) for p in args.folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        parser.error(f"{args.folder} holds no JPEG files")
    tf.config.set_visible_devices([], "GPU")

    results = {}
    for workload in args.workloads:
        results[workload] = result = measure(paths, workload, args.rounds, args.seconds)
        print(f"{workload} (target {result['target']:g} times tf.data)")
        for name, rates in result["rates"].items():
            ratio = f"{result['ratios'][name]:6.2f} times" if name in result["ratios"] else ""
            spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
            rate, cost = statistics.median(rates), statistics.median(result["cpu_us"][name])
            print(f"  {name:22} {rate:8,.0f} a second {spread:20} {cost:6,.0f} us of CPU {ratio}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
