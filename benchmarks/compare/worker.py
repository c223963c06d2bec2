"""A loader's process. It answers `Process.ask`, one method for each question."""

import contextlib
import gc
import importlib
import importlib.metadata
import pathlib
import platform
import re
import resource
import sys
from typing import Any

from benchmarks.compare import consumers, process
from benchmarks.compare.consumers import Reply
from benchmarks.compare.job import Job
from benchmarks.compare.workloads import WORKLOADS


class Worker:
    consumer: consumers.Idle | None = None

    def load(
        self, side: str, workload: str, folder: str, options: Any, gpu: bool, trials: bool = False
    ) -> Reply:
        """Imports, and reads the arrays. Nothing here is timed."""
        kind = "idle" if trials else WORKLOADS[workload].consumer
        self._class: type[consumers.Idle]
        if kind == "training":
            from benchmarks.compare import training

            self._class = training.Training
        else:
            others = {"first pass": consumers.FirstPass, "epochs": consumers.Epochs}
            self._class = others.get(kind, consumers.Idle)
        self._side = importlib.import_module(f"benchmarks.compare.sides.{side}")
        self._job = Job(WORKLOADS[workload], pathlib.Path(folder), options, gpu)
        versions = {"python": platform.python_version()}
        for package in self._side.PACKAGES + ("jax", "flax") * (kind == "training"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        return {"versions": versions, "choices": list(self._side.settings(self._job))}

    def trial(self, choice: str, seconds: float) -> Reply:
        consumer = consumers.Idle(self._side, self._job, self._side.settings(self._job)[choice])
        with contextlib.closing(consumer):
            consumer.start()
            consumer.warm_up(seconds / 2)
            reply = consumer.turn(seconds, 1)
        gc.collect()
        return reply

    def start(self, choice: str | None, seconds: float) -> Reply:
        """With no choice, or one that this workload lacks, the side's first is taken."""
        choices = self._side.settings(self._job)
        choice = choice if choice in choices else next(iter(choices))
        self.consumer = self._class(self._side, self._job, choices[choice])
        reply = self.consumer.start()
        self.consumer.warm_up(seconds / 2)
        return reply | {"settings": choice}

    def turn(self, seconds: float, rounds: int) -> Reply:
        assert self.consumer
        return self.consumer.turn(seconds, rounds)

    def sample(self) -> Reply:
        assert self.consumer
        return self.consumer.sample()

    def memory(self) -> Reply:
        return {"peak_mb": _peak_bytes() / 1e6}

    def between_questions(self) -> bool:
        return bool(self.consumer and self.consumer.between_turns())

    def close(self) -> None:
        if self.consumer:
            self.consumer.close()


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `ru_maxrss` starts at the parent's size.
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


if __name__ == "__main__":
    worker = Worker()
    process.serve(worker, worker.between_questions, worker.close)
