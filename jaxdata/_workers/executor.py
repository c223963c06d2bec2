"""A trainer's side of the service.

It asks the cluster's one coordinator for some rows of a recipe. The coordinator starts a Ray task
for them, or hands out the result of one that it started for another trainer.
"""

import os
import socket
import sys
import threading
import time
import uuid
import warnings
from concurrent.futures import CancelledError, Future
from typing import Any

import numpy as np
import ray
from ray import exceptions

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._threads.pool import Limiter, done
from jaxdata._verbs.executor import Remote, Threads
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import connection, packaging, worker

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 60
_COORDINATOR_TRIES = 6
_RETRIES = 8
_PROCESS = uuid.uuid4().hex


class RayExecutor(Remote):
    """Makes one stage for one pass. Each request waits on one of the pass's threads."""

    def __init__(self, parcel: packaging.Parcel, cluster: Any, threads: Threads) -> None:
        """It keeps the `cores` of `cluster` up to date."""
        self._cluster, self._pool, self._stats = cluster, threads.pool, threads.stats
        self._limiter = Limiter(lambda: cluster.workers or sys.maxsize)
        self._parcel, whole = parcel, isinstance(parcel.shared[0], Stage)
        self._recipe = packaging.name(parcel.shared[0]) if whole else parcel.digest
        self._connection = connection.connect(cluster.address)
        program = os.path.basename(sys.argv[0]) or "python"
        name = f"{program} (process {os.getpid()} on {socket.gethostname()})"
        self._trainer = (f"{_PROCESS} {self._recipe}", name, self._recipe)
        self._sending = threading.Lock()

    def submit(
        self, stage: Stage, rows: Rows, priority: int, given: Future | None = None
    ) -> Future:
        def fetch(fed: Columns) -> Columns:
            with self._connection.in_use():
                return self._fetch(stage, rows, self._parcel.task(stage, rows, fed))

        needs = [given or done(None)]
        return self._pool.submit(priority, fetch, needs, limiter=self._limiter, may_block=True)

    def _fetch(self, stage: Stage, rows: Rows, task: bytes) -> Columns:
        key = worker.digest(self._recipe.encode(), task)
        actor = None
        # The coordinator ends with the trainer that started it, and Ray takes a moment to see.
        for attempt in range(_COORDINATOR_TRIES):
            time.sleep(attempt * _POLL_SECONDS)
            actor = self._connection.coordinator(dead=actor)
            try:
                return self._ask(actor, key, task, len(rows.positions))
            except exceptions.RayError as error:
                self._connection.check(probe=True)
                actor.forget.remote(key)  # So that asking again tries again.
                failure = error
            if not isinstance(failure, exceptions.RayActorError | exceptions.ObjectLostError):
                break
        if isinstance(failure, exceptions.WorkerCrashedError | exceptions.OutOfMemoryError):
            raise RuntimeError(
                f"{_RETRIES + 1} workers in a row died on {_span(rows)} of "
                f"{stage.describe()}. One of those elements may crash the function, "
                "or take all the memory."
            )
        raise RuntimeError(
            f"The service cannot make {_span(rows)}. Every node needs jaxdata, in the trainer's "
            f"version. Ray said: {failure}"
        )

    def _ask(self, actor: Any, key: str, task: bytes, count: int) -> Columns:
        def request(payload: bytes = b"") -> Any:
            limits = self._cluster.workers, _RETRIES
            return self._get(actor.request.remote(self._trainer, key, task, limits, payload))

        if not (answer := request()):
            with self._sending:  # The other threads then find the recipe there.
                answer = request() or request(self._parcel.payload)
        references, shared, self._cluster.cores = answer
        made, report = self._get(references)
        if report.error:
            actor.forget.remote(key)
            report.check()
        actor.received.remote(self._trainer[0], key, count, report.nbytes, shared)
        counts = {"shared_requests": 1} if shared else {"worker_requests": 1, **report.seconds}
        for name, amount in counts.items():
            self._stats.add(name, amount)
        # Ray's arrays are read-only views of its store, which they would keep from being freed.
        return columns.take_all(worker.unpacked(made), np.arange(count))

    def _get(self, reference: Any) -> Any:
        patience = time.monotonic() + _PATIENCE_SECONDS
        while not self._pool.closed:
            try:
                return ray.get(reference, timeout=_POLL_SECONDS)
            except exceptions.GetTimeoutError:
                self._connection.check()
            if not self._cluster.cores and time.monotonic() > patience:
                patience, join = float("inf"), f"jaxdata serve --join {self._connection.address}"
                warnings.warn(f"Waiting for workers. Add some with `{join}`.", stacklevel=1)
        raise CancelledError


def _span(rows: Rows) -> str:
    positions = np.unique(rows.positions).tolist()
    if positions[-1] - positions[0] + 1 == len(positions):
        return f"positions {positions[0]} to {positions[-1]}"
    return f"positions {', '.join(map(str, positions[:256]))}{', ...' * (len(positions) > 256)}"
