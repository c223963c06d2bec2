"""Addresses and tokens. Whoever reaches Ray's port can run code, so only loopback goes without."""

import contextlib
import importlib.util
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

LOOPBACK = "127.0.0.1"
TOKEN_FILE = "~/.ray/auth_token"
_REACH_SECONDS = 5


def check_installed() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ImportError("A service runs on Ray. Install jaxdata with its extra, as in '.[ray]'.")


def split(address: Any) -> tuple[str, int]:
    if not isinstance(address, str):
        hint = f" For the number of workers, pass workers={address}." * isinstance(address, int)
        raise TypeError(f"An address is text, such as '10.0.0.5:6379'. Got {address!r}.{hint}")
    if "@" in address or "?" in address:  # It may hold a secret, so it is not shown.
        raise ValueError("An address is host:port alone. Put the token in $RAY_AUTH_TOKEN.")
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(
            f"An address is host:port, as `jaxdata serve` prints it. Got {address!r}. "
            "For an existing Ray cluster, give its head's address and not a ray:// one."
        )
    host = host.strip("[]")
    return (LOOPBACK if host == "localhost" else host), int(port)


def resolve(address: str) -> tuple[str, int]:
    host, port = split(address)
    return host if ":" in host else socket.gethostbyname(host), port


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def auth_mode(host: str) -> str:
    """`$RAY_AUTH_MODE` for a cluster at `host`. Raises if it needs a token, and there is none."""
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    wanted = not is_loopback(host) or os.environ.get("RAY_AUTH_MODE") == "token"
    if wanted and not (given or os.path.isfile(os.path.expanduser(TOKEN_FILE))):
        raise PermissionError(
            f"Whoever reaches Ray at {host} can run code there, so it needs a token. Set "
            "$RAY_AUTH_TOKEN to the same secret on every machine, such as the output of "
            "`python -c 'import secrets; print(secrets.token_hex(32))'`."
        )
    return "token" if wanted or given else "disabled"


@contextlib.contextmanager
def authenticating(mode: str) -> Iterator[None]:
    """Ray takes its mode only from the environment, as it is imported and as it connects."""
    before, os.environ["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE"), mode
    try:
        yield
    finally:
        del os.environ["RAY_AUTH_MODE"]
        os.environ.update({} if before is None else {"RAY_AUTH_MODE": before})


def import_ray(address: str | None = None, host: str = LOOPBACK) -> None:
    """For the cluster at `address`, or a new one on `host`. It comes before our other modules."""
    check_installed()
    if "ray" not in sys.modules:
        with authenticating(auth_mode(split(address)[0] if address else host)):
            importlib.import_module("ray")


def reach(address: str) -> str:
    """This machine's address, as the service sees it. Raises within five seconds."""
    try:
        with socket.create_connection(split(address), _REACH_SECONDS) as connection:
            return connection.getsockname()[0]
    except OSError as error:
        raise ConnectionError(
            f"No service answers at {address}: {error.strerror or error}. "
            "Start one with `jaxdata serve`, and use the address that it prints."
        ) from None
