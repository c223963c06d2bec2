"""Where one iterator's time goes."""

import collections
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jax.profiler import TraceAnnotation

T = TypeVar("T")


class Stats:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tallies = collections.Counter[Any]()
        self.ends: dict[Any, dict[int, int]] = {}
        """For each mixture of streams, the positions at which its parts ran out."""
        self._totals: dict[str, float] = {
            "wait_seconds": 0.0,
            "read_seconds": 0.0,
            "host_map_seconds": 0.0,
            "transfer_seconds": 0.0,
            "device_seconds": 0.0,
            "compile_seconds": 0.0,
            "compiles": 0,
            "ignored_errors": 0,
            "ignored_rests": 0,
            "worker_seconds": 0.0,
            "worker_requests": 0,
            "shared_requests": 0,
        }

    def add(self, name: str, amount: float) -> None:
        with self._lock:
            self._totals[name] += amount

    def tally(self, counts: Mapping[Any, int]) -> None:
        """Adds to the counters that stages have of their own."""
        with self._lock:
            self._tallies.update(counts)

    def tallies(self) -> dict[Any, int]:
        with self._lock:
            return dict(self._tallies)

    def reset_tallies(self) -> None:
        with self._lock:
            self._tallies.clear()
            self.ends.clear()

    def timed(self, name: str, fn: Callable[..., T], *arguments: Any) -> T:
        """Also a span in JAX's profiler, such as `jaxdata.read`."""
        start = time.perf_counter()
        try:
            with TraceAnnotation(f"jaxdata.{name.removesuffix('_seconds')}"):
                return fn(*arguments)
        finally:
            self.add(name, time.perf_counter() - start)

    def totals(self) -> dict[str, float]:
        with self._lock:
            return dict(self._totals)
