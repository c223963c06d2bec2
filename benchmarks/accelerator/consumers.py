"""What takes the batches and times them, without making the device wait for the host."""

import collections
import functools
import time
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.accelerator import resnet
from benchmarks.compare.consumers import Idle, Reply, ready
from benchmarks.compare.job import Batch, Job
from benchmarks.compare.training import Training
from benchmarks.compare.workloads import PHOTO

_AHEAD = 2


class Overlapping(Idle):
    """Waits for a batch only once it has asked for later ones, as a training loop does."""

    def __init__(self, side: ModuleType, job: Job, settings: dict[str, Any]) -> None:
        super().__init__(side, job, settings)
        self._unfinished: collections.deque[Batch] = collections.deque()

    def start(self) -> Reply:
        start = time.perf_counter()
        self._run(0, 1)
        return {"first_batch_s": time.perf_counter() - start}

    def take(self) -> Batch:
        self._unfinished.append(batch := next(self.batches))
        if len(self._unfinished) > _AHEAD:
            ready(self._unfinished.popleft())
        return batch

    def _run(self, seconds: float, fewest: int) -> int:
        count = super()._run(seconds, fewest)
        while self._unfinished:
            ready(self._unfinished.popleft())
        return count


class Scan(Idle):
    """Sums whole batches, in one compiled loop."""

    def __init__(self, side: ModuleType, job: Job, count: int) -> None:
        super().__init__(side, job, {})
        self._count, self._scan = count, side.scanner(job, _add, count)

    def take(self) -> Batch:
        return {"total": self._scan(jnp.float32(0)).block_until_ready()}

    def between_turns(self) -> bool:
        return False

    def turn(self, seconds: float, rounds: int) -> Reply:
        start, busy = time.perf_counter(), time.process_time()
        self.take()
        seconds, busy = time.perf_counter() - start, time.process_time() - busy
        return self.rates(self._count * self.job.batch, seconds, busy)


def _add(total: jax.Array, batch: Batch) -> tuple[jax.Array, None]:
    # The barrier has the batch written out, as a real step would need it.
    return total + sum(map(jnp.sum, jax.lax.optimization_barrier(batch).values())), None


@functools.cache
def _compiled_step(small: bool, size: int, whole: Any, split: Any) -> Any:
    """It can take a minute, and `jit` would do it again for arrays that are placed differently."""
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole),
        resnet.initial_state(small),
    )
    batch = {
        "image": jax.ShapeDtypeStruct((size, PHOTO, PHOTO, 3), jnp.float32, sharding=split),
        "label": jax.ShapeDtypeStruct((size,), jnp.int32, sharding=split),
    }
    return jax.jit(resnet.step, donate_argnums=0, out_shardings=whole).lower(state, batch).compile()


class ResNet(Training):
    def __init__(self, side: ModuleType, job: Job, small: bool) -> None:
        super().__init__(side, job, {})
        self._small = small

    def model(self) -> tuple[Any, Any]:
        whole, split = self.job.sharding(), self.job.sharding("data")
        state = jax.device_put(resnet.initial_state(self._small), whole)
        return state, _compiled_step(self._small, self.job.batch, whole, split)

    def measure(self, steps: int) -> Reply:
        self.start()
        # What was made ahead during compiling would hide a loader that cannot keep up.
        for _ in range(2 * steps):
            jax.block_until_ready(self.take())
        reply = self.train(steps, lead_in=1 + steps // 8)
        return reply | {"waiting": self.waiting(steps), "loss": float(self._loss)}
