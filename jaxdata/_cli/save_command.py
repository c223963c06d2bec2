"""`jaxdata save`."""

import click

from jaxdata._cli import output
from jaxdata._cli.options import Selection, takes_config


@click.command
@takes_config
@click.option("--output", "-o", "path", required=True, metavar="PATH", help="A folder or a URL.")
@click.option(
    "--storage-options", metavar="YAML", help="For a URL, as in fsspec: '{profile: research}'."
)
@output.json_option
def save(selection: Selection, path: str, storage_options: str | None, as_json: bool) -> None:
    """Write a dataset's elements as Arrow files, for Dataset.load.

    Run it again to go on after a kill or to add new shards, or on several hosts to share the work.
    """
    import yaml

    try:
        options = yaml.safe_load(storage_options or "")
    except yaml.YAMLError:  # Its message would quote a secret.
        raise click.UsageError("--storage-options is not YAML or JSON.") from None
    _, name, ds = selection.one(sharded=False)
    saved = ds.save(path, storage_options=options)
    facts = {"dataset": name, "source": saved._stage.describe(), "elements": len(saved)}
    output.report(facts, [f"{name}: {len(saved):,} elements, in {facts['source']}"], as_json)
