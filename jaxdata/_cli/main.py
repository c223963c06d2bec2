"""The commands."""

import contextlib
import json
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import jaxdata
from jaxdata._cli.common import JSON, Commands, Selection, counted, note, report, table, writable

DEFAULT_SECONDS, DEFAULT_PORT = 10.0, 6379
_MOST_LISTED = 30
_CONFIGS = (".yaml", ".yml", ".json")
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".pdf")
_INDEX, _COUNT, _SPAN = click.IntRange(0), click.IntRange(1), click.FloatRange(0, min_open=True)
_FILE: dict[str, Any] = {"metavar": "FILE", "callback": writable, "show_default": True}
_WORDS = {
    "read": "reading",
    "host_map": "host maps",
    "transfer": "transfer",
    "device": "the device program",
    "compile": "compiling",
    "workers": "the workers",
    "overhead": "the cost of each batch in Python",
}


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(jaxdata.__version__, prog_name="jaxdata", message="%(prog)s %(version)s")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Run, look at and time the input pipelines that a YAML config describes.

    After CONFIG come any overrides, such as train.batch.batch_size=256. With no CONFIG, a command
    uses the quickstart: a sample of Fashion-MNIST that needs no download.
    """


@main.command
def schema() -> None:
    """Print the JSON Schema of a config, for an editor."""
    from jaxdata._config import schema

    report(None, json.dumps(schema.schema()))


@main.on_config
@click.option("--steps", type=_COUNT, help="Stop after this many batches.")
@click.option("--epochs", type=_COUNT, help="Stop after this many epochs.")
@click.option("--seconds", type=_SPAN, help="Stop after this long.")
@click.option("--save-config", **_FILE, help="Write the resolved config, with the drawn seeds.")
def run(
    chosen: Selection,
    steps: int | None,
    epochs: int | None,
    seconds: float | None,
    save_config: Path | None,
) -> None:
    """Pull batches, and print their shapes, devices and rate.

    With no limit given, it stops after one epoch or 10 seconds.
    """
    from jaxdata._inspect import fields, profiling

    name, ds = chosen.one(builder := chosen.open())
    if save_config:
        builder.save(save_config)
    if not (steps or seconds or (epochs and not ds._stage.endless)):
        epochs, seconds = 1, DEFAULT_SECONDS
    with contextlib.closing(profiling.Loop(ds, epochs)) as loop:
        rest = loop.pull(steps and steps - 1, lambda tally: tally.seconds >= (seconds or 1e18))
    batches, examples = rest.batches + 1, rest.examples + loop.examples_in(loop.first)
    described, rate = fields.describe(loop.first), rest.rate()
    lines = [
        f"{name}: {counted(batches, 'batch', 'batches')}, {counted(examples, 'example')}",
        *table((key, _shape(field), _place(field)) for key, field in described.items()),
        f"First batch after {loop.first_seconds:.2f} s, with loading and compiling.",
        *([f"Then {rate:,.0f} examples a second, over {rest.seconds:.2f} s."] if rate else []),
    ]
    facts = {"dataset": name, "fields": described, "batches": batches, "examples": examples}
    times = {"first_batch_seconds": loop.first_seconds, "seconds": rest.seconds}
    report(facts | times | {"examples_per_second": rate}, *lines)


def _shape(field: dict[str, Any]) -> str:
    return f"{field['dtype']}[{', '.join('?' if n is None else str(n) for n in field['shape'])}]"


def _place(field: dict[str, Any]) -> str:
    first, *others = field.get("devices", ["the host"])
    span = f"{len(others) + 1} devices, {first} to {others[-1]}" if others else first
    return f"on {span}, each with {field['shard_shape']}" if others else f"on {span}"


@main.on_config
@click.option("--seconds", type=_SPAN, default=6.0, show_default=True, help="How long to measure.")
def profile(chosen: Selection, seconds: float) -> None:
    """Time each stage, name the bottleneck, and say what to change."""
    from jaxdata._inspect import profiling

    name, ds = chosen.one(chosen.open())
    facts = profiling.profile(ds, seconds)
    step = f"{facts['ms_per_batch']:,.2f} ms"
    rows = [
        (_WORDS[key], f"{stage['busy']:4.0%}", f"{stage['thread_ms_per_batch']:9,.2f} ms")
        for key, stage in facts["stages"].items()
    ]
    report(
        {"dataset": name} | facts,
        f"{name}: {facts['examples_per_second']:,.0f} examples a second, {step} a batch",
        *table([("", "busy", "for a batch, over all threads"), *rows]),
        f"First batch after {facts['first_batch_seconds']:.2f} s. "
        f"{counted(facts['compiles'], 'compile')}, in {facts['compile_seconds']:.2f} s.",
        f"Bottleneck: {_WORDS[facts['bottleneck']]}. It matters if your step takes under {step}.",
        *(f"  - {line}" for line in facts["advice"]),
    )


@main.on_config
@click.option("--stats", is_flag=True, help="Add class counts, and each channel's mean and std.")
@click.option("--limit", type=_COUNT, help="Take the statistics from this many examples.")
@click.option("--data-dir", metavar="FOLDER", help="With a tfds name: where datasets are kept.")
def inspect(chosen: Selection, stats: bool, limit: int | None, data_dir: str | None) -> None:
    """Show sizes, shapes, classes, and what runs where.

    CONFIG may also be the name of a tfds dataset, which is prepared if it has not been.
    """
    from jaxdata._inspect import fields, reading

    word, facts, lines = chosen.config, {}, []
    if is_config := word is None or word.lower().endswith(_CONFIGS) or os.path.isfile(word):
        if data_dir:
            raise click.UsageError("--data-dir is for a tfds name. Write '*.load.data_dir=...'.")
        builder = chosen.open()
        known, get = builder.config.names, builder.checked
    elif chosen.overrides:
        raise click.UsageError(f"Overrides are for a config, and {word!r} is no file.")
    else:
        splits = jaxdata.load(str(word), data_dir=data_dir)
        known, get = list(splits), splits.get
    for name in chosen.names(known):
        ds = get(name)
        facts[name] = {
            "elements": ds._stage.length,
            "endless": ds._stage.endless,
            "fields": fields.describe(ds._spec()),
            "sources": reading.sources(ds._stage),
            "class_names": ds.class_names,
            "skipped": len(ds.skipped),
            "plan": ds.explain().split("\n") if is_config else [],
        } | ({"stats": reading.statistics(ds, limit)} if stats or limit else {})
        lines += ["", *_inspect_lines(name, facts[name])]
    report({"datasets": facts}, *lines[1:])


def _inspect_lines(name: str, facts: dict[str, Any]) -> Iterator[str]:
    def moments(field: dict[str, Any], kind: str) -> str:
        return f"{kind} [{', '.join('none' if x is None else f'{x:.4g}' for x in field[kind])}]"

    size = "endless" if facts["endless"] else "a stream"
    yield f"{name}: {size if facts['elements'] is None else counted(facts['elements'], 'element')}"
    yield from table((key, _shape(field)) for key, field in facts["fields"].items())
    if names := facts["class_names"]:
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        yield f"  {counted(len(names), 'class', 'classes')}: {listed}"
    if facts["skipped"]:
        yield f"  {facts['skipped']:,} skipped as damaged"
    if plan := [f"  {line}".rstrip() for line in facts["plan"] if not line.startswith("Elements")]:
        yield from ("", *plan)
    if stats := facts.get("stats"):
        yield ""
        yield f"  Of {counted(stats['examples'], 'stored example')} (uint8 images as 0 to 1):"
        rows = []
        for key, field in stats["fields"].items():
            gaps = f"{field['not_finite']:,} not finite" if field["not_finite"] else ""
            rows.append((key, moments(field, "mean"), moments(field, "std"), gaps))
        counts = list((stats["class_counts"] or {}).items())
        yield from table(rows, "    ")
        yield from table(((key, f"{n:,}") for key, n in counts[:_MOST_LISTED]), "    ")
        if rest := [n for _, n in counts[_MOST_LISTED:]]:
            yield f"    {len(rest):,} more classes, of {min(rest):,} to {max(rest):,}: see --json"


@main.on_config
@click.option("--out", "-o", default="preview.png", **_FILE, help="The picture to write.")
@click.option("--epoch", type=_INDEX, default=0, help="Counted from 0.")
@click.option("--step", type=_INDEX, help="Draw this whole batch, counted from 0.")
@click.option("--count", "-n", type=click.IntRange(1, 1024), help="How many examples to draw.")
@click.option("--columns", type=_COUNT, help="The width of the grid, in examples.")
def preview(
    chosen: Selection,
    out: Path,
    epoch: int,
    step: int | None,
    count: int | None,
    columns: int | None,
) -> None:
    """Draw examples before and after augmentation.

    --epoch and --step give exactly the batch that training saw there, with its record indices.
    """
    from jaxdata._inspect import drawing, fields, preview
    from jaxdata._verbs import recipes

    if out.suffix.lower() not in _PICTURES:
        raise click.UsageError(f"--out must end in one of {', '.join(_PICTURES)}.")
    name, ds = chosen.one(chosen.open(sharded=False))  # A batch does not depend on the devices.
    whole = step is not None and fields.batch_axes(ds._stage) > 0
    count = count or (preview.MOST_EXAMPLES if whole else 16)
    shown = preview.examples(ds, count, epoch, step or 0, one_batch=whole)
    title = f"{name}, epoch {epoch}, step {step or 0}"
    drawing.sheet(shown, title, columns or (8 if len(shown) <= 32 else 16)).save(out)
    if (step is not None or epoch) and recipes.pinned(ds._stage) is not ds._stage:
        note(
            "Warning: a step has no seed, so training saw other batches than these. "
            "Preview the resolved config that the run saved."
        )
    drawn = [
        {"step": position, "index": index, "where": where, "label": after[0].label, "padding": pad}
        for position, index, where, pad, _, after in shown
    ]
    records = [str(each.record) for each in shown if each.where and not each.is_padding]
    report(
        {"out": str(out), "epoch": epoch, "examples": drawn},
        f"Drew {counted(len(shown), 'example')} of {title} in {out}",
        f"Records: {' '.join(records) or 'not known, as this is a stream'}",
    )


@main.on_config
def check(chosen: Selection) -> None:
    """Read everything once, and list every bad file or record.

    It exits with 1 if there is one that the config does not skip by itself.
    """
    from jaxdata._config.build import ConfigBuilder
    from jaxdata._config.nodes import ConfigError
    from jaxdata._inspect.reading import Checker

    strict, checker = chosen.open(sharded=False), Checker()
    lenient = ConfigBuilder(strict.config, sharded=False, skip_bad=True)
    warnings.filterwarnings("ignore", "(?s).* as damaged|ignore_errors left out")
    for name in chosen.names(strict.config.names):
        try:
            ds, asked = strict.dataset(name), True
        except ConfigError as refusal:
            if not strict.failed_to_open:
                raise
            ds, asked = None, False
            # A reader stops at the first damaged file, unless it is told to go on.
            with contextlib.suppress(ConfigError):
                ds = lenient.dataset(name)
            if ds is None or not ds.skipped:
                checker.add(name, str(refusal))
        if ds is not None:
            checker.dataset(name, ds, asked)
    problems = list(checker.problems.values())
    bad = sum(not problem.skipped for problem in problems)
    lines = [
        ("" if where in reason else f"{where}: ") + reason + " (skipped by the config)" * skipped
        for where, reason, skipped in problems
    ]
    facts = {"records": checker.records, "bad": bad, "problems": [p._asdict() for p in problems]}
    report(facts, *lines, f"Read {counted(checker.records, 'record')}: {bad or 'none'} bad.")
    click.get_current_context().exit(int(bad > 0))


@main.on_config
@click.option("--indexes", is_flag=True, help="Write the indexes of record files beside them too.")
def prepare(chosen: Selection, indexes: bool) -> None:
    """Download, prepare, index and build caches ahead of a job.

    It needs none of the job's devices.
    """
    from jaxdata._inspect import reading

    builder, facts, lines = chosen.open(sharded=False), {}, []
    for name in chosen.names(builder.config.names):
        start, stage = time.perf_counter(), builder.dataset(name)._stage
        written, caches = list(reading.index(stage, indexes)), list(reading.build_caches(stage))
        sources, seconds = reading.sources(stage), time.perf_counter() - start
        facts[name] = {"sources": sources, "caches": caches, "indexes": written, "seconds": seconds}
        lines.append(f"{name}: ready, after {seconds:.1f} s")
        lines += [f"  {s['name']}: {s['records']:,} records" for s in sources]
        lines += [f"  cache in {c['path']}: {c['elements']:,} elements" for c in caches]
        lines += [f"  index in {path}" for path in written]
    report({"datasets": facts}, *lines)


@main.on_config
@click.option("--output", "-o", required=True, metavar="PATH", help="A folder or a URL.")
@click.option("--storage-options", metavar="YAML", help="As in fsspec: '{profile: research}'.")
def save(chosen: Selection, output: str, storage_options: str | None) -> None:
    """Write a dataset's elements as Arrow files, for Dataset.load.

    Run it again to go on after a kill or to add new shards, or on several hosts to share the work.
    """
    import yaml

    try:
        options = yaml.safe_load(storage_options or "")
    except yaml.YAMLError:  # Its message would quote a secret.
        raise click.UsageError("--storage-options is not YAML or JSON.") from None
    name, ds = chosen.one(chosen.open(sharded=False))
    saved = ds.save(output, storage_options=options)
    facts = {"dataset": name, "source": saved._stage.describe(), "elements": len(saved)}
    report(facts, f"{name}: {len(saved):,} elements, in {facts['source']}")


@main.command
@click.option("--join", metavar="ADDRESS", help="Add this machine to the service at host:port.")
@click.option("--host", help="The address to listen on. Any but 127.0.0.1 needs $RAY_AUTH_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), help=f"{DEFAULT_PORT}, or 0 for a free one.")
@click.option("--cores", type=_INDEX, help="How many cores to offer. By default, all.")
def serve(join: str | None, host: str | None, port: int | None, cores: int | None) -> None:
    """Start a data service and print its address, or add this machine to one.

    It runs until Ctrl-C or SIGTERM. Trainers use it through on_workers(ADDRESS).
    """
    from jaxdata._workers import nodes

    if join and (host is not None or port is not None):
        raise click.UsageError("--host and --port are for a new service, and not for --join.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    host, port = nodes.LOOPBACK if host is None else host, DEFAULT_PORT if port is None else port
    node = nodes.RayNode(cores, host=host, port=port, join=join or "")
    with contextlib.ExitStack() as running:
        running.callback(node.close)
        if not join:
            nodes.import_ray(node.address)
            from jaxdata._workers import service

            running.enter_context(service.hosting(node))
        report(None, node.address)
        note(f"{'Joined' if join else 'Serving'}. Ctrl-C stops this machine's workers.")
        node.process.wait()
    raise ConnectionError(f"This node of the service at {node.address} has stopped.")


@main.command(params=[click.Argument(["address"], default=f"127.0.0.1:{DEFAULT_PORT}"), JSON])
def status(address: str, json: bool) -> None:
    """Show the nodes, jobs and rates of the data service at ADDRESS."""
    from jaxdata._workers import nodes

    nodes.import_ray(address)
    from jaxdata._workers import service

    facts = service.status(address)
    hosts = [
        (n["host"], counted(int(n["cores"]), "core"), "head" * n["head"]) for n in facts["nodes"]
    ]
    jobs = []
    for job in facts["jobs"]:
        counts = f"{job['elements_per_second']:,.0f}", f"{job['elements']:,}"
        shared, idle = job["shared"] / max(job["elements"], 1), job["idle_seconds"]
        jobs.append((job["name"], job["recipe"], *counts, f"{shared:.0%}", f"{idle:.0f} s"))
    cache = f"{facts['cache_bytes'] / 1e6:,.0f} of {facts['cache_limit'] / 1e6:,.0f} MB cached"
    title = f"{address}: {counted(len(hosts), 'node')}, {counted(len(jobs), 'job')}, {cache}"
    header = "job", "recipe", "a second", "elements", "shared", "idle"
    report(facts, title, *table(hosts), *table([header, *jobs] if jobs else []))
