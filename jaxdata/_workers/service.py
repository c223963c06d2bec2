"""A trainer's side of the service.

It asks the cluster's one coordinator for some rows of a recipe. The coordinator starts a Ray task
for them, or hands out the result of one that it started for another trainer.
"""

import atexit
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from typing import Any

import numpy as np
import ray
from ray import exceptions

from jaxdata._elements import columns
from jaxdata._elements.columns import Columns
from jaxdata._threads.pool import Limiter
from jaxdata._verbs.executor import Executor, Threads
from jaxdata._verbs.route import Rows
from jaxdata._verbs.stage import Stage
from jaxdata._workers import coordinator, nodes, packaging, worker
from jaxdata._workers.nodes import RayNode

_POLL_SECONDS, _PATIENCE_SECONDS = 0.5, 60
_PROBE_SECONDS, _MISSED_PROBES = 1, 3
_LEAVE_SECONDS, _ANSWER_SECONDS = 5, 30
_COORDINATOR_TRIES, _RETRIES = 6, 8
_PROCESS = uuid.uuid4().hex
_LOCK = threading.Lock()
_current: "Connection | None" = None


class Connection:
    """Through a `node` that it stops when it closes. With none, it is the program's own Ray.

    Ray ends a process whose node dies, and one that has missed the head for a minute. So a
    trainer joins through a node of its own, and leaves as soon as the head is gone.
    """

    def __init__(self, node: RayNode | None) -> None:
        if node:
            _attach(node)
        self.address = node.address if node else ray.get_runtime_context().gcs_address
        self._node = node
        self.ended = threading.Event()
        self._users, self._change = 0, threading.Condition()
        self._leaving, self._finding = threading.Lock(), threading.Lock()
        self._coordinator: Any = None
        threading.Thread(target=self._watch, name="jaxdata", daemon=True).start()
        atexit.register(self.close)

    def _answers(self) -> bool:
        with contextlib.suppress(ConnectionError):
            return bool(nodes.reach(self.address))
        return False

    def _watch(self) -> None:
        missed = 0
        while missed < _MISSED_PROBES and not self.ended.wait(_PROBE_SECONDS):
            missed = 0 if self._answers() else missed + 1
        self.close()

    def check(self, probe: bool = False) -> None:
        if self.ended.is_set() or (probe and not self._answers()):
            self.ended.set()
            raise ConnectionError(
                f"The service at {self.address} was lost. The iterator's state is intact: go on "
                "once the service is back, or restore it in the recipe without on_workers."
            )

    def coordinator(self, dead: Any = None) -> Any:
        """The cluster's coordinator, or its successor if that is `dead`."""
        with self._finding:
            if self._coordinator is dead or self._coordinator is None:
                self.check(probe=True)
                self._coordinator = coordinator.find()
            return self._coordinator

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Shutting Ray down under a thread that is calling it would crash."""
        with self._change:
            self.check()
            self._users += 1
        try:
            yield
        finally:
            with self._change:
                self._users -= 1
                self._change.notify_all()

    def close(self) -> None:
        with self._change:
            self.ended.set()
            self._change.wait_for(lambda: not self._users, _LEAVE_SECONDS)
        with self._leaving:
            node, self._node = self._node, None
            if node:
                ray.shutdown()
                node.close()


def connect(address: str | None) -> Connection:
    """To `address`; with None, to the Ray that the program has joined."""
    global _current
    with _LOCK:
        if _current and (_current.ended.is_set() or not ray.is_initialized()):
            _current.close()
            _current = None
        if not _current:
            node = RayNode(0, join=address) if address and not ray.is_initialized() else None
            _current = Connection(node)
        if address and nodes.resolve(address) != nodes.resolve(_current.address):
            raise ValueError(
                f"This process has joined the Ray at {_current.address}, and cannot also use "
                f"{address}. Give every on_workers the same address."
            )
        return _current


def _attach(node: RayNode) -> None:
    """Makes this process a Ray driver on `node`, and leaves its settings as they were."""
    # Or Ray swaps loopback for a public address. Its variable for this is read only at import.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = not nodes.is_loopback(node.host)
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        # Its warnings are advice for those who call it directly.
        with nodes.authenticating(node.auth_mode), warnings.catch_warnings(action="ignore"):
            quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
            ray.init(node.address, _node_ip_address=node.host, _temp_dir=node.folder, **quiet)
    except BaseException:
        node.close()
        raise
    finally:
        sys.excepthook = hook
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # A trainer may save a checkpoint in its own.


def status(address: str) -> dict[str, Any]:
    with connect(address).in_use():
        named = ray.util.list_named_actors(all_namespaces=True)
        ours = [ray.get_actor(**a) for a in named if a["namespace"] == coordinator.NAMESPACE]
        reports: list[Any] = ray.get([a.report.remote() for a in ours], timeout=_ANSWER_SECONDS)
        alive = [(n["NodeManagerAddress"], n["Resources"]) for n in ray.nodes() if n["Alive"]]
    return {
        "address": address,
        "nodes": [
            {"host": host, "cores": has.get("CPU", 0), "head": coordinator.HEAD in has}
            for host, has in alive
            if has.get("CPU") or coordinator.HEAD in has  # A trainer's own node takes no work.
        ],
        "jobs": [job for report in reports for job in report["jobs"]],
        "cache_bytes": sum(report["cache_bytes"] for report in reports),
        "cache_limit": sum(report["cache_limit"] for report in reports),
    }


@contextlib.contextmanager
def hosting(head: RayNode) -> Iterator[None]:
    """Holds the coordinator of a new service, so that it outlives every trainer."""
    with contextlib.closing(Connection(head)) as joined:
        ray.get(joined.coordinator().report.remote())
        yield


class RayExecutor(Executor):
    """Makes one stage for one pass. Each request waits on one of the pass's threads."""

    def __init__(self, parcel: packaging.Parcel, cluster: Any, threads: Threads) -> None:
        """It keeps the `cores` of `cluster` up to date."""
        self._cluster, self._pool, self._stats = cluster, threads.pool, threads.stats
        self._limiter = Limiter(lambda: cluster.workers or sys.maxsize)
        self._parcel, whole = parcel, isinstance(parcel.shared[0], Stage)
        self._recipe = packaging.name(parcel.shared[0]) if whole else parcel.digest
        self._connection = connect(cluster.address)
        program = os.path.basename(sys.argv[0]) or "python"
        name = f"{program} (process {os.getpid()} on {socket.gethostname()})"
        self._trainer = (f"{_PROCESS} {self._recipe}", name, self._recipe)
        self._sending = threading.Lock()

    def submit(self, stage: Stage, rows: Rows, given: Future, priority: int) -> Future:
        def fetch(fed: Columns) -> Columns:
            with self._connection.in_use():
                return self._fetch(stage, rows, self._parcel.task(stage, rows, fed))

        return self._pool.submit(priority, fetch, [given], limiter=self._limiter, may_block=True)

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
