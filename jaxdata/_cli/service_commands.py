"""`jaxdata serve` and `status`."""

import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from jaxdata._cli import output

DEFAULT_PORT = 6379


@click.command
@click.option("--join", metavar="ADDRESS", help="Add this machine to the service at host:port.")
@click.option("--host", help="The address to listen on. Any but 127.0.0.1 needs $RAY_AUTH_TOKEN.")
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"By default {DEFAULT_PORT}; 0 takes a free one."
)
@click.option("--cores", type=click.IntRange(0), help="How many cores to offer. By default, all.")
def serve(join: str | None, host: str | None, port: int | None, cores: int | None) -> None:
    """Start a data service and print its address, or add this machine to one.

    It runs until Ctrl-C or SIGTERM. Trainers use it through on_workers(ADDRESS).
    """
    if join and (host is not None or port is not None):
        raise click.UsageError("--host and --port are for a new service, and not for --join.")
    from jaxdata._workers import addresses, admin

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    port = DEFAULT_PORT if port is None else port
    host = addresses.LOOPBACK if host is None else host
    with admin.member(join, cores) if join else admin.head(host, port, cores) as node:
        output.say(node.address)
        output.note(f"{'Joined' if join else 'Serving'}. Ctrl-C stops this machine's workers.")
        node.process.wait()
    raise ConnectionError(f"This node of the service at {node.address} has stopped.")


@click.command
@click.argument("address", default=f"127.0.0.1:{DEFAULT_PORT}")
@output.json_option
def status(address: str, as_json: bool) -> None:
    """Show the nodes, jobs and rates of the data service at ADDRESS."""
    from jaxdata._workers import admin

    facts = admin.status(address)
    output.report(facts, _status_lines(facts), as_json)


def _status_lines(facts: dict[str, Any]) -> Iterator[str]:
    nodes, jobs = facts["nodes"], facts["jobs"]
    cache = f"{facts['cache_bytes'] / 1e6:,.0f} of {facts['cache_limit'] / 1e6:,.0f} MB cached"
    counts = f"{output.counted(len(nodes), 'node')}, {output.counted(len(jobs), 'job')}"
    yield f"{facts['address']}: {counts}, {cache}"
    yield from output.table(
        [(n["host"], output.counted(int(n["cores"]), "core"), "head" * n["head"]) for n in nodes]
    )
    rows = [
        (
            job["name"],
            job["recipe"],
            f"{job['elements_per_second']:,.0f}",
            f"{job['elements']:,}",
            f"{job['shared'] / max(job['elements'], 1):.0%}",
            f"{job['idle_seconds']:.0f} s",
        )
        for job in jobs
    ]
    if rows:
        yield from output.table(
            [("job", "recipe", "a second", "elements", "shared", "idle"), *rows]
        )
