"""`jd.scan` against the Python loop over the same Dataset, with a small step.

    python benchmarks/scan.py [--batch-size 128] [--rounds 5]

The step is SGD on a linear classifier. The loop calls it jitted, and waits only at the end of the
epoch. The two sides take turns, an epoch at a time, after one epoch each to compile. `mnist` and
`cifar` are the workloads of benchmarks.compare; `table` has 32 floats in a row.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdata as jd
from jaxdata import augment

Example = dict[str, Any]
SHAPES = {"table": (200_000, 32), "mnist": (60_000, 28, 28, 1), "cifar": (25_000, 32, 32, 3)}


def scale(example: Example) -> Example:
    return {"x": example["x"].astype(jnp.float32) / 255, "y": jax.nn.one_hot(example["y"], 10)}


def distort(key: jax.Array, example: Example) -> Example:
    crop, flip, light, contrast = jax.random.split(key, 4)
    image = augment.random_crop(crop, example["x"], (24, 24))
    image = augment.random_flip_left_right(flip, image).astype(jnp.float32)
    image = augment.random_brightness(light, image, 63)
    image = augment.random_contrast(contrast, image, 0.2, 1.8)
    return {"x": augment.per_image_standardization(image), "y": jax.nn.one_hot(example["y"], 10)}


def dataset(workload: str, size: int) -> jd.Dataset:
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, SHAPES[workload], np.uint8)
    x = x.astype(np.float32) if workload == "table" else x
    ds = jd.Dataset.from_tensor_slices({"x": x, "y": rng.integers(0, 10, len(x))}).shuffle(seed=0)
    ds = ds.random_map(distort, seed=1) if workload == "cifar" else ds.map(scale)
    return ds.batch(size, drop_remainder=True)


@jax.jit
def step(weights: jax.Array, batch: Example) -> tuple[jax.Array, jax.Array]:
    def loss_of(weights: jax.Array) -> jax.Array:
        logits = batch["x"].reshape(len(batch["x"]), -1) @ weights
        return -(jax.nn.log_softmax(logits) * batch["y"]).sum(-1).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - 0.01 * gradient, loss


def loop(step: Callable[..., Any], weights: jax.Array, ds: jd.Dataset) -> tuple[Any, Any]:
    losses = []
    for batch in ds:
        weights, loss = step(weights, batch)
        losses.append(loss)
    return weights, losses


def seconds(side: Callable[..., Any], ds: jd.Dataset) -> float:
    weights = jnp.zeros((np.prod(ds.element_spec["x"].shape[1:]), 10))
    start = time.perf_counter()
    jax.block_until_ready(side(step, weights, ds)[0])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, steps a second")
    for workload in args.workloads:
        for resident in (True, False):
            ds = dataset(workload, args.batch_size).prefetch_to_device(resident=resident)
            sides = (jd.scan, loop)
            rounds = [[seconds(side, ds) for side in sides] for _ in range(args.rounds + 1)][1:]
            ratios = [looped / scanned for scanned, looped in rounds]
            scanned, looped = (len(ds) / statistics.median(t) for t in zip(*rounds, strict=True))
            print(
                f"{workload}, {'resident' if resident else 'from the host'}: scan {scanned:,.0f}, "
                f"loop {looped:,.0f}: {statistics.median(ratios):.2f} times "
                f"({min(ratios):.2f} to {max(ratios):.2f}; target 1)"
            )


if __name__ == "__main__":
    main()
