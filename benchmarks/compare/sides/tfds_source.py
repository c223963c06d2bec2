"""`tfds.data_source`, read a shuffled batch at a time, into NumPy."""

from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from benchmarks.compare.job import Batches, Job
from benchmarks.compare.workloads import TFDS_NAME

PACKAGES = ("tensorflow-datasets", "opencv-python-headless")


def settings(job: Job) -> dict[str, dict[str, Any]]:
    return {"": {}}


def batches(job: Job) -> Batches:
    folder = job.folder / "tfds" / "array_record"
    source = tfds.data_source(TFDS_NAME, split="train", data_dir=folder, download=False)
    order = np.random.default_rng(0).permutation(len(source)).tolist()
    for start in range(0, len(order), job.batch):
        rows = source.__getitems__(order[start : start + job.batch])
        yield {field: np.stack([row[field] for row in rows]) for field in rows[0]}
