"""`randaugment` against torch's DataLoader with torchvision v2, in one run.

    pip install torchvision && python benchmarks/randaugment.py [--rounds 3]

Both shuffle 50,000 images of 32x32x3, pad by 4 and crop, flip, apply RandAugment(2, 9), scale to
floats and make batches of 128. The consumer waits for every batch. torch is tried with tensors
and with Pillow images, with no workers and with one for each core, and its best rate is kept. The
images are CIFAR-10's if `--cifar` names a file of its binary records, and else smooth noise.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

COUNT, BATCH, TARGET = 50_000, 128, 10


def data(cifar: str | None) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if cifar:
        records = np.fromfile(cifar, np.uint8).reshape(-1, 3073)
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    else:
        coarse = rng.integers(0, 224, (4000, 8, 8, 3), np.uint8).repeat(4, 1).repeat(4, 2)
        images = coarse + rng.integers(0, 32, coarse.shape, np.uint8)
    return np.resize(images, (COUNT, 32, 32, 3)), rng.integers(0, 10, COUNT)


def rate(batches: Iterator[Any], wait: Callable[[Any], Any], seconds: float = 2) -> float:
    """Examples a second, after enough batches to compile and to drain what was prefetched."""
    for batch in itertools.islice(batches, 30):
        wait(batch)
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        wait(next(batches))
        done += BATCH
    return done / elapsed


def jaxdata_rate(cifar: str | None) -> float:
    import jax

    import jaxdata as jd
    from jaxdata import augment

    images, labels = data(cifar)
    distort = augment.chain(
        partial(augment.random_crop, size=(32, 32), padding=4),
        augment.random_flip_left_right,
        partial(augment.rand_augment, num_ops=2, magnitude=9),
        augment.to_float,
    )
    ds = jd.Dataset.from_tensor_slices({"image": images, "label": labels})
    with iter(ds.shuffle(seed=0).repeat().random_map(distort, seed=1).batch(BATCH)) as batches:
        return rate(batches, jax.block_until_ready)


def torch_rate(cifar: str | None, pillow: bool, workers: int) -> float:
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    images, labels = data(cifar)
    planes = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    steps = [v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), v2.RandAugment(2, 9)]
    distort = v2.Compose([*steps, v2.PILToTensor()] if pillow else steps)

    class Examples(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return COUNT

        def __getitem__(self, i: int) -> tuple[Any, int]:
            return distort(Image.fromarray(images[i]) if pillow else planes[i]), int(labels[i])

    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    loader = torch.utils.data.DataLoader(
        Examples(), BATCH, shuffle=True, drop_last=True, num_workers=workers, **options
    )
    # Scaling whole batches is the faster way.
    return rate((batch for _ in itertools.count() for batch in loader), lambda b: b[0] / 255)


def alone(fn: Callable[..., float], *args: Any) -> float:
    """Runs `fn` in a fresh process, so that neither library's threads disturb the other's."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cifar", metavar="FILE")
    args = parser.parse_args()

    tried = {}
    for pillow, workers in itertools.product((False, True), (0, os.cpu_count() or 1)):
        tried[pillow, workers] = alone(torch_rate, args.cifar, pillow, workers)
        kind = "Pillow images" if pillow else "tensors"
        print(f"torch, {kind}, {workers} workers: {tried[pillow, workers]:,.0f} a second")
    best = max(tried, key=tried.__getitem__)
    rounds = [
        (alone(jaxdata_rate, args.cifar), alone(torch_rate, args.cifar, *best))
        for _ in range(args.rounds)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    theirs = max(theirs, tried[best])
    print(f"jaxdata {ours:,.0f}, torch at its best {theirs:,.0f}: {ours / theirs:.1f} times")
    if ours < TARGET * theirs:
        sys.exit(f"The target is {TARGET} times.")


if __name__ == "__main__":
    main()
