"""`jaxdata run`."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

import click

from jaxdata._cli import opening, output

DEFAULT_SECONDS = 10.0


@click.command("run")
@opening.takes_config
@click.option("--steps", type=click.IntRange(1), help="Stop after this many batches.")
@click.option("--epochs", type=click.IntRange(1), help="Stop after this many epochs.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="Stop after this long.")
@click.option(
    "--save-config",
    metavar="FILE",
    callback=opening.writable,
    help="Write the resolved config, with the seeds that were drawn.",
)
@output.json_option
def command(
    target: opening.Target,
    steps: int | None,
    epochs: int | None,
    seconds: float | None,
    save_config: pathlib.Path | None,
    as_json: bool,
) -> None:
    """Pull batches, and print their shapes, devices and rate.

    With no limit given, it stops after one epoch or 10 seconds.
    """
    from jaxdata._inspect import running
    from jaxdata._threads.stats import Stats

    builder, name, ds = target.one()
    if save_config:
        builder.save(save_config)
    if not (steps or seconds or (epochs and not ds._stage.endless)):
        epochs, seconds = 1, DEFAULT_SECONDS
    with contextlib.closing(running.Loop(ds, Stats(), epochs)) as loop:
        rest = loop.pull(steps and steps - 1, lambda tally: tally.seconds >= (seconds or 1e18))
    facts = {
        "dataset": name,
        "fields": running.describe(loop.first),
        "batches": rest.batches + 1,
        "examples": rest.examples + loop.examples_in(loop.first),
        "first_batch_seconds": loop.first_seconds,
        "seconds": rest.seconds,
        "examples_per_second": rest.rate(),
    }
    output.report(facts, _lines(facts), as_json)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    batches = output.counted(facts["batches"], "batch", "batches")
    yield f"{facts['dataset']}: {batches}, {output.counted(facts['examples'], 'example')}"
    yield from output.table([(n, output.shape(f), _place(f)) for n, f in facts["fields"].items()])
    yield f"First batch after {facts['first_batch_seconds']:.2f} s, with loading and compiling."
    if rate := facts["examples_per_second"]:
        yield f"Then {rate:,.0f} examples a second, over {facts['seconds']:.2f} s."


def _place(field: dict[str, Any]) -> str:
    devices = field.get("devices", ["the host"])
    if len(devices) == 1:
        return f"on {devices[0]}"
    span = f"{devices[0]} to {devices[-1]}"
    return f"on {len(devices)} devices, {span}, each with {field['shard_shape']}"
