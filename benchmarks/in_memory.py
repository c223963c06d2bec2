"""`cifar` and `mnist` against the loop that an expert writes by hand, and their memory.

    python benchmarks/in_memory.py [--batch-size 128] [--rounds 7]

The hand-written loop keeps the data on the device, and calls one jitted gather and vmapped
function for each step, with dm_pix's ops. The consumer waits for every batch. The two sides take
turns, an epoch at a time, after one epoch each to compile. Pixel values do not affect the time,
so `cifar` is random bytes and `mnist` is the embedded sample, tiled.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxdata as jd
from jaxdata import augment

Example = dict[str, Any]
TARGETS = {"cifar": 1.1, "mnist": 1.5}
MEMORY_EPOCHS = 50


def data(workload: str) -> Example:
    if workload == "mnist":
        sample = jd.load("fashion_mnist_sample", "train", batch_size=-1)
        return {name: np.concatenate([column] * 12) for name, column in sample.items()}
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    return {"image": images, "label": rng.integers(0, 10, len(images))}


def scale(example: Example) -> Example:
    image = example["image"].astype(jnp.float32) / 255
    return {"image": image, "label": jax.nn.one_hot(example["label"], 10)}


def distort(key: jax.Array, example: Example) -> Example:
    crop, flip, light, contrast = jax.random.split(key, 4)
    image = augment.random_crop(crop, example["image"], (24, 24))
    image = augment.random_flip_left_right(flip, image).astype(jnp.float32)
    image = augment.random_brightness(light, image, 63)
    image = augment.random_contrast(contrast, image, 0.2, 1.8)
    image = augment.per_image_standardization(image)
    return {"image": image, "label": jax.nn.one_hot(example["label"], 10)}


def distort_by_hand(key: jax.Array, example: Example) -> Example:
    crop, flip, light, contrast = jax.random.split(key, 4)
    image = dm_pix.random_crop(crop, example["image"], (24, 24, 3))
    image = dm_pix.random_flip_left_right(flip, image).astype(jnp.float32)
    image = dm_pix.random_brightness(light, image, 63)
    image = dm_pix.random_contrast(contrast, image, 0.2, 1.8)
    image = (image - image.mean()) / jnp.maximum(image.std(), image.size**-0.5)
    return {"image": image, "label": jax.nn.one_hot(example["label"], 10)}


def ours(workload: str, arrays: Example, size: int) -> Callable[[], Iterable[Example]]:
    ds = jd.Dataset.from_tensor_slices(arrays).shuffle(seed=0)
    ds = ds.random_map(distort, seed=1) if workload == "cifar" else ds.map(scale)
    return ds.batch(size, drop_remainder=True).prefetch_to_device().__iter__


def by_hand(workload: str, arrays: Example, size: int) -> Callable[[], Iterable[Example]]:
    resident, rng = jax.device_put(arrays), np.random.default_rng(0)
    length = len(arrays["label"])

    @jax.jit
    def make(resident: Example, indices: jax.Array, step: jax.Array) -> Example:
        batch = jax.tree.map(lambda column: column[indices], resident)
        if workload == "mnist":
            return jax.vmap(scale)(batch)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(1), step), size)
        return jax.vmap(distort_by_hand)(keys, batch)

    def epoch() -> Iterator[Example]:
        order = rng.permutation(length)[: length // size * size].astype(np.int32)
        for step, indices in enumerate(order.reshape(-1, size)):
            yield make(resident, indices, np.int32(step))

    return epoch


def rate(epoch: Callable[[], Iterable[Example]]) -> float:
    start = time.perf_counter()
    examples = sum(len(jax.block_until_ready(batch)["label"]) for batch in epoch())
    return examples / (time.perf_counter() - start)


def memory(workload: str, size: int) -> str:
    """Runs in a new process, and counts the caller's copy of the data too."""
    process = psutil.Process()
    jax.jit(jnp.negative)(1).block_until_ready()
    bare = process.memory_info().rss
    arrays = data(workload)
    epoch, after = ours(workload, arrays, size), []
    for _ in range(MEMORY_EPOCHS):
        rate(epoch)
        after.append((process.memory_info().rss - bare) / 1e6)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - bare) / 1e6
    return (
        f"{workload}: peak {peak:.0f} MB over bare JAX "
        f"(target {2 * arrays['image'].nbytes / 1e6 + 400:.0f}); "
        f"{statistics.median(after[:10]):.0f} MB in the first ten epochs, "
        f"{statistics.median(after[-10:]):.0f} MB in the last ten of {MEMORY_EPOCHS}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-memory", action="store_true")
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    for workload in [] if args.no_memory else TARGETS:
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            print(pool.submit(memory, workload, args.batch_size).result())
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, examples a second")
    for workload, target in TARGETS.items():
        arrays = data(workload)
        sides = [side(workload, arrays, args.batch_size) for side in (ours, by_hand)]
        rounds = [[rate(side) for side in sides] for _ in range(args.rounds + 1)][1:]
        ratios = [mine / theirs for mine, theirs in rounds]
        mine, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{workload}: jaxdata {mine:,.0f}, by hand {theirs:,.0f}: "
            f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f}; "
            f"target {target})"
        )


if __name__ == "__main__":
    main()
