"""What takes the batches and times them, in a loader's own process."""

import itertools
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import psutil

from benchmarks.compare import sameness
from benchmarks.compare.job import Batch, Job, to_numpy

Reply = dict[str, Any]


class Idle:
    """Waits for every batch, and does nothing with it."""

    fewest_batches = 4
    """In a turn."""

    def __init__(self, side: ModuleType, job: Job, settings: dict[str, Any]) -> None:
        self.side, self.job = side, job
        self.batches = side.batches(job, **settings)

    def start(self) -> Reply:
        start = time.perf_counter()
        self.take()
        seconds = time.perf_counter() - start
        # A whole epoch of photographs, so that every cache is full.
        if self.job.recipe.endswith("_cached"):
            for _ in range(self.job.length // self.job.batch + 1):
                self.take()
        return {"first_batch_s": seconds}

    def take(self) -> Batch:
        return ready(next(self.batches))

    def between_turns(self) -> bool:
        """Takes a batch, so that none piles up. False would mean that there is no need."""
        self.take()
        return True

    def warm_up(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while self.between_turns() and time.perf_counter() < deadline:
            pass

    def turn(self, seconds: float, rounds: int) -> Reply:
        cpu_time = cpu_clock()
        # Both ends are the first batch after a deadline, which is fair to batches in bursts.
        self._run(seconds / 8, 1)
        start, busy = time.perf_counter(), cpu_time()
        count = self._run(seconds, self.fewest_batches) * self.job.batch
        return self.rates(count, time.perf_counter() - start, cpu_time() - busy)

    def rates(self, examples: int, seconds: float, busy: float) -> Reply:
        rate = examples * self.job.workload.units_in_example / seconds
        return {"rate": rate, "cpu_us": busy / examples * 1e6}

    def sample(self) -> Reply:
        return sameness.summarize(self.job, self.batches)

    def close(self) -> None:
        self.batches.close()

    def _run(self, seconds: float, fewest: int) -> int:
        count, deadline = 0, time.perf_counter() + seconds
        while count < fewest or time.perf_counter() < deadline:
            self.take()
            count += 1
        return count


class FirstPass(Idle):
    """Times one whole pass, from opening the data. Each turn needs a new process."""

    def start(self) -> Reply:
        import tensorflow_datasets  # noqa: F401  Imports are not timed, and jaxdata's is lazy.

        return {}

    def between_turns(self) -> bool:
        return False

    def turn(self, seconds: float, rounds: int) -> Reply:
        start, busy = time.perf_counter(), time.process_time()
        self._kept = [self.take()]
        first = time.perf_counter() - start
        self._kept += map(ready, self.batches)
        seconds, busy = time.perf_counter() - start, time.process_time() - busy
        count = sum(len(batch["label"]) for batch in self._kept)
        return self.rates(count, seconds, busy) | {"first_batch_s": first}

    def sample(self) -> Reply:
        sums = [sum(int(to_numpy(b[k]).sum()) for b in self._kept) for k in ("image", "label")]
        return {"fields": sameness.fields(self._kept[0]), "sums": sums}


class Epochs(Idle):
    """Follows jaxdata's memory over many epochs, each with an iterator of its own."""

    COUNT = 50

    def start(self) -> Reply:
        import jax

        jax.jit(jax.numpy.negative)(1).block_until_ready()
        data = sum(column.nbytes for column in self.job.columns.values())
        process, after = psutil.Process(), []
        bare = process.memory_info().rss - data
        ds = self.side.dataset(self.job, endless=False)
        for _ in range(self.COUNT):
            for batch in ds:
                ready(batch)
            after.append(process.memory_info().rss - bare)
        first, last = (statistics.median(ten) / 1e6 for ten in (after[:10], after[-10:]))
        return {"bare_mb": bare / 1e6, "data_mb": data / 1e6, "early_mb": first, "late_mb": last}

    def between_turns(self) -> bool:
        return False


def cpu_clock() -> Callable[[], float]:
    """Gives the CPU seconds of this process and of the workers that it has now."""
    workers = psutil.Process().children(recursive=True)
    return lambda: time.process_time() + sum(itertools.chain(*(w.cpu_times()[:2] for w in workers)))


def ready(batch: Batch) -> Batch:
    for array in batch.values():
        if wait := getattr(array, "block_until_ready", None):
            wait()
    return batch
