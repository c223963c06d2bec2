"""`jaxdata inspect`, `preview`, `check` and `prepare`."""

import pathlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import click

import jaxdata
from jaxdata._cli import output
from jaxdata._cli.options import Selection, takes_config, writable

_MOST_LISTED = 30
_DEFAULT_COUNT = 16
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".pdf")


@click.command
@takes_config
@click.option("--stats", is_flag=True, help="Add class counts, and each channel's mean and std.")
@click.option(
    "--limit", type=click.IntRange(1), help="Take the statistics from this many examples."
)
@click.option("--data-dir", metavar="FOLDER", help="With a tfds name: where datasets are kept.")
@output.json_option
def inspect(
    selection: Selection, stats: bool, limit: int | None, data_dir: str | None, as_json: bool
) -> None:
    """Show sizes, shapes, classes, and what runs where.

    CONFIG may also be the name of a tfds dataset, which is prepared if it has not been.
    """
    from jaxdata._inspect import statistics

    facts = {}
    for name, ds in _datasets(selection, data_dir).items():
        facts[name] = _facts(ds, explains=selection.is_file)
        if stats or limit:
            facts[name]["stats"] = statistics.statistics(ds, limit)
    lines = [line for name, each in facts.items() for line in (*_inspect_lines(name, each), "")]
    output.report({"datasets": facts}, lines[:-1], as_json)


def _datasets(selection: Selection, data_dir: str | None) -> dict[str, "jaxdata.Dataset"]:
    if not selection.is_file:
        if selection.overrides:
            raise click.UsageError(
                f"Overrides are for a config, and {selection.config!r} is no file."
            )
        splits = jaxdata.load(str(selection.config), data_dir=data_dir)
        return {name: splits[name] for name in selection.names(list(splits))}
    if data_dir:
        raise click.UsageError("--data-dir is for a tfds name. For a config: '*.load.data_dir=...'")
    builder = selection.open()
    datasets = {name: builder.dataset(name) for name in selection.names(builder.config.names)}
    for ds in datasets.values():
        builder.check_shapes(ds)
    return datasets


def _facts(ds: "jaxdata.Dataset", explains: bool) -> dict[str, Any]:
    from jaxdata._inspect import fields

    stage = ds._stage
    return {
        "elements": stage.length,
        "endless": stage.endless,
        "fields": fields.describe(ds._spec()),
        "sources": _sources(ds),
        "class_names": ds.class_names,
        "skipped": len(ds.skipped),
        "plan": ds.explain().split("\n") if explains else [],
    }


def _sources(ds: "jaxdata.Dataset") -> list[dict[str, Any]]:
    from jaxdata._verbs import recipes

    return [{"name": s.name, "records": len(s)} for s in recipes.sources(ds._stage, cached=True)]


def _inspect_lines(name: str, facts: dict[str, Any]) -> Iterator[str]:
    size = "endless" if facts["endless"] else "a stream"
    if facts["elements"] is not None:
        size = output.counted(facts["elements"], "element")
    yield f"{name}: {size}"
    yield from output.table([(key, output.shape(field)) for key, field in facts["fields"].items()])
    if names := facts["class_names"]:
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        yield f"  {output.counted(len(names), 'class', 'classes')}: {listed}"
    if facts["skipped"]:
        yield f"  {facts['skipped']:,} skipped as damaged"
    if facts["plan"]:
        yield ""
        yield from (
            f"  {line}".rstrip() for line in facts["plan"] if not line.startswith("Elements")
        )
    if "stats" in facts:
        yield from _statistics_lines(facts["stats"])


def _statistics_lines(stats: dict[str, Any]) -> Iterator[str]:
    def numbers(values: list[float | None]) -> str:
        return f"[{', '.join('none' if x is None else f'{x:.4g}' for x in values)}]"

    yield ""
    yield f"  Of {output.counted(stats['examples'], 'stored example')} (uint8 images as 0 to 1):"
    rows = [
        (
            name,
            f"mean {numbers(field['mean'])}",
            f"std {numbers(field['std'])}",
            f"{field['not_finite']:,} not finite" * bool(field["not_finite"]),
        )
        for name, field in stats["fields"].items()
    ]
    yield from output.table(rows, "    ")
    counts = list((stats["class_counts"] or {}).items())
    yield from output.table([(name, f"{n:,}") for name, n in counts[:_MOST_LISTED]], "    ")
    if rest := [n for _, n in counts[_MOST_LISTED:]]:
        yield f"    {len(rest):,} more classes, of {min(rest):,} to {max(rest):,}: see --json"


