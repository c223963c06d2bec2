"""The consumer that trains a network on the batches."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.compare.consumers import Idle, Reply, cpu_clock
from benchmarks.compare.job import Batch


class Training(Idle):
    """The usual loop: it asks for the next batch while the last step still runs."""

    def model(self) -> tuple[Any, Callable[[Any, Batch], tuple[Any, jax.Array]]]:
        """The first state, and the step that gives the next one and a loss."""
        from benchmarks.compare import network

        return network.initial_state(), network.step

    def start(self) -> Reply:
        # The loader goes first, since torch forks and JAX's threads must not exist by then.
        batch = self.take()
        state, self._step = self.model()
        self._state, self._loss = self._step(state, batch)
        self._loss.block_until_ready()
        return {}

    def take(self) -> Batch:
        return {name: _to_device(array) for name, array in next(self.batches).items()}

    def between_turns(self) -> bool:
        before = self._loss
        self._state, self._loss = self._step(self._state, self.take())
        before.block_until_ready()
        return True

    def turn(self, seconds: float, rounds: int) -> Reply:
        steps = -(-self.job.length // (self.job.batch * rounds))
        reply = self.train(steps, lead_in=8)
        return reply | {"waiting": self.waiting(max(16, steps // 3)), "loss": float(self._loss)}

    def train(self, steps: int, lead_in: int) -> Reply:
        cpu_time = cpu_clock()
        for _ in range(lead_in):
            self.between_turns()
        self._loss.block_until_ready()
        start, busy = time.perf_counter(), cpu_time()
        for _ in range(steps):
            self.between_turns()
        self._loss.block_until_ready()
        return self.rates(steps * self.job.batch, time.perf_counter() - start, cpu_time() - busy)

    def rates(self, examples: int, seconds: float, busy: float) -> Reply:
        epoch = seconds * self.job.length / examples
        return super().rates(examples, seconds, busy) | {"epoch_s": epoch}

    def waiting(self, steps: int) -> float:
        """Each step is run to its end, so that the time until a batch is there is not its own."""
        waited, start = 0.0, time.perf_counter()
        for _ in range(steps):
            asked = time.perf_counter()
            batch = jax.block_until_ready(self.take())
            waited += time.perf_counter() - asked
            self._state, self._loss = self._step(self._state, batch)
            self._loss.block_until_ready()
        return waited / (time.perf_counter() - start)


def _to_device(array: Any) -> jax.Array:
    if isinstance(array, jax.Array):
        return array
    if hasattr(array, "__cuda_array_interface__"):
        return jax.dlpack.from_dlpack(array)
    return jax.device_put(np.asarray(array))
