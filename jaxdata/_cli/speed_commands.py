"""`jaxdata run` and `profile`."""

import contextlib
import pathlib
from collections.abc import Iterator
from typing import Any

import click

from jaxdata._cli import output
from jaxdata._cli.options import Selection, takes_config, writable

DEFAULT_SECONDS = 10.0
_SECONDS = click.FloatRange(0, min_open=True)
_WORDS = {
    "read": "reading",
    "host_map": "host maps",
    "transfer": "transfer",
    "device": "the device program",
    "compile": "compiling",
    "workers": "the workers",
    "overhead": "the cost of each batch in Python",
}


@click.command
@takes_config
@click.option("--steps", type=click.IntRange(1), help="Stop after this many batches.")
@click.option("--epochs", type=click.IntRange(1), help="Stop after this many epochs.")
@click.option("--seconds", type=_SECONDS, help="Stop after this long.")
@click.option(
    "--save-config",
    metavar="FILE",
    callback=writable,
    help="Write the resolved config, with the seeds that were drawn.",
)
@output.json_option
def run(
    selection: Selection,
    steps: int | None,
    epochs: int | None,
    seconds: float | None,
    save_config: pathlib.Path | None,
    as_json: bool,
) -> None:
    """Pull batches, and print their shapes, devices and rate.

    With no limit given, it stops after one epoch or 10 seconds.
    """
    from jaxdata._inspect import fields, profiling
    from jaxdata._threads.stats import Stats

    builder, name, ds = selection.one()
    if save_config:
        builder.save(save_config)
    if not (steps or seconds or (epochs and not ds._stage.endless)):
        epochs, seconds = 1, DEFAULT_SECONDS
    with contextlib.closing(profiling.Loop(ds, Stats(), epochs)) as loop:
        rest = loop.pull(steps and steps - 1, lambda tally: tally.seconds >= (seconds or 1e18))
    facts = {
        "dataset": name,
        "fields": fields.describe(loop.first),
        "batches": rest.batches + 1,
        "examples": rest.examples + loop.examples_in(loop.first),
        "first_batch_seconds": loop.first_seconds,
        "seconds": rest.seconds,
        "examples_per_second": rest.rate(),
    }
    output.report(facts, _run_lines(facts), as_json)


def _run_lines(facts: dict[str, Any]) -> Iterator[str]:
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


@click.command
@takes_config
@click.option(
    "--seconds",
    type=_SECONDS,
    default=6.0,
    show_default=True,
    help="About how long to measure, after the first batch.",
)
@output.json_option
def profile(selection: Selection, seconds: float, as_json: bool) -> None:
    """Time each stage, name the bottleneck, and say what to change."""
    from jaxdata._inspect import profiling

    _, name, ds = selection.one()
    facts = {"dataset": name} | profiling.profile(ds, seconds)
    output.report(facts, _profile_lines(facts), as_json)


def _profile_lines(facts: dict[str, Any]) -> Iterator[str]:
    step = f"{facts['ms_per_batch']:,.2f} ms"
    rate = f"{facts['examples_per_second']:,.0f}"
    yield f"{facts['dataset']}: {rate} examples a second, {step} a batch"
    rows = [
        (_WORDS[name], f"{stage['busy']:4.0%}", f"{stage['thread_ms_per_batch']:9,.2f} ms")
        for name, stage in facts["stages"].items()
    ]
    yield from output.table([("", "busy", "for a batch, over all threads"), *rows])
    yield (
        f"First batch after {facts['first_batch_seconds']:.2f} s. "
        f"{output.counted(facts['compiles'], 'compile')}, in {facts['compile_seconds']:.2f} s."
    )
    yield f"Bottleneck: {_WORDS[facts['bottleneck']]}. It matters if your step takes under {step}."
    yield from (f"  - {line}" for line in facts["advice"])
