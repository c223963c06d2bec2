"""This process's one connection to Ray."""

import atexit
import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import ray

from jaxdata._workers import addresses, coordinator
from jaxdata._workers.nodes import RayNode

_PROBE_SECONDS = 1
_MISSED_PROBES = 3
_LEAVE_SECONDS = 5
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
            return bool(addresses.reach(self.address))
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
        if address and addresses.resolve(address) != addresses.resolve(_current.address):
            raise ValueError(
                f"This process has joined the Ray at {_current.address}, and cannot also use "
                f"{address}. Give every on_workers the same address."
            )
        return _current


def _attach(node: RayNode) -> None:
    """Makes this process a Ray driver on `node`, and leaves its settings as they were."""
    # Or Ray swaps loopback for a public address. Its variable for this is read only at import.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = not addresses.is_loopback(node.host)
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        # Its warnings are advice for those who call it directly.
        with addresses.authenticating(node.auth_mode), warnings.catch_warnings(action="ignore"):
            quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
            ray.init(node.address, _node_ip_address=node.host, _temp_dir=node.folder, **quiet)
    except BaseException:
        node.close()
        raise
    finally:
        sys.excepthook = hook
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # A trainer may save a checkpoint in its own.
