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
from types import ModuleType
from typing import Any

import jax

from benchmarks.accelerator import consumers
from benchmarks.accelerator.plan import MEASURED, SCALES
from benchmarks.compare import process
from benchmarks.compare.consumers import Idle, Reply
from benchmarks.compare.job import Job
from benchmarks.compare.loaders import LOADERS

_TURNS = 3
_MOST_SCANNED_BATCHES = 8192
_DECODERS = {"simplejpeg": "simplejpeg", "cykooz_resizer": "cykooz-resizer"} | {
    "google_crc32c": "google-crc32c"
}


class Worker:
    def prepare(self, folder: str, quick: bool, photos: str | None) -> Reply:
        from benchmarks.accelerator import cases, data

        devices, backend = jax.local_devices(), jax.default_backend()
        scale = "quick" if quick else "cpu" if backend == "cpu" else "accelerator"
        return {
            "machine": {
                **{"python": platform.python_version(), "jax": jax.__version__},
                **{"backend": backend, "device": devices[0].device_kind, "devices": len(devices)},
            },
            "scale": scale,
            "missing": [v for k, v in _DECODERS.items() if not importlib.util.find_spec(k)],
            "data": data.stage(photos, SCALES[scale].photos, pathlib.Path(folder)),
            "cases": {group: list(names) for group, names in cases.CASES.items()},
        }

    def agree(self, group: str, names: list[str], **_: Any) -> Reply:
        from benchmarks.accelerator import agreement, cases

        chosen = {name: cases.CASES[group][name] for name in names}
        return {"cases": agreement.check_all(chosen, jax.local_devices())}

    def rate(self, workload: str, batch: int, loader: str, scale: str, **context: Any) -> Reply:
        side, job = _load(loader, dataclasses.replace(MEASURED[workload], batch=batch), **context)
        is_peer = _LOADERS[loader].role == "peer"
        seconds = SCALES[scale].seconds * (2 if is_peer or workload == "imagenet" else 1)
        replies = []
        for name, settings in side.settings(job).items():
            gc.collect()
            before = 0 if is_peer else _device_bytes()
            if job.workload.consumer == "scan":
                count = min(SCALES[scale].scanned // batch, _MOST_SCANNED_BATCHES)
                consumer: Idle = consumers.Scan(side, job, count)
            else:
                consumer = consumers.Overlapping(side, job, settings)
            with contextlib.closing(consumer):
                reply = consumer.start() | {"settings": name}
                consumer.warm_up(seconds)
                turns = [consumer.turn(seconds, 1) for _ in range(1 if is_peer else _TURNS)]
                for key in turns[0]:
                    reply[key] = statistics.median(turn[key] for turn in turns)
                reply["rates"] = [turn["rate"] for turn in turns]
                if not is_peer:
                    reply["device_mb"] = (_most_device_bytes(consumer) - before) / 1e6
            replies.append(reply)
        return max(replies, key=lambda reply: reply["rate"]) | {"versions": _versions(side)}

    def train(self, workload: str, loader: str, scale: str, **context: Any) -> Reply:
        sizes = SCALES[scale]
        fed = dataclasses.replace(MEASURED[workload], batch=sizes.resnet_batch, consumer="training")
        gc.collect()
        before = _device_bytes()
        consumer = consumers.ResNet(*_load(loader, fed, **context), small=sizes.sample)
        with contextlib.closing(consumer):
            reply = consumer.measure(sizes.resnet_steps)
            return reply | {"device_mb": (_most_device_bytes(consumer) - before) / 1e6}


_LOADERS = {loader.name: loader for loader in LOADERS}


def _load(name: str, workload: Any, folder: str, gpu: bool) -> tuple[ModuleType, Job]:
    loader = _LOADERS[name]
    side = importlib.import_module(f"benchmarks.compare.sides.{loader.side}")
    # A peer's process does not start JAX's threads, since torch forks.
    several = loader.role != "peer" and jax.local_device_count() > 1
    mesh = jax.sharding.Mesh(jax.local_devices(), "data") if several else None
    return side, Job(workload, pathlib.Path(folder), dict(loader.options), gpu, mesh)


def _versions(side: ModuleType) -> dict[str, str]:
    found = {}
    for package in side.PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _most_device_bytes(consumer: Idle) -> int:
    most = _device_bytes()
    for _ in range(3):
        if consumer.between_turns():
            most = max(most, _device_bytes())
    return most


def _device_bytes() -> int:
    """In use on the first device. The CPU's allocator keeps no count, so there it is the arrays."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_in_use"]
    arrays = jax.live_arrays()
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


if __name__ == "__main__":
    process.serve(Worker())