@click.command
@takes_config
@click.option(
    "--out", "-o", default="preview.png", show_default=True, callback=writable,
    metavar="FILE", help="The picture to write.",
)  # fmt: skip
@click.option("--epoch", type=click.IntRange(0), default=0, help="Counted from 0.")
@click.option("--step", type=click.IntRange(0), help="Draw this whole batch, counted from 0.")
@click.option("--count", "-n", type=click.IntRange(1, 1024), help="How many examples to draw.")
@click.option("--columns", type=click.IntRange(1), help="The width of the grid, in examples.")
@output.json_option
def preview(
    selection: Selection,
    out: pathlib.Path,
    epoch: int,
    step: int | None,
    count: int | None,
    columns: int | None,
    as_json: bool,
) -> None:
    """Draw examples before and after augmentation.

    --epoch and --step give exactly the batch that training saw there, with its record indices.
    """
    from jaxdata._inspect import provenance
    from jaxdata._inspect.preview import MOST_EXAMPLES, draw, examples
    from jaxdata._verbs import recipes

    if out.suffix.lower() not in _PICTURES:
        raise click.BadParameter(
            f"It must end in one of {', '.join(_PICTURES)}.", param_hint="--out"
        )
    _, name, ds = selection.one(sharded=False)  # A batch does not depend on the devices.
    whole = step is not None and provenance.batch_axes(ds._stage) > 0
    count = count or (MOST_EXAMPLES if whole else _DEFAULT_COUNT)
    shown = examples(ds, count, epoch, step or 0, one_batch=whole)
    title = f"{name}, epoch {epoch}, step {step or 0}"
    draw(shown, title, columns or (8 if len(shown) <= 32 else 16)).save(out)
    if (step is not None or epoch) and recipes.pinned(ds._stage) is not ds._stage:
        output.note(
            "Warning: a step has no seed, so training saw other batches than these. "
            "Preview the resolved config that the run saved."
        )
    drawn = [
        {
            "step": step,
            "index": record,
            "where": None if source is None else source.locate(record or 0),
            "label": after[0].label,
            "padding": is_padding,
        }
        for step, (source, record, is_padding), _, after in shown
    ]
    records = [str(each["index"]) for each in drawn if each["where"] and not each["padding"]]
    lines = [
        f"Drew {output.counted(len(shown), 'example')} of {title} in {out}",
        f"Records: {' '.join(records) or 'not known, as this is a stream'}",
    ]
    output.report({"out": str(out), "epoch": epoch, "examples": drawn}, lines, as_json)


@click.command
@takes_config
@output.json_option
def check(selection: Selection, as_json: bool) -> None:
    """Read everything once, and list every bad file or record.

    It exits with 1 if there is one that the config does not skip by itself.
    """
    from jaxdata._config.build import ConfigBuilder
    from jaxdata._config.nodes import ConfigError
    from jaxdata._inspect.check import Checker, Problem

    config, checker = selection.open().config, Checker()
    strict = ConfigBuilder(config, sharded=False)
    lenient = ConfigBuilder(config, sharded=False, skip_bad=True)
    warnings.filterwarnings("ignore", "(?s).* as damaged|ignore_errors left out")
    for name in selection.names(config.names):
        try:
            ds, chosen = strict.dataset(name), True
        except ConfigError as refusal:
            if not strict.failed_to_open:
                raise
            try:  # A reader stops at the first damaged file, unless it is told to go on.
                ds, chosen = lenient.dataset(name), False
            except ConfigError:
                checker.add(Problem(name, str(refusal)))
                continue
            if not ds.skipped:
                checker.add(Problem(name, str(refusal)))
        for where, reason in ds.skipped:
            checker.add(Problem(where, reason, skipped=chosen))
        checker.dataset(name, ds)

    problems = list(checker.problems.values())
    bad = sum(not problem.skipped for problem in problems)
    lines = [
        ("" if where in reason else f"{where}: ") + reason + " (skipped by the config)" * skipped
        for where, reason, skipped in problems
    ]
    lines.append(f"Read {output.counted(checker.records, 'record')}: {bad or 'none'} bad.")
    facts = {"records": checker.records, "bad": bad, "problems": [p._asdict() for p in problems]}
    output.report(facts, lines, as_json)
    click.get_current_context().exit(int(bad > 0))


@click.command
@takes_config
@click.option(
    "--indexes", is_flag=True, help="Write the indexes of record files into their folders too."
)
@output.json_option
def prepare(selection: Selection, indexes: bool, as_json: bool) -> None:
    """Download, prepare, index and build caches ahead of a job.

    It needs none of the job's devices.
    """
    builder, facts, lines = selection.open(sharded=False), {}, []
    for name in selection.names(builder.config.names):
        start, ds = time.perf_counter(), builder.dataset(name)
        written = list(_index(ds._stage, indexes))
        caches, sources = list(_build_caches(ds._stage)), _sources(ds)
        facts[name] = {"sources": sources, "caches": caches, "indexes": written}
        facts[name]["seconds"] = time.perf_counter() - start
        lines.append(f"{name}: ready, after {facts[name]['seconds']:.1f} s")
        lines += [f"  {s['name']}: {s['records']:,} records" for s in sources]
        lines += [f"  cache in {c['path']}: {c['elements']:,} elements" for c in caches]
        lines += [f"  index in {path}" for path in written]
    output.report({"datasets": facts}, lines, as_json)


def _index(stage: Any, beside: bool) -> Iterator[str]:
    """Indexes all record files, and yields what it writes `beside` them."""
    from jaxdata._sources.formats import indexing
    from jaxdata._verbs import recipes

    for source in recipes.sources(stage, cached=True):
        while hasattr(source, "inner"):
            source = source.inner
        files = source.record_files() if hasattr(source, "record_files") else []
        indexing.index_all(files)
        yield from indexing.write_beside(files) if beside else ()


def _build_caches(stage: Any) -> Iterator[dict[str, Any]]:
    """Those that have a folder. One in memory would not outlive the command."""
    from jaxdata._cache.cached import Cached

    source = getattr(stage, "source", None)
    if isinstance(source, Cached) and source._path:
        yield {"path": str(source._path), "elements": len(source.build())}
    else:
        for above in stage.made_from:
            yield from _build_caches(above)
