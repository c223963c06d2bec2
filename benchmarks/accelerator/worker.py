"""The child process. It has one method for each kind of step."""

import contextlib
import dataclasses
import gc
import importlib
import importlib.metadata
import importlib.util
import math
import pathlib
import platform
import statistics
import time
from types import ModuleType
from typing import Any

import jax

from benchmarks.accelerator import consumers
from benchmarks.accelerator.plan import MEASURED, SCALES, Scale
from benchmarks.compare import process
from benchmarks.compare.consumers import Idle, Reply
from benchmarks.compare.job import CORES, Job
from benchmarks.compare.loaders import LOADERS

_TURNS = 3
_ENOUGH_SECONDS = 3
_MOST_SCANNED_BATCHES = 8192
_LOADERS = {loader.name: loader for loader in LOADERS}
_DECODERS = ("simplejpeg", "cykooz_resizer", "google_crc32c")


class Worker:
    def prepare(self, folder: str, quick: bool, photos: str | None, **_: Any) -> Reply:
        from benchmarks.accelerator import cases, data
        from jaxdata.io import _nvjpeg

        devices, backend = _devices(), jax.default_backend()
        scale = "quick" if quick else "cpu" if backend == "cpu" else "accelerator"
        return {
            "machine": {
                **{"python": platform.python_version(), "jax": jax.__version__},
                **{"backend": backend, "device": devices[0].device_kind, "devices": len(devices)},
            },
            "scale": scale,
            "nvjpeg": _nvjpeg.serves(backend),
            "missing": [name for name in _DECODERS if not importlib.util.find_spec(name)],
            "data": data.stage(photos, SCALES[scale].photos, pathlib.Path(folder)),
            "cases": {group: list(names) for group, names in cases.CASES.items()},
        }

    def agree(self, group: str, names: list[str], deadline: float, **_: Any) -> Reply:
        from benchmarks.accelerator import agreement, cases

        chosen = {name: cases.CASES[group][name] for name in names}
        found = agreement.check_all(chosen, _devices(), deadline - time.monotonic() - 2)
        if left := [name for name in names if name not in found]:
            return {"cases": found, "error": f"no time for {', '.join(left)}", "out_of_time": True}
        return {"cases": found}

    def rate(self, workload: str, batch: int, loader: str, scale: str, **context: Any) -> Reply:
        side, job = _load(loader, dataclasses.replace(MEASURED[workload], batch=batch), **context)
        replies, errors = [], {}
        for name, settings in side.settings(job).items():
            try:
                reply = _measure(side, job, settings, SCALES[scale], _is_peer(loader))
                replies.append(reply | {"settings": name})
            except Exception as error:
                errors[name] = repr(error)[:400]
                if len(errors) == len(side.settings(job)):
                    raise
        fastest = max(replies, key=lambda reply: reply["rate"])
        return fastest | {"versions": _versions(side), "failed_settings": errors}

    def train(self, workload: str, loader: str, scale: str, **context: Any) -> Reply:
        sizes = SCALES[scale]
        fed = dataclasses.replace(MEASURED[workload], batch=sizes.resnet_batch, consumer="training")
        gc.collect()
        before = _device_bytes()
        consumer = consumers.ResNet(*_load(loader, fed, **context), small=sizes.sample)
        with contextlib.closing(consumer):
            reply = consumer.measure(sizes.resnet_steps)
            return reply | _memory(consumer, before)


def _measure(side: ModuleType, job: Job, settings: Any, scale: Scale, is_peer: bool) -> Reply:
    seconds = scale.seconds * (2 if is_peer or job.recipe in ("imagenet", "imagenet_cached") else 1)
    gc.collect()
    before = 0 if is_peer else _device_bytes()
    if job.workload.consumer == "scan":
        count = min(scale.scanned // job.batch, _MOST_SCANNED_BATCHES)
        consumer: Idle = consumers.Scan(side, job, count)
    else:
        consumer = consumers.Overlapping(side, job, settings)
    if is_peer:  # Its workers each make a batch, and deliver them together.
        consumer.fewest_batches = max(consumer.fewest_batches, CORES)
    with contextlib.closing(consumer):
        reply = consumer.start()
        consumer.warm_up(seconds)
        turns, enough = [], time.perf_counter() + _ENOUGH_SECONDS
        for _ in range(1 if is_peer else _TURNS):
            turns.append(consumer.turn(seconds, 1))
            if time.perf_counter() > enough:
                break
        reply |= {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
        reply["rates"] = [turn["rate"] for turn in turns]
        return reply if is_peer else reply | _memory(consumer, before)


def _is_peer(name: str) -> bool:
    return _LOADERS[name].role == "peer"


def _devices() -> list[Any]:
    """1, 2, 4 or 8 of them, so that every batch divides evenly."""
    return jax.local_devices()[: min(1 << jax.local_device_count().bit_length() - 1, 8)]


def _load(name: str, workload: Any, folder: str, gpu: bool, **_: Any) -> tuple[ModuleType, Job]:
    loader = _LOADERS[name]
    side = importlib.import_module(f"benchmarks.compare.sides.{loader.side}")
    # A peer's process does not start JAX's threads, since torch forks.
    several = not _is_peer(name) and len(_devices()) > 1
    mesh = jax.sharding.Mesh(_devices(), "data") if several else None
    return side, Job(workload, pathlib.Path(folder), dict(loader.options), gpu, mesh)


def _versions(side: ModuleType) -> dict[str, str]:
    found = {}
    for package in side.PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _memory(consumer: Idle, before: int) -> Reply:
    most = _device_bytes()
    for _ in range(2):
        if consumer.between_turns():
            most = max(most, _device_bytes())
    # The allocator's peak cannot be reset, so it says something of this step only if it rose.
    peak = (_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"device_mb": (most - before) / 1e6, "peak_so_far_mb": peak and peak / 1e6}


def _device_bytes() -> int:
    """In use on the first device. The CPU's allocator keeps no count, so there it is the arrays."""
    if stats := _devices()[0].memory_stats():
        return stats["bytes_in_use"]
    arrays = [array for array in jax.live_arrays() if array.sharding.num_devices == len(_devices())]
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


if __name__ == "__main__":
    process.serve(Worker())
