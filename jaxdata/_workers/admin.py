"""What `jaxdata serve` and `jaxdata status` do."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

from jaxdata._workers import addresses
from jaxdata._workers.nodes import RayNode

_ANSWER_SECONDS = 30


@contextlib.contextmanager
def head(host: str, port: int, cpus: int | None) -> Iterator[RayNode]:
    host = addresses.LOOPBACK if host == "localhost" else host
    if host in ("0.0.0.0", "::", ""):
        raise ValueError("Give the address by which other machines know this one, not a wildcard.")
    addresses.auth_mode(host)
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Use an address of this machine, "
            "and a free port or --port 0."
        ) from None
    addresses.import_ray(host=host)
    import ray

    from jaxdata._workers import connection

    node = RayNode(cpus, host=host, port=port)
    with contextlib.closing(connection.Connection(node)) as joined:
        ray.get(joined.coordinator().report.remote())
        yield node


def member(address: str, cpus: int | None) -> contextlib.AbstractContextManager[RayNode]:
    addresses.check_installed()
    return contextlib.closing(RayNode(cpus, join=address))


def status(address: str) -> dict[str, Any]:
    addresses.import_ray(address)
    import ray

    from jaxdata._workers import connection, coordinator

    with connection.connect(address).in_use():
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
