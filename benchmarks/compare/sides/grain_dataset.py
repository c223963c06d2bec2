"""Grain, with NumPy and Pillow for each example, and scaling left to whole batches."""

import contextlib
from typing import Any

import grain
import numpy as np
from absl import flags

from benchmarks.compare.job import CORES, Batch, Batches, Job
from benchmarks.compare.sides import photographs
from benchmarks.compare.workloads import CLASSES, ROW

PACKAGES = ("grain",)

flags.FLAGS.mark_as_parsed()  # Grain's workers read flags.
_ONE_HOT = np.eye(CLASSES, dtype=np.float32)


def settings(job: Job) -> dict[str, dict[str, Any]]:
    processes = {f"{CORES} processes": {"processes": CORES}}
    if job.workload.data == "photos":
        return {f"{CORES} threads": {"threads": CORES}} | processes
    return {"no workers": {}} | processes


def batches(job: Job, threads: int = 0, processes: int = 0) -> Batches:
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    ds = grain.MapDataset.source(_Rows(job.columns)).seed(0).shuffle().repeat()
    if job.recipe == "pack":
        ds = grain.experimental.ConcatThenSplitIterDataset(
            ds.to_iter_dataset(reading), length_struct={"tokens": ROW}
        ).batch(job.batch)
    else:
        if job.recipe == "jpeg":
            ds = ds.map(_decode)
        elif job.recipe != "mnist":
            ds = ds.random_map(_distort if job.recipe == "cifar" else _decode)
        ds = ds.batch(job.batch, drop_remainder=True).to_iter_dataset(reading)
    if processes:
        ds = ds.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=2))
    # Last, so that bytes and not floats pass between processes.
    if job.recipe != "pack":
        ds = ds.map({"mnist": _to_float, "cifar": _one_hot}.get(job.recipe, _scale))
    with contextlib.closing(iter(ds)) as iterator:
        yield from iterator


class _Rows:
    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns
        self._length = len(next(iter(columns.values())))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Batch:
        return {name: column[row] for name, column in self._columns.items()}


def _one_hot(batch: Batch) -> Batch:
    return {"image": batch["image"], "label": _ONE_HOT[batch["label"]]}


def _to_float(batch: Batch) -> Batch:
    return _one_hot(batch | {"image": batch["image"] * np.float32(1 / 255)})


def _scale(batch: Batch) -> Batch:
    image = batch["image"] * np.float32(1 / 127.5)
    image -= 1
    return batch | {"image": image}


def _decode(example: Batch, rng: np.random.Generator | None = None) -> Batch:
    return example | {"image": photographs.decode(example["image"], rng)}


def _distort(example: Batch, rng: np.random.Generator) -> Batch:
    top, left, flip, light, contrast = rng.random(5).tolist()
    image = example["image"][int(top * 9) :, int(left * 9) :][:24, :24]
    image = (image[:, ::-1] if flip < 0.5 else image).astype(np.float32) + (light * 126 - 63)
    mean = image.mean((0, 1))
    image = (image - mean) * (0.2 + 1.6 * contrast) + mean
    image -= image.mean()
    image /= max(float(np.vdot(image, image) / image.size) ** 0.5, image.size**-0.5)
    return example | {"image": image}
