"""A trainer's side of the service."""

import functools
import os
import pickle
import socket
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._elements import columns
from jaxdata._elements.columns import Column, Columns
from jaxdata._threads.pool import Limiter
from jaxdata._threads.stats import Stats
from jaxdata._verbs.executor import Executor, Threads
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import connection, coordinator, packaging, worker

MOST_IN_FLIGHT = 2048
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 60
_COORDINATOR_TRIES = 6
_PROCESS = uuid.uuid4().hex


class Cluster(NamedTuple):
    address: str | None
    workers: int | None

    def connect(self, stage: Stage, threads: Threads) -> Executor:
        return Client(stage, self, threads)

    def requests(self) -> int:
        """It follows the cluster as nodes join."""
        joined = connection.current()
        return min(2 * (self.workers or (int(joined.cpus) if joined else 0)), MOST_IN_FLIGHT)


class Client(Executor):
    """One pass's use of one remote stage. It is made on one thread, and used from many."""

    def __init__(self, stage: Stage, cluster: Cluster, threads: Threads) -> None:
        connection.prepare(cluster.address)
        self._stage, self._cluster = stage, cluster
        self._pool, self._stats = threads.pool, threads.stats
        self._limiter = Limiter(lambda: cluster.workers or MOST_IN_FLIGHT)
        self._payload = packaging.payload(stage)
        self._recipe = packaging.name(stage)
        self._connection = connection.connect(cluster.address)
        program = os.path.basename(sys.argv[0]) or "python"
        name = f"{program} (process {os.getpid()} on {socket.gethostname()})"
        self._job = (f"{_PROCESS} {self._recipe}", name, self._recipe)
        self._lock = threading.Lock()

    def submit(self, stage: Stage, rows: Rows, priority: int) -> Future:
        pool = self._pool
        ask = functools.partial(self.fetch, rows, self._stats, lambda: pool.closed)
        return pool.submit(priority, ask, limiter=self._limiter, may_block=True)

    def fetch(self, rows: Rows, stats: Stats, abandoned: Callable[[], bool]) -> Columns:
        """The elements at `rows`, which have one axis."""
        import ray.exceptions as failures

        key = worker.digest(self._recipe.encode(), *(array.tobytes() for array in rows))
        get = functools.partial(self._get, abandoned)
        with self._connection.in_use():
            actor = None
            # The coordinator ends with the trainer that started it, and Ray takes a moment to see.
            for attempt in range(_COORDINATOR_TRIES):
                time.sleep(attempt * _POLL_SECONDS)
                actor = self._connection.coordinator(dead=actor)
                try:
                    return self._fetch(actor, key, rows, stats, get)
                except failures.RayError as error:
                    self._connection.check(probe=True)
                    actor.forget.remote(key)
                    failure = error
                if not isinstance(failure, failures.RayActorError | failures.ObjectLostError):
                    break
        if isinstance(failure, failures.WorkerCrashedError | failures.OutOfMemoryError):
            raise RuntimeError(
                f"{coordinator.RETRIES + 1} workers in a row died on {_span(rows)} of "
                f"{self._stage.describe()}. One of those elements may crash the function, "
                "or take all the memory."
            )
        raise RuntimeError(
            f"The service cannot make {_span(rows)}. Every node needs jaxdata, in the trainer's "
            f"version. Ray said: {failure}"
        )

    def _fetch(
        self, actor: Any, key: str, rows: Rows, stats: Stats, get: Callable[[Any], Any]
    ) -> Columns:
        request = (self._job, key, rows, self._cluster.workers)
        while (answer := get(actor.request.remote(*request))) is None:
            with self._lock:  # The other threads then find it registered.
                if answer := get(actor.request.remote(*request)):
                    break
                get(actor.register.remote(self._recipe, self._payload))
        references, shared, self._connection.cpus = answer
        made, report = get(references)
        if report.error:
            actor.forget.remote(key)
            raise _rebuilt(report.error)
        actor.received.remote(self._job[0], key, len(rows.positions), report.nbytes, shared)
        stats.add("shared_requests" if shared else "worker_requests", 1)
        for name, seconds in ({} if shared else report.seconds).items():
            stats.add(name, seconds)
        return jax.tree.map(_owned, made)

    def _get(self, abandoned: Callable[[], bool], reference: Any) -> Any:
        import ray

        start = time.monotonic()
        while not abandoned():
            try:
                return ray.get(reference, timeout=_POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                self._connection.check()
            if not self._connection.cpus and time.monotonic() > start + _PATIENCE_SECONDS:
                start = float("inf")
                address = self._connection.address
                warnings.warn(
                    f"Waiting for workers. Add some with `jaxdata serve --join {address}`.",
                    stacklevel=1,
                )
        raise CancelledError


def _owned(column: Column) -> Column:
    """Ray's arrays are read-only views of its store, which they would keep from being freed."""
    return columns.take(column, np.arange(len(column)))


def _span(rows: Rows) -> str:
    positions = np.unique(rows.positions).tolist()
    if positions[-1] - positions[0] + 1 == len(positions):
        return f"positions {positions[0]} to {positions[-1]}"
    return f"positions {', '.join(map(str, positions[:256]))}{', ...' * (len(positions) > 256)}"


def _rebuilt(pickled: bytes) -> Exception:
    error, notes = pickle.loads(pickled)
    error.__notes__ = notes
    if isinstance(error, FileNotFoundError | PermissionError):
        error.add_note("Workers read files themselves, so each node needs them at the same path.")
    return error
