"""`jaxdata serve`."""

import signal
import sys

import click

from jaxdata._cli import output

DEFAULT_PORT = 6379


@click.command("serve")
@click.option("--join", metavar="ADDRESS", help="Add this machine to the service at host:port.")
@click.option("--host", help="The address to listen on. Any but 127.0.0.1 needs $RAY_AUTH_TOKEN.")
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"By default {DEFAULT_PORT}; 0 takes a free one."
)
@click.option("--cores", type=click.IntRange(0), help="How many cores to offer. By default, all.")
def command(join: str | None, host: str | None, port: int | None, cores: int | None) -> None:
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
