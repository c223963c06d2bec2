"""The one actor of a cluster. It starts each piece of work once, for all trainers that ask.

It owns the tasks, so a trainer that dies takes no result with it. It never waits for one, so a
trainer that stalls holds no other back: what has left the cache is simply made again.

It ends with the program that started it. Were it detached, it would outlive that program's Ray
job, and Ray ends the workers of a finished job whenever they are idle.
"""

import collections
import dataclasses
import importlib.metadata
import threading
import time
from typing import Any

import numpy as np

from jaxdata._workers import worker

NAMESPACE = "jaxdata"
RETRIES = 8
"""How often Ray starts a task again after its worker dies."""
_MOST_KEPT_BYTES = 1 << 30
_MOST_KEPT = 4096
_KEPT_SECONDS = 120
_IDLE_SECONDS = 600
_RATE_SECONDS = 10


@dataclasses.dataclass
class _Result:
    references: list[Any]
    made: float
    nbytes: int
    takers: set[str]


@dataclasses.dataclass
class _Job:
    name: str
    recipe: str
    seen: float = 0.0
    elements: int = 0
    shared: int = 0
    recent: collections.deque[tuple[float, int]] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=1024)
    )


class Coordinator:
    def __init__(self, shares: bool) -> None:
        import ray

        # A worker changes its folder and hides the GPUs. Ray reuses a process only for tasks with
        # the same runtime environment, so one of our own keeps that from the user's other tasks.
        apart = {"env_vars": {"JAXDATA_WORKER": "1"}}
        remote = ray.remote(num_returns=2, max_retries=RETRIES, runtime_env=apart)
        self._run: Any = remote(worker.run)
        store = ray.cluster_resources().get("object_store_memory", 0) / len(ray.nodes())
        self._room = min(store // 4, _MOST_KEPT_BYTES) if shares else 0
        self._cpus = ray.cluster_resources().get("CPU", 0)
        self._recipes: dict[str, tuple[Any, float]] = {}
        self._results: collections.OrderedDict[str, _Result] = collections.OrderedDict()
        self._nbytes = self._typical = 0
        self._jobs: dict[str, _Job] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._tidy, daemon=True).start()

    def register(self, recipe: str, payload: bytes) -> None:
        import ray

        # Ray does not copy an array, so a worker that has the recipe pays nothing for it.
        reference = ray.put(np.frombuffer(payload, np.uint8))
        with self._lock:
            self._recipes[recipe] = reference, time.monotonic()

    def request(
        self, job: tuple[str, str, str], key: str, rows: Any, workers: int | None
    ) -> tuple[list[Any], bool, float] | None:
        """References to the rows and to a report, whether another request had started them, and
        the cluster's cores.

        None asks for the recipe to be registered first.
        """
        identity, name, recipe = job
        with self._lock:
            if recipe not in self._recipes:
                return None
            now = time.monotonic()
            payload, _ = self._recipes[recipe]
            self._recipes[recipe] = payload, now
            self._jobs.setdefault(identity, _Job(name, recipe)).seen = now
            # A trainer's next pass is made afresh, as it would be without workers.
            if (result := self._results.get(key)) and identity not in result.takers:
                result.takers.add(identity)
                return result.references, True, self._cpus
            self._drop(key)
            # With more workers than cores, as for slow storage, each claims a part of one.
            cpus = min(max(self._cpus * 100 // workers, 1) / 100, 1) if workers else 1
            references = self._run.options(num_cpus=cpus).remote(recipe, payload, rows)
            self._results[key] = _Result(references, now, self._typical, {identity})
            self._nbytes += self._typical
            self._evict()
            return references, False, self._cpus

    def received(self, identity: str, key: str, elements: int, nbytes: int, shared: bool) -> None:
        with self._lock:
            if job := self._jobs.get(identity):
                job.elements += elements
                job.shared += elements * shared
                job.recent.append((time.monotonic(), elements))
            if result := self._results.get(key):
                self._nbytes += nbytes - result.nbytes
                result.nbytes = self._typical = nbytes
            self._evict()

    def forget(self, key: str) -> None:
        """A failure is not kept, so that asking again tries again."""
        with self._lock:
            self._drop(key)

    def report(self) -> dict[str, Any]:
        with self._lock:
            now = time.monotonic()
            jobs = [
                {
                    "name": job.name,
                    "recipe": job.recipe[:8],
                    "elements": job.elements,
                    "shared": job.shared,
                    "elements_per_second": _rate(job, now),
                    "idle_seconds": round(now - job.seen, 1),
                }
                for job in self._jobs.values()
            ]
            return {"jobs": jobs, "cache_bytes": self._nbytes, "cache_limit": int(self._room)}

    def _drop(self, key: str) -> None:
        if result := self._results.pop(key, None):
            self._nbytes -= result.nbytes

    def _evict(self) -> None:
        expired = time.monotonic() - _KEPT_SECONDS
        while self._results:
            key, oldest = next(iter(self._results.items()))
            full = self._nbytes >= self._room or len(self._results) > _MOST_KEPT
            if not (full or oldest.made < expired):
                return
            self._drop(key)

    def _tidy(self) -> None:
        import ray

        while True:
            time.sleep(1)
            self._cpus = ray.cluster_resources().get("CPU", 0)
            with self._lock:
                self._evict()
                old = time.monotonic() - _IDLE_SECONDS
                self._jobs = {k: job for k, job in self._jobs.items() if job.seen > old}
                self._recipes = {k: kept for k, kept in self._recipes.items() if kept[1] > old}


def _rate(job: _Job, now: float) -> float:
    recent = [(at, count) for at, count in job.recent if at > now - _RATE_SECONDS]
    return round(sum(count for _, count in recent[1:]) / (now - recent[0][0]), 1) if recent else 0


def _name_here() -> str:
    """Programs with other code or another Ray runtime environment get a coordinator each."""
    import ray

    environment = ray.get_runtime_context().get_runtime_env_string()
    version = importlib.metadata.version("jaxdata")
    return f"coordinator-{version}-{worker.digest(environment.encode())[:8]}"


def find(*, shares: bool) -> Any:
    """The cluster's coordinator, which is started if there is none. Its starter must hold it."""
    import ray

    options = {
        "name": _name_here(),
        "namespace": NAMESPACE,
        "get_if_exists": True,
        "num_cpus": 0,
        "resources": {"node:__internal_head__": 0.001},  # Other nodes may come and go.
    }
    return ray.remote(Coordinator).options(**options).remote(shares)
