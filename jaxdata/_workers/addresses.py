"""Addresses and tokens. Whoever reaches Ray's port can run code, so only loopback goes without."""

import ipaddress
import os
import socket
from typing import Any

LOOPBACK = "127.0.0.1"
_REACH_SECONDS = 5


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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def settings(host: str) -> dict[str, str]:
    """Ray's environment variables for a cluster at `host`. Raises if that needs a token."""
    found = {"RAY_USAGE_STATS_ENABLED": "0"}
    default = os.path.expanduser("~/.ray/auth_token")
    given = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    wanted = not is_loopback(host) or os.environ.get("RAY_AUTH_MODE") == "token"
    if wanted and not given:
        if not os.path.isfile(default):
            raise PermissionError(
                f"Whoever reaches Ray at {host} can run code there, so it needs a token. Set "
                "$RAY_AUTH_TOKEN to the same secret on every machine, such as the output of "
                "`python -c 'import secrets; print(secrets.token_hex(32))'`."
            )
        found["RAY_AUTH_TOKEN_PATH"] = default
    found["RAY_AUTH_MODE"] = "token" if wanted or given else "disabled"
    if is_loopback(host):
        # Or Ray finds its own address by pointing a socket at a public DNS server.
        found["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return found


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


def answers(address: str) -> bool:
    try:
        reach(address)
    except ConnectionError:
        return False
    return True


def same(first: str, second: str) -> bool:
    (host, port), (other_host, other_port) = split(first), split(second)
    if port != other_port:
        return False
    return host == other_host or socket.gethostbyname(host) == socket.gethostbyname(other_host)
