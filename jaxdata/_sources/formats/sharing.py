"""Shares out the making of indexes among the processes of a JAX run.

It uses the key-value store of JAX's coordination service, which is no collective. So any thread may
call it, and no process waits for one that never makes the Dataset: only work that was begun is
waited for.
"""

import contextlib
import hashlib
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
from jax._src import distributed

from jaxdata._threads import pool

PATIENCE_SECONDS = 600.0
"""How long another process may take over one file."""

_NOTHING = zlib.compress(b"")


def rank() -> tuple[int, int]:
    """This process's number, and how many there are. Unlike JAX's own, it starts no backend."""
    state = distributed.global_state
    return (state.process_id, state.num_processes or 1) if state.client else (0, 1)


def made_here(name: str, make: Callable[[], bytes]) -> bool:
    """Makes it and hands it to the others, unless one of them has begun to."""
    if _client().key_value_increment(_key(name, "begun"), 1) > 1:
        return False
    data = b""
    try:
        data = make()
    finally:  # After a failure, each meets the error for itself.
        _client().key_value_set_bytes(_key(name, "made"), zlib.compress(data, 1))
    _taken(name)
    return True


def received(name: str) -> bytes:
    """What another process made. It is empty if that failed, or was long ago."""
    end = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < end:
        try:
            data = _client().blocking_key_value_get_bytes(_key(name, "made"), 1000)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                break
            pool.raise_if_closed()
        else:
            _taken(name)
            return zlib.decompress(data)
    return b""


def _taken(name: str) -> None:
    """The last process to take it frees the service's memory."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if _client().key_value_increment(_key(name, "taken"), 1) == rank()[1]:
            _client().key_value_set_bytes(_key(name, "made"), _NOTHING, allow_overwrite=True)


def _client() -> Any:
    return distributed.global_state.client


def _key(name: str, what: str) -> str:
    return f"jaxdata/{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}/{what}"
