"""The one actor of a cluster. It starts each piece of work once, for all trainers that ask.

It owns the tasks, so a trainer that dies takes no result with it. It never waits for one, so a
trainer that stalls holds no other back: what has left the cache is simply made again.

It ends with the program that started it. Were it detached, it would outlive that program's Ray
job, and Ray ends the workers of a finished job whenever they are idle.
"""

import collections
import dataclasses
import os
import threading
import time
from typing import Any

import jax
import numpy as np
import ray

import jaxdata
from jaxdata._workers import nodes, worker

NAMESPACE = "jaxdata"
HEAD = "node:__internal_head__"
Limits = tuple[int | None, int]
"""A trainer's most workers, and how often Ray starts its task again after a worker dies."""
_MOST_KEPT_BYTES = 1 << 30
_MOST_KEPT = 4096
_KEPT_SECONDS = 120
_IDLE_SECONDS = 600
_RATE_SECONDS = 10

# A worker changes its folder and hides the GPUs. Ray reuses a process only for tasks with the same
# runtime environment, so one of our own keeps that from the user's other tasks.
_APART = {"env_vars": {"JAXDATA_WORKER": "1"}}


def run(key: str, payload: np.ndarray, task: bytes) -> tuple[Any, worker.Report]:
    os.environ.update(worker.NO_ACCELERATORS)
    jax.config.update("jax_platforms", "cpu")
    if nodes.REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[nodes.REAL_HOME]
    return worker.run(key, lambda: payload.data, task)


@dataclasses.dataclass
class _Result:
    references: list[Any]
    made: float
    nbytes: int
    takers: set[str]


class _Trainer:
    """One process's use of one recipe, for `jaxdata status`."""

    def __init__(self, name: str, recipe: str) -> None:
        self.name, self.recipe, self.seen = name, recipe, 0.0
        self.counts = {"elements": 0, "shared": 0}
        self.recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=1024)

    def report(self, now: float) -> dict[str, Any]:
        recent = [(at, count) for at, count in self.recent if at > now - _RATE_SECONDS]
        rate = sum(count for _, count in recent[1:]) / (now - recent[0][0]) if recent else 0
        times = {"elements_per_second": round(rate, 1), "idle_seconds": round(now - self.seen, 1)}
        return {"name": self.name, "recipe": self.recipe[:8], **self.counts, **times}


class Coordinator:
    """Ray runs its methods one at a time, so it needs no lock."""

    def __init__(self) -> None:
        self._run: Any = ray.remote(num_returns=2, runtime_env=_APART)(run)
        store = ray.cluster_resources().get("object_store_memory", 0) / len(ray.nodes())
        self._room = int(min(store // 4, _MOST_KEPT_BYTES))
        self._cpus = ray.cluster_resources().get("CPU", 0)
        self._recipes: dict[str, Any] = {}
        self._results: collections.OrderedDict[str, _Result] = collections.OrderedDict()
        self._trainers: dict[str, _Trainer] = {}
        self._nbytes = self._typical = 0
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=_tidy_every_second, args=[itself], daemon=True).start()

    def request(
        self, trainer: tuple[str, ...], key: str, task: bytes, limits: Limits, payload: bytes
    ) -> tuple[list[Any], bool, float] | None:
        """References to the rows and to a report, whether they are shared, and the cluster's cores.

        None asks for the request again, with the recipe's `payload`.
        """
        (identity, name, recipe), (workers, retries), now = trainer, limits, time.monotonic()
        if payload:  # Ray does not copy an array, so a worker that has the recipe pays nothing.
            self._recipes[recipe] = ray.put(np.frombuffer(payload, np.uint8))
        if recipe not in self._recipes:
            return None
        self._trainers.setdefault(identity, _Trainer(name, recipe)).seen = now
        # A trainer's next pass is made afresh, as it would be without workers.
        if (result := self._results.get(key)) and identity not in result.takers:
            result.takers.add(identity)
            return result.references, True, self._cpus
        self.forget(key)
        # With more workers than cores, as for slow storage, each claims a part of one.
        cpus = min(max(self._cpus * 100 // workers, 1) / 100, 1) if workers else 1
        runner = self._run.options(num_cpus=cpus, max_retries=retries)
        references = runner.remote(recipe, self._recipes[recipe], task)
        self._results[key] = _Result(references, now, self._typical, {identity})
        self._nbytes += self._typical
        self._evict()
        return references, False, self._cpus

    def received(self, identity: str, key: str, elements: int, nbytes: int, shared: bool) -> None:
        if trainer := self._trainers.get(identity):
            trainer.counts["elements"] += elements
            trainer.counts["shared"] += elements * shared
            trainer.recent.append((time.monotonic(), elements))
        if result := self._results.get(key):
            self._nbytes += nbytes - result.nbytes
            result.nbytes = self._typical = nbytes
        self._evict()

    def forget(self, key: str) -> None:
        if result := self._results.pop(key, None):
            self._nbytes -= result.nbytes

    def report(self) -> dict[str, Any]:
        jobs = [trainer.report(time.monotonic()) for trainer in self._trainers.values()]
        return {"jobs": jobs, "cache_bytes": self._nbytes, "cache_limit": self._room}

    def tidy(self, cpus: float) -> None:
        self._cpus, old = cpus, time.monotonic() - _IDLE_SECONDS
        self._trainers = {k: trainer for k, trainer in self._trainers.items() if trainer.seen > old}
        used = {trainer.recipe for trainer in self._trainers.values()}
        self._recipes = {k: payload for k, payload in self._recipes.items() if k in used}
        self._evict()

    def _evict(self) -> None:
        expired = time.monotonic() - _KEPT_SECONDS
        while self._results:
            key, oldest = next(iter(self._results.items()))
            full = self._nbytes >= self._room or len(self._results) > _MOST_KEPT
            if not (full or oldest.made < expired):
                return
            self.forget(key)


def _tidy_every_second(actor: Any) -> None:
    while True:
        time.sleep(1)
        actor.tidy.remote(ray.cluster_resources().get("CPU", 0))


def find() -> Any:
    """The cluster's coordinator, which is started if there is none. Its starter must hold it."""
    # Programs with other code or another Ray runtime environment get a coordinator each.
    environment = worker.digest(ray.get_runtime_context().get_runtime_env_string().encode())
    options = {
        "name": f"coordinator-{jaxdata.__version__}-{environment[:8]}",
        "namespace": NAMESPACE,
        "get_if_exists": True,
        "num_cpus": 0,
        "resources": {HEAD: 0.001},  # Other nodes may come and go.
    }
    return ray.remote(Coordinator).options(**options).remote()
