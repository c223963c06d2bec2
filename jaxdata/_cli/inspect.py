"""`jaxdata inspect`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from jaxdata._cli import opening, output
from jaxdata._verbs import recipes

if TYPE_CHECKING:
    from jaxdata._dataset import Dataset

_MOST_LISTED = 30


@click.command("inspect")
@opening.takes_config
@click.option("--stats", is_flag=True, help="Add class counts, and each channel's mean and std.")
@click.option(
    "--limit", type=click.IntRange(1), help="Take the statistics from this many examples."
)
@click.option("--data-dir", metavar="FOLDER", help="With a tfds name: where datasets are kept.")
@output.json_option
def command(
    target: opening.Target, stats: bool, limit: int | None, data_dir: str | None, as_json: bool
) -> None:
    """Show sizes, shapes, classes, and what runs where.

    CONFIG may also be the name of a tfds dataset, which is prepared if it has not been.
    """
    from jaxdata._inspect import summary

    facts = {}
    for name, ds in _datasets(target, data_dir).items():
        facts[name] = _facts(ds, explains=target.is_file)
        if stats or limit:
            facts[name]["stats"] = summary.statistics(ds, limit)
    lines = [line for name, each in facts.items() for line in (*_lines(name, each), "")]
    output.report({"datasets": facts}, lines[:-1], as_json)


def _datasets(target: opening.Target, data_dir: str | None) -> dict[str, "Dataset"]:
    from jaxdata._sources.load import load

    if not target.is_file:
        if target.overrides:
            raise click.UsageError(f"Overrides are for a config, and {target.config!r} is no file.")
        splits = load(str(target.config), data_dir=data_dir)
        return {name: splits[name] for name in target.names(list(splits))}
    if data_dir:
        raise click.UsageError("--data-dir is for a tfds name. For a config: '*.load.data_dir=...'")
    builder = target.open()
    datasets = {name: builder.dataset(name) for name in target.names(builder.config.names)}
    for ds in datasets.values():
        builder.check_shapes(ds)
    return datasets


def _facts(ds: "Dataset", explains: bool) -> dict[str, Any]:
    from jaxdata._inspect import running

    stage = ds._stage
    return {
        "elements": stage.length,
        "endless": stage.endless,
        "fields": running.describe(ds._spec()),
        "sources": [
            {"name": s.name, "records": len(s)} for s in recipes.sources(stage, cached=True)
        ],
        "class_names": ds.class_names,
        "skipped": len(ds.skipped),
        "plan": ds.explain().split("\n") if explains else [],
    }


def _lines(name: str, facts: dict[str, Any]) -> Iterator[str]:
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
        yield from _statistics(facts["stats"])


def _statistics(stats: dict[str, Any]) -> Iterator[str]:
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
