"""One host of a measurement. Its argument lists tasks, and its last line has their results."""

import hashlib
import importlib
import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

import jaxdata as jd
from benchmarks.stores import shards
from jaxdata import augment

BATCH = 256


def _read(reader, pattern, **arguments):
    return getattr(jd, reader)(pattern, **arguments)


def _shuffled(source, lanes, buffer=100):
    return _read(**source).shuffle(buffer if lanes else None, seed=0)


def first_batch(source, lanes=None):
    start = time.perf_counter()
    ds = _shuffled(source, lanes).repeat().batch(BATCH, lanes=lanes)
    with ds.as_numpy_iterator() as batches:
        next(batches)
        return time.perf_counter() - start


def epoch(source, lanes=None, field="cls", batch=BATCH):
    """The field's values in this host's rows of an epoch, under a sharding over all hosts."""
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    ds = _shuffled(source, lanes).map(lambda rows: {"value": rows[field]}, host=True, batched=True)
    values = []
    for rows in ds.batch(batch, pad_remainder=True, lanes=lanes).prefetch_to_device(mesh):
        value, valid = (np.asarray(rows[name].addressable_data(0)) for name in ("value", "valid"))
        values += value[valid].tolist()
    return values


def imagenet(source, lanes=None):
    """Photographs a second."""

    def scale(example):
        return example | {"image": example["image"].astype(jnp.float32) / 127.5 - 1}

    ds = _shuffled(source, lanes, buffer=16)
    ds = ds.map(lambda sample: {"image": sample["jpg"], "label": sample["cls"]}, host=True)
    ds = ds.decode_random_crops((224, 224), seed=1)
    ds = ds.random_map(augment.random_flip_left_right, seed=2).map(scale)
    times = []
    for batch in ds.batch(64, pad_remainder=True, lanes=lanes).prefetch_to_device():
        jax.block_until_ready(batch)
        times.append(time.perf_counter())
    return 64 * (len(times) - 1) / (times[-1] - times[0])


def records(source, lanes):
    """How many there are in an epoch, and the seconds that it took."""
    start = time.perf_counter()
    ds = _read(**source).batch(BATCH, pad_remainder=True, lanes=lanes)
    count = sum(int(batch["valid"].sum()) for batch in ds.as_numpy_iterator())
    return count, time.perf_counter() - start


def digest(source, lanes=None):
    """Of every value in every batch of an epoch."""
    found = hashlib.sha256()
    ds = _shuffled(source, lanes).batch(BATCH, pad_remainder=True, lanes=lanes)
    for batch in ds.as_numpy_iterator():
        found.update(repr({name: column.tolist() for name, column in batch.items()}).encode())
    return found.hexdigest()


def load_libraries():
    """These are imported at their first use, and no time here includes imports."""
    jax.devices()
    for module in ("s3fs", "pyarrow.json", "pyarrow.parquet"):
        importlib.import_module(module)
    for _, reader in shards.FORMATS.values():
        getattr(jd, reader)
    pa.array([0]).to_numpy()  # Arrow imports pandas, if it is installed.


def main(tasks, port, count, number):
    jax.config.update("jax_platforms", "cpu")
    if count > 1:
        address = f"127.0.0.1:{port}"
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, count, number, **options)
    load_libraries()
    print(json.dumps([globals()[name](**arguments) for name, arguments in tasks]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
