"""Pulls batches as a training loop would, and finds the stage that holds them back.

Stages overlap, on different numbers of threads, so their summed times cannot be compared. But
the slowest always has work waiting and is never idle, while the others wait for it. So what is
measured is the share of the time in which each stage had at least one thread at work.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdata._dataset import Dataset
from jaxdata._device import residency, sharding
from jaxdata._elements.trees import Tree
from jaxdata._inspect import fields
from jaxdata._iterator import lanes
from jaxdata._threads import concurrency, machine, progress
from jaxdata._threads.stats import Stats
from jaxdata._verbs import recipes
from jaxdata._verbs.decode import Decode
from jaxdata._verbs.device_decode import DeviceDecode
from jaxdata._verbs.generate import Generate
from jaxdata._verbs.read import Read
from jaxdata._verbs.stage import Stage

T = TypeVar("T")
STAGES = ("read", "host_map", "transfer", "device", "compile")
_DECODE_ONCE = (
    "To decode each image only once, put `decode_images` and `cache` before shuffle. Before "
    "crops, give it a short_side."
)
# A queue that filled while the first batch compiled must drain before a rate means anything.
_LEAST_BATCHES = 16
_PATIENCE = 10
# Stages that are busy for this much of the busiest one's time are told apart by their threads.
_TIE = 0.9
_IDLE = 0.3
# Epochs need one program for full batches and one for a short one.
_USUAL_COMPILES = 2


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

    def __init__(self, ds: Dataset, epochs: int | None, stats: Stats | None = None) -> None:
        self._batches = _batches(ds, stats or Stats(), epochs)
        self._axes = fields.batch_axes(ds._stage)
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


class Timeline(Stats):
    def __init__(self) -> None:
        super().__init__()
        self.waits_for_devices = False
        self._guard = threading.Lock()
        self._active: collections.Counter[str] = collections.Counter()
        self._busy: dict[str, float] = collections.defaultdict(float)
        self._worked: dict[str, float] = collections.defaultdict(float)
        self._last = time.perf_counter()

    def timed(self, name: str, fn: Callable[..., T], *arguments: Any) -> T:
        self._advance(name, 1)
        try:
            result = super().timed(name, fn, *arguments)
            if self.waits_for_devices and name in ("transfer_seconds", "device_seconds"):
                jax.block_until_ready(result)  # Else only the dispatch would be timed.
            return result
        finally:
            self._advance(name, -1)

    def _advance(self, name: str, change: int) -> None:
        with self._guard:
            now = time.perf_counter()
            for each, threads in self._active.items():
                self._busy[each] += (now - self._last) * bool(threads)
                self._worked[each] += (now - self._last) * threads
            self._last = now
            self._active[name] += change

    def take(self) -> dict[str, tuple[float, float]]:
        """For each stage since the last call: seconds with any thread at work, and their sum."""
        self._advance("wait_seconds", 0)
        with self._guard:
            keys = {name: f"{name}_seconds" for name in STAGES}
            return {n: (self._busy.pop(k, 0), self._worked.pop(k, 0)) for n, k in keys.items()}


def profile(ds: Dataset, seconds: float) -> dict[str, Any]:
    """Runs for `seconds` in all: half as it is, for the rate, and half with each stage timed."""

    def done(tally: Tally) -> bool:
        enough = tally.batches >= _LEAST_BATCHES or tally.seconds >= _PATIENCE * seconds
        return enough and tally.seconds >= seconds / 2

    def steady() -> tuple[Tally, dict[str, tuple[float, float]], int]:
        """A stretch is taken again if a short last batch compiled in it."""
        for _ in range(_USUAL_COMPILES + 1):
            before = timeline.totals()["compiles"]
            timeline.take()
            tally = loop.pull(None, done)
            spent, compiles = timeline.take(), int(timeline.totals()["compiles"] - before)
            if not spent["compile"][0] or compiles > _USUAL_COMPILES:
                break
        return tally, spent, compiles

    def timing_streams(step: Stage) -> dict[str, Any]:
        return {"stream": _TimedStream(step.stream, timeline)} if isinstance(step, Generate) else {}

    timeline = Timeline()
    copy = Dataset(recipes.rebuilt(ds._stage, timing_streams))
    with contextlib.closing(Loop(copy, None, timeline)) as loop:
        free, _, _ = steady()
        timeline.waits_for_devices = True
        timed, spent, late_compiles = steady()
    if not (free.batches and timed.batches):
        raise ValueError("The dataset gives nothing after its first pass, so it cannot be timed.")
    shares = {name: min(busy / timed.seconds, 1) for name, (busy, _) in spent.items()}
    busiest = [name for name in STAGES if shares[name] >= max(_TIE * max(shares.values()), _IDLE)]
    widths = {
        "read": [step.width for step in ds._stage.walk() if isinstance(step, Read)],
        "host_map": [step.width for step in ds._stage.walk() if step.transforms and step.width],
    }
    threads = {name: concurrency.widest(each) for name, each in widths.items()}
    width = {name: threads.get(name, machine.cores()) for name in STAGES}
    slowest = max(busiest, key=lambda name: spent[name][1] / width[name], default="overhead")
    if slowest == "overhead" and recipes.remotes(ds._stage):
        slowest = "workers"  # Their time is spent in other processes.
    return {
        "examples_per_second": free.rate(),
        "ms_per_batch": 1e3 * free.seconds / free.batches,
        "first_batch_seconds": loop.first_seconds,
        "compiles": int(timeline.totals()["compiles"]),
        "late_compiles": late_compiles,
        "compile_seconds": timeline.totals()["compile_seconds"],
        "stages": {
            name: {"busy": shares[name], "thread_ms_per_batch": 1e3 * worked / timed.batches}
            for name, (_, worked) in spent.items()
        },
        "bottleneck": slowest,
        "advice": list(_advice(slowest, ds._stage)),
    }


class _TimedStream:
    """Iteration does not time the reads of a stream."""

    def __init__(self, stream: Any, timeline: Timeline) -> None:
        self._stream, self._timeline = stream, timeline

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._stream, name)
        return (lambda *args: self._timed(method(*args))) if name == "pieces" else method

    def _timed(self, pieces: Iterator[Any]) -> Iterator[Any]:
        while (piece := self._timeline.timed("read_seconds", next, pieces, None)) is not None:
            yield piece


def _uses_nvjpeg(step: Decode) -> bool:
    return isinstance(step, DeviceDecode) and step.uses_nvjpeg and not _is_cached(step)


def _is_cached(step: Decode) -> bool:
    """Whether it takes pixels from a cache."""
    cached = [above for above in step.lineage() if isinstance(above, Decode)][:-1]
    return any(not (above.jpeg_quality or above in step.walk()) for above in cached)


def _decoding_advice(step: Decode, platform: str) -> Iterator[str]:
    if _is_cached(step):
        yield f"Cached images are cropped on the host's {machine.cores()} cores."
        if platform != "cpu":
            yield f"Give {step.verb} `host: false`, and prefetch_to_device `resident: true`."
        return
    if _uses_nvjpeg(step):
        yield (
            "The GPU decodes plain JPEGs. The host checks each once for damage, so later epochs "
            "are faster, and it decodes other files and the largest crops."
        )
    elif platform == "gpu":
        yield (
            f"To decode JPEGs on the GPU, install the extra nvjpeg, and give {step.verb} "
            "`host: false`."
        )
    yield _DECODE_ONCE


def _advice(slowest: str, stage: Stage) -> Iterator[str]:
    target = sharding.Target.of(stage, numpy=False)
    host_maps = recipes.maps(stage, host=True)
    decodes = [step for step in stage.walk() if isinstance(step, Decode)]
    if across_hosts := lanes.advice(stage, target):
        yield across_hosts
    if slowest == "read":
        yield "Put `cache: FOLDER` after the source, so that later epochs read a local file."
        if any(source.max_readers == 1 for source in recipes.sources(stage)):
            yield (
                "One thread reads at a time. If the source is your own and is thread-safe, "
                "raise num_parallel_calls in from_source."
            )
        yield "If the reader decodes images, give it a smaller size, or use more cores."
    elif slowest == "host_map":
        if decodes:
            yield from _decoding_advice(decodes[-1], target.local_devices()[0].platform)
            if not host_maps:
                return
        yield f"The host maps are: {', '.join(s.function.name for s in host_maps) or 'padding'}."
        if any(not step.random for step in host_maps):
            yield "Put `cache` after those that are not random, and before shuffle: they run once."
        yield "Move arithmetic on arrays to a map without `host: true`, where it is compiled."
        if locked := [step.function.name for step in host_maps if step.threads in (None, 1)]:
            yield (
                f"Outside jd.io's decoders, {', '.join(locked)} runs one call at a time. If it is "
                "thread-safe, and waits for files or a network or calls a library such as Pillow, "
                "pass num_parallel_calls=jd.AUTOTUNE, which is -1 in a config."
            )
        else:
            yield (
                "A map that waits for files or a network gains from a larger num_parallel_calls. "
                f"One that computes needs more than these {machine.cores()} cores."
            )
    elif slowest == "transfer":
        if decodes and _uses_nvjpeg(decodes[-1]):
            yield f"This includes decoding on the GPU. {_DECODE_ONCE}"
        yield "Send uint8, and make floats in a map on the device. Drop unused fields first."
        if not all(verdict.resident for verdict in residency.decide(stage, target).values()):
            yield "If the data fits on the device, give prefetch_to_device `resident: true`."
    elif slowest == "device":
        crops = [step.verb for step in decodes if isinstance(step, DeviceDecode)]
        maps = [step.function.name for step in recipes.maps(stage, host=False)]
        yield f"The device program runs: {', '.join(crops + maps) or 'only the gather'}."
        if crops or maps:
            yield "Crop or shrink before costly ops, and `cache` after maps that are not random."
        if target.is_cpu:
            yield "The device is a CPU. Profile again on the accelerator that you will train on."
    elif slowest == "workers":
        yield "Nothing here is busy, so it waits for the workers or the network. Add workers."
    elif slowest == "compile":
        yield "Shapes keep changing, and each compiles. Fix them with pad_to, pack or a resize."
    else:
        yield "No stage is busy: the time goes into handing batches over."
        batched = fields.batch_axes(stage)
        yield "Use larger batches, or jd.scan." if batched else "Add a batch step."
