"""`configs/cifar10.yaml` against the same chain written in Python.

    python benchmarks/config_rate.py [--rounds 15]

The two take turns, an epoch at a time, after one epoch each to compile; who goes first alternates.
The consumer waits for every batch. Pixel values do not affect the time, so both read the same
50,000 random images in place of the download.
"""

import argparse
import pathlib
import statistics
import time
from functools import partial

import jax
import numpy as np

import jaxdata as jd
from jaxdata import augment

CONFIG = pathlib.Path(__file__).parents[1] / "configs" / "cifar10.yaml"
TARGET = 0.95


def chain(arrays: dict[str, np.ndarray]) -> jd.Dataset:
    distort = augment.chain(
        partial(augment.random_crop, size=(24, 24)),
        augment.random_flip_left_right,
        augment.to_float,
        partial(augment.random_brightness, max_delta=0.25),
        partial(augment.random_contrast, lower=0.2, upper=1.8),
        augment.per_image_standardization,
    )
    ds = jd.Dataset.from_tensor_slices(arrays).shuffle(seed=0).random_map(distort, seed=1)
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    return ds.batch(128, drop_remainder=True).prefetch_to_device(mesh)


def rate(ds: jd.Dataset) -> float:
    start = time.perf_counter()
    examples = sum(len(jax.block_until_ready(batch)["label"]) for batch in ds)
    return examples / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    arrays = {"image": images, "label": rng.integers(0, 10, len(images))}
    source = {"from_tensor_slices": {"tree": arrays}}
    sides = jd.from_config(CONFIG, {"*.0": source})["train"], chain(arrays)
    np.testing.assert_array_equal(*(side[0]["image"] for side in sides))

    rounds = []
    for number in range(args.rounds + 1):
        order = 1 if number % 2 else -1
        rounds.append([rate(side) for side in sides[::order]][::order])
    ratios = [config / python for config, python in rounds[1:]]
    config, python = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, examples a second")
    print(
        f"cifar: config {config:,.0f}, chain {python:,.0f}: {statistics.median(ratios):.2f} times "
        f"({min(ratios):.2f} to {max(ratios):.2f}; target {TARGET})"
    )


if __name__ == "__main__":
    main()
