"""`jaxdata preview`."""

import pathlib

import click

from jaxdata._cli import opening, output

_DEFAULT_COUNT = 16
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf")


@click.command("preview")
@opening.takes_config
@click.option(
    "--out", "-o", default="preview.png", show_default=True, callback=opening.writable,
    metavar="FILE", help="The picture to write.",
)  # fmt: skip
@click.option("--epoch", type=click.IntRange(0), default=0, help="Counted from 0.")
@click.option("--step", type=click.IntRange(0), help="Draw this whole batch, counted from 0.")
@click.option("--count", "-n", type=click.IntRange(1, 1024), help="How many examples to draw.")
@click.option("--columns", type=click.IntRange(1), help="The width of the grid, in examples.")
@output.json_option
def command(
    target: opening.Target,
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
    from jaxdata._inspect import pictures, provenance

    if out.suffix.lower() not in _SUFFIXES:
        raise click.BadParameter(
            f"It must end in one of {', '.join(_SUFFIXES)}.", param_hint="--out"
        )
    _, name, ds = target.one(sharded=False)  # A batch does not depend on the devices.
    whole = step is not None and provenance.batch_axes(ds._stage) > 0
    count = count or (pictures.MOST_EXAMPLES if whole else _DEFAULT_COUNT)
    shown = pictures.examples(ds, count, epoch, step or 0, one_batch=whole)
    title = f"{name}, epoch {epoch}, step {step or 0}"
    pictures.draw(shown, title, columns or (8 if len(shown) <= 32 else 16)).save(out)
    if (step is not None or epoch) and not pictures.is_repeatable(ds):
        output.note(
            "Warning: a step has no seed, so training saw other batches than these. "
            "Preview the resolved config that the run saved."
        )
    examples = [
        {
            "step": each.step,
            "index": each.record and each.record.number,
            "where": each.record and each.record.source.locate(each.record.number),
            "label": each.after[0].label,
            "padding": each.padding,
        }
        for each in shown
    ]
    indices = " ".join(
        str(each.record.number) for each in shown if each.record and not each.padding
    )
    lines = [
        f"Drew {output.counted(len(shown), 'example')} of {title} in {out}",
        f"Records: {indices or 'not known, as this is a stream'}",
    ]
    output.report({"out": str(out), "epoch": epoch, "examples": examples}, lines, as_json)
