"""Consumers that train a small Flax network on the batches."""

import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.compare.consumers import Idle, Reply, cpu_clock
from benchmarks.compare.job import Batch, channels_last
from benchmarks.compare.workloads import CLASSES


class _Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(CLASSES)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


_OPTIMIZER = optax.sgd(0.01, momentum=0.9)


@jax.jit
def _initial_state() -> Any:
    weights = _Network().init(jax.random.key(0), jnp.zeros((1, 24, 24, 3)))
    return weights, _OPTIMIZER.init(weights)


@jax.jit
def _step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
    def loss_of(weights: Any) -> jax.Array:
        logits = _Network().apply(weights, channels_last(batch["image"]))
        return optax.softmax_cross_entropy(logits, batch["label"]).mean()

    weights, momentum = state
    loss, gradient = jax.value_and_grad(loss_of)(weights)
    updates, momentum = _OPTIMIZER.update(gradient, momentum)
    return (optax.apply_updates(weights, updates), momentum), loss


class Training(Idle):
    """The usual loop: it asks for the next batch while the last step still runs."""

    def start(self) -> Reply:
        # The loader goes first, since torch forks and JAX's threads must not exist by then.
        batch = self.take()
        self._state, self._loss = _step(_initial_state(), batch)
        self._loss.block_until_ready()
        return {}

    def take(self) -> Batch:
        return {name: _to_device(array) for name, array in next(self.batches).items()}

    def between_turns(self) -> bool:
        before = self._loss
        self._state, self._loss = _step(self._state, self.take())
        before.block_until_ready()
        return True

    def turn(self, seconds: float, rounds: int) -> Reply:
        steps, cpu_time = self.steps(rounds), cpu_clock()
        for _ in range(8):
            self.between_turns()
        self._loss.block_until_ready()
        start, busy = time.perf_counter(), cpu_time()
        for _ in range(steps):
            self.between_turns()
        self._loss.block_until_ready()
        reply = self.rates(steps * self.job.batch, time.perf_counter() - start, cpu_time() - busy)
        return reply | {"waiting": self._waiting(max(16, steps // 3)), "loss": float(self._loss)}

    def steps(self, rounds: int) -> int:
        return -(-self.job.length // (self.job.batch * rounds))

    def rates(self, examples: int, seconds: float, busy: float) -> Reply:
        epoch = seconds * self.job.length / examples
        return super().rates(examples, seconds, busy) | {"epoch_s": epoch}

    def _waiting(self, steps: int) -> float:
        waited, start = 0.0, time.perf_counter()
        for _ in range(steps):
            asked = time.perf_counter()
            batch = jax.block_until_ready(self.take())
            waited += time.perf_counter() - asked
            self._state, self._loss = _step(self._state, batch)
            self._loss.block_until_ready()
        return waited / (time.perf_counter() - start)


class Scan(Training):
    """The same steps, under `jd.scan`."""

    def start(self) -> Reply:
        self._state, self._part = _initial_state(), None
        return {}

    def between_turns(self) -> bool:
        return False

    def turn(self, seconds: float, rounds: int) -> Reply:
        if self._part is None:
            self._part = self.side.dataset(self.job).take(self.steps(rounds))
            self._scan()
        start, busy = time.perf_counter(), time.process_time()
        losses = self._scan()
        seconds, busy = time.perf_counter() - start, time.process_time() - busy
        return self.rates(len(losses) * self.job.batch, seconds, busy) | {"loss": float(losses[-1])}

    def _scan(self) -> np.ndarray:
        self._state, losses = self.side.jd.scan(_step, self._state, self._part)
        return np.asarray(losses)


def _to_device(array: Any) -> jax.Array:
    if isinstance(array, jax.Array):
        return array
    if hasattr(array, "__cuda_array_interface__"):
        return jax.dlpack.from_dlpack(array)
    return jax.device_put(np.asarray(array))
