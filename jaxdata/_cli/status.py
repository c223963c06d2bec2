"""`jaxdata status`."""

from collections.abc import Iterator
from typing import Any

import click

from jaxdata._cli import output, serve


@click.command("status")
@click.argument("address", default=f"127.0.0.1:{serve.DEFAULT_PORT}")
@output.json_option
def command(address: str, as_json: bool) -> None:
    """Show the nodes, jobs and rates of the data service at ADDRESS."""
    from jaxdata._workers import admin

    facts = admin.status(address)
    output.report(facts, _lines(facts), as_json)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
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
