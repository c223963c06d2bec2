"""Pulls batches through a pipeline for a while, as a training loop would."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._elements.trees import Tree
from jaxdata._inspect import fields, provenance
from jaxdata._threads import progress
from jaxdata._threads.stats import Stats


@dataclasses.dataclass
class Tally:
    batches: int = 0
    examples: int = 0
    seconds: float = 0.0

    def rate(self) -> float | None:
        """Examples a second."""
        return self.examples / self.seconds if self.batches and self.seconds else None


class Loop:
    """One epoch after another, counted into `stats`."""

    def __init__(self, ds: Dataset, stats: Stats, epochs: int | None = None) -> None:
        self._batches = _batches(ds, stats, epochs)
        self._axes = provenance.batch_axes(ds._stage)
        self._padded = ds._stage.is_padded
        start = time.perf_counter()
        self.first = next(self._batches, None)
        if self.first is None:
            raise ValueError(
                "The dataset has no elements. If batch has drop_remainder, use a smaller batch."
            )
        self.first_seconds = time.perf_counter() - start

    def examples_in(self, batch: Tree) -> int:
        """Its rows, less any that pad it."""
        if self._padded and (valid := fields.valid_rows(batch)) is not None:
            return int(np.count_nonzero(np.asarray(valid)))
        shapes = (getattr(leaf, "shape", ())[: self._axes] for leaf in jax.tree.leaves(batch))
        return math.prod(max(shapes, key=len))

    def pull(self, steps: int | None, done: Callable[[Tally], bool]) -> Tally:
        tally, start = Tally(), time.perf_counter()
        with progress.Bar(total=steps, unit=" batches", disable=None) as bar:
            for batch in itertools.islice(self._batches, steps):
                tally.batches += 1
                tally.examples += self.examples_in(batch)
                tally.seconds = time.perf_counter() - start
                bar.update()
                if done(tally):
                    break
        return tally

    def close(self) -> None:
        self._batches.close()


def _batches(ds: Dataset, stats: Stats, epochs: int | None) -> Generator[Tree, None, None]:
    for epoch in itertools.count() if epochs is None else range(epochs):
        with ds.iterator(epoch) as iterator:
            iterator._run = iterator._run._replace(stats=stats)
            for batch in iterator:
                yield jax.block_until_ready(batch)
            if not iterator.stats()["delivered"]:
                return


def describe(tree: Tree) -> dict[str, dict[str, Any]]:
    """The shape and dtype of each field of a batch or a spec, and a batch's devices."""
    described = {}
    for name, leaf in fields.named(tree).items():
        dtype = str(getattr(leaf, "dtype", "object"))
        described[name] = {
            "shape": list(getattr(leaf, "shape", ())),
            "dtype": "text" if dtype == "object" else dtype,
        }
        if isinstance(leaf, jax.Array):
            devices: list[Any] = list(leaf.sharding.device_set)
            devices.sort(key=lambda device: device.id)
            described[name] |= {
                "devices": [f"{device.platform}:{device.id}" for device in devices],
                "shard_shape": list(leaf.sharding.shard_shape(leaf.shape)),
            }
    return described
