"""`jaxdata schema`."""

import json

import click

from jaxdata._cli import output


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of a config, for an editor."""
    from jaxdata._config import schema

    output.say(json.dumps(schema.schema()))
