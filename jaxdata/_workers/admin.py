"""What `jaxdata serve` and `jaxdata status` do."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

from jaxdata._workers import addresses, connection, coordinator, nodes

_ANSWER_SECONDS = 30


@contextlib.contextmanager
def head(host: str, port: int, cpus: int | None) -> Iterator[nodes.Node]:
    host = addresses.LOOPBACK if host == "localhost" else host
    if host in ("0.0.0.0", "::", ""):
        raise ValueError("Give the address by which other machines know this one, not a wildcard.")
    connection.prepare(f"{host}:1")
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Use an address of this machine, "
            "and a free port or --port 0."
        ) from None
    node = nodes.Node(host, port=port, cpus=cpus)
    with contextlib.closing(connection.through(node, host)) as joined:
        import ray

        ray.get(joined.coordinator().report.remote())
        yield node


def member(address: str, cpus: int | None) -> nodes.Node:
    connection.prepare(address)
    return nodes.Node(addresses.reach(address), cpus=cpus, join=address)


def status(address: str) -> dict[str, Any]:
    with connection.connect(address).in_use():
        import ray

        named = ray.util.list_named_actors(all_namespaces=True)
        ours = [entry["name"] for entry in named if entry["namespace"] == coordinator.NAMESPACE]
        actors = [ray.get_actor(name, coordinator.NAMESPACE) for name in ours]
        reports: list[Any] = ray.get(
            [actor.report.remote() for actor in actors], timeout=_ANSWER_SECONDS
        )
        machines = [
            {
                "host": node["NodeManagerAddress"],
                "cores": node["Resources"].get("CPU", 0),
                "head": "node:__internal_head__" in node["Resources"],
            }
            for node in ray.nodes()
            if node["Alive"]
        ]
    return {
        "address": address,
        # A trainer's own node, and this command's, take no work.
        "nodes": [node for node in machines if node["cores"] or node["head"]],
        "jobs": [job for report in reports for job in report["jobs"]],
        "cache_bytes": sum(report["cache_bytes"] for report in reports),
        "cache_limit": sum(report["cache_limit"] for report in reports),
    }
