"""Runs the loaders of a workload in turns."""

import collections
import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator
from typing import Any

from benchmarks.compare import sameness
from benchmarks.compare.loaders import Loader
from benchmarks.compare.process import Failed, Process
from benchmarks.compare.workloads import Workload

Row = dict[str, Any]

_MOST_FIRST_PASSES = 2


@dataclasses.dataclass
class Bench:
    folder: pathlib.Path
    pythons: dict[str, str]
    """By family."""
    rounds: int
    seconds: float | None
    gpu: bool
    _scouts: dict[str, Process] = dataclasses.field(default_factory=dict)
    _trials: dict[tuple[str, str, int], dict[str, float]] = dataclasses.field(default_factory=dict)

    def measure(self, workload: Workload, loaders: list[Loader]) -> dict[str, Row]:
        """A row for each loader. One that fails has an "error", and the rest go on."""
        rows: dict[str, Row] = {}
        for loader in loaders:
            rows[loader.name] = {"role": loader.role, "turns": collections.defaultdict(list)}
            if remark := loader.remarks.get(workload.recipe):
                rows[loader.name]["remark"] = remark
        if workload.consumer == "first pass":
            for _ in range(min(self.rounds, _MOST_FIRST_PASSES)):
                self._run(workload, loaders, rows, 1)
        else:
            self._run(workload, loaders, rows, 0 if workload.consumer == "epochs" else self.rounds)
        samples = {name: row["sample"] for name, row in rows.items() if "sample" in row}
        for name, sample in samples.items():
            rows[name]["sample"] = sameness.compare(sample, next(iter(samples.values())))
        return rows

    def close(self) -> None:
        for scout in self._scouts.values():
            scout.close()

    def _run(
        self, workload: Workload, loaders: list[Loader], rows: dict[str, Row], rounds: int
    ) -> None:
        seconds = self.seconds or workload.seconds
        live: dict[str, Process] = {}

        @contextlib.contextmanager
        def noting_failure(loader: Loader) -> Iterator[tuple[Process, Row]]:
            try:
                yield live[loader.name], rows[loader.name]
            except Failed as error:
                rows[loader.name] = {"role": loader.role, "error": str(error)}
                live.pop(loader.name).close()

        def remaining() -> list[Loader]:
            return [loader for loader in loaders if loader.name in live]

        try:
            for loader in loaders:  # They import together, since that is not timed.
                if "error" not in rows[loader.name]:
                    live[loader.name] = self._load(loader, workload)
            for loader in remaining():
                with noting_failure(loader) as (process, row):
                    row |= process.answer()
            for loader in remaining():
                with noting_failure(loader) as (process, row):
                    trials = self._try(loader, workload, row.pop("choices"), seconds)
                    best = max(trials, key=trials.__getitem__, default=None)
                    row |= {"trials": trials} | process.ask("start", choice=best, seconds=seconds)
            workers: dict[str, float] = collections.defaultdict(float)
            for number in range(rounds):
                for loader in remaining()[:: -1 if number % 2 else 1]:
                    with noting_failure(loader) as (process, row):
                        for key, value in process.ask(
                            "turn", seconds=seconds, rounds=rounds
                        ).items():
                            row["turns"][key].append(value)
                        workers[loader.name] = max(workers[loader.name], process.workers_mb())
            for loader in remaining():
                with noting_failure(loader) as (process, row):
                    row |= process.ask("memory")
                    row["peak_mb"] += workers[loader.name]
                    if workload.consumer in ("idle", "first pass") and loader.family != "limit":
                        row["sample"] = process.ask("sample")
        finally:
            for process in live.values():
                process.close()

    def _load(self, loader: Loader, workload: Workload, trials: bool = False) -> Process:
        python = loader.python or self.pythons[loader.family]
        process = self._scouts.get(loader.family) if trials else None
        process = process or Process(python, own_jaxdata=loader.role == "baseline")
        process.send(
            "load",
            side=loader.side,
            workload=workload.name,
            folder=str(self.folder),
            options=dict(loader.options),
            gpu=self.gpu,
            trials=trials,
        )
        return process

    def _try(
        self, loader: Loader, workload: Workload, choices: list[str], seconds: float
    ) -> dict[str, float]:
        """Each choice's rate, or 0 if it fails. A family's trials share one process of their own,
        so that they leave nothing compiled or allocated in a process that is measured."""
        if len(choices) == 1:
            return {}
        rates = self._trials.setdefault((loader.name, workload.recipe, workload.batch), {})
        loaded = False
        for choice in [choice for choice in choices if choice not in rates]:
            try:
                if not loaded:
                    scout = self._load(loader, workload, trials=True)
                    self._scouts[loader.family] = scout
                    loaded = bool(scout.answer())
                rates[choice] = scout.ask("trial", choice=choice, seconds=seconds)["rate"]
            except Failed:
                self._scouts.pop(loader.family).close()
                rates[choice], loaded = 0, False
        return rates
