"""Runs the steps within a time limit, in one child process at a time."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.accelerator.plan import Part, Step
from benchmarks.compare.process import Failed, Process

Reply = dict[str, Any]

# A step may run past its part's time by this share of the whole, since stopping it wastes it.
_GRACE = 1 / 12


class Runner:
    """A process is kept from step to step, until one fails or is another loader's."""

    def __init__(self, on_cpu: bool, context: dict[str, Any]) -> None:
        """`context` goes to the worker with every step."""
        self._on_cpu, self.context = on_cpu, context
        self._process: Process | None = None
        self._peer: str | None = None

    def __call__(self, step: Step, deadline: float) -> Reply:
        if step.peer != self._peer:
            self.close()
        self._peer = step.peer
        self._process = self._process or Process(
            sys.executable, "benchmarks.accelerator.worker", self._environment()
        )
        self._process.send(step.question, deadline=deadline, **self.context, **step.arguments)
        try:
            reply = self._process.answer(max(deadline - time.monotonic(), 0))
        except Failed as error:
            reply = {"error": str(error), "out_of_time": time.monotonic() >= deadline}
        if "error" in reply:  # What it has left running would slow the next step.
            self.close()
        return reply

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def _environment(self) -> dict[str, str]:
        platforms = "cpu" if self._on_cpu or self._peer else os.environ.get("JAX_PLATFORMS", "")
        if platforms and "cpu" not in platforms:
            platforms += ",cpu"  # The batches are compared with a CPU's.
        # With the card to itself, JAX takes its memory as in a user's program.
        memory = "XLA_PYTHON_CLIENT_PREALLOCATE"
        return {
            "JAX_PLATFORMS": platforms,
            "JAX_NUM_CPU_DEVICES": "8",
            memory: os.environ.get(memory, "true"),
        }


def run_parts(parts: Sequence[Part], end: float, run: Callable[[Step, float], Any]) -> None:
    """Calls `run` with each step and its deadline. A part has its share of the time that is left,
    and the steps that do not fit in it wait until all the parts have had theirs."""
    parts = [part for part in parts if part.steps]
    grace, postponed = _GRACE * (end - time.monotonic()), []
    for number, part in enumerate(parts):
        start = time.monotonic()
        until = start + (end - start) * part.share / sum(each.share for each in parts[number:])
        for step in part.steps:
            if time.monotonic() < until:
                run(step, min(until + grace, end))
            else:
                postponed.append(step)
    for step in postponed:
        if (now := time.monotonic()) < end:
            run(step, min(now + 2 * grace, end))
