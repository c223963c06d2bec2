"""What a side is given. It needs NumPy alone, since every peer's process imports it."""

import collections
import concurrent.futures
import dataclasses
import itertools
import json
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.compare.workloads import Workload

Batch = dict[str, Any]
Batches = Iterator[Batch]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass
class Job:
    workload: Workload
    folder: pathlib.Path
    """Where `staging` left the data."""
    options: dict[str, Any]
    gpu: bool
    mesh: Any = None
    """JAX's sides split their batches over it. Without one, they use the default device."""
    columns: dict[str, Any] = dataclasses.field(init=False)
    """uint8 "image" (N, H, W, C) or a list of paths, and int32 "label"; or a list of "tokens"."""

    def __post_init__(self) -> None:
        data = self.workload.data
        if data == "photos":
            paths = json.loads((self.folder / "photos.json").read_text())
            self.columns = {"image": paths, "label": np.arange(len(paths), dtype=np.int32) % 1000}
        elif data == "tfds":
            self.columns = {}
        else:
            with np.load(self.folder / f"{data}.npz") as file:
                self.columns = dict(file)
            if data == "documents":
                self.columns = {"tokens": np.split(self.columns["tokens"], self.columns["cuts"])}

    @property
    def recipe(self) -> str:
        return self.workload.recipe

    @property
    def batch(self) -> int:
        return self.workload.batch

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values())))

    def sharding(self, *axes: str | None) -> Any:
        """For an array with these axes, of which "data" is split. With none, it is replicated."""
        if self.mesh is None:
            return None
        import jax

        return jax.NamedSharding(self.mesh, jax.P(*axes))

    def indices(self, size: int | None = None) -> Iterator[np.ndarray]:
        """Endless shuffled batches of int32 indices, which run on from one epoch to the next."""
        size = size or self.batch
        rng, rest = np.random.default_rng(0), np.empty(0, np.int32)
        for _ in itertools.count():
            rest = np.concatenate([rest, rng.permutation(self.length).astype(np.int32)])
            whole = len(rest) // size * size
            yield from rest[:whole].reshape(-1, size)
            rest = rest[whole:]


def on_threads(fn: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """`map` over endless items, on every core, ahead of the consumer."""
    pool = concurrent.futures.ThreadPoolExecutor(CORES)
    try:
        pending = collections.deque(pool.submit(fn, next(items)) for _ in range(2 * CORES))
        for item in items:
            pending.append(pool.submit(fn, item))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def to_numpy(array: Any) -> np.ndarray:
    """Of any side's array. `as_cpu` is DALI's."""
    return np.asarray(array.as_cpu() if hasattr(array, "as_cpu") else array)


def channels_last(images: Any) -> Any:
    return images.transpose(0, 2, 3, 1) if images.shape[1] in (1, 3) else images
