"""`jaxdata profile`."""

from collections.abc import Iterator
from typing import Any

import click

from jaxdata._cli import opening, output

_WORDS = {
    "read": "reading",
    "host_map": "host maps",
    "transfer": "transfer",
    "device": "the device program",
    "compile": "compiling",
    "workers": "the workers",
    "overhead": "the cost of each batch in Python",
}


@click.command("profile")
@opening.takes_config
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=6.0,
    show_default=True,
    help="About how long to measure, after the first batch.",
)
@output.json_option
def command(target: opening.Target, seconds: float, as_json: bool) -> None:
    """Time each stage, name the bottleneck, and say what to change."""
    from jaxdata._inspect import profiling

    _, name, ds = target.one()
    facts = {"dataset": name} | profiling.profile(ds, seconds)
    output.report(facts, _lines(facts), as_json)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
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
