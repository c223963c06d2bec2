"""Times the first batch of ten crops through `augment.views`, and the rate after it.

    python benchmarks/views.py [--devices 8] [--written shared|partials|lambdas]

The crops are SwAV's and DINO's: two of 224x224 and eight of 96x96, each with SimCLR's distortions.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdata as jd
from jaxdata import augment

CROPS = [((224, 224), (0.4, 1.0))] * 2 + [((96, 96), (0.05, 0.4))] * 8
BATCH = 32


def view(size: tuple[int, int], scale: tuple[float, float]) -> Callable[..., Any]:
    jitter = partial(
        augment.random_color_jitter, brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1
    )
    return augment.chain(
        partial(augment.random_resized_crop, size=size, scale=scale),
        augment.random_flip_left_right,
        augment.with_probability(jitter, 0.8),
        partial(augment.random_grayscale, p=0.2),
        augment.with_probability(augment.random_gaussian_blur, 0.5),
        partial(augment.normalize, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    )


def steps(written: str) -> list[Callable[..., Any]]:
    if written == "shared":
        shared = {crop: view(*crop) for crop in CROPS}
        return [shared[crop] for crop in CROPS]
    if written == "partials":
        return [view(*crop) for crop in CROPS]
    return [lambda key, x, crop=crop: view(*crop)(key, x) for crop in CROPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="CPU devices, if there is no other")
    parser.add_argument("--written", choices=["shared", "partials", "lambdas"], default="partials")
    parser.add_argument("--batches", type=int, default=20, help="how many to time after the first")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    images = np.random.default_rng(0).integers(0, 256, (2 * BATCH, 256, 256, 3), np.uint8)
    ds = jd.Dataset.from_tensor_slices({"image": images}).repeat(args.batches // 2 + 1)
    ds = ds.random_map(augment.views(*steps(args.written)), seed=0).batch(BATCH)
    if jax.device_count() > 1:
        ds = ds.prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data"))

    wall, cpu = time.perf_counter(), time.process_time()
    jax.block_until_ready(next(iter(ds.take(1))))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"First batch: {wall:.1f} s, and {cpu:.1f} s of CPU time", flush=True)
    if args.batches:
        # A whole pass, so that what is made ahead is counted too.
        cpu = time.process_time()
        count = BATCH * sum(1 for batch in ds if jax.block_until_ready(batch))
        rate = count / (time.process_time() - cpu)
        print(f"Then: {rate:.0f} examples for each second of CPU time")


if __name__ == "__main__":
    main()
