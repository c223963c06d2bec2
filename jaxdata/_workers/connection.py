"""This process's one connection to Ray."""

import atexit
import contextlib
import importlib.util
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from jaxdata._workers import addresses, coordinator, nodes

_WATCH_SECONDS = 1
_MISSED_PROBES = 3
_LEAVE_SECONDS = 5
_LOCK = threading.Lock()
_CURRENT: list["Connection"] = []


def check_installed() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ImportError("Workers run on Ray. Install jaxdata with its extra, as in '.[ray]'.")


class Connection:
    """With no `node`, it is the program's own, and is never shut down here.

    Ray ends a process whose node dies, and one that has missed the head for a minute. So a
    trainer joins through a node of its own, and leaves as soon as the head is gone.
    """

    def __init__(self, address: str, node: nodes.Node | None, private: bool = False) -> None:
        self.address, self._node, self._private = address, node, private
        self.cpus = 0.0
        self._ended = threading.Event()
        self._lock = threading.RLock()
        self._users, self._change = 0, threading.Condition(self._lock)
        self._leaving, self._finding = threading.Lock(), threading.Lock()
        self._coordinator: Any = None
        threading.Thread(target=self._watch, name="jaxdata", daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def _watch(self) -> None:
        missed = 0
        while missed < _MISSED_PROBES and not self._ended.wait(_WATCH_SECONDS):
            missed = 0 if addresses.answers(self.address) else missed + 1
        self.close()

    def check(self, probe: bool = False) -> None:
        if probe and not addresses.answers(self.address):
            self._ended.set()
        if self.ended:
            raise ConnectionError(
                f"The service at {self.address} was lost. The iterator's state is intact: go on "
                "once the service is back, or restore it in the recipe without on_workers."
            )

    def coordinator(self, dead: Any = None) -> Any:
        """The cluster's coordinator, or its successor if that is `dead`."""
        with self._finding:
            if self._coordinator is dead or self._coordinator is None:
                self.check(probe=True)
                self._coordinator = coordinator.find(shares=not self._private)
            return self._coordinator

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Shutting Ray down under a thread that is calling it would crash."""
        with self._lock:
            self.check()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                self._change.notify_all()

    def close(self) -> None:
        with self._lock:
            self._ended.set()
            self._change.wait_for(lambda: not self._users, _LEAVE_SECONDS)
        with self._leaving:
            node, self._node = self._node, None
            if node:
                sys.modules["ray"].shutdown()
                node.stop()


def prepare(address: str | None) -> None:
    """Ray reads its settings at import, so this comes before anything imports it."""
    check_installed()
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        host = addresses.LOOPBACK if address is None else addresses.split(address)[0]
        os.environ.update(addresses.settings(host))


def current() -> Connection | None:
    return next((connection for connection in _CURRENT if not connection.ended), None)


def connect(address: str | None) -> Connection:
    """To `address`; with None, to the Ray that the program has joined, or else a private one."""
    prepare(address)
    with _LOCK:
        ray = sys.modules.get("ray")
        if _CURRENT and (_CURRENT[0].ended or not (ray and ray.is_initialized())):
            _CURRENT.pop().close()
        if not _CURRENT:
            joined = ray and ray.is_initialized() and ray.get_runtime_context().gcs_address
            _CURRENT.append(Connection(joined, None) if joined else _join(address))
            atexit.register(_CURRENT[0].close)
        elif address is None:
            return _CURRENT[0]
        if address is not None and not addresses.same(address, _CURRENT[0].address):
            raise ValueError(
                f"This process has joined the Ray at {_CURRENT[0].address}, and cannot also use "
                f"{address}. Give every on_workers the same address."
            )
        return _CURRENT[0]


def _join(address: str | None) -> Connection:
    if address is None:
        return through(nodes.Node(addresses.LOOPBACK), addresses.LOOPBACK, private=True)
    host = addresses.reach(address)
    return through(nodes.Node(host, cpus=0, join=address), host)


def through(node: nodes.Node, host: str, private: bool = False) -> Connection:
    """A connection that stops `node` when it closes."""
    try:
        _attach(node, host)
    except BaseException:
        node.stop()
        raise
    return Connection(node.address, node, private)


def _attach(node: nodes.Node, host: str) -> None:
    """Makes this process a Ray driver on `node`."""
    import ray

    # Ray reads this setting at import, which may have happened already.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = not addresses.is_loopback(host)
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Advice for those who call Ray directly.
        ray.init(
            node.address,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=host,
            _temp_dir=str(node.folder),
        )
    sys.excepthook = hook
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # A trainer may save a checkpoint in its own.
